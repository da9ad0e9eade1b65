//! Questions that the rules ask of a graph.

use crate::ops::{View, floats};
use tract_core::internal::*;
use tract_core::ops::binary::{BinMiniOp, TypedBinOp};
use tract_core::ops::element_wise::ElementWiseOp;
use tract_core::ops::math::Mul;

pub fn fact(model: &TypedModel, outlet: OutletId) -> &TypedFact {
    &model.node(outlet.node).outputs[outlet.slot].fact
}

pub fn is_f32(node: &TypedNode) -> bool {
    matches!(&node.outputs[..], [output] if output.fact.datum_type == DatumType::F32)
}

/// The nodes that read the node's first output, unless the model gives it out too.
pub fn readers<'a>(model: &'a TypedModel, node: &TypedNode) -> Option<TVec<&'a TypedNode>> {
    let readers = node.outputs.first()?.successors.iter().map(|inlet| model.node(inlet.node));
    (!model.outputs.contains(&node.id.into())).then(|| readers.collect())
}

/// The node's only reader.
pub fn next<'a>(model: &'a TypedModel, node: &TypedNode) -> Option<&'a TypedNode> {
    match readers(model, node)?[..] {
        [reader] => Some(reader),
        _ => None,
    }
}

pub fn is_unary<O: ElementWiseMiniOp>(node: &TypedNode) -> bool {
    node.op_as::<ElementWiseOp>().is_some_and(|op| op.0.is::<O>())
}

/// If the node is an `O`, its operands both ways round.
pub fn operands<O: BinMiniOp>(node: &TypedNode) -> impl Iterator<Item = (OutletId, OutletId)> + use<O> {
    let pair = node.op_as::<TypedBinOp>().filter(|op| op.0.is::<O>()).map(|_| (node.inputs[0], node.inputs[1]));
    pair.into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
}

/// If `node` is an `O` of `x` and something else that leaves its shape alone, the something else.
pub fn other<O: BinMiniOp>(model: &TypedModel, node: &TypedNode, x: OutletId) -> Option<OutletId> {
    let same = is_f32(node) && node.outputs[0].fact.shape == fact(model, x).shape;
    operands::<O>(node).find(|pair| same && pair.0 == x).map(|pair| pair.1)
}

/// The value of a constant with one element.
pub fn scalar(model: &TypedModel, outlet: OutletId) -> Option<f32> {
    match floats(fact(model, outlet).konst.as_ref()?).ok()? {
        [value] => Some(*value),
        _ => None,
    }
}

/// The `len` values of a constant that varies along its last axis at most.
pub fn vector(model: &TypedModel, outlet: OutletId, len: usize) -> Option<Vec<f32>> {
    let tensor = fact(model, outlet).konst.as_ref()?;
    match floats(tensor).ok()? {
        [value] => Some(vec![*value; len]),
        values => (values.len() == len && tensor.shape().last() == Some(&len)).then(|| values.to_vec()),
    }
}

/// If the node multiplies something by a constant, that something and the constant.
pub fn scaled(model: &TypedModel, node: &TypedNode) -> Option<(OutletId, f32)> {
    operands::<Mul>(node).find_map(|(x, factor)| Some((x, scalar(model, factor)?)))
}

/// Follows a view back through the nodes that only rearrange its tensor. Given `scale`, it also goes
/// through products with a constant, and gathers them there.
pub fn trace(
    model: &TypedModel,
    mut outlet: OutletId,
    mut view: View,
    mut scale: Option<&mut f32>,
) -> (OutletId, View) {
    loop {
        let node = model.node(outlet.node);
        if let Some((scale, (x, factor))) = scale.as_deref_mut().zip(scaled(model, node)) {
            (outlet, *scale) = (x, *scale * factor);
        } else if let Some(earlier) = view.before(model, node) {
            (outlet, view) = (node.inputs[0], earlier);
        } else {
            return (outlet, view);
        }
    }
}

/// A patch that puts `op`, named after `first`, in the place of all the nodes up to `last`.
pub fn replace(
    model: &TypedModel,
    first: &TypedNode,
    last: &TypedNode,
    op: impl Into<Box<dyn TypedOp>>,
    inputs: &[OutletId],
) -> TractResult<Option<TypedModelPatch>> {
    let mut patch = TypedModelPatch::default();
    let inputs = patch.taps(model, inputs)?;
    let y = patch.wire_node(&first.name, op, &inputs)?[0];
    patch.shunt_outside(model, last.id.into(), y)?;
    Ok(Some(patch))
}
