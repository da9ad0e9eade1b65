//! The standard `Attention`.

use super::heads::{Attention, join, split};
use super::masks::{Mask, integer, positions, positions_after};
use super::{count, dims, named};
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use tract_core::internal::*;

pub fn import(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (node, [mut q, mut k, mut v]) = (wiring.node, [wiring.input(0)?, wiring.input(1)?, wiring.input(2)?]);
    let joined = wiring.fact(q).rank() == 3;
    if joined {
        let (heads, shared) = (count(wiring, "q_num_heads")?, count(wiring, "kv_num_heads")?);
        [q, k, v] = [
            split(wiring, q, heads, "queries")?,
            split(wiring, k, shared, "keys")?,
            split(wiring, v, shared, "values")?,
        ];
    }
    let ([k, v], past) = after_past(wiring, [k, v], 4)?;
    let bias = mask(wiring, q, k, past)?.bias;
    // A causal mask alone always leaves a query the first key.
    let may_hide_all = wiring.optional(3).or(wiring.optional(6)).is_some() || node.int("left_window_size", -1) >= 0;
    let scale = node.attribute("scale").map(|_| node.float("scale", 0.0));
    let attention = Attention { scale, softcap: node.float("softcap", 0.0), bias, may_hide_all, sinks: None };
    let attended = attention.wire(wiring, [q, k, v])?;
    let y = if joined { join(wiring, attended.output)? } else { attended.output };
    Ok(named(wiring, &[y, k, v, attended.stages[node.int("qk_matmul_output_mode", 0) as usize]]))
}

/// The keys and values after those of the inputs from `first` on, and how many those are.
pub fn after_past(wiring: &mut Wiring, new: [OutletId; 2], first: usize) -> TractResult<([OutletId; 2], TDim)> {
    let (keys, values) = match (wiring.optional(first), wiring.optional(first + 1)) {
        (None, None) => return Ok((new, 0.into())),
        (keys, values) => keys.zip(values).context("it must have both past keys and past values, or neither")?,
    };
    let [_, _, past, _] = dims(wiring, keys, "past keys")?;
    let mut grow = |pair: [OutletId; 2]| wiring.onnx("Concat", &pair, vec![Attribute::int("axis", 2)]);
    Ok(([grow([keys, new[0]])?, grow([values, new[1]])?], past))
}

fn mask(wiring: &mut Wiring, q: OutletId, k: OutletId, past: TDim) -> TractResult<Mask> {
    let ([_, _, queries, _], [_, _, keys, _]) = (dims(wiring, q, "queries")?, dims(wiring, k, "keys")?);
    let (node, mut mask) = (wiring.node, Mask::new(keys));
    if let Some(mut given) = wiring.optional(3) {
        let boolean = wiring.fact(given).datum_type == DatumType::Bool;
        // Opset 24 made a short mask hide the keys past it. Before, one of length 1 was broadcast.
        if wiring.opset > 23 || !wiring.fact(given).shape.last().is_none_or(TDim::is_one) {
            given = mask.padded(wiring, given, if boolean { 0.0 } else { f32::NEG_INFINITY })?;
        }
        if boolean { mask.hide(wiring, given, f32::NEG_INFINITY)? } else { mask.add(wiring, given)? }
    }
    let positions = if let Some(lengths) = wiring.optional(6) {
        ensure!(wiring.optional(4).is_none(), "it cannot have both past keys and nonpad_kv_seqlen");
        dims::<1>(wiring, lengths, "nonpad_kv_seqlen")?;
        mask.limit(wiring, "Less", lengths, f32::NEG_INFINITY)?;
        let new = integer(wiring, queries.clone())?;
        let starts = wiring.onnx("Sub", &[lengths, new], vec![])?;
        positions(wiring, starts, &queries)?
    } else {
        positions_after(wiring, past, &queries)?
    };
    let window = |name: &str| match node.int(name, -1) {
        size @ ..-1 => bail!("its {name} must be -1 or more, not {size}"),
        size => Ok((size >= 0).then_some(size)),
    };
    let after = if node.int("is_causal", 0) == 1 { Some(0) } else { window("right_window_size")? };
    mask.band(wiring, positions, window("left_window_size")?, after)?;
    Ok(mask)
}
