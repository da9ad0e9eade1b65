//! The ONNX ops that tract lacks, or refuses in forms that real exports have.

use super::dequantize::dequantize;
use super::products;
use super::wiring::{Wiring, axis};
use crate::onnx::constant::is_permutation;
use crate::onnx::tensor::{INT64, datum_type};
use crate::ops::{Late, Pad};
use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, PadMode, Slice};
use tract_core::ops::math::{add, mul};
use tract_core::ops::nn::LayerNorm;

/// The node's output, unless it is for tract's importer.
pub fn wire(wiring: &mut Wiring) -> TractResult<Option<OutletId>> {
    Ok(Some(match wiring.node.standard_op() {
        "Cast" if wiring.node.int("to", 0) == i64::from(INT64) => to_integers(wiring)?,
        "Cast"
            if datum_type(wiring.node.int("to", 0) as i32).ok() == Some(wiring.fact(wiring.input(0)?).datum_type) =>
        {
            wiring.input(0)?
        }
        "LayerNormalization"
            if wiring.node.output.len() == 1
                && wiring.node.int("axis", -1) == -1
                && wiring.fact(wiring.input(0)?).datum_type == DatumType::F32 =>
        {
            layer_norm(wiring)?
        }
        "DequantizeLinear" => dequantize(wiring)?,
        "Gemm" if wiring.fact(wiring.input(0)?).rank() != 2 => products::gemm(wiring)?,
        "MatMul" if wiring.inputs.iter().flatten().all(|&x| wiring.fact(x).rank() == 1) => products::dot(wiring)?,
        "Transpose" if wiring.node.attribute("perm").is_some_and(|perm| !is_permutation(&perm.ints)) => {
            bail!("its perm is not a permutation")
        }
        "Flatten" => flatten(wiring)?,
        "Pad" if wiring.inputs.len() < 4 && wiring.optional(1).is_some_and(|pads| wiring.is_symbolic(pads)) => {
            pad(wiring)?
        }
        "Slice" if wiring.opset < 10 => old_slice(wiring)?,
        _ => return Ok(None),
    }))
}

/// Mends what tract's importer has wired. `given` are the symbols of the model's inputs.
///
/// `Resize` cannot run with symbolic sizes. And tract orders a run by taking any `Range` or its like for
/// the origin of its length, even one that is told a length which an earlier op has to find first.
pub fn mend(wiring: &mut Wiring, given: &[Symbol]) {
    for id in 0..wiring.model.nodes().len() {
        let node = wiring.model.node(id);
        let inputs: Vec<&TypedFact> = node.inputs.iter().map(|&input| wiring.fact(input)).collect();
        let symbols =
            |fact: &TypedFact| fact.shape.iter().chain(&fact.uniform_tdim).flat_map(TDim::symbols).collect::<Vec<_>>();
        let repeats = || {
            let known: Vec<Symbol> =
                inputs.iter().flat_map(|fact| symbols(fact)).chain(node.op.required_bound_symbols(&inputs)).collect();
            node.outputs
                .iter()
                .flat_map(|output| symbols(&TypedFact { uniform_tdim: None, ..output.fact.clone() }))
                .any(|symbol| known.contains(&symbol) && !given.contains(&symbol))
        };
        let resizes = wiring.node.op_type == "Resize"
            && node.op.name() == "Resize"
            && node.inputs.iter().any(|&input| wiring.is_symbolic(input));
        if resizes || (!inputs.is_empty() && node.op.mints_runtime_symbols() && repeats()) {
            wiring.model.node_mut(id).op = Box::new(Late(node.op.clone()));
        }
    }
}

/// tract's own makes symbolic integers of everything, and arithmetic on those is slow.
fn to_integers(wiring: &mut Wiring) -> TractResult<OutletId> {
    let x = wiring.input(0)?;
    if wiring.fact(x).datum_type.is_tdim() { Ok(x) } else { wiring.cast(x, DatumType::I64) }
}

