//! Reductions, running totals, and the softmax family.

use super::build::*;
use crate::onnx::import::wiring::{Wiring, axis};
use crate::ops::standard::{Function, Reduction};
use tract_core::internal::*;
use tract_core::ops::array::CumSum;
use tract_core::ops::math::square;
use tract_core::ops::nn::{Reduce, Reducer, Softmax, SoftmaxKind};

/// The axes, which must be sorted, stay with a length of 1.
pub fn reduce(w: &mut Wiring, x: OutletId, axes: &[usize], reducer: Reducer) -> TractResult<OutletId> {
    let (own, mut reduced) = (kind(w, x), shape(w, x));
    if axes.is_empty() {
        return Ok(x);
    } else if reducer == Reducer::Mean && !own.is_float() {
        let (sum, count) =
            (reduce(w, x, axes, Reducer::Sum)?, axes.iter().map(|&axis| &reduced[axis]).product::<TDim>());
        let count = dim(w, count)?;
        let count = w.cast(count, own)?;
        return apply(w, "Div", &[sum, count]);
    }
    // A constant is folded before tract's op would be swapped for ours.
    if let Some(reduction) = Reduction::of(reducer).filter(|_| w.fact(x).konst.is_some()) {
        axes.iter().for_each(|&axis| reduced[axis] = 1.into());
        let result = if matches!(reduction, Reduction::Position { .. }) { DatumType::I64 } else { own };
        return Ok(function(w, Function::Reduce { axes: axes.into(), reduction }, &[x], vec![(result, reduced)])?[0]);
    }
    let op = Reduce { axes: axes.into(), reducer };
    if reducer == Reducer::Sum { in_f32(w, x, |w, x| w.op(op, &[x])) } else { w.op(op, &[x]) }
}

/// Sorted, each once. An empty list stands for all.
pub fn axes_of(list: &[i64], rank: usize) -> TractResult<Vec<usize>> {
    let mut axes = list.iter().map(|&one| axis(one, rank)).collect::<TractResult<Vec<_>>>()?;
    axes.sort_unstable();
    axes.dedup();
    Ok(if list.is_empty() { (0..rank).collect() } else { axes })
}

fn drop_axes(w: &mut Wiring, y: OutletId, axes: &[usize]) -> Outputs {
    let dropped = axes.iter().rev().filter(|_| w.node.int("keepdims", 1) == 0).copied().collect::<Vec<_>>();
    Ok(tvec!(dropped.into_iter().try_fold(y, |y, axis| w.op(AxisOp::Rm(axis), &[y]))?))
}

/// Any op whose name starts with `Reduce`.
pub fn reduction(w: &mut Wiring) -> Outputs {
    let (x, node) = (numbers(w, 0)?, w.node);
    let list = w.known_ints(1)?.or(node.ints("axes").map(Vec::from)).unwrap_or_default();
    let axes =
        if list.is_empty() && flag(node, "noop_with_empty_axes") { vec![] } else { axes_of(&list, w.fact(x).rank())? };
    let y = match node.op_type.trim_start_matches("Reduce") {
        "Sum" => reduce(w, x, &axes, Reducer::Sum),
        "Mean" => reduce(w, x, &axes, Reducer::Mean),
        "Prod" => reduce(w, x, &axes, Reducer::Prod),
        "Max" => reduce(w, x, &axes, Reducer::Max),
        "Min" => reduce(w, x, &axes, Reducer::Min),
        name if kind(w, x).is_float() || matches!(name, "L1" | "SumSquare") => {
            in_f32(w, x, |w, x| sum_of(w, name, x, &axes))
        }
        name => {
            let floats = w.cast(x, DatumType::F64)?;
            let y = sum_of(w, name, floats, &axes)?;
            w.cast(y, kind(w, x))
        }
    }?;
    drop_axes(w, y, &axes)
}

