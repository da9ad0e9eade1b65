//! Putting off the move that takes a convolution's channels back to the front.
//!
//! tract drops such a move only where it meets its inverse. Before a `Flatten` or an output it stays right behind the
//! convolution, and would keep the activation and the pooling that follow from being fused.

use super::pattern::{fact, is_f32, next};
use crate::passes::wire;
use tract_core::internal::*;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::cnn::MaxPool;
use tract_core::ops::element_wise::ElementWiseOp;
use tract_core::ops::nn::DataFormat;
use tract_quant_kernels::Kernel;

pub fn sink(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(front = node.op_as::<AxisOp>().filter(|_| is_f32(node)));
    let rank = node.outputs[0].fact.rank();
    rule_if!(rank > 2 && *front == AxisOp::Move(rank - 1, 1));
    rule_if_some!(reader = next(model, node).filter(|reader| is_f32(reader)));
    let mut op = reader.op.clone();
    match op.downcast_mut::<MaxPool>() {
        Some(pool) if pool.pool_spec.data_format == DataFormat::NCHW => pool.pool_spec.data_format = DataFormat::NHWC,
        _ if reader.op_is::<ElementWiseOp>() || reader.op_is::<TypedBinOp>() => {
            rule_if!(reader.outputs[0].fact.shape == node.outputs[0].fact.shape);
        }
        _ => return Ok(None),
    }
    let (mut patch, mut inputs) = (TypedModelPatch::default(), tvec!());
    for &input in &reader.inputs {
        let source = model.node(input.node);
        inputs.push(if source.op == node.op {
            patch.tap_model(model, source.inputs[0])?
        } else {
            rule_if!(fact(model, input).konst.is_some());
            let constant = patch.tap_model(model, input)?;
            wire(&mut patch, &source.name, front.recip(), &[constant])?
        });
    }
    let y = wire(&mut patch, &reader.name, op, &inputs)?;
    let y = wire(&mut patch, &node.name, front.clone(), &[y])?;
    patch.shunt_outside(model, reader.id.into(), y)?;
    Ok(Some(patch))
}
