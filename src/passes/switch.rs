//! Graphs that are two in one, such as a decoder with and without a cache: an input picks a branch,
//! and that gives the outputs.

use super::grow::{Growing, Value};
use crate::ops::If;
use crate::ops::conditions::Conditions;
use tract_core::internal::*;

/// The position of the input that picks the branch, and the node that it controls.
pub fn switch(model: &TypedModel) -> Option<(usize, &TypedNode)> {
    let node = model.node(model.outputs.first()?.node);
    let last = node.op_is::<If>() && node.outputs.iter().all(|output| output.successors.is_empty());
    Some((model.inputs.iter().position(|input| last && *input == node.inputs[0])?, node))
}

/// The graph with that branch alone, if it has a [`switch`]. Its inputs stay as they are.
pub fn take_branch(model: &TypedModel, taken: bool) -> TractResult<Option<TypedModel>> {
    rule_if_some!((_, node) = switch(model));
    let body = node.op_as::<If>().context("a switch is an If")?.bodies[usize::from(taken)].model();
    let mut known = body.inputs.iter().copied().zip(node.inputs[1..].iter().copied()).collect();
    let mut target = Growing::from(model.clone());
    Conditions::of(body).add_to(&mut target.model);
    let output = |&output: &OutletId| match output.node == node.id {
        true => target.graft(body, body.outputs[output.slot], &mut known),
        false => Ok(Value::Wire(output)),
    };
    let outputs = model.outputs.iter().map(output).collect::<TractResult<_>>()?;
    target.finish(outputs).map(Some)
}