/// The reductions that are a function of a sum of functions.
fn sum_of(w: &mut Wiring, name: &str, x: OutletId, axes: &[usize]) -> TractResult<OutletId> {
    let terms = match name {
        "L1" => apply(w, "Abs", &[x])?,
        "L2" | "SumSquare" if kind(w, x).is_float() => w.op(square(), &[x])?,
        "SumSquare" => with(w, "Pow", x, 2)?,
        "LogSumExp" => return log_sum_exp(w, x, axes),
        _ => x,
    };
    let sum = reduce(w, terms, axes, Reducer::Sum)?;
    match name {
        "L2" => apply(w, "Sqrt", &[sum]),
        "LogSum" => apply(w, "Log", &[sum]),
        _ => Ok(sum),
    }
}

/// The largest value is taken out first, so that no power overflows. It is kept finite, or it would leave NaN.
fn log_sum_exp(w: &mut Wiring, x: OutletId, axes: &[usize]) -> TractResult<OutletId> {
    let (most, limit) =
        (reduce(w, x, axes, Reducer::Max)?, if kind(w, x) == DatumType::F64 { f64::MAX } else { f32::MAX.into() });
    let most = with(w, "Min", most, limit)?;
    let most = with(w, "Max", most, -limit)?;
    let shifted = apply(w, "Sub", &[x, most])?;
    let powers = apply(w, "Exp", &[shifted])?;
    let log = sum_of(w, "LogSum", powers, axes)?;
    apply(w, "Add", &[log, most])
}

/// `ArgMax` and `ArgMin`.
pub fn position(w: &mut Wiring) -> Outputs {
    let (x, last) = (numbers(w, 0)?, flag(w.node, "select_last_index"));
    let axes = [axis(w.node.int("axis", 0), w.fact(x).rank())?];
    let y =
        reduce(w, x, &axes, if w.node.op_type == "ArgMax" { Reducer::ArgMax(last) } else { Reducer::ArgMin(last) })?;
    drop_axes(w, y, &axes)
}

/// `CumSum` and `CumProd`.
pub fn cumulative(w: &mut Wiring) -> Outputs {
    let (x, exclusive, reverse) = (numbers(w, 0)?, flag(w.node, "exclusive"), flag(w.node, "reverse"));
    let product = w.node.op_type == "CumProd";
    match w.known_ints(1).ok().flatten().as_deref() {
        Some(&[along]) if !product => {
            let op = CumSum { axis: axis(along, w.fact(x).rank())?, exclusive, reverse };
            Ok(tvec!(in_f32(w, x, |w, x| w.op(op, &[x]))?))
        }
        _ => in_place(w, Function::Cumulative { product, exclusive, reverse }),
    }
}

/// Before opset 13, the axis and all that follow it count as one.
fn softmax_axes(w: &Wiring) -> TractResult<TVec<usize>> {
    let rank = w.fact(w.input(0)?).rank();
    let first = axis(w.node.int("axis", if w.opset < 13 { 1 } else { -1 }), rank)?;
    Ok((first..if w.opset < 13 { rank } else { first + 1 }).collect())
}

/// `Softmax` and `LogSoftmax`.
pub fn softmax(w: &mut Wiring) -> Outputs {
    let kind = if w.node.op_type == "Softmax" { SoftmaxKind::Softmax } else { SoftmaxKind::LogSoftmax };
    let (x, op) = (w.input(0)?, Softmax { axes: softmax_axes(w)?, quant_output_dt: None, kind });
    Ok(tvec!(if kind == SoftmaxKind::Softmax { w.op(op, &[x]) } else { in_f32(w, x, |w, x| w.op(op, &[x])) }?))
}

pub fn hardmax(w: &mut Wiring) -> Outputs {
    let (x, axes) = (w.input(0)?, softmax_axes(w)?);
    let (full, first) = (shape(w, x), axes[0]);
    let len: TDim = axes.iter().map(|&axis| &full[axis]).product();
    let joined = [&full[..first], std::slice::from_ref(&len), &full[first + axes.len()..]].concat();
    let rows = reshape(w, x, &joined)?;
    let inputs = [reduce(w, rows, &[first], Reducer::ArgMax(false))?, positions(w, len, first, joined.len())?];
    let chosen = apply(w, "Equal", &inputs)?;
    let y = w.cast(chosen, kind(w, x))?;
    Ok(tvec!(reshape(w, y, &full)?))
}
