//! Adding or multiplying float tensors with this crate's op, where their last axes match or one is a lone value.

use super::pattern::{fact, is_f32, replace};
use crate::ops::Combine;
use tract_core::internal::*;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::math::{Add, Mul};
use tract_quant_kernels::Kernel;

pub fn detect(kernel: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(TypedBinOp(op, _) = node.op_as::<TypedBinOp>().filter(|op| op.0.is::<Add>() || op.0.is::<Mul>()));
    let [a, b] = [0, 1].map(|input| fact(model, node.inputs[input]));
    let lone =
        |fact: &TypedFact| fact.shape.iter().all(|len| len.is_one()) && !node.outputs[0].fact.shape.is_concrete();
    rule_if!(is_f32(node) && [a.datum_type, b.datum_type] == [DatumType::F32; 2]);
    rule_if!(a.shape.last() == b.shape.last() || lone(a) || lone(b));
    replace(model, node, node, Combine { kernel, multiply: op.is::<Mul>() }, &node.inputs)
}
