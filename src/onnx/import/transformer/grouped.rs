//! ONNX Runtime's `GroupQueryAttention`, whose sequences each have a length of their own within the cache.

use super::heads::{Attention, join, split, unpack};
use super::masks::{Mask, integer, positions};
use super::rotary::{look_up, rotate};
use super::{count, dims, named};
use crate::onnx::import::wiring::Wiring;
use crate::ops::transformer::Append;
use tract_core::internal::*;

pub fn import(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (node, [mut q, mut k, v]) = (wiring.node, operands(wiring)?);
    let [batch, heads, queries, _] = dims(wiring, q, "queries")?;
    let (last, starts) = last_and_starts(wiring, batch, &queries)?;
    let positions = positions(wiring, starts, &queries)?;
    if node.int("do_rotary", 0) == 1 {
        let (tables, interleaved) = ([wiring.input(7)?, wiring.input(8)?], node.int("rotary_interleaved", 0) == 1);
        let angles = look_up(wiring, tables, wiring.optional(9).unwrap_or(positions))?;
        [q, k] = [rotate(wiring, q, angles, interleaved)?, rotate(wiring, k, angles, interleaved)?];
    }
    let [k, v] = caches(wiring, [k, v], starts)?;
    let mut mask = Mask::new(wiring.fact(k).shape[2].clone());
    let window = node.int("local_window_size", -1);
    ensure!(window == -1 || window > 0, "its local_window_size must be -1 or positive, not {window}");
    if node.int("causal", 1) == 1 {
        mask.band(wiring, positions, (window > 0).then_some(window - 1), Some(0))?;
    } else {
        ensure!(window < 0, "it has a local window but is not causal");
    }
    mask.limit(wiring, "LessOrEqual", last, f32::NEG_INFINITY)?;
    if let Some(bias) = wiring.optional(10) {
        let bias = mask.padded(wiring, bias, 0.0)?;
        mask.add(wiring, bias)?;
    }
    let mut sinks = wiring.optional(11);
    if sinks.is_none() && node.int("smooth_softmax", 0) == 1 {
        sinks = Some(wiring.constant(Tensor::zero::<f32>(&[heads.to_usize()?])?)?);
    }
    let (scale, softcap) = (Some(node.float("scale", 0.0)).filter(|&scale| scale != 0.0), node.float("softcap", 0.0));
    // A window can leave a padding token nothing but padding to look at.
    let attention = Attention { scale, softcap, bias: mask.bias, may_hide_all: window > 0, sinks };
    let attended = attention.wire(wiring, [q, k, v])?;
    let y = join(wiring, attended.output)?;
    Ok(named(wiring, &[y, k, v]))
}

fn operands(wiring: &mut Wiring) -> TractResult<[OutletId; 3]> {
    let (heads, shared, first) = (count(wiring, "num_heads")?, count(wiring, "kv_num_heads")?, wiring.input(0)?);
    let [q, k, v] = if wiring.optional(1).or(wiring.optional(2)).is_some() {
        [first, wiring.input(1)?, wiring.input(2)?]
    } else {
        let depth = dims::<3>(wiring, first, "queries")?[2].to_usize()? / (heads + 2 * shared);
        unpack(wiring, first, [heads, shared, shared].map(|heads| heads * depth))?
    };
    let q = split(wiring, q, heads, "queries")?;
    let mut shape = dims::<4>(wiring, q, "queries")?;
    shape[1] = shared.into();
    let mut like_queries = |x: OutletId, what: &str| {
        let x = split(wiring, x, shared, what)?;
        wiring.fit(x, &shape).with_context(|| format!("its {what} do not fit its queries"))
    };
    Ok([q, like_queries(k, "keys")?, like_queries(v, "values")?])
}

/// For each sequence, the positions of its last token and of its first new one. A first prompt that is padded on the
/// right has fewer tokens than queries, and starts at 0.
fn last_and_starts(wiring: &mut Wiring, batch: TDim, queries: &TDim) -> TractResult<(OutletId, OutletId)> {
    let mut last = wiring.cast(wiring.input(5)?, DatumType::I64)?;
    // Older exports have a column.
    if wiring.fact(last).shape.get(1).is_some_and(TDim::is_one) {
        last = wiring.op(AxisOp::Rm(1), &[last])?;
    }
    let last = wiring.fit(last, &[batch]).context("its seqlens_k must have one number for each sequence")?;
    let (later, zero) = (integer(wiring, queries.clone() - 1)?, wiring.constant(tensor0(0i64))?);
    let starts = wiring.onnx("Sub", &[last, later], vec![])?;
    Ok((last, wiring.onnx("Max", &[starts, zero], vec![])?))
}

fn caches(wiring: &mut Wiring, new: [OutletId; 2], starts: OutletId) -> TractResult<[OutletId; 2]> {
    let (keys, values) = match (wiring.optional(3), wiring.optional(4)) {
        (None, None) => {
            let empty = Tensor::zero_dt(wiring.fact(new[0]).datum_type, &[0; 4])?;
            wiring.constant(empty).map(|empty| (empty, empty))?
        }
        (keys, values) => keys.zip(values).context("it must have both past keys and past values, or neither")?,
    };
    let ([_, _, past, _], total) = (dims(wiring, keys, "past keys")?, wiring.input(6)?);
    // Some exports leave the depth of a cache free.
    for (cache, new) in [keys, values].into_iter().zip(new).filter(|_| wiring.optional(3).is_some()) {
        wiring.sizes.require(&dims::<4>(wiring, cache, "past")?[3], &wiring.fact(new).shape[3]);
    }
    let known = match wiring.elements(total)?.as_slice() {
        [known] => known.clone(),
        _ => bail!("its total_sequence_length must be one number"),
    };
    let mut inputs = vec![keys, new[0], starts];
    if known.is_none() {
        inputs.push(wiring.cast(total, DatumType::I64)?);
    }
    // A buffer that has room to spare keeps its length.
    let (finds_length, length) = (known.is_none(), known.map_or_else(|| wiring.fresh(), |total| total.maxi(past)));
    let keys = wiring.op(Append { length: length.clone(), finds_length }, &inputs)?;
    Ok([keys, wiring.op(Append { length, finds_length: false }, &[values, new[1], starts])?])
}
