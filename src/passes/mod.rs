//! Passes over tract graphs: finding their sites, swapping weights, and lowering to fused ops.

mod declutter;
mod find;
mod fuse;
mod grow;
mod patch;
mod shield;
mod swap;
mod switch;
mod wire;

pub use find::find;
pub use fuse::pattern;
pub use grow::{Growing, Value};
pub use shield::{mend_optimized, shield_symbolic_factors};
pub use swap::{Replacement, each_graph, each_op, graphs, swap, swap_op, weights, weights_mut};
pub use switch::{switch, take_branch};
pub use wire::{wire, wire_conv, wire_transposed_conv};

use crate::ops::Attention;
use crate::weight::Arithmetic;
use tract_core::internal::*;

/// Declutters a portable graph and fuses what it can. Weights are not packed yet.
pub fn lower(model: &mut TypedModel, arithmetic: Arithmetic) -> TractResult<()> {
    each_graph(model, &mut |model| {
        declutter::declutter(model)?;
        fuse::fuse(model, fuse::RULES, arithmetic.kernel)
    })?;
    // A float model is a reference for others, so nothing in it is rounded.
    let quantized = graphs(model)
        .into_iter()
        .flat_map(TypedModel::nodes)
        .flat_map(|node| weights(&*node.op))
        .any(|weight| weight.as_float().is_none());
    each_op(model, &mut |op| {
        swap::set_arithmetic(op, arithmetic);
        if let Some(attention) = op.downcast_mut::<Attention>() {
            attention.int8 = quantized && !arithmetic.float_activations;
        }
    });
    Ok(())
}

/// Makes the last fusions of a lowered graph.
pub fn finish(model: &mut TypedModel, kernel: tract_quant_kernels::Kernel) -> TractResult<()> {
    each_graph(model, &mut |model| fuse::fuse(model, fuse::LAST_RULES, kernel))
}
