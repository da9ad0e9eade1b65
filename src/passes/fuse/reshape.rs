//! Moving a reshape of a product's rows to before the product, out of its epilogue's way.
//!
//! Exports that use Gemm flatten the rows before it and restore them after.

use super::pattern::next;
use crate::ops::Linear;
use crate::passes::wire;
use tract_core::internal::*;
use tract_quant_kernels::Kernel;

pub fn hoist(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(
        op = node
            .op_as::<Linear>()
            .filter(|op| op.geometry.is_none() && op.branches.len() == 1 && node.inputs.len() == 1)
    );
    rule_if_some!(reader = next(model, node));
    rule_if_some!(reshape @ AxisOp::Reshape(at, from, _) = reader.op_as::<AxisOp>());
    rule_if!(at + from.len() < node.outputs[0].fact.rank());
    let (mut patch, before) = (TypedModelPatch::default(), model.node(node.inputs[0].node));
    let x = if before.op_as::<AxisOp>() == Some(&reshape.recip()) {
        patch.tap_model(model, before.inputs[0])?
    } else {
        let x = patch.tap_model(model, node.inputs[0])?;
        wire(&mut patch, &reader.name, reshape.clone(), &[x])?
    };
    let y = wire(&mut patch, &node.name, op.clone(), &[x])?;
    patch.shunt_outside(model, reader.id.into(), y)?;
    Ok(Some(patch))
}
