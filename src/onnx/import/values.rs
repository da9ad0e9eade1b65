//! Ops that make a tensor from a few numbers, or change its type.

use super::arithmetic::is_large;
use super::entry::{Entry, op, structural};
use super::scope::{Item, Scope};
use super::shapes::expand;
use super::walk::Importer;
use super::wiring::Wiring;
use crate::onnx::proto::Node;
use crate::onnx::tensor::datum_type;
use crate::ops::dynamic::Movement;
use crate::passes::{Growing, Value};
use tract_core::internal::*;
use tract_core::ops::array::Range;

const VALUES: &[&str] = &[
    "value",
    "sparse_value",
    "value_float",
    "value_floats",
    "value_int",
    "value_ints",
    "value_string",
    "value_strings",
];

/// These two concern only floats of 8 bits, which are refused as types.
const ROUNDING: [&str; 2] = ["saturate", "round_mode"];

pub const OPS: &[Entry] = &[
    structural("Constant", constant).inputs(0, 0).attributes(VALUES),
    structural("Identity", |_, node, _, scope| Ok(vec![scope.get(node.input(0))?])),
    op("ConstantOfShape", constant_of_shape).attributes(&["value"]),
    op("Range", range).inputs(3, 3).attributes(&["stash_type=1"]),
    op("Cast", cast).since(6).attributes(&["to", ROUNDING[0], ROUNDING[1]]),
    op("CastLike", cast).inputs(2, 2).attributes(&ROUNDING),
    op("NonZero", non_zero),
];

fn constant(importer: &mut Importer, node: &Node, _: &mut Growing, _: &Scope) -> TractResult<Vec<Item>> {
    let [attribute] = &node.attribute[..] else { bail!("it must have one value") };
    let name = attribute.name.as_str();
    let tensor = match (name, &attribute.t, &attribute.sparse_tensor) {
        ("value", Some(tensor), _) => return Ok(vec![importer.stored(tensor)?]),
        ("sparse_value", _, Some(sparse)) => return Ok(vec![importer.stored(&sparse.dense()?)?]),
        ("value_float", ..) => tensor0(node.float(name, 0.0)),
        ("value_floats", ..) => tensor1(&attribute.floats),
        ("value_int", ..) => tensor0(node.int(name, 0)),
        ("value_ints", ..) => tensor1(&attribute.ints),
        ("value_string", ..) => tensor0(node.text(name, "").to_owned()),
        ("value_strings", ..) => {
            tensor1(&node.texts(name).into_iter().flatten().map(str::to_owned).collect::<Vec<_>>())
        }
        _ => bail!("its {name} holds no tensor"),
    };
    Ok(vec![Value::Constant(tensor.into()).into()])
}

fn constant_of_shape(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let stored = wiring.node.attribute("value").and_then(|value| value.t.as_deref());
    let value = stored.map_or(Ok(tensor0(0f32)), |stored| wiring.stock.tensor(stored)?.into_shape(&[]))?;
    let value = wiring.constant(value)?;
    Ok(tvec!(expand(wiring, value, wiring.input(0)?)?))
}

fn range(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (operands, sizes) = (wiring.operands(0)?, wiring.sizes);
    let kind = wiring.fact(operands[0]).datum_type;
    if let Some(step) = &wiring.fact(operands[2]).konst {
        ensure!(step.cast_to_scalar::<f64>()? != 0.0, "its step is 0");
    }
    let whole = |at: usize| match &wiring.elements(operands[at]).ok()?[..] {
        [value] => value.clone().filter(|value| !is_large(value)),
        _ => None,
    };
    let symbolic = || {
        let (start, end, step) = (whole(0)?, whole(1)?, whole(2)?.as_i64()?);
        (start.as_i64().is_none() || end.as_i64().is_none()).then_some(())?;
        let (low, high) = if step > 0 { (&start, &end) } else { (&end, &start) };
        let mut len = sizes.assume_at_least(high, low).then(|| sizes.difference(high, low))??;
        if step.abs() > 1 {
            len = sizes
                .simplified(TDim::Div(TDim::Add(vec![len, (step.abs() - 1).into()]).into(), step.unsigned_abs()))?;
        }
        Some(([start, end, step.into()], len))
    };
    if let Some((bounds, len)) = symbolic() {
        let length = |bound| wiring.constant(tensor0(bound)).and_then(|bound| wiring.cast(bound, DatumType::TDim));
        let bounds: TVec<OutletId> = bounds.into_iter().map(length).collect::<TractResult<_>>()?;
        let y = wiring.op(Range::new(len), &bounds)?;
        return Ok(tvec!(wiring.cast(y, kind)?));
    }
    // Sums of floats of 16 bits would drift.
    let within = if kind.is_float() && kind.size_of() < 4 { DatumType::F32 } else { kind };
    let operands: TVec<OutletId> = operands.iter().map(|&x| wiring.cast(x, within)).collect::<TractResult<_>>()?;
    let y = wiring.op(Range::new(wiring.fresh()), &operands)?;
    Ok(tvec!(wiring.cast(y, kind)?))
}

fn cast(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let x = wiring.input(0)?;
    let to = match wiring.optional(1) {
        Some(like) => wiring.fact(like).datum_type,
        None => datum_type(wiring.node.int("to", 0) as i32)?,
    };
    Ok(tvec!(match (wiring.fact(x).datum_type, to) {
        (DatumType::TDim, DatumType::I64 | DatumType::TDim) => x,
        (_, DatumType::TDim) => wiring.cast(x, DatumType::I64)?,
        (DatumType::String, DatumType::F32) => return wiring.stock(),
        _ => wiring.cast(x, to)?,
    }))
}

fn non_zero(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let x = wiring.runtime(wiring.input(0)?)?;
    let rank = wiring.fact(x).rank().max(1);
    Ok(tvec!(wiring.dynamic(Movement::NonZero, &[x], vec![Some(rank.into()), None])?))
}
