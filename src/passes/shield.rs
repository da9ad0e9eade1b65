//! Keeping tract's declutter away from the ops that it fails on, or would make inexact.

use super::pattern::{fact, is_unary};
use super::wire::wire;
use crate::ops::{CheckedGather, Late};
use tract_core::internal::*;
use tract_core::ops::Downsample;
use tract_core::ops::array::{Gather, Slice};
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::cast::Cast;
use tract_core::ops::math::{Ceil, Div, Floor, Mul, Square, mul};

/// tract casts every constant factor of a `Mul` to a number, even one such as the sequence length.
pub fn shield_symbolic_factors(model: &mut TypedModel) -> TractResult<()> {
    for id in 0..model.nodes().len() {
        let node = model.node(id);
        if !node.op_as::<TypedBinOp>().is_some_and(|op| op.0.is::<Mul>()) || node.outputs[0].fact.konst.is_some() {
            continue;
        }
        for (slot, input) in node.inputs.clone().into_iter().enumerate() {
            let fact = model.outlet_fact(input)?;
            if fact.datum_type.is_tdim() && fact.uniform.as_ref().is_some_and(|value| value.cast_to::<i64>().is_err()) {
                let name = format!("{}.factor", model.node(id).name);
                let hidden = wire(model, &name, Opaque, &[input])?;
                model.add_edge(hidden, InletId::new(id, slot))?;
            }
        }
    }
    Ok(())
}

/// tract divides by multiplying with the reciprocal, so that 21 / 7 exceeds 3. That must not be rounded to a whole number.
pub fn shield_rounded_quotients(model: &mut TypedModel) {
    for id in 0..model.nodes().len() {
        let node = model.node(id);
        let divides = node.op_as::<TypedBinOp>().is_some_and(|op| op.0.is::<Div>());
        if divides && node.outputs[0].fact.datum_type.is_float() && is_rounded(model, node, 3) {
            model.node_mut(id).op = Box::new(Late(node.op.clone()));
        }
    }
}

/// Whether its result is made a whole number, after at most this many other steps.
fn is_rounded(model: &TypedModel, node: &TypedNode, steps: usize) -> bool {
    node.outputs[0].successors.iter().map(|inlet| model.node(inlet.node)).any(|reader| {
        let passes = reader.op_is::<TypedBinOp>() || reader.op_is::<AxisOp>() || reader.op_is::<Cast>();
        let rounds = reader.op_as::<Cast>().is_some_and(|cast| cast.to.is_integer() && cast.to.size_of() >= 4);
        rounds
            || is_unary::<Floor>(reader)
            || is_unary::<Ceil>(reader)
            || (passes && steps > 0 && is_rounded(model, reader, steps - 1))
    })
}

/// tract moves a stride in front of the slice that it follows, and fails if that has a symbolic start.
pub fn shield_strides(model: &mut TypedModel) {
    for id in (0..model.nodes().len()).filter(|&id| model.node(id).op_is::<Downsample>()).collect::<Vec<_>>() {
        let before = |node: &&TypedNode| Some(model.node(node.inputs.first()?.node));
        let mut near = std::iter::successors(Some(model.node(id)), before).take(8);
        if near.any(|node| node.op_as::<Slice>().is_some_and(|slice| slice.start.as_i64().is_none())) {
            model.node_mut(id).op = Box::new(Late(model.node(id).op.clone()));
        }
    }
}

/// Mends what tract's optimizer has left, in a graph that is about to run.
pub fn mend_optimized(model: &mut TypedModel) -> TractResult<()> {
    for id in 0..model.nodes().len() {
        let node = model.node(id);
        if let Some(gather) = node.op_as::<Gather>().filter(|_| fact(model, node.inputs[0]).is_plain()) {
            model.node_mut(id).op = Box::new(CheckedGather(gather.clone()));
        }
    }
    undo_integer_squares(model)
}

/// tract turns the product of a tensor with itself into a square, which it then cannot compute on integers.
pub fn undo_integer_squares(model: &mut TypedModel) -> TractResult<()> {
    for id in 0..model.nodes().len() {
        let node = model.node(id);
        if is_unary::<Square>(node) && node.outputs[0].fact.datum_type.is_integer() {
            model.add_edge(node.inputs[0], InletId::new(id, 1))?;
            model.node_mut(id).op = Box::new(Late(mul().into()));
        }
    }
    Ok(())
}

/// Passes its input on, and tells the optimizer nothing about its value.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Opaque;

impl Op for Opaque {
    fn name(&self) -> StaticName {
        "Opaque".into()
    }

    op_as_typed_op!();
}

impl EvalOp for Opaque {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let dims = inputs[0].to_plain_array_view::<TDim>()?.map(|dim| dim.eval(ctx.symbols));
        Ok(tvec!(dims.into_tvalue()))
    }
}

impl TypedOp for Opaque {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(inputs[0].datum_type.fact(inputs[0].shape.clone())))
    }
}
