//! Attention, rotary embeddings, and the fused ops of other runtimes.
//!
//! Each is written out in plain ops, in the forms that `passes::fuse` knows. So they get the same fused ops as any
//! other export, and a form that no rule fuses still runs.

mod attention;
mod grouped;
mod heads;
mod masks;
mod multi_head;
mod rotary;
mod skip_norm;

use super::entry::{Entry, op};
use super::wiring::{Wiring, unsupported};
use tract_core::internal::*;

const ATTENTION: &[&str] = &[
    "is_causal=0|1",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode=0|1|2|3",
    "scale",
    "softcap",
    "softmax_precision",
    "left_window_size",
    "right_window_size",
];

const GROUP_QUERY_ATTENTION: &[&str] = &[
    "causal=0|1",
    "do_rotary=0|1",
    "kv_num_heads",
    "local_window_size",
    "num_heads",
    "rotary_interleaved=0|1",
    "scale",
    "smooth_softmax=-1|0|1",
    "softcap",
    "k_quant_type=NONE",
    "v_quant_type=NONE",
    "qk_output=0",
    "sliding_window_cache=0",
];

const MULTI_HEAD_ATTENTION: &[&str] = &["mask_filter_value", "num_heads", "scale", "unidirectional=0|1"];

const PROJECTING_ATTENTION: &[&str] = &[
    "mask_filter_value",
    "num_heads",
    "qkv_hidden_sizes",
    "scale",
    "unidirectional=0|1",
    "do_rotary=0",
    "past_present_share_buffer=0",
];

const ROTARY: &[&str] = &["interleaved=0|1", "num_heads", "rotary_embedding_dim"];

const OFFSET_ROTARY: &[&str] =
    &["interleaved=0|1", "num_heads", "rotary_embedding_dim", "is_packed_batching=0", "scale=1"];

pub const OPS: &[Entry] = &[
    op("Attention", attention::import).since(23).inputs(3, 7).outputs(4).attributes(ATTENTION),
    op("RotaryEmbedding", rotary::standard).since(23).inputs(3, 4).attributes(ROTARY),
    op("RotaryEmbedding", rotary::microsoft).microsoft().inputs(4, 4).attributes(OFFSET_ROTARY),
    op("GroupQueryAttention", grouped::import).microsoft().inputs(1, 12).outputs(3).attributes(GROUP_QUERY_ATTENTION),
    op("MultiHeadAttention", multi_head::import).microsoft().inputs(3, 8).outputs(3).attributes(MULTI_HEAD_ATTENTION),
    op("Attention", multi_head::projecting).microsoft().inputs(2, 6).outputs(2).attributes(PROJECTING_ATTENTION),
    op("SkipLayerNormalization", skip_norm::centred).microsoft().inputs(3, 5).outputs(4).attributes(&["epsilon"]),
    op("SkipSimplifiedLayerNormalization", skip_norm::simplified)
        .microsoft()
        .inputs(3, 4)
        .outputs(4)
        .attributes(&["epsilon"]),
    // `onnx::unfuse` has replaced every node that this entry has no objection to.
    op("EmbedLayerNormalization", |_| unsupported("EmbedLayerNormalization without its tables or scale"))
        .microsoft()
        .inputs(1, 9)
        .outputs(3)
        .attributes(&["epsilon", "mask_index_type"]),
];

/// Of all the outputs that an op has, those that the node names.
fn named(wiring: &Wiring, outputs: &[OutletId]) -> TVec<OutletId> {
    outputs.iter().enumerate().filter(|(at, _)| wiring.wants(*at)).map(|(_, &output)| output).collect()
}

/// The shape of a value that must have this rank.
fn dims<const RANK: usize>(wiring: &Wiring, x: OutletId, what: &str) -> TractResult<[TDim; RANK]> {
    let shape = &wiring.fact(x).shape;
    shape
        .to_vec()
        .try_into()
        .ok()
        .with_context(|| format!("its {what} must have {RANK} dimensions, not {}", shape.rank()))
}

/// An attribute that counts heads.
fn count(wiring: &Wiring, name: &str) -> TractResult<usize> {
    let value = wiring.node.int(name, 0);
    ensure!((1..1 << 24).contains(&value), "its {name} must be a positive number, not {value}");
    Ok(value as usize)
}

/// A number of the same type as `x`.
fn number_like(wiring: &mut Wiring, x: OutletId, value: f32) -> TractResult<OutletId> {
    wiring.constant(tensor0(value).cast_to_dt(wiring.fact(x).datum_type)?.into_owned())
}

/// Half-precision values are widened for arithmetic.
fn widened(wiring: &mut Wiring, x: OutletId) -> TractResult<OutletId> {
    let kind = wiring.fact(x).datum_type;
    ensure!(kind.is_float(), "it takes floats, not {kind:?}");
    wiring.cast(x, if kind == DatumType::F16 { DatumType::F32 } else { kind })
}
