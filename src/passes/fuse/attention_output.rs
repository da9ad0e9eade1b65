//! Having attention write its output in the order that the next node would move it into.

use super::pattern::{next, replace};
use crate::ops::Attention;
use tract_core::internal::*;
use tract_quant_kernels::Kernel;

pub fn absorb(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(op = node.op_as::<Attention>());
    rule_if_some!(reader = next(model, node));
    let depth = op.shape.len() - 1;
    let query_axis = match reader.op_as::<AxisOp>() {
        Some(AxisOp::Reshape(at, from, to)) if at + from.len() <= op.query_axis => {
            op.query_axis + to.len() - from.len()
        }
        Some(AxisOp::Reshape(at, from, _)) if *at > op.query_axis && at + from.len() <= depth => op.query_axis,
        Some(change @ AxisOp::Move(..)) => {
            let others = (0..=depth).filter(|&axis| axis != op.query_axis).map(|axis| change.transform_axis(axis));
            rule_if!(others.is_sorted() && change.transform_axis(depth) == Some(depth));
            change.transform_axis(op.query_axis).context("a move keeps every axis")?
        }
        _ => return Ok(None),
    };
    let shape = reader.outputs[0].fact.shape.to_tvec();
    replace(model, node, reader, Attention { shape, query_axis, ..op.clone() }, &node.inputs)
}
