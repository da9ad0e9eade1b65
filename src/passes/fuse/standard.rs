//! Swapping those of tract's ops that are slow, or wrong at the edges, for functions of this crate's.
//!
//! The portable graph keeps tract's, which its rewrite rules look for and which any reader of NNEF knows.

use super::pattern::fact;
use crate::ops::standard::{Function, Merge, Reduction, Standard};
use tract_core::internal::*;
use tract_core::ops::array::{GatherElements, GatherNd, ScatterElements, ScatterNd, ScatterReduction, Topk, Trilu};
use tract_core::ops::nn::{Reduce, Softmax, SoftmaxKind};
use tract_quant_kernels::Kernel;

/// Along a last axis of this length or more, tract's softmax is vectorized.
const LONG_ROW: i64 = 16;

pub fn replace(_: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    let plain = |&input: &OutletId| {
        let fact = fact(model, input);
        fact.is_plain() && fact.datum_type.is_copy() && !fact.datum_type.is_quantized()
    };
    rule_if_some!(function = node.inputs.first().and_then(|&x| function(node, fact(model, x))));
    rule_if!(node.inputs.iter().all(plain));
    let outputs = node.outputs.iter().map(|output| (output.fact.datum_type, output.fact.shape.to_tvec())).collect();
    let op = Standard { function, outputs, finds_lengths: false };
    TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
}

fn function(node: &TypedNode, x: &TypedFact) -> Option<Function> {
    let merge = |reduction| match reduction {
        ScatterReduction::None => Merge::Replace,
        ScatterReduction::Add => Merge::Add,
        ScatterReduction::Mul => Merge::Multiply,
        ScatterReduction::Max => Merge::Max,
        ScatterReduction::Min => Merge::Min,
    };
    if let Some(op) = node.op_as::<Reduce>() {
        reduce(op, x)
    } else if let Some(op) = node.op_as::<Softmax>() {
        softmax(op, x)
    } else if let Some(&Topk { axis, largest, .. }) = node.op_as() {
        node.outputs[0].fact.shape[axis].as_i64().map(|_| Function::TopK { axis, largest })
    } else if let Some(&Trilu { upper }) = node.op_as() {
        Some(Function::Trilu { upper })
    } else if let Some(&GatherElements { axis }) = node.op_as() {
        Some(Function::GatherElements { axis })
    } else if let Some(&GatherNd { batch_dims }) = node.op_as() {
        Some(Function::GatherNd { batch_dims })
    } else if let Some(&ScatterElements { axis, reduction }) = node.op_as() {
        Some(Function::ScatterElements { axis, merge: merge(reduction) })
    } else {
        node.op_as::<ScatterNd>().map(|op| Function::ScatterNd { merge: merge(op.reduction) })
    }
}

/// tract sums integers in 32 bits, and slices its input anew for each output of a maximum. Its sums of floats are
/// good, unless the rows that they run along are empty.
fn reduce(op: &Reduce, x: &TypedFact) -> Option<Function> {
    let reduction = Reduction::of(op.reducer)?;
    let count = op.axes.iter().map(|&axis| &x.shape[axis]).product::<TDim>().as_i64();
    let may_fail = count.map_or(op.axes.iter().any(|axis| axis + 1 == x.rank()), |count| count == 0);
    let sums_floats = matches!(reduction, Reduction::Sum | Reduction::Mean) && x.datum_type.is_float();
    (!sums_floats || may_fail).then(|| Function::Reduce { axes: op.axes.to_vec(), reduction })
}

fn softmax(op: &Softmax, x: &TypedFact) -> Option<Function> {
    let (first, last) = (*op.axes.iter().min()?, *op.axes.iter().max()?);
    let short = x.shape[first..=last].iter().product::<TDim>().as_i64().is_some_and(|len| len < LONG_ROW);
    let suits = x.datum_type != DatumType::F64 && last - first + 1 == op.axes.len() && (last + 1 < x.rank() || short);
    suits.then_some(Function::Softmax { axes: [first, last], log: op.kind == SoftmaxKind::LogSoftmax })
}
