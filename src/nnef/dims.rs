//! The lengths that NNEF has no words for, and that tract's writer would panic on.

use crate::ops::standard::Standard;
use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, Slice};
use tract_core::ops::konst::Const;

fn expressible(dim: &TDim) -> bool {
    match dim {
        TDim::Val(_) | TDim::Sym(_) => true,
        TDim::Add(terms) | TDim::Mul(terms) => terms.iter().all(expressible),
        TDim::MulInt(_, term) | TDim::Div(term, _) => expressible(term),
        _ => false,
    }
}

pub fn check(node: &TypedNode) -> TractResult<()> {
    let dims: Vec<&TDim> = match (
        node.op_as::<AxisOp>(),
        node.op_as::<Slice>(),
        node.op_as::<MultiBroadcastTo>(),
        node.op_as::<Const>(),
    ) {
        (Some(AxisOp::Reshape(_, _, to)), ..) => to.iter().collect(),
        (_, Some(Slice { start, end, .. }), ..) => vec![start, end],
        (_, _, Some(MultiBroadcastTo { shape }), _) => shape.iter().collect(),
        (.., Some(op)) => {
            op.val().as_plain_ram().and_then(|dims| dims.as_slice::<TDim>().ok()).unwrap_or_default().iter().collect()
        }
        _ => node.op_as::<Standard>().into_iter().flat_map(|op| &op.outputs).flat_map(|(_, shape)| shape).collect(),
    };
    match dims.into_iter().find(|dim| !expressible(dim)) {
        Some(dim) => bail!(
            "NNEF cannot express the length {dim} of node {:?}; export the model with fixed dimensions",
            node.name
        ),
        None => Ok(()),
    }
}
