//! Taking the node after a product into the product's store: factors, bias, activation, gate or residual.

use super::pattern::{fact, is_f32, is_unary, next, other, replace, scalar, vector};
use crate::ops::{Branch, Filter, Linear};
use tract_core::internal::*;
use tract_core::ops::element_wise::ElementWiseOp;
use tract_core::ops::math::{Add, Max, Min, Mul};
use tract_core::ops::nn::{GeluApproximate, GeluExact, HardSwish, Silu};
use tract_quant_kernels::{Activation, Kernel};

const RELU: Activation = Activation::Clamp(0.0, f32::INFINITY);

pub fn absorb(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if!(node.op_is::<Linear>() || node.op_is::<Filter>());
    rule_if_some!(reader = next(model, node).filter(|reader| is_f32(node) && is_f32(reader)));
    let (y, mut inputs) = (node.id.into(), node.inputs.clone());
    if let Some(mut op) = node.op_as::<Filter>().cloned() {
        rule_if_some!(depthwise = op.depthwise.as_mut());
        rule_if_some!(activation = then(model, depthwise.activation, reader, y));
        depthwise.activation = activation;
        return replace(model, node, reader, op, &inputs);
    }
    rule_if_some!(mut op = node.op_as::<Linear>().cloned());
    let branch = &mut op.branches[0];
    rule_if!(!branch.rectify);
    let (bare, term) = (branch.gate.is_none() && !branch.residual, other::<Add>(model, reader, y));
    let linear = bare && branch.main.activation == Activation::Identity;
    if let Some(bias) = term.filter(|_| linear).and_then(|term| vector(model, term, branch.main.weight.rows())) {
        branch.main.add_bias(bias.into_iter());
    } else if let Some(factors) = other::<Mul>(model, reader, y)
        .filter(|_| linear)
        .and_then(|factor| vector(model, factor, branch.main.weight.rows()))
    {
        branch.main.multiply(factors);
    } else if let Some(activation) = then(model, branch.main.activation, reader, y).filter(|_| bare) {
        branch.main.activation = activation;
    } else if then(model, Activation::Identity, reader, y) == Some(RELU) {
        branch.rectify = true;
    } else if let Some(term) = term.filter(|&term| !branch.residual && fact(model, term).shape == fact(model, y).shape)
    {
        branch.residual = true;
        inputs.push(term);
    } else {
        rule_if_some!(
            gate = other::<Mul>(model, reader, y).filter(|_| bare).and_then(|factor| twin(model, node, factor))
        );
        branch.gate = Some(gate.main.clone());
    }
    replace(model, node, reader, op, &inputs)
}

/// The one activation that is `first` and then `reader`, which reads `y`.
fn then(model: &TypedModel, first: Activation, reader: &TypedNode, y: OutletId) -> Option<Activation> {
    let bound = |operand: Option<OutletId>| scalar(model, operand?).filter(|bound| !bound.is_nan());
    let (floor, ceiling) = (bound(other::<Max>(model, reader, y)), bound(other::<Min>(model, reader, y)));
    let tanh_form = |op: &ElementWiseOp| op.0.downcast_ref::<GeluApproximate>().is_some_and(|gelu| !gelu.fast_impl);
    Some(match (first, floor, ceiling) {
        (Activation::Identity, Some(low), _) => Activation::Clamp(low, f32::INFINITY),
        (Activation::Identity, _, Some(high)) => Activation::Clamp(f32::NEG_INFINITY, high),
        (Activation::Clamp(low, high), Some(floor), _) if floor <= high => Activation::Clamp(low.max(floor), high),
        (Activation::Clamp(low, high), _, Some(ceiling)) => Activation::Clamp(low, high.min(ceiling)),
        (Activation::Identity, ..) if is_unary::<GeluExact>(reader) => Activation::Gelu,
        (Activation::Identity, ..) if is_unary::<Silu>(reader) => Activation::Silu,
        (Activation::Identity, ..) if is_unary::<HardSwish>(reader) => Activation::HardSwish,
        (Activation::Identity, ..) if reader.op_as::<ElementWiseOp>().is_some_and(tanh_form) => Activation::GeluTanh,
        _ => return None,
    })
}

/// The branch that gives `factor`, if it is a bare product like `node`'s, of the same input.
fn twin<'a>(model: &'a TypedModel, node: &TypedNode, factor: OutletId) -> Option<&'a Branch> {
    let twin = model.node(factor.node);
    let (op, own) = (twin.op_as::<Linear>()?, node.op_as::<Linear>()?);
    let [branch] = &op.branches[..] else { return None };
    let alike = twin.inputs == node.inputs && op.geometry == own.geometry && op.groups() == own.groups();
    let bare = branch.gate.is_none() && !branch.rectify && fact(model, factor).shape == node.outputs[0].fact.shape;
    (alike && bare && next(model, twin).is_some()).then_some(branch)
}
