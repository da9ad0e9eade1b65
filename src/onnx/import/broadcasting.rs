//! Arithmetic, comparisons and logic between tensors that broadcast.

use super::entry::{Entry, Import, MANY, op};
use super::wiring::Wiring;
use crate::ops::Late;
use tract_core::internal::*;
use tract_core::ops::binary::{BinMiniOp, TypedBinOp};
use tract_core::ops::{logic, math};

/// Before opset 7, `broadcast` allowed what is now the rule. The `axis` that went with it is not honoured.
const fn pair(op_type: &'static str, import: Import) -> Entry {
    op(op_type, import).inputs(2, 2).attributes(&["broadcast"])
}

pub const OPS: &[Entry] = &[
    pair("Add", |wiring| reduce(wiring, math::add())),
    pair("Sub", |wiring| reduce(wiring, math::sub())),
    pair("Mul", |wiring| reduce(wiring, math::mul())),
    pair("Div", |wiring| reduce(wiring, math::div())),
    pair("Pow", power),
    pair("Mod", modulo).attributes(&["fmod=0|1"]),
    op("Min", |wiring| reduce(wiring, math::min())).inputs(1, MANY),
    op("Max", |wiring| reduce(wiring, math::max())).inputs(1, MANY),
    op("Sum", |wiring| reduce(wiring, math::add())).inputs(1, MANY),
    op("Mean", mean).inputs(1, MANY),
    pair("Equal", |wiring| compare(wiring, logic::comp_eq())),
    pair("Less", |wiring| compare(wiring, logic::comp_lt())),
    pair("LessOrEqual", |wiring| compare(wiring, logic::comp_lte())),
    pair("Greater", |wiring| compare(wiring, logic::comp_gt())),
    pair("GreaterOrEqual", |wiring| compare(wiring, logic::comp_gte())),
    pair("And", |wiring| reduce(wiring, logic::and())),
    pair("Or", |wiring| reduce(wiring, logic::or())),
    pair("Xor", |wiring| reduce(wiring, logic::xor())),
    op("Not", |wiring| Ok(tvec!(wiring.op(logic::not(), &[wiring.input(0)?])?))),
    pair("BitwiseAnd", |wiring| reduce(wiring, logic::bitand())).attributes(&[]),
    pair("BitwiseOr", |wiring| reduce(wiring, logic::bitor())).attributes(&[]),
    pair("BitwiseXor", |wiring| reduce(wiring, logic::bitxor())).attributes(&[]),
    pair("BitShift", shift).attributes(&["direction=LEFT|RIGHT"]),
    op("Where", choose).inputs(3, 3),
];

impl Wiring<'_> {
    /// The length that two broadcast to, and whether only the run can tell which of them is repeated.
    pub fn broadcast_lengths(&self, a: &TDim, b: &TDim) -> Option<(TDim, bool)> {
        let (sizes, one) = (self.sizes, TDim::Val(1));
        let (a, b) = if b.as_i64().is_some() { (b, a) } else { (a, b) };
        if a.is_one() {
            Some((b.clone(), false))
        } else if b.is_one() || sizes.assume_equal(a, b) || sizes.assume_equal(b, &one) {
            Some((a.clone(), false))
        } else if sizes.assume_equal(a, &one) {
            Some((b.clone(), false))
        } else if a.as_i64().is_some() {
            b.as_i64().is_none().then(|| (a.clone(), true))
        } else {
            Some((a.clone().broadcast(b.clone()).ok()?, true))
        }
    }

    /// Gives the operands one rank, and along each axis either the same length or 1.
    fn align(&mut self, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        let rank = inputs.iter().map(|&x| self.fact(x).rank()).max().unwrap_or(0);
        let shapes: Vec<_> = inputs.iter().map(|&x| self.fact(x).shape.to_tvec()).collect();
        // The fullest operand names the lengths, so that a product's result goes on as it is and can be fused.
        let mut fullest: Vec<_> = shapes.iter().collect();
        fullest.sort_by_key(|shape| std::cmp::Reverse(shape.iter().filter(|dim| !dim.is_one()).count()));
        let (mut common, mut open) = (tvec![TDim::Val(1); rank], false);
        for (dim, wanted) in fullest.iter().flat_map(|shape| shape.iter().zip(rank - shape.len()..)) {
            let both = self.broadcast_lengths(&common[wanted], dim);
            let (length, in_run) = both.with_context(|| format!("cannot broadcast shapes {}", list(&shapes)))?;
            (common[wanted], open) = (length, open || in_run);
        }
        let aligned = |&(mut x): &OutletId| {
            for _ in self.fact(x).rank()..rank {
                x = self.op(AxisOp::Add(0), &[x])?;
            }
            let is_one = |dim: &TDim, wanted| dim.is_one() || (!open && !self.sizes.assume_equal(dim, wanted));
            let dims = self.fact(x).shape.iter().zip(&common);
            let shape: TVec<_> =
                dims.map(|(dim, wanted)| if is_one(dim, wanted) { 1.into() } else { wanted.clone() }).collect();
            self.fit_or_repeat(x, &shape, open)
        };
        inputs.iter().map(aligned).collect()
    }

    pub fn broadcasting(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: [OutletId; 2]) -> TractResult<OutletId> {
        let inputs = self.align(&inputs)?;
        self.op(op, &inputs)
    }

    /// The inputs from `first` on, as plain tensors of one type.
    pub fn operands(&mut self, first: usize) -> TractResult<TVec<OutletId>> {
        let inputs: TVec<OutletId> = self.inputs[first..].iter().flatten().copied().collect();
        let types = || inputs.iter().map(|&x| self.fact(x).datum_type);
        let to = match types().next().context("it has no operands")? {
            _ if types().any(|kind| kind.is_tdim()) && !types().any(|kind| kind.is_float()) => DatumType::I64,
            kind if types().all(|other| other == kind) => kind,
            _ => bail!("its operands have the different types {:?}", types().collect::<Vec<_>>()),
        };
        inputs.iter().map(|&x| self.cast(x, to)).collect()
    }

    fn number_like(&mut self, x: OutletId, value: usize) -> TractResult<OutletId> {
        self.constant(tensor0(value as i64).cast_to_dt(self.fact(x).datum_type)?.into_owned())
    }
}