/// tract's own takes it apart, for its declutter to put together again.
fn layer_norm(wiring: &mut Wiring) -> TractResult<OutletId> {
    let x = wiring.input(0)?;
    let op = LayerNorm { axis: axis(-1, wiring.fact(x).rank())?, eps: rctensor0(wiring.node.float("epsilon", 1e-5)) };
    let mut y = wiring.op(op, &[x])?;
    for (index, op) in [(1, mul()), (2, add())] {
        if let Some(operand) = wiring.optional(index) {
            y = wiring.broadcasting(op, [y, operand])?;
        }
    }
    Ok(y)
}

/// A length that is broadcast with a fixed one is that one. tract would carry both through the whole graph.
pub fn settle_lengths(wiring: &mut Wiring, mut y: OutletId) -> TractResult<OutletId> {
    for (axis, dim) in wiring.fact(y).shape.to_tvec().into_iter().enumerate() {
        if let TDim::Broadcast(terms) = &dim
            && let Some(fixed) = terms.iter().find(|term| term.as_i64().is_some_and(|len| len != 1))
        {
            let mut shape = wiring.fact(y).shape.clone();
            shape.set(axis, fixed.clone());
            y = wiring.op(MultiBroadcastTo { shape }, &[y])?;
        }
    }
    Ok(y)
}

/// tract's own refuses more than one symbolic dimension.
fn flatten(wiring: &mut Wiring) -> TractResult<OutletId> {
    let (x, split) = (wiring.input(0)?, wiring.node.int("axis", 1));
    let shape = wiring.fact(x).shape.to_tvec();
    let (outer, inner) =
        shape.split_at(if split == shape.len() as i64 { shape.len() } else { axis(split, shape.len())? });
    let flat = tvec!(outer.iter().product(), inner.iter().product());
    wiring.op(AxisOp::Reshape(0, shape, flat), &[x])
}

/// tract's own refuses symbolic amounts that might be negative.
fn pad(wiring: &mut Wiring) -> TractResult<OutletId> {
    let constant =
        |index| wiring.fact(wiring.input(index)?).konst.clone().context("its amounts and value must be constant");
    let (x, amounts) = (wiring.input(0)?, constant(1)?);
    let (amounts, fact) = (amounts.try_as_plain_ram()?.as_slice::<TDim>()?, wiring.fact(x));
    ensure!(amounts.len() == 2 * fact.rank(), "it has {} amounts for {} dimensions", amounts.len(), fact.rank());
    let mode = match wiring.node.attribute("mode").and_then(|mode| mode.s.as_deref()).unwrap_or(b"constant") {
        b"constant" if wiring.optional(2).is_some() => PadMode::Constant(constant(2)?),
        b"constant" => PadMode::Constant(Tensor::zero_dt(fact.datum_type, &[])?.into()),
        b"reflect" => PadMode::Reflect,
        b"edge" => PadMode::Edge,
        other => bail!("tract has no padding mode {}", other.escape_ascii()),
    };
    let pads = amounts.iter().zip(&amounts[fact.rank()..]).map(|(before, after)| [before.clone(), after.clone()]);
    wiring.op(Pad { pads: pads.collect(), mode }, &[x])
}

/// tract's own takes no negative axis, and no bound past the end.
fn old_slice(wiring: &mut Wiring) -> TractResult<OutletId> {
    let list = |name: &str| wiring.node.attribute(name).map(|list| list.ints.clone());
    let (starts, ends) = list("starts").zip(list("ends")).context("it has no bounds")?;
    let (axes, mut x) = (list("axes").unwrap_or_else(|| (0..starts.len() as i64).collect()), wiring.input(0)?);
    for ((start, end), along) in starts.into_iter().zip(ends).zip(axes) {
        let shape = &wiring.fact(x).shape;
        let axis = axis(along, shape.rank())?;
        let len = &shape[axis];
        let [start, end] = [start, end].map(|bound| match len.as_i64() {
            Some(len) => (if bound < 0 { bound + len } else { bound }).clamp(0, len).to_dim(),
            None if bound < 0 => len.clone() + bound,
            None if bound >= i32::MAX.into() => len.clone(),
            None => bound.to_dim(),
        });
        x = wiring.op(Slice { axis, start, end }, &[x])?;
    }
    Ok(x)
}
