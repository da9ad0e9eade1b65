//! The ops and lengths that NNEF has no words for, and that tract's writer would panic on.

use crate::ops::dynamic::Dynamic;
use crate::ops::standard::Standard;
use crate::ops::transformer::Append;
use crate::ops::{After, Dispatch, Fit, If, Late, Loop, Origin};
use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, Slice};
use tract_core::ops::konst::Const;

const INSTEAD: &str = "write ONNX instead, which an app loads with the `onnx` feature";

/// Refuses the ops that decide something in a run, before any long work. A check of lengths becomes a broadcast.
pub fn check_ops(model: &mut TypedModel) -> TractResult<()> {
    for node in model.nodes_mut() {
        ensure!(!node.op_is::<Dispatch>(), "NNEF cannot hold a graph that is typed only when it runs; {INSTEAD}");
        let (op, name) = (node.op.name(), &node.name);
        ensure!(!node.op_is::<If>() && !node.op_is::<Loop>(), "NNEF has no {op}, which node {name:?} is; {INSTEAD}");
        ensure!(
            !(node.op_is::<Dynamic>()
                || node.op_is::<Origin>()
                || node.op_is::<After>()
                || node.op_is::<Append>()
                || node.op_is::<Late>()),
            "NNEF cannot hold node {name:?}, whose sizes are computed in the run; {INSTEAD}"
        );
        if let Some(Fit { shape, .. }) = node.op_as() {
            node.op = Box::new(MultiBroadcastTo { shape: shape.clone() });
        }
    }
    Ok(())
}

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
            "NNEF cannot express the length {dim} of node {:?}; export the model with fixed dimensions, or {INSTEAD}",
            node.name
        ),
        None => Ok(()),
    }
}
