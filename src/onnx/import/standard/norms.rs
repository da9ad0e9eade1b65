//! The normalizations that tract's importer lacks in some form.

use super::build::*;
use super::reductions::{axes_of, reduce};
use crate::onnx::import::wiring::{Wiring, axis};
use tract_core::internal::*;
use tract_core::ops::math::{rsqrt, square};
use tract_core::ops::nn::{LayerNorm, Reducer};

/// An input in the type that statistics are taken in.
fn widened(w: &mut Wiring, index: usize) -> TractResult<OutletId> {
    let wide = if kind(w, w.input(0)?) == DatumType::F64 { DatumType::F64 } else { DatumType::F32 };
    w.cast(w.input(index)?, wide)
}

fn mean_square(w: &mut Wiring, x: OutletId, axes: &[usize]) -> TractResult<OutletId> {
    let squares = w.op(square(), &[x])?;
    reduce(w, squares, axes, Reducer::Mean)
}

fn inverse_root(w: &mut Wiring, variance: OutletId) -> TractResult<OutletId> {
    let sum = with(w, "Add", variance, w.node.float("epsilon", 1e-5))?;
    w.op(rsqrt(), &[sum])
}

/// The mean, and `x` less its mean.
fn centre(w: &mut Wiring, x: OutletId, axes: &[usize]) -> TractResult<[OutletId; 2]> {
    let mean = reduce(w, x, axes, Reducer::Mean)?;
    Ok([mean, apply(w, "Sub", &[x, mean])?])
}

pub fn layer(w: &mut Wiring) -> Outputs {
    let (x, own) = (widened(w, 0)?, kind(w, w.input(0)?));
    let rank = w.fact(x).rank();
    let axes: Vec<usize> = (axis(w.node.int("axis", -1), rank)?..rank).collect();
    let mut outputs = if axes.len() == 1 && own != DatumType::F64 && !w.wants(1) && !w.wants(2) {
        tvec!(w.op(LayerNorm { axis: rank - 1, eps: rctensor0(w.node.float("epsilon", 1e-5)) }, &[x])?)
    } else {
        let [mean, centred] = centre(w, x, &axes)?;
        let variance = mean_square(w, centred, &axes)?;
        let inverse = inverse_root(w, variance)?;
        tvec!(apply(w, "Mul", &[centred, inverse])?, w.cast(mean, DatumType::F32)?, w.cast(inverse, DatumType::F32)?)
    };
    for (index, op) in [(1, "Mul"), (2, "Add")] {
        if w.optional(index).is_some() {
            let operand = widened(w, index)?;
            outputs[0] = apply(w, op, &[outputs[0], operand])?;
        }
    }
    outputs[0] = w.cast(outputs[0], own)?;
    wanted(w, outputs)
}

/// The output has the type of the scale.
pub fn root_mean_square(w: &mut Wiring) -> Outputs {
    let (x, scale) = (widened(w, 0)?, w.input(1)?);
    let rank = w.fact(x).rank();
    let axes: Vec<usize> = (axis(w.node.int("axis", -1), rank)?..rank).collect();
    let mean = match kind(w, x) {
        DatumType::F64 => mean_square(w, x, &axes)?,
        _ => reduce(w, x, &axes, Reducer::MeanOfSquares)?,
    };
    let inverse = inverse_root(w, mean)?;
    let y = apply(w, "Mul", &[x, inverse])?;
    let y = w.cast(y, kind(w, scale))?;
    let outputs = [apply(w, "Mul", &[y, scale])?, w.cast(inverse, DatumType::F32)?];
    wanted(w, outputs)
}

/// In training mode it takes the statistics of its input, which exports use to standardize weights.
pub fn batch(w: &mut Wiring) -> Outputs {
    let x = w.input(0)?;
    let [scale, bias, mut mean, mut variance] = [widened(w, 1)?, widened(w, 2)?, widened(w, 3)?, widened(w, 4)?];
    let mut running = vec![];
    if flag(w.node, "training_mode") || w.wants(1) || w.wants(2) {
        let (wide, momentum) = (widened(w, 0)?, w.node.float("momentum", 0.9));
        let axes: Vec<usize> = (0..w.fact(x).rank()).filter(|&axis| axis != 1).collect();
        let [own_mean, centred] = centre(w, wide, &axes)?;
        let own_variance = mean_square(w, centred, &axes)?;
        for (index, given, own) in [(3, &mut mean, own_mean), (4, &mut variance, own_variance)] {
            let own = flatten(w, own)?;
            let terms =
                [with(w, "Mul", std::mem::replace(given, own), momentum)?, with(w, "Mul", own, 1.0 - momentum)?];
            let updated = apply(w, "Add", &terms)?;
            running.push(w.cast(updated, kind(w, w.input(index)?))?);
        }
    }
    let inverse = inverse_root(w, variance)?;
    let slope = apply(w, "Mul", &[scale, inverse])?;
    let shift = apply(w, "Mul", &[mean, slope])?;
    let intercept = apply(w, "Sub", &[bias, shift])?;
    let mut y = x;
    for (op, operand) in [("Mul", slope), ("Add", intercept)] {
        let (mut operand, rank) = (w.cast(operand, kind(w, x))?, w.fact(x).rank());
        // Without `spatial`, the parameters have the shape of one item of the batch.
        if rank > 1 && w.fact(operand).rank() == 1 {
            operand = along(w, operand, 1, rank)?;
        }
        y = apply(w, op, &[operand, y])?;
    }
    wanted(w, [y].into_iter().chain(running))
}

pub fn instance(w: &mut Wiring) -> Outputs {
    ensure!(w.fact(w.input(0)?).rank() > 2, "its input must have a batch, channels and at least one more axis");
    by_tract_in_f32(w)
}

pub fn mean_variance(w: &mut Wiring) -> Outputs {
    let (x, own) = (widened(w, 0)?, kind(w, w.input(0)?));
    let axes = axes_of(w.node.ints("axes").unwrap_or(&[0, 2, 3]), w.fact(x).rank())?;
    let [_, centred] = centre(w, x, &axes)?;
    let variance = mean_square(w, centred, &axes)?;
    let deviation = apply(w, "Sqrt", &[variance])?;
    let divisor = with(w, "Add", deviation, w.node.float("epsilon", 1e-9))?;
    let y = apply(w, "Div", &[centred, divisor])?;
    Ok(tvec!(w.cast(y, own)?))
}
