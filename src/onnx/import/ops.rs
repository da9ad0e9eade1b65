//! The ONNX ops that tract lacks, or refuses in forms that real exports have.

use super::dequantize::dequantize;
use super::products;
use super::wiring::{Wiring, axis};
use crate::ops::Late;
use tract_core::internal::*;
use tract_core::ops::math::{add, mul};
use tract_core::ops::nn::LayerNorm;

/// The node's output, unless it is for tract's importer.
pub fn wire(wiring: &mut Wiring) -> TractResult<Option<OutletId>> {
    Ok(Some(match wiring.node.standard_op() {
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
        _ => return Ok(None),
    }))
}

/// `Resize` cannot run with symbolic sizes.
pub fn mend(wiring: &mut Wiring) {
    for id in 0..wiring.model.nodes().len() {
        let node = wiring.model.node(id);
        if node.op.name() == "Resize" && node.inputs.iter().any(|&input| wiring.is_symbolic(input)) {
            wiring.model.node_mut(id).op = Box::new(Late(node.op.clone()));
        }
    }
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
