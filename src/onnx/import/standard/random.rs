//! The ops that draw random numbers.

use super::build::*;
use super::reductions::reduce;
use crate::onnx::import::wiring::Wiring;
use crate::ops::standard::{Function, Random};
use tract_core::internal::*;
use tract_core::ops::nn::Reducer;

fn draws(w: &mut Wiring, normal: bool, shape: &[TDim]) -> TractResult<OutletId> {
    let seed = w.node.attribute("seed").map(|_| w.node.float("seed", 0.0).to_bits());
    let stream = seed.unwrap_or_else(|| crc32fast::hash(w.node.output.concat().as_bytes()));
    let (op, lens) = (Function::Random(Random::new(normal, stream.into(), seed.is_some())), dims(w, shape)?);
    let lens = w.cast(lens, DatumType::I64)?;
    Ok(function(w, op, &[lens], vec![(DatumType::F32, shape.into())])?[0])
}

/// `RandomNormal` and `RandomUniform`, and the forms that take the shape of an input.
pub fn random(w: &mut Wiring) -> Outputs {
    let (node, normal) = (w.node, w.node.op_type.starts_with("RandomNormal"));
    let (shape, like) = match w.optional(0) {
        Some(x) => (shape(w, x), kind(w, x)),
        None => {
            (node.ints("shape").context("it has no shape")?.iter().map(|&len| len.into()).collect(), DatumType::F32)
        }
    };
    let (low, high) = (node.float("low", 0.0), node.float("high", 1.0));
    let (offset, scale) = if normal { (node.float("mean", 0.0), node.float("scale", 1.0)) } else { (low, high - low) };
    let y = draws(w, normal, &shape)?;
    let y = with(w, "Mul", y, scale)?;
    let y = with(w, "Add", y, offset)?;
    Ok(tvec!(w.cast(y, type_or(node, "dtype", like)?)?))
}

pub fn bernoulli(w: &mut Wiring) -> Outputs {
    let x = w.input(0)?;
    let inputs = [draws(w, false, &shape(w, x))?, w.cast(x, DatumType::F32)?];
    let ones = apply(w, "Less", &inputs)?;
    Ok(tvec!(w.cast(ones, type_or(w.node, "dtype", kind(w, x))?)?))
}

/// After Gumbel noise is added to logits, the largest is drawn from their softmax.
pub fn multinomial(w: &mut Wiring) -> Outputs {
    let logits = w.cast(w.input(0)?, DatumType::F32)?;
    let ([batch, classes], samples) = (fixed_rank(w, logits)?, count(w.node, "sample_size", 1, 1)?);
    let mut noise = draws(w, false, &[batch, samples.into(), classes])?;
    for op in ["Log", "Neg", "Log"] {
        noise = apply(w, op, &[noise])?;
    }
    let logits = w.op(AxisOp::Add(1), &[logits])?;
    let scores = apply(w, "Sub", &[logits, noise])?;
    let y = reduce(w, scores, &[2], Reducer::ArgMax(false))?;
    let y = w.op(AxisOp::Rm(2), &[y])?;
    Ok(tvec!(w.cast(y, type_or(w.node, "dtype", DatumType::I32)?)?))
}