/// Shapes, for a message.
pub fn list(shapes: &[TVec<TDim>]) -> String {
    let one = |shape: &TVec<TDim>| shape.iter().map(TDim::to_string).collect::<Vec<_>>().join(", ");
    shapes.iter().map(|shape| format!("[{}]", one(shape))).collect::<Vec<_>>().join(" and ")
}

fn reduce(wiring: &mut Wiring, op: TypedBinOp) -> TractResult<TVec<OutletId>> {
    let operands = wiring.operands(0)?;
    Ok(tvec!(operands[1..].iter().try_fold(operands[0], |a, &b| wiring.broadcasting(op.clone(), [a, b]))?))
}

fn mean(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let sum = reduce(wiring, math::add())?[0];
    let count = wiring.number_like(sum, wiring.inputs.len())?;
    Ok(tvec!(wiring.broadcasting(math::div(), [sum, count])?))
}

fn compare(wiring: &mut Wiring, op: Box<dyn BinMiniOp>) -> TractResult<TVec<OutletId>> {
    let mut operands = wiring.operands(0)?;
    if wiring.fact(operands[0]).datum_type == DatumType::Bool {
        operands = operands.iter().map(|&x| wiring.cast(x, DatumType::U8)).collect::<TractResult<_>>()?;
    }
    Ok(tvec!(wiring.broadcasting(TypedBinOp(op, None), [operands[0], operands[1]])?))
}

/// The result has the base's type, whatever the exponent's.
fn power(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (base, exponent) = (wiring.runtime(wiring.input(0)?)?, wiring.runtime(wiring.input(1)?)?);
    let (kind, other) = (wiring.fact(base).datum_type, wiring.fact(exponent).datum_type);
    let within = match kind {
        _ if !kind.is_float() => DatumType::F64,
        _ if kind != other && kind.size_of() < 4 => DatumType::F32,
        _ => kind,
    };
    let operands = [wiring.cast(base, within)?, wiring.cast(exponent, within)?];
    let y = wiring.broadcasting(math::pow(), operands)?;
    Ok(tvec!(wiring.cast(y, kind)?))
}

fn modulo(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let operands = wiring.operands(0)?;
    let [a, b] = wiring.align(&operands)?[..] else { bail!("it has two operands") };
    // tract takes a remainder for commutative, and would put the larger operand first.
    let keeps_order = wiring.fact(a).shape.iter().zip(wiring.fact(b).shape.iter()).all(|(a, b)| a == b || b.is_one());
    // And its algebra never returns from the remainder of a length by a negative number.
    let negative =
        wiring.fact(b).uniform.as_ref().is_some_and(|by| by.cast_to_scalar::<f64>().is_ok_and(|by| by <= 0.0));
    let rem: Box<dyn TypedOp> =
        if keeps_order && !negative { math::rem().into() } else { Box::new(Late(math::rem().into())) };
    let rest = wiring.op(rem, &[a, b])?;
    if wiring.node.int("fmod", 0) == 1 || wiring.fact(a).datum_type.is_unsigned() {
        return Ok(tvec!(rest));
    }
    // Without `fmod`, the result has the divisor's sign.
    let zero = wiring.number_like(a, 0)?;
    let mut test = |op, x| wiring.broadcasting(TypedBinOp(op, None), [x, zero]);
    let (signs, some) = ([test(logic::comp_lt(), rest)?, test(logic::comp_lt(), b)?], test(logic::comp_ne(), rest)?);
    let differ = wiring.op(logic::xor(), &signs)?;
    let (wrong, moved) = (wiring.op(logic::and(), &[differ, some])?, wiring.op(math::add(), &[rest, b])?);
    Ok(tvec!(wiring.op(logic::Iff, &[wrong, moved, rest])?))
}

fn shift(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let left = wiring.node.text("direction", "") == "LEFT";
    let [x, by] = wiring.operands(0)?[..] else { bail!("it has two operands") };
    let shifted = wiring.broadcasting(if left { math::shift_left() } else { math::shift_right() }, [x, by])?;
    // The processor would take the amount modulo the width. A larger one leaves nothing but the sign.
    let (zero, last) = (wiring.number_like(x, 0)?, wiring.number_like(x, 8 * wiring.fact(x).datum_type.size_of() - 1)?);
    let signed = !left && wiring.fact(x).datum_type.is_signed();
    let rest = if signed { wiring.broadcasting(math::shift_right(), [x, last])? } else { zero };
    let ends = [wiring.onnx("Less", &[by, zero], vec![])?, wiring.onnx("Greater", &[by, last], vec![])?];
    let outside = wiring.op(logic::or(), &ends)?;
    Ok(tvec!(wiring.onnx("Where", &[outside, rest, shifted], vec![])?))
}

fn choose(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let mut operands = wiring.operands(1)?;
    operands.insert(0, wiring.input(0)?);
    let operands = wiring.align(&operands)?;
    Ok(tvec!(wiring.op(logic::Iff, &operands)?))
}
