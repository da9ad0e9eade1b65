//! Passes over tract graphs: finding their sites, swapping weights, and lowering to fused ops.

mod find;
mod fuse;
mod shield;
mod swap;
mod wire;

pub use find::find;
pub use shield::shield_symbolic_factors;
pub use swap::{Replacement, each_op, swap, swap_op, weights};
pub use wire::{wire, wire_conv};

use crate::ops::{Attention, Linear};
use crate::weight::Arithmetic;
use tract_core::internal::*;

/// Declutters a portable graph and fuses what it can. Weights are not packed yet.
pub fn lower(model: &mut TypedModel, arithmetic: Arithmetic) -> TractResult<()> {
    shield_symbolic_factors(model)?;
    model.declutter()?;
    fuse::fuse(model, arithmetic.kernel)?;
    // A float model is a reference for others, so nothing in it is rounded.
    let quantized = model.nodes().iter().flat_map(|node| weights(&*node.op)).any(|weight| weight.as_float().is_none());
    each_op(model, &mut |op| {
        if let Some(linear) = op.downcast_mut::<Linear>() {
            linear.arithmetic = arithmetic;
        } else if let Some(attention) = op.downcast_mut::<Attention>() {
            attention.int8 = quantized && !arithmetic.float_activations;
        }
    });
    Ok(())
}
