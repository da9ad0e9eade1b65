//! tract's norms over the last axis, with the scale and bias that follow them.

use super::pattern::{is_f32, next, other, replace, vector};
use crate::ops::Norm;
use tract_core::internal::*;
use tract_core::ops::math::{Add, Mul};
use tract_core::ops::nn::{LayerNorm, RmsNorm};
use tract_quant_kernels::Kernel;

pub fn detect(kernel: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    let layer = node.op_as::<LayerNorm>().map(|op| (true, op.axis, &op.eps));
    rule_if_some!((centred, axis, epsilon) = layer.or(node.op_as::<RmsNorm>().map(|op| (false, op.axis, &op.eps))));
    let shape = &node.outputs[0].fact.shape;
    rule_if!(is_f32(node) && node.inputs.len() == 1 && axis + 1 == shape.rank());
    rule_if_some!(width = shape[axis].to_usize().ok());
    let (scale, bias) = (vec![1.0; width].into(), vec![0.0; width].into());
    replace(model, node, node, Norm { kernel, centred, epsilon: epsilon.cast_to_scalar()?, scale, bias }, &node.inputs)
}

pub fn absorb(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(mut op = node.op_as::<Norm>().cloned());
    rule_if_some!(reader = next(model, node));
    let constant = |operand: Option<OutletId>| vector(model, operand?, op.scale.len());
    if let Some(factors) = constant(other::<Mul>(model, reader, node.id.into())) {
        let times = |values: &[f32]| values.iter().zip(&factors).map(|(value, factor)| value * factor).collect();
        (op.scale, op.bias) = (times(&op.scale), times(&op.bias));
    } else {
        rule_if_some!(terms = constant(other::<Add>(model, reader, node.id.into())));
        op.bias = op.bias.iter().zip(terms).map(|(bias, term)| bias + term).collect();
    }
    replace(model, node, reader, op, &node.inputs)
}
