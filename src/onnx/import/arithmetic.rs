//! The short list of ops that are computed on symbolic lengths, because the algebra is exact for them.
//! Whatever this leaves is computed in the run, on plain integers.

use super::sizes::{Sizes, has_quotient};
use super::wiring::Wiring;
use tract_core::broadcast::multi_broadcast;
use tract_core::internal::*;
use tract_ndarray::ArrayD;

/// More elements than any shape has.
const MOST_ELEMENTS: usize = 64;

/// The algebra does not check for overflow, so it gets no larger number.
const LARGEST: u64 = 1 << 31;

/// With the number of operands of each. Some take any number.
const EXACT: [(&str, usize); 16] = [
    ("Add", 2),
    ("Sub", 2),
    ("Mul", 2),
    ("Div", 2),
    ("Mod", 2),
    ("Neg", 1),
    ("Abs", 1),
    ("Min", 0),
    ("Max", 0),
    ("Equal", 2),
    ("Less", 2),
    ("LessOrEqual", 2),
    ("Greater", 2),
    ("GreaterOrEqual", 2),
    ("Where", 3),
    ("ReduceProd", 0),
];

pub fn is_arithmetic(op: &str) -> bool {
    EXACT.iter().any(|(name, _)| *name == op)
}

/// The node's value, if its inputs are constants and the result is exact.
pub fn fold(wiring: &Wiring) -> Option<Tensor> {
    let (op, sizes) = (wiring.node.standard_op(), wiring.sizes);
    let operand = |&x: &OutletId| {
        let value = wiring.fact(x).konst.as_ref().filter(|k| k.len() <= MOST_ELEMENTS && !k.datum_type().is_float())?;
        let integers =
            if value.datum_type().is_tdim() { Cow::Borrowed(&**value) } else { value.cast_to::<i64>().ok()? };
        integers.cast_to::<TDim>().ok()?.to_plain_array_view::<TDim>().ok().map(|view| view.to_owned())
    };
    let operands: Vec<ArrayD<TDim>> = wiring.inputs.iter().flatten().map(operand).collect::<Option<_>>()?;
    EXACT.iter().find(|&&(name, count)| name == op && (count == 0 || count == operands.len()))?;
    if op == "ReduceProd" {
        let axes = operands.get(1).map_or(0, ArrayD::len) + wiring.node.ints("axes").map_or(0, <[i64]>::len);
        let whole = operands[0].ndim() == 1 && (axes > 0 || wiring.node.int("noop_with_empty_axes", 0) == 0);
        let product = operands[0].iter().try_fold(TDim::Val(1), |a, b| binary(sizes, "Mul", &a, b));
        let rank = usize::from(wiring.node.int("keepdims", 1) != 0);
        return tensor0(product.filter(|_| whole)?).broadcast_into_rank(rank).ok();
    }
    // Shapes that do not broadcast are reported by the op itself.
    let shape = multi_broadcast(&operands.iter().map(ArrayD::shape).collect::<Vec<_>>()).ok()?;
    let views = operands.iter().map(|operand| operand.broadcast(&*shape)).collect::<Option<Vec<_>>>()?;
    let element = |at: tract_ndarray::IxDyn| {
        let (zero, mut all) = (TDim::Val(0), views.iter().map(|view| &view[&at]));
        let first = all.next()?;
        match op {
            "Neg" => binary(sizes, "Sub", &zero, first),
            "Abs" => (sizes.proves_at_least(first, &zero) == Some(true)).then(|| first.clone()),
            "Where" => all.nth(usize::from(first.as_i64()? == 0)).cloned(),
            _ => all.try_fold(first.clone(), |a, b| binary(sizes, op, &a, b)),
        }
    };
    let values: Vec<TDim> = tract_ndarray::indices(&*shape).into_iter().map(element).collect::<Option<_>>()?;
    let result = tensor1(&values).into_shape(&shape).ok()?;
    match op {
        "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => {
            Some(result.cast_to::<i64>().ok()?.cast_to::<bool>().ok()?.into_owned())
        }
        _ => Some(result),
    }
}

fn binary(sizes: &Sizes, op: &str, a: &TDim, b: &TDim) -> Option<TDim> {
    let (zero, truth) = (TDim::Val(0), |answer: bool| TDim::Val(answer.into()));
    let at_least = |a, b| {
        sizes.proves_at_least(a, b).or_else(|| sizes.settles_comparisons().then(|| sizes.decide_at_least(a, b))?)
    };
    let pair = || vec![a.clone(), b.clone()];
    match op {
        // Exporters compare a shape with -1 to find the lengths that were left open.
        "Equal" if matches!(b, TDim::Val(..0)) && sizes.decide_at_least(a, &zero) == Some(true) => Some(truth(false)),
        "Equal" => sizes
            .proves_equal(a, b)
            .or_else(|| sizes.settles_comparisons().then(|| sizes.decide_equal(a, b))?)
            .map(truth),
        "GreaterOrEqual" => at_least(a, b).map(truth),
        "LessOrEqual" => at_least(b, a).map(truth),
        "Less" => at_least(a, b).map(|answer| truth(!answer)),
        "Greater" => at_least(b, a).map(|answer| truth(!answer)),
        "Min" | "Max" if sizes.proves_at_least(a, b).is_some() => {
            let first = sizes.proves_at_least(a, b)?;
            Some(if first == (op == "Max") { a } else { b }.clone())
        }
        _ if [a, b].into_iter().any(is_large) => None,
        "Min" => sizes.simplified(TDim::Min(pair())),
        "Max" => sizes.simplified(TDim::Max(pair())),
        "Add" => sizes.sum(a, b),
        "Sub" => sizes.difference(a, b),
        "Mul" => sizes.simplified(TDim::Mul(pair())),
        "Div" if a.as_i64().is_some() => a.as_i64()?.checked_div(b.as_i64()?).map(TDim::Val),
        "Div" => sizes.quotient(a, b),
        // Both kinds of remainder agree where nothing is negative.
        "Mod" if b.as_i64()? > 0 && !has_quotient(a) && sizes.decide_at_least(a, &zero)? => {
            sizes.difference(a, &(sizes.quotient(a, b)? * b))
        }
        _ => None,
    }
}

/// Whether a number in it is too large to be multiplied by another.
pub fn is_large(dim: &TDim) -> bool {
    match dim {
        TDim::Val(value) => value.unsigned_abs() >= LARGEST - 1,
        TDim::MulInt(factor, term) => factor.unsigned_abs() >= LARGEST || is_large(term),
        TDim::Add(terms) => terms.iter().any(is_large),
        _ => false,
    }
}
