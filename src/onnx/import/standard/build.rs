//! Short ways to write an op in terms of others.

use crate::onnx::import::wiring::{Wiring, unsupported};
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::tensor::datum_type;
use crate::ops::standard::{Function, Standard};
use tract_core::internal::*;
use tract_core::ops::element_wise::ElementWiseOp;

pub type Outputs = TractResult<TVec<OutletId>>;

pub fn kind(w: &Wiring, x: OutletId) -> DatumType {
    w.fact(x).datum_type
}

pub fn shape(w: &Wiring, x: OutletId) -> TVec<TDim> {
    w.fact(x).shape.to_tvec()
}

/// The shape of an input that must have `N` dimensions.
pub fn fixed_rank<const N: usize>(w: &Wiring, x: OutletId) -> TractResult<[TDim; N]> {
    let shape = shape(w, x).into_vec();
    shape.try_into().map_err(|shape| format_err!("it needs an input of {N} dimensions, not one of {shape:?}"))
}

/// An input as plain numbers, even if it was computed from shapes.
pub fn numbers(w: &mut Wiring, index: usize) -> TractResult<OutletId> {
    w.runtime(w.input(index)?)
}

/// Those of the inputs that are there, as plain numbers.
pub fn all_numbers(w: &mut Wiring) -> Outputs {
    let present: Vec<usize> = (0..w.inputs.len()).filter(|&index| w.optional(index).is_some()).collect();
    present.into_iter().map(|index| numbers(w, index)).collect()
}

/// The `count` lengths that an input lists, with fresh symbols for those that only the run knows.
pub fn lengths(w: &Wiring, index: usize, count: usize) -> TractResult<TVec<TDim>> {
    let lengths = w.counts(w.input(index)?)?;
    ensure!(lengths.len() == count, "its input {index} has {} values, where it needs {count}", lengths.len());
    Ok(lengths.into_iter().map(|len| len.unwrap_or_else(|| w.fresh())).collect())
}

/// An attribute that counts something, and is at least `least`.
pub fn count(node: &Node, name: &str, default: i64, least: i64) -> TractResult<usize> {
    let value = node.int(name, default);
    ensure!((least..=i32::MAX.into()).contains(&value), "its {name} must be {least} or more, and is {value}");
    Ok(value as usize)
}

pub fn flag(node: &Node, name: &str) -> bool {
    node.int(name, 0) != 0
}

/// The element type that an attribute names.
pub fn type_or(node: &Node, name: &str, default: DatumType) -> TractResult<DatumType> {
    match node.int(name, 0) {
        0 => Ok(default),
        code => datum_type(code.try_into()?).or_else(|_| unsupported(format!("{} with {name} = {code}", node.op_type))),
    }
}

pub fn scalar(w: &mut Wiring, kind: DatumType, value: f64) -> TractResult<OutletId> {
    w.constant(tensor0(value).cast_to_dt(kind)?.into_owned())
}

pub fn dims(w: &mut Wiring, dims: &[TDim]) -> TractResult<OutletId> {
    w.constant(tensor1(dims))
}

pub fn dim(w: &mut Wiring, dim: impl Into<TDim>) -> TractResult<OutletId> {
    w.constant(tensor0(dim.into()))
}

/// An ONNX op with no attributes.
pub fn apply(w: &mut Wiring, op: &str, inputs: &[OutletId]) -> TractResult<OutletId> {
    w.onnx(op, inputs, vec![])
}

/// A binary op whose second operand is a number.
pub fn with(w: &mut Wiring, op: &str, x: OutletId, value: impl Into<f64>) -> TractResult<OutletId> {
    let value = scalar(w, kind(w, x), value.into())?;
    apply(w, op, &[x, value])
}

pub fn reshape(w: &mut Wiring, x: OutletId, to: &[TDim]) -> TractResult<OutletId> {
    let to = dims(w, to)?;
    w.onnx("Reshape", &[x, to], vec![Attribute::int("allowzero", 1)])
}

pub fn flatten(w: &mut Wiring, x: OutletId) -> TractResult<OutletId> {
    reshape(w, x, &[w.fact(x).shape.volume()])
}

/// Turns a vector into a tensor of `rank` dimensions that has its values along `axis`.
pub fn along(w: &mut Wiring, vector: OutletId, axis: usize, rank: usize) -> TractResult<OutletId> {
    ensure!(axis < rank, "its input has too few dimensions");
    let mut to = tvec![1.to_dim(); rank];
    to[axis] = w.fact(vector).shape.volume();
    reshape(w, vector, &to)
}

pub fn filled(w: &mut Wiring, kind: DatumType, value: f64, shape: &[TDim]) -> TractResult<OutletId> {
    let inputs = [scalar(w, kind, value)?, dims(w, shape)?];
    apply(w, "Expand", &inputs)
}

pub fn slice(w: &mut Wiring, x: OutletId, axis: usize, start: TDim, end: TDim) -> TractResult<OutletId> {
    let inputs = [x, dims(w, &[start])?, dims(w, &[end])?, dims(w, &[axis.into()])?];
    apply(w, "Slice", &inputs)
}

/// The integers from 0 up to a scalar.
pub fn iota(w: &mut Wiring, end: OutletId) -> TractResult<OutletId> {
    let end = if kind(w, end).is_tdim() { end } else { w.cast(end, DatumType::I64)? };
    let inputs = [dim(w, 0)?, reshape(w, end, &[])?, dim(w, 1)?];
    let y = apply(w, "Range", &inputs)?;
    w.cast(y, DatumType::I64)
}

