//! Taking a norm into the product that alone reads it, which then normalizes each row as it rounds it.

use super::pattern::next;
use crate::ops::{Linear, Norm};
use tract_core::internal::*;
use tract_quant_kernels::Kernel;

pub fn absorb(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(norm = node.op_as::<Norm>());
    rule_if_some!(reader = next(model, node).filter(|reader| reader.inputs[0].node == node.id));
    rule_if_some!(op = reader.op_as::<Linear>().filter(|op| op.geometry.is_none() && op.norm.is_none()));
    let (op, inputs) =
        (Linear { norm: Some(norm.clone()), ..op.clone() }, [&node.inputs[..], &reader.inputs[1..]].concat());
    TypedModelPatch::replace_single_op(model, reader, &inputs, op).map(Some)
}
