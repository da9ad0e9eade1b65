//! `NegativeLogLikelihoodLoss` and `SoftmaxCrossEntropyLoss`, which models exported with their labels end in.

use super::build::*;
use super::reductions::reduce;
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use tract_core::internal::*;
use tract_core::ops::nn::Reducer;

/// The largest logit's power is exactly 1. Summing the others apart from it keeps the digits of a loss near 0.
fn log_softmax(w: &mut Wiring, x: OutletId) -> TractResult<OutletId> {
    ensure!(w.fact(x).rank() > 1, "its scores have no classes");
    let most = reduce(w, x, &[1], Reducer::Max)?;
    let shifted = apply(w, "Sub", &[x, most])?;
    let inputs = [apply(w, "Exp", &[shifted])?, w.onnx("Hardmax", &[x], vec![Attribute::int("axis", 1)])?];
    let others = apply(w, "Sub", &inputs)?;
    let rest = reduce(w, others, &[1], Reducer::Sum)?;
    let log = apply(w, "Log1p", &[rest])?;
    apply(w, "Sub", &[shifted, log])
}

pub fn loss(w: &mut Wiring) -> Outputs {
    let (node, mut logs, mut labels) = (w.node, w.input(0)?, w.cast(w.input(1)?, DatumType::I64)?);
    let (own, classes) = (kind(w, logs), || vec![Attribute::int("axis", 1)]);
    ensure!(w.fact(labels).rank() > 0, "its labels have no batch");
    if node.op_type == "SoftmaxCrossEntropyLoss" {
        logs = in_f32(w, logs, log_softmax)?;
    }
    let ignored = match node.attribute("ignore_index") {
        Some(_) => with(w, "Equal", labels, node.int("ignore_index", 0) as f64)?,
        None => filled(w, DatumType::Bool, 0.0, &shape(w, labels))?,
    };
    let unless_ignored = |w: &mut Wiring, x: OutletId| {
        let zero = scalar(w, kind(w, x), 0.0)?;
        apply(w, "Where", &[ignored, zero, x])
    };
    labels = unless_ignored(w, labels)?;
    let weights = match w.optional(2) {
        Some(weights) => apply(w, "Gather", &[weights, labels])?,
        None => scalar(w, own, 1.0)?,
    };
    let indices = w.op(AxisOp::Add(1), &[labels])?;
    let picked = w.onnx("GatherElements", &[logs, indices], classes())?;
    let picked = w.op(AxisOp::Rm(1), &[picked])?;
    let inputs = [apply(w, "Neg", &[picked])?, weights];
    let losses = apply(w, "Mul", &inputs)?;
    let (losses, weights) = (unless_ignored(w, losses)?, unless_ignored(w, weights)?);
    let total = |w: &mut Wiring, x| w.onnx("ReduceSum", &[x], vec![Attribute::int("keepdims", 0)]);
    let y = match node.text("reduction", "mean") {
        "none" => losses,
        "sum" => total(w, losses)?,
        _ => {
            let inputs = [total(w, losses)?, total(w, weights)?];
            apply(w, "Div", &inputs)?
        }
    };
    wanted(w, [y, logs])
}
