//! Any [`Standard`] op as one NNEF primitive, whose function is written in JSON.

use crate::ops::standard::Standard;
use tract_nnef::internal::*;

const PRIMITIVE: &str = "tract_quant_standard";

pub fn register(registry: &mut Registry) {
    let parameters = [
        TypeName::Scalar.tensor().array().named("inputs"),
        TypeName::String.named("function"),
        TypeName::String.array().named("types"),
        TypeName::Integer.array().array().named("shapes"),
        TypeName::Logical.named("finds_lengths"),
    ];
    registry.register_primitive(PRIMITIVE, &parameters, &[("outputs", TypeName::Scalar.tensor().array())], read);
    #[cfg(feature = "quantize")]
    registry.register_dumper(write);
}

/// NNEF's strings have no escapes, so the JSON's quotes are written as backticks. It has no text but its own keys.
fn read(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let function = serde_json::from_str(&call.named_arg_as::<String>(builder, "function")?.replace('`', "\""))?;
    let inputs: TVec<OutletId> = call.named_arg_as(builder, "inputs")?;
    let types: TVec<String> = call.named_arg_as(builder, "types")?;
    let shapes: TVec<TVec<TDim>> = call.named_arg_as(builder, "shapes")?;
    let outputs =
        types.iter().zip(shapes).map(|(kind, shape)| Ok((kind.parse()?, shape))).collect::<TractResult<_>>()?;
    let finds_lengths = call.named_arg_as(builder, "finds_lengths")?;
    builder.wire(Standard { function, outputs, finds_lengths }, &inputs)
}

#[cfg(feature = "quantize")]
fn write(ast: &mut IntoAst, node: &TypedNode, op: &Standard) -> TractResult<Option<Arc<RValue>>> {
    use tract_nnef::ser::{array, tdims};
    let inputs: Vec<RValue> = node.inputs.iter().map(|input| (*ast.mapping[input]).clone()).collect();
    let types: Vec<RValue> = op.outputs.iter().map(|(kind, _)| string(format!("{kind:?}"))).collect();
    let shapes: Vec<RValue> = op.outputs.iter().map(|(_, shape)| tdims(shape)).collect();
    let arguments = [
        ("function", string(serde_json::to_string(&op.function)?.replace('"', "`"))),
        ("types", array(types)),
        ("shapes", array(shapes)),
        ("finds_lengths", logical(op.finds_lengths)),
    ];
    Ok(Some(invocation(PRIMITIVE, &[array(inputs).into()], &arguments)))
}
