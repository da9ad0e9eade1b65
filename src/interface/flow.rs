//! Following values through a graph, to see where they come from and what reads them.

use crate::passes::weights;
use std::collections::HashSet;
use tract_core::internal::*;
use tract_core::ops::binary::TypedBinOp;

/// Whether the node's op has one of these names. An op of this crate that stands in for one of tract's has its
/// name, and tract's optimized forms of an op count as that op.
pub fn is_any(node: &TypedNode, names: &[&str]) -> bool {
    let name = node.op.name();
    let plain =
        name.strip_prefix("Opt").map_or(&*name, |name| name.trim_end_matches("ByScalar").trim_end_matches("Unicast"));
    names.contains(&plain)
}

/// Whether the node only moves, repeats, picks from or converts the values of its first input.
pub fn rearranges(node: &TypedNode) -> bool {
    const NAMES: &[&str] =
        &["Cast", "Downsample", "Fit", "Identity", "IntoShape", "MultiBroadcastTo", "Slice", "StridedSlice", "Tile"];
    const DYNAMIC: &[&str] = &["DynamicExpand", "DynamicReshape", "DynamicSlice", "DynamicTile"];
    node.op_is::<AxisOp>() || is_any(node, NAMES) || is_any(node, DYNAMIC)
}

pub fn joins(node: &TypedNode) -> bool {
    is_any(node, &["Concat", "QuantConcat"])
}

/// Whether the node combines its inputs element by element.
pub fn is_elementwise(node: &TypedNode) -> bool {
    node.op_is::<TypedBinOp>() || is_any(node, &["Add", "Iff", "Mul", "QuantAdd", "QuantMul", "Sub"])
}

pub fn has_weight(node: &TypedNode) -> bool {
    weights(&*node.op).next().is_some()
}

pub fn constant(model: &TypedModel, outlet: OutletId) -> Option<&Arc<Tensor>> {
    model.outlet_fact(outlet).ok()?.konst.as_ref()
}

/// The value that `outlet` is a rearrangement of.
pub fn origin(model: &TypedModel, mut outlet: OutletId) -> OutletId {
    while rearranges(model.node(outlet.node)) {
        outlet = model.node(outlet.node).inputs[0];
    }
    outlet
}

/// The nodes that read `outlet`, each with the input at which it does, and so on past those that `passes` accepts.
pub fn readers<'a>(
    model: &'a TypedModel,
    outlet: OutletId,
    passes: &dyn Fn(&TypedNode, usize) -> bool,
) -> Vec<(&'a TypedNode, usize)> {
    let (mut found, mut seen, mut todo) = (vec![], HashSet::new(), vec![outlet]);
    while let Some(outlet) = todo.pop() {
        for inlet in model.outlet_successors(outlet) {
            let node = model.node(inlet.node);
            found.push((node, inlet.slot));
            if passes(node, inlet.slot) && seen.insert(node.id) {
                todo.extend((0..node.outputs.len()).map(|slot| OutletId::new(node.id, slot)));
            }
        }
    }
    found
}

/// The node that gives `outlet`, and the nodes before each one that `passes` accepts.
pub fn sources<'a>(model: &'a TypedModel, outlet: OutletId, passes: &dyn Fn(&TypedNode) -> bool) -> Vec<&'a TypedNode> {
    let (mut found, mut seen, mut todo) = (vec![], HashSet::from([outlet.node]), vec![outlet.node]);
    while let Some(node) = todo.pop().map(|id| model.node(id)) {
        found.push(node);
        if passes(node) {
            todo.extend(node.inputs.iter().map(|input| input.node).filter(|&id| seen.insert(id)));
        }
    }
    found
}
