//! The types and shapes of a graph's inputs. Other declared shapes are ignored: they are often stale.

use crate::onnx::proto::ValueInfo;
use crate::onnx::tensor::datum_type;
use tract_core::internal::*;
use tract_onnx::dim_expr::parse_onnx_dim;
use tract_onnx::pb::tensor_shape_proto::dimension::Value;

/// A dimension with no name that tract can parse gets a symbol of its own.
pub fn facts(inputs: &[&ValueInfo], symbols: &SymbolScope) -> TractResult<Vec<(String, TypedFact)>> {
    let (mut facts, mut length) = (Vec::new(), None);
    for (input, value) in inputs.iter().enumerate() {
        let name = &value.name;
        let tensor = value.tensor_type().with_context(|| format!("input {name:?} is not a tensor"))?;
        let shape = tensor.shape.with_context(|| format!("input {name:?} declares no shape, not even a rank"))?;
        let mut dims = TVec::new();
        for (axis, mut dim) in shape.dim.into_iter().enumerate() {
            // Decoders are exported with a mask of `past + 1`, and then given prompts of any length.
            match (&mut dim.value, &length) {
                (Some(Value::DimParam(name)), _) if (input, axis) == (0, 1) => length = Some(name.clone()),
                (Some(Value::DimParam(name)), Some(length))
                    if axis == 1 && name.ends_with(" + 1") && *name != format!("{length} + 1") =>
                {
                    name.replace_range(name.len() - 1.., length);
                }
                _ => {}
            }
            let known = match dim.value {
                Some(Value::DimValue(size @ 0..)) => Some(size.to_dim()),
                Some(Value::DimParam(name)) => parse_onnx_dim(symbols, &name).ok(),
                _ => None,
            };
            dims.push(known.unwrap_or_else(|| symbols.sym(&format!("input{input}_axis{axis}")).into()));
        }
        facts.push((name.clone(), datum_type(tensor.elem_type).with_context(|| format!("input {name:?}"))?.fact(dims)));
    }
    Ok(facts)
}
