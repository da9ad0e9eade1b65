//! Joining two float tensors with this crate's op, which uses every thread.

use super::pattern::{fact, is_f32, replace};
use crate::ops::Concat;
use tract_core::internal::*;
use tract_core::ops::array::TypedConcat;
use tract_quant_kernels::Kernel;

pub fn detect(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(&TypedConcat { axis } = node.op_as::<TypedConcat>());
    let floats = node.inputs.iter().all(|&input| fact(model, input).datum_type == DatumType::F32);
    rule_if!(is_f32(node) && floats && node.inputs.len() == 2);
    replace(model, node, node, Concat { axis }, &node.inputs)
}
