//! `DequantizeLinear` in all its forms. tract's own takes only constant `f32` scales, and no blocks.

use super::wiring::{Wiring, axis};
use crate::onnx::tensor::datum_type;
use tract_core::internal::*;
use tract_core::ops::array::Gather;
use tract_core::ops::math::{add, max, mul, neg, sub};
use tract_core::ops::nn::{Reduce, Reducer};

pub fn dequantize(wiring: &mut Wiring) -> TractResult<OutletId> {
    let (x, scales) = (wiring.input(0)?, wiring.input(1)?);
    let mut y = wiring.cast(x, DatumType::F32)?;
    if let Some(zeros) = wiring.optional(2) {
        let zeros = spread(wiring, zeros, x)?;
        y = wiring.op(sub(), &[y, zeros])?;
    }
    let factors = spread(wiring, scales, x)?;
    y = wiring.op(mul(), &[y, factors])?;
    match wiring.node.int("output_dtype", 0) {
        0 => wiring.cast(y, wiring.fact(scales).datum_type),
        code => wiring.cast(y, datum_type(code as i32)?),
    }
}

/// Scales or zero points as floats that broadcast to `x`.
fn spread(wiring: &mut Wiring, values: OutletId, x: OutletId) -> TractResult<OutletId> {
    let (values, shape) = (wiring.cast(values, DatumType::F32)?, wiring.fact(x).shape.clone());
    let (own, mut wanted) = (wiring.fact(values).shape.clone(), tvec![1.to_dim(); shape.rank()]);
    if !own.volume().is_one() {
        let axis = axis(wiring.node.int("axis", 1), shape.rank())?;
        if let block @ 1.. = wiring.node.int("block_size", 0) {
            let len = shape[axis].to_usize().context("the axis of its blocks has no fixed length")?;
            ensure!(
                len <= 1 << 28 && own.get(axis) == Some(&len.div_ceil(block as usize).to_dim()),
                "its blocks do not cover its input"
            );
            let blocks = wiring.constant(tensor1(&(0..len as i64).map(|at| at / block).collect::<Vec<_>>()))?;
            return wiring.op(Gather::new(axis), &[values, blocks]);
        }
        wanted[axis] = own.volume();
    }
    if *own == *wanted { Ok(values) } else { wiring.op(AxisOp::Reshape(0, own.to_tvec(), wanted), &[values]) }
}

/// The scale of a `DynamicQuantizeLinear`, apart from its codes, which need not be made if only packed products read them.
pub fn dynamic_scale(wiring: &mut Wiring) -> TractResult<OutletId> {
    let x = wiring.input(0)?;
    let (rank, zero) = (wiring.fact(x).rank(), wiring.constant(tensor0(0f32))?);
    let mut ends = [x, wiring.op(neg(), &[x])?];
    for end in &mut ends {
        for axis in (0..rank).rev() {
            *end = wiring.op(Reduce { axes: tvec!(axis), reducer: Reducer::Max }, &[*end])?;
            *end = wiring.op(AxisOp::Rm(axis), &[*end])?;
        }
        *end = wiring.op(max(), &[*end, zero])?;
    }
    let (range, step) = (wiring.op(add(), &ends)?, wiring.constant(tensor0(1f32 / 255.0))?);
    wiring.op(mul(), &[range, step])
}
