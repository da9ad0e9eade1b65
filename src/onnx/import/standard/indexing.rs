//! Ops that pick, place and sort elements.

use super::build::*;
use crate::onnx::import::wiring::{Wiring, axis};
use crate::onnx::proto::Attribute;
use crate::ops::standard::Function;
use tract_core::internal::*;
use tract_core::ops::array::{GatherNd, Topk, Trilu};

/// `GatherElements`, `ScatterElements` and `Scatter`, once their axis is known to be in range.
pub fn elements(w: &mut Wiring) -> Outputs {
    axis(w.node.int("axis", 0), w.fact(w.input(0)?).rank())?;
    by_tract(w)
}

pub fn gather_nd(w: &mut Wiring) -> Outputs {
    let (inputs, batch_dims) = (all_numbers(w)?, count(w.node, "batch_dims", 0, 0)?);
    let depth = w.fact(inputs[1]).shape.last().context("its indices are a scalar")?.to_usize()?;
    ensure!(batch_dims + depth <= w.fact(inputs[0]).rank(), "its indices have more values than its data has axes");
    Ok(tvec!(w.op(GatherNd { batch_dims }, &inputs)?))
}

pub fn tensor_scatter(w: &mut Wiring) -> Outputs {
    let axis = axis(w.node.int("axis", -2), w.fact(w.input(0)?).rank())?;
    ensure!(axis > 0, "its axis is that of the batch");
    in_place(w, Function::TensorScatter { axis, circular: w.node.text("mode", "linear") == "circular" })
}

pub fn reverse_sequence(w: &mut Wiring) -> Outputs {
    let time = w.node.int("time_axis", 0);
    ensure!(time != w.node.int("batch_axis", 1), "its time and its batch are the same axis");
    in_place(w, Function::ReverseSequence { time_first: time == 0 })
}

pub fn trilu(w: &mut Wiring) -> Outputs {
    let (x, diagonal) = (numbers(w, 0)?, w.optional(1).map_or_else(|| dim(w, 0), Ok)?);
    ensure!(w.fact(x).rank() >= 2, "its input holds no matrix");
    let diagonal = reshape(w, diagonal, &[])?;
    let diagonal = w.cast(diagonal, DatumType::I64)?;
    Ok(tvec!(w.op(Trilu { upper: w.node.int("upper", 1) != 0 }, &[x, diagonal])?))
}

pub fn eye_like(w: &mut Wiring) -> Outputs {
    let x = numbers(w, 0)?;
    let ([rows, columns], diagonal) = (fixed_rank(w, x)?, w.node.int("k", 0).clamp(-1 << 40, 1 << 40));
    let rows = positions(w, rows, 0, 2)?;
    let inputs = [with(w, "Add", rows, diagonal as f64)?, positions(w, columns, 1, 2)?];
    let ones = apply(w, "Equal", &inputs)?;
    Ok(tvec!(w.cast(ones, type_or(w.node, "dtype", kind(w, x))?)?))
}

/// From opset 11 on, a negative index counts from the end.
pub fn one_hot(w: &mut Wiring) -> Outputs {
    let (indices, depth, values) = (w.cast(w.input(0)?, DatumType::I64)?, w.input(1)?, numbers(w, 2)?);
    let rank = w.fact(indices).rank() + 1;
    let axis = axis(w.node.int("axis", -1), rank)?;
    if w.known(1).is_ok() && w.fact(values).konst.is_some() {
        ensure!(w.known(1)?.len() == 1 && w.known(2)?.shape() == [2], "it needs one depth and two values");
        return by_tract(w);
    }
    let (classes, depth) = (iota(w, depth)?, w.cast(depth, DatumType::I64)?);
    let (classes, depth) = (along(w, classes, axis, rank)?, reshape(w, depth, &[])?);
    let inputs = [with(w, "Less", indices, 0)?, apply(w, "Add", &[indices, depth])?, indices];
    let indices = apply(w, "Where", &inputs)?;
    let indices = w.op(AxisOp::Add(axis), &[indices])?;
    let chosen = apply(w, "Equal", &[indices, classes])?;
    let chosen = w.cast(chosen, DatumType::I64)?;
    Ok(tvec!(apply(w, "Gather", &[values, chosen])?))
}

pub fn top_k(w: &mut Wiring) -> Outputs {
    if w.opset < 10 {
        w.inputs.push(None);
        w.inputs[1] = Some(dim(w, count(w.node, "k", -1, 0)?)?);
    }
    let (x, largest, picked) = (numbers(w, 0)?, w.node.int("largest", 1) != 0, lengths(w, 1, 1)?.remove(0));
    let mut result = shape(w, x);
    let axis = axis(w.node.int("axis", -1), result.len())?;
    let outputs = match (picked.as_i64(), result[axis].as_i64()) {
        (Some(count), Some(len)) if (1..=len).contains(&count) && w.fact(x).konst.is_none() => {
            let count = dim(w, count)?;
            all_outputs(w, Topk { axis, largest, fallback_k: picked }, &[x, count])?
        }
        _ => {
            result[axis] = picked;
            let (inputs, facts) = ([x, numbers(w, 1)?], vec![(kind(w, x), result.clone()), (DatumType::I64, result)]);
            function(w, Function::TopK { axis, largest }, &inputs, facts)?
        }
    };
    wanted(w, outputs)
}

/// The input and the axis of an op that works on all the elements unless it is given one.
fn flat_or_along(w: &mut Wiring) -> TractResult<(OutletId, usize)> {
    let x = numbers(w, 0)?;
    match w.node.attribute("axis") {
        Some(_) => Ok((x, axis(w.node.int("axis", 0), w.fact(x).rank())?)),
        None => Ok((flatten(w, x)?, 0)),
    }
}

pub fn unique(w: &mut Wiring) -> Outputs {
    let ((x, axis), distinct) = (flat_or_along(w)?, w.fresh());
    let mut result = shape(w, x);
    let len = std::mem::replace(&mut result[axis], distinct.clone());
    let lists = [distinct.clone(), len, distinct].map(|len| (DatumType::I64, tvec!(len)));
    let facts = [(kind(w, x), result)].into_iter().chain(lists).collect();
    let outputs = function(w, Function::Unique { axis, sorted: w.node.int("sorted", 1) != 0 }, &[x], facts)?;
    wanted(w, outputs)
}

/// Where the condition is shorter or longer than the axis, the rest of either is dropped.
pub fn compress(w: &mut Wiring) -> Outputs {
    let ((x, axis), condition) = (flat_or_along(w)?, w.input(1)?);
    fixed_rank::<1>(w, condition)?;
    let condition = slice(w, condition, 0, 0.into(), w.fact(x).shape[axis].clone())?;
    let chosen = apply(w, "NonZero", &[condition])?;
    let chosen = w.op(AxisOp::Rm(0), &[chosen])?;
    Ok(tvec!(w.onnx("Gather", &[x, chosen], vec![Attribute::int("axis", axis as i64)])?))
}