/// Each position along an axis of this length, in a tensor of `rank` dimensions.
pub fn positions(w: &mut Wiring, len: TDim, axis: usize, rank: usize) -> TractResult<OutletId> {
    let len = dim(w, len)?;
    let positions = iota(w, len)?;
    along(w, positions, axis, rank)
}

/// Runs `body` on `f32` in place of a narrower float, whose sums would overflow or stall.
pub fn in_f32(
    w: &mut Wiring,
    x: OutletId,
    body: impl FnOnce(&mut Wiring, OutletId) -> TractResult<OutletId>,
) -> TractResult<OutletId> {
    let own = kind(w, x);
    if !own.is_float() || own.size_of() >= 4 {
        return body(w, x);
    }
    let wide = w.cast(x, DatumType::F32)?;
    let y = body(w, wide)?;
    w.cast(y, own)
}

/// Hands the node to tract's importer, which takes a trailing empty name for an input, and lengths for numbers.
pub fn by_tract(w: &mut Wiring) -> Outputs {
    let mut node = w.node.clone();
    for names in [&mut node.input, &mut node.output] {
        while names.pop_if(|name| name.is_empty()).is_some() {}
    }
    let inputs = all_numbers(w)?.into_iter().map(Some).collect();
    let (first, outputs) = (w.model.nodes().len(), w.nested(&node, w.opset, inputs, |w| w.stock())?);
    // tract would find out only in the run that a function lacks a type.
    for wired in w.model.nodes()[first..].iter().filter(|wired| wired.op_is::<ElementWiseOp>()) {
        let kind = kind(w, wired.inputs[0]);
        if wired.op.eval_out_of_plan(tvec!(Tensor::zero_dt(kind, &[1])?.into())).is_err() {
            return unsupported(format!("{} on {kind:?}", node.op_type));
        }
    }
    Ok(outputs)
}

/// The same, in `f32` where the inputs are narrower floats.
pub fn by_tract_in_f32(w: &mut Wiring) -> Outputs {
    let (x, own) = (w.input(0)?, kind(w, w.input(0)?));
    let y = in_f32(w, x, |w, x| {
        for index in 0..w.inputs.len() {
            if let Some(input) = w.optional(index).filter(|&input| kind(w, input) == own) {
                w.inputs[index] = Some(if index == 0 { x } else { w.cast(input, kind(w, x))? });
            }
        }
        Ok(by_tract(w)?[0])
    })?;
    Ok(tvec!(y))
}

/// Wires a function, given the type and the shape of each output. A symbol that is new there is found by the run.
pub fn function(
    w: &mut Wiring,
    function: Function,
    inputs: &[OutletId],
    outputs: Vec<(DatumType, TVec<TDim>)>,
) -> Outputs {
    let known = mentioned(w);
    let mut symbols = outputs.iter().flat_map(|(_, shape)| shape).flat_map(TDim::symbols);
    let finds_lengths = symbols.any(|symbol| !known.contains(&symbol) && !w.sizes.is_given(&(&symbol).into()));
    let op = Standard { function, outputs, finds_lengths };
    let value = |&input: &OutletId| w.fact(input).konst.clone().map(IntoTValue::into_tvalue);
    if let Some(values) = inputs.iter().map(value).collect::<Option<_>>().filter(|_| finds_lengths) {
        return op.run(values)?.into_iter().map(|value| w.constant(value.into_tensor())).collect();
    }
    all_outputs(w, op, inputs)
}

pub fn all_outputs(w: &mut Wiring, op: impl Into<Box<dyn TypedOp>>, inputs: &[OutletId]) -> Outputs {
    let id = w.op(op, inputs)?.node;
    Ok((0..w.model.node(id).outputs.len()).map(|slot| OutletId::new(id, slot)).collect())
}

/// The symbols that are in the node's graph so far.
fn mentioned(w: &Wiring) -> Vec<Symbol> {
    let facts = w.model.nodes().iter().flat_map(|node| &node.outputs).map(|output| &output.fact);
    let values = |fact: &'_ TypedFact| -> Vec<TDim> {
        let dims = fact.konst.as_ref().and_then(|value| value.to_plain_array_view::<TDim>().ok());
        dims.iter().flatten().chain(fact.shape.iter()).cloned().collect()
    };
    facts.flat_map(values).flat_map(|dim| dim.symbols()).collect()
}

/// The same for one output, of the first input's type.
pub fn function_of_shape(w: &mut Wiring, op: Function, inputs: &[OutletId], shape: TVec<TDim>) -> Outputs {
    function(w, op, inputs, vec![(kind(w, inputs[0]), shape)])
}

/// A function of all the node's inputs, whose output is like the first of them.
pub fn in_place(w: &mut Wiring, op: Function) -> Outputs {
    let inputs = all_numbers(w)?;
    function_of_shape(w, op, &inputs, shape(w, inputs[0]))
}

/// Those of an op's outputs that the node names.
pub fn wanted(w: &Wiring, outputs: impl IntoIterator<Item = OutletId>) -> Outputs {
    Ok(outputs.into_iter().enumerate().filter(|(index, _)| w.wants(*index)).map(|(_, y)| y).collect())
}
