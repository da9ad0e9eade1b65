//! `x * cos + concat(-x₂, x₁) * sin`, where `x₁` and `x₂` are the halves of the last axis.

use super::pattern::{fact, is_f32, is_unary, operands, replace, trace};
use crate::ops::{Rotary, View};
use tract_core::internal::*;
use tract_core::ops::array::{Slice, TypedConcat};
use tract_core::ops::math::{Add, Mul, Neg};
use tract_quant_kernels::Kernel;

pub fn detect(kernel: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if!(is_f32(node));
    let found = operands::<Add>(node).find_map(|(straight, crossed)| {
        let (x, sin) = operands::<Mul>(model.node(crossed.node))
            .find_map(|(turned, sin)| Some((unturned(model, turned)?, sin)))?;
        operands::<Mul>(model.node(straight.node)).find(|pair| pair.0 == x).map(|(_, cos)| [x, cos, sin])
    });
    rule_if_some!(inputs = found);
    let shape = &node.outputs[0].fact.shape;
    rule_if!(
        inputs
            .iter()
            .all(|&input| fact(model, input).rank() == shape.rank() && fact(model, input).shape.last() == shape.last())
    );
    let traced = inputs.map(|input| trace(model, input, View::rows(shape), None));
    let inputs = traced.each_ref().map(|traced| traced.0);
    replace(model, node, node, Rotary { kernel, views: traced.map(|traced| traced.1), shape: shape.to_tvec() }, &inputs)
}

/// The `x` of `concat(-x₂, x₁)`.
fn unturned(model: &TypedModel, turned: OutletId) -> Option<OutletId> {
    let (concat, shape) = (model.node(turned.node), &fact(model, turned).shape);
    let (axis, depth) = (concat.op_as::<TypedConcat>()?.axis, shape.last()?.to_usize().ok()?);
    let [negated, first] = concat.inputs[..] else { return None };
    let half = |outlet: OutletId, start: usize| {
        let (node, wanted) =
            (model.node(outlet.node), Slice { axis, start: start.into(), end: (start + depth / 2).into() });
        (node.op_as::<Slice>() == Some(&wanted)).then(|| node.inputs[0])
    };
    let negated = Some(model.node(negated.node)).filter(|node| is_unary::<Neg>(node))?;
    let x = half(first, 0)?;
    (axis + 1 == shape.rank() && half(negated.inputs[0], depth / 2)? == x && fact(model, x).shape == *shape)
        .then_some(x)
}
