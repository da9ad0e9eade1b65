//! Doing element-wise work before a broadcast rather than after it, as on an attention mask.

use super::pattern::fact;
use crate::passes::wire;
use tract_core::internal::*;
use tract_core::ops::array::MultiBroadcastTo;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::cast::Cast;
use tract_core::ops::element_wise::ElementWiseOp;
use tract_core::ops::logic::Iff;
use tract_quant_kernels::Kernel;

pub fn sink(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if!(
        node.op_is::<TypedBinOp>() || node.op_is::<Cast>() || node.op_is::<ElementWiseOp>() || node.op_is::<Iff>()
    );
    let shape = &node.outputs[0].fact.shape;
    let source = |&input: &OutletId| {
        let before = model.node(input.node);
        let small = if before.op_is::<MultiBroadcastTo>() { before.inputs[0] } else { input };
        (fact(model, small).rank() == shape.rank() && (small != input || fact(model, input).shape.volume().is_one()))
            .then_some(small)
    };
    rule_if_some!(
        inputs = node.inputs.iter().map(source).collect::<Option<Vec<_>>>().filter(|inputs| *inputs != node.inputs)
    );
    let mut patch = TypedModelPatch::default();
    let inputs = patch.taps(model, &inputs)?;
    let small = wire(&mut patch, &node.name, node.op.clone(), &inputs)?;
    let y = wire(&mut patch, &format!("{}.broadcast", node.name), MultiBroadcastTo { shape: shape.clone() }, &[small])?;
    patch.shunt_outside(model, node.id.into(), y)?;
    Ok(Some(patch))
}
