//! Making one op of the products that read the same input, so that it is quantized once.

use crate::ops::Linear;
use tract_core::internal::*;
use tract_quant_kernels::Kernel;

pub fn siblings(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    // A residual could come from a sibling, and merging the two would make a cycle.
    rule_if_some!(op = node.op_as::<Linear>().filter(|_| node.inputs.len() == 1));
    let readers = model.outlet_successors(node.inputs[0]).iter().map(|inlet| model.node(inlet.node));
    let alike = |other: &&Linear| {
        let window = |op: &Linear| {
            op.geometry.clone().map(|spec| (spec.kernel_shape, spec.padding, spec.strides, spec.dilations))
        };
        window(other) == window(op) && other.groups() == op.groups() && other.channels() == op.channels()
    };
    let siblings: Vec<(&TypedNode, &Linear)> = readers
        .filter(|reader| reader.inputs.len() == 1)
        .filter_map(|reader| Some((reader, reader.op_as::<Linear>().filter(alike)?)))
        .collect();
    rule_if!(siblings.len() > 1);
    let merged =
        Linear { branches: siblings.iter().flat_map(|sibling| sibling.1.branches.clone()).collect(), ..op.clone() };
    let mut patch = TypedModelPatch::default();
    let x = patch.tap_model(model, node.inputs[0])?;
    let outputs =
        siblings.iter().flat_map(|(sibling, _)| (0..sibling.outputs.len()).map(|slot| OutletId::new(sibling.id, slot)));
    for (old, new) in outputs.zip(patch.wire_node(&node.name, merged, &[x])?) {
        patch.shunt_outside(model, old, new)?;
    }
    Ok(Some(patch))
}
