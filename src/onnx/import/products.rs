//! The forms of `MatMul` and `Gemm` that tract's importer lacks: two vectors, and any rank on the left.

use super::wiring::Wiring;
use tract_core::internal::*;
use tract_core::ops::einsum::EinSum;
use tract_core::ops::math::{add, mul};

fn einsum(wiring: &mut Wiring, axes: &str) -> TractResult<OutletId> {
    let inputs = [wiring.input(0)?, wiring.input(1)?];
    wiring.op(EinSum::with_default_compute(axes.parse()?, wiring.fact(inputs[0]).datum_type), &inputs)
}

pub fn dot(wiring: &mut Wiring) -> TractResult<OutletId> {
    einsum(wiring, "k,k->")
}

pub fn gemm(wiring: &mut Wiring) -> TractResult<OutletId> {
    let (node, rank) = (wiring.node, wiring.fact(wiring.input(0)?).rank());
    let rows: String = ('A'..='Z').take(rank.saturating_sub(1)).collect();
    let mut left = rows.clone();
    left.insert(rows.len().saturating_sub(usize::from(node.int("transA", 0) != 0)), 'k');
    let y = einsum(wiring, &format!("{left},{}->{rows}n", if node.int("transB", 0) != 0 { "nk" } else { "kn" }))?;
    let scaled = |wiring: &mut Wiring, x: OutletId, name: &str| {
        let factor =
            wiring.constant(tensor0(node.float(name, 1.0)).cast_to_dt(wiring.fact(x).datum_type)?.into_owned())?;
        wiring.broadcasting(mul(), [x, factor])
    };
    let y = scaled(wiring, y, "alpha")?;
    let Some(bias) = wiring.optional(2).filter(|_| node.float("beta", 1.0) != 0.0) else { return Ok(y) };
    let bias = scaled(wiring, bias, "beta")?;
    wiring.broadcasting(add(), [y, bias])
}
