//! The types and shapes of a graph's inputs. Other declared shapes are ignored: they are often stale.

#![allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]

use crate::onnx::proto::ValueInfo;
use crate::onnx::tensor::datum_type;
use crate::ops::conditions::bind;
use tract_core::internal::*;
use tract_onnx::dim_expr::parse_onnx_dim;
use tract_onnx::pb::tensor_shape_proto::dimension::Value;

pub type Facts = Vec<(String, TypedFact)>;

/// What exporters write for a dimension that has no name.
const NO_NAME: [&str; 4] = ["None", "none", "null", "unknown"];

fn own_symbol(symbols: &SymbolScope, input: usize, axis: usize) -> TDim {
    symbols.new_with_prefix(&format!("input{input}_axis{axis}")).into()
}

/// A dimension gets a symbol of its own unless its name is a symbol, or an expression that a run can solve.
pub fn facts(inputs: &[ValueInfo], symbols: &SymbolScope) -> TractResult<Facts> {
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
                Some(Value::DimParam(name)) if !NO_NAME.contains(&&*name) => {
                    parse_onnx_dim(symbols, &name).ok().filter(|dim| !matches!(dim, TDim::Val(..0)))
                }
                _ => None,
            };
            dims.push(known.unwrap_or_else(|| own_symbol(symbols, input, axis)));
        }
        facts.push((name.clone(), datum_type(tensor.elem_type).with_context(|| format!("input {name:?}"))?.fact(dims)));
    }
    let typical = given(&facts).iter().fold(SymbolValues::default(), |all, symbol| all.with(symbol, 64));
    let dims = facts.iter().flat_map(|(_, fact)| fact.shape.iter());
    let solved = bind(dims.map(|dim| (dim, dim.maybe_eval_to_i64(&typical).unwrap_or(0) as usize)));
    replace(&mut facts, |input, axis, dim| {
        dim.maybe_eval_to_i64(&solved).is_none().then(|| own_symbol(symbols, input, axis))
    });
    Ok(facts)
}

/// The symbols in them.
pub fn given(facts: &Facts) -> Vec<Symbol> {
    let mut symbols: Vec<Symbol> =
        facts.iter().flat_map(|(_, fact)| fact.shape.iter()).flat_map(TDim::symbols).collect();
    symbols.sort_unstable();
    symbols.dedup();
    symbols
}

pub fn replace(facts: &mut Facts, mut other: impl FnMut(usize, usize, &TDim) -> Option<TDim>) {
    for (input, (_, fact)) in facts.iter_mut().enumerate() {
        for axis in 0..fact.rank() {
            other(input, axis, &fact.shape[axis]).into_iter().for_each(|dim| fact.shape.set(axis, dim));
        }
    }
}

/// Checks what the file fixes of the inputs.
pub fn check(facts: &Facts, inputs: &[TValue]) -> TractResult<()> {
    ensure!(facts.len() == inputs.len(), "the model takes {} inputs, and is given {}", facts.len(), inputs.len());
    for ((name, fact), x) in facts.iter().zip(inputs) {
        let mut sizes = fact.shape.iter().zip(x.shape());
        let fits =
            fact.rank() == x.rank() && sizes.all(|(dim, &size)| dim.as_i64().is_none_or(|len| len == size as i64));
        ensure!(fits, "input {name:?} has shape {:?}, but the model expects [{:?}]", x.shape(), fact.shape);
    }
    Ok(())
}

/// Where one name stands for different sizes in these inputs, each size gets a symbol. Returns the symbols' values.
pub fn split_names(facts: &mut Facts, inputs: &[TValue], symbols: &SymbolScope) -> SymbolValues {
    let values = |facts: &Facts| {
        bind(facts.iter().zip(inputs).flat_map(|((_, fact), x)| fact.shape.iter().zip(x.shape().iter().copied())))
    };
    let (first, mut others) = (values(facts), HashMap::new());
    replace(facts, |input, axis, dim| {
        let size = inputs[input].shape()[axis];
        (dim.maybe_eval_to_i64(&first) != Some(size as i64))
            .then(|| others.entry((dim.clone(), size)).or_insert_with(|| own_symbol(symbols, input, axis)).clone())
    });
    values(facts)
}
