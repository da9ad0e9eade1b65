//! ONNX Runtime's `MultiHeadAttention`, and its `Attention`, which also projects the queries, keys and values.

use super::attention::after_past;
use super::heads::{Attention, join, split, unpack};
use super::masks::{Mask, positions_after, with_axes};
use super::{count, dims, named};
use crate::onnx::import::wiring::{Wiring, unsupported};
use crate::onnx::proto::Attribute;
use tract_core::internal::*;
use tract_core::ops::array::Slice;

pub fn import(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (heads, mut operands) = (count(wiring, "num_heads")?, [wiring.input(0)?, wiring.input(1)?, wiring.input(2)?]);
    let width = dims::<3>(wiring, operands[0], "queries")?[2].to_usize()?;
    let mut biases = [None; 3];
    if let Some(bias) = wiring.optional(3) {
        let rest = dims::<1>(wiring, bias, "bias")?[0].to_usize()?.saturating_sub(2 * width);
        biases = unpack(wiring, bias, [width, width, rest])?.map(Some);
    }
    for ((x, bias), what) in operands.iter_mut().zip(biases).zip(["queries", "keys", "values"]) {
        // Keys and values that come in heads are an earlier step's, and have their bias already.
        if wiring.fact(*x).rank() != 4 {
            let biased = bias.map_or(Ok(*x), |bias| wiring.onnx("Add", &[*x, bias], vec![]))?;
            *x = split(wiring, biased, heads, what)?;
        }
    }
    let ([k, v], past) = after_past(wiring, [operands[1], operands[2]], 6)?;
    let y = attend(wiring, [operands[0], k, v], past, wiring.optional(4))?;
    Ok(named(wiring, &[y, k, v]))
}

/// Only the nodes that `onnx::unfuse` has left come here.
pub fn projecting(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (heads, weights) = (count(wiring, "num_heads")?, wiring.input(1)?);
    let widths = match wiring.node.ints("qkv_hidden_sizes") {
        Some(&[q, k, v]) => [q, k, v].map(|width| width.clamp(0, i32::MAX.into()) as usize),
        Some(sizes) => bail!("its qkv_hidden_sizes must be three, not {}", sizes.len()),
        None => [dims::<2>(wiring, weights, "weights")?[1].to_usize()? / 3; 3],
    };
    let mut packed = wiring.onnx("MatMul", &[wiring.input(0)?, weights], vec![])?;
    if let Some(bias) = wiring.optional(2) {
        packed = wiring.onnx("Add", &[packed, bias], vec![])?;
    }
    let mut operands = unpack(wiring, packed, widths)?;
    for x in &mut operands {
        *x = split(wiring, *x, heads, "projections")?;
    }
    let ([q, mut k, mut v], mut past) = (operands, 0.into());
    let mut present = k;
    if wiring.optional(4).is_some() || wiring.wants(1) {
        let layers = [with_axes(wiring, k, &[0])?, with_axes(wiring, v, &[0])?];
        present = wiring.onnx("Concat", &layers, vec![Attribute::int("axis", 0)])?;
    }
    if let Some(earlier) = wiring.optional(4) {
        [_, _, _, past, _] = dims(wiring, earlier, "past")?;
        present = wiring.onnx("Concat", &[earlier, present], vec![Attribute::int("axis", 3)])?;
        for (layer, x) in [&mut k, &mut v].into_iter().enumerate() {
            let layer = wiring.op(Slice::new(0, layer, layer + 1), &[present])?;
            *x = wiring.op(AxisOp::Rm(0), &[layer])?;
        }
    }
    let y = attend(wiring, [q, k, v], past, wiring.optional(3))?;
    Ok(named(wiring, &[y, present]))
}

fn attend(
    wiring: &mut Wiring,
    [q, k, v]: [OutletId; 3],
    past: TDim,
    padding: Option<OutletId>,
) -> TractResult<OutletId> {
    let ([batch, _, queries, _], [_, _, keys, _]) = (dims(wiring, q, "queries")?, dims(wiring, k, "keys")?);
    let (node, mut mask) = (wiring.node, Mask::new(keys));
    if let Some(padding) = padding {
        hide_padding(wiring, &mut mask, padding, &batch)?;
    }
    if let Some(bias) = wiring.optional(5) {
        mask.add(wiring, bias)?;
    }
    // A lone query sees every key.
    if node.int("unidirectional", 0) == 1 && !queries.is_one() {
        let positions = positions_after(wiring, past, &queries)?;
        mask.band(wiring, positions, None, Some(0))?;
    }
    let scale = Some(node.float("scale", 0.0)).filter(|&scale| scale != 0.0);
    let attended = Attention { scale, bias: mask.bias, ..Attention::default() }.wire(wiring, [q, k, v])?;
    join(wiring, attended.output)
}

/// `padding` has a flag for each key, or where each sequence ends, or where each ends and then where each starts.
fn hide_padding(wiring: &mut Wiring, mask: &mut Mask, padding: OutletId, batch: &TDim) -> TractResult<()> {
    let penalty = wiring.node.float("mask_filter_value", -10_000.0);
    let axes: &[usize] = match &wiring.fact(padding).shape.to_tvec()[..] {
        [len] if wiring.sizes.assume_equal(len, batch) => return mask.limit(wiring, "Less", padding, penalty),
        [len] if wiring.sizes.assume_equal(len, &(batch.clone() * 2)) => {
            let ends = wiring.op(Slice::new(0, 0, batch.clone()), &[padding])?;
            let starts = wiring.op(Slice::new(0, batch.clone(), batch.clone() * 2), &[padding])?;
            mask.limit(wiring, "Less", ends, penalty)?;
            return mask.limit(wiring, "GreaterOrEqual", starts, penalty);
        }
        [len] => bail!("its mask has {len} numbers, not one or two for each of {batch} sequences"),
        [_, _] => &[1, 2],
        [_, _, _] => &[1],
        shape => return unsupported(format!("{} with a mask of {} dimensions", wiring.node.op_type, shape.len())),
    };
    let (flags, zero) = (wiring.cast(padding, DatumType::I32)?, wiring.constant(tensor0(0i32))?);
    let flags = with_axes(wiring, flags, axes)?;
    let visible = wiring.onnx("Greater", &[flags, zero], vec![])?;
    mask.hide(wiring, visible, penalty)
}
