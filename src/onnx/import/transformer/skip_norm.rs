//! ONNX Runtime's norms of a sum: `SkipLayerNormalization` and `SkipSimplifiedLayerNormalization`.

use super::named;
use crate::onnx::import::wiring::{Wiring, unsupported};
use crate::onnx::proto::Attribute;
use tract_core::internal::*;

pub fn centred(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    norm(wiring, "LayerNormalization", wiring.optional(3), wiring.optional(4))
}

pub fn simplified(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    norm(wiring, "RMSNormalization", None, wiring.optional(3))
}

/// `bias` is added before the norm, and `shift` after it.
fn norm(wiring: &mut Wiring, op: &str, shift: Option<OutletId>, bias: Option<OutletId>) -> TractResult<TVec<OutletId>> {
    if wiring.wants(1) || wiring.wants(2) {
        return unsupported(format!("{} with the outputs for training", wiring.node.op_type));
    }
    let mut terms = [wiring.input(0)?, wiring.input(1)?];
    // The bias belongs to the product that gave one of the terms, which can take it in.
    if let Some(bias) = bias {
        terms[0] = wiring.onnx("Add", &[terms[0], bias], vec![])?;
    }
    let sum = wiring.onnx("Add", &terms, vec![])?;
    let inputs: TVec<OutletId> = [sum, wiring.input(2)?].into_iter().chain(shift).collect();
    let y = wiring.onnx(op, &inputs, vec![Attribute::float("epsilon", wiring.node.float("epsilon", 1e-12))])?;
    Ok(named(wiring, &[y, y, y, sum]))
}
