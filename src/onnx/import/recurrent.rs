//! `RNN`, `GRU` and `LSTM`: one product of all the steps' inputs, and then the op that takes the steps.

use super::entry::{Entry, op};
use super::wiring::{Wiring, unsupported};
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::recurrent::{cell, directions};
use crate::ops::Linear;
use crate::ops::recurrent::{Operand, Recurrent, Spec};
use crate::weight::Weight;
use tract_core::internal::*;
use tract_core::ops::array::Slice;
use tract_core::ops::math::add;

macro_rules! attributes {
    ($($own:literal),*) => {
        &[
            "activation_alpha",
            "activation_beta",
            "activations",
            "clip",
            "direction=forward|reverse|bidirectional",
            "hidden_size",
            "layout=0|1",
            $($own),*
        ]
    };
}

const fn layer(op_type: &'static str) -> Entry {
    op(op_type, |wiring| wire(wiring, wiring.node, [None, None])).since(7)
}

pub const OPS: &[Entry] = &[
    layer("RNN").inputs(3, 6).outputs(2).attributes(attributes!()),
    layer("GRU").inputs(3, 6).outputs(2).attributes(attributes!("linear_before_reset")),
    layer("LSTM").inputs(3, 8).outputs(3).attributes(attributes!("input_forget=0|1")),
];

/// The weights stand for the node's `W` and `R`, where those are sites.
pub fn wire(
    wiring: &mut Wiring,
    node: &Node,
    [of_input, of_state]: [Option<Arc<Weight>>; 2],
) -> TractResult<TVec<OutletId>> {
    let x = wiring.input(0)?;
    let (kind, batch_first) = (wiring.fact(x).datum_type, node.int("layout", 0) == 1);
    if kind == DatumType::F64 {
        return unsupported(format!("{} on f64", node.op_type));
    }
    let hidden = match &of_state {
        _ if node.attribute("hidden_size").is_some() => node.int("hidden_size", 0).try_into()?,
        Some(weight) => weight.cols(),
        None => wiring.fact(wiring.input(2)?).shape.last().context("its R has no axes")?.to_usize()?,
    };
    let mut spec = Spec {
        cell: cell(node).context("it is not a recurrent layer")?,
        hidden,
        reverse: directions(node).into(),
        activations: node.texts("activations").unwrap_or_default().into_iter().map(Into::into).collect(),
        alphas: node.floats("activation_alpha").unwrap_or_default().into(),
        betas: node.floats("activation_beta").unwrap_or_default().into(),
        clip: node.attribute("clip").map(|_| node.float("clip", 0.0)).filter(|&clip| clip != f32::INFINITY),
        operands: vec![],
    };
    ensure!(hidden < 1 << 24, "its hidden size of {hidden} is too large");
    let (gates, width) = (spec.cell.gates() * hidden, spec.width());

    let float = |wiring: &mut Wiring, index: usize, rank: usize| -> TractResult<Option<OutletId>> {
        rule_if_some!(value = wiring.optional(index));
        ensure!(wiring.fact(value).rank() == rank, "its input {index} must have {rank} axes");
        let value = wiring.cast(value, DatumType::F32)?;
        // The layout is that of the sequences and the states.
        if batch_first && matches!(index, 0 | 5 | 6) { wiring.op(AxisOp::Move(0, 1), &[value]) } else { Ok(value) }
            .map(Some)
    };
    let x = float(wiring, 0, 3)?.context("it has no input")?;
    let mut sums = match of_input {
        Some(weight) => wiring.op(Linear::new(weight, None), &[x])?,
        None => {
            let weight = float(wiring, 1, 3)?.context("it has no W")?;
            let shape = wiring.constant(tensor1(&[width as i64, -1]))?;
            let matrix = wiring.onnx("Reshape", &[weight, shape], vec![])?;
            let matrix = wiring.onnx("Transpose", &[matrix], vec![Attribute::ints("perm", &[1, 0])])?;
            wiring.onnx("MatMul", &[x, matrix], vec![])?
        }
    };
    let mut bias = None;
    if let Some(both) = float(wiring, 3, 2)? {
        let (found, expected) = (wiring.fact(both).shape.clone(), [spec.reverse.len(), 2 * gates]);
        ensure!(found.as_concrete() == Some(&expected), "its B has shape [{found:?}], and must have {expected:?}");
        let own = wiring.op(Slice::new(1, 0, gates), &[both])?;
        let shape = wiring.constant(tensor1(&[width as i64]))?;
        let own = wiring.onnx("Reshape", &[own, shape], vec![])?;
        sums = wiring.broadcasting(add(), [sums, own])?;
        bias = Some(wiring.op(Slice::new(1, gates, 2 * gates), &[both])?);
    }
    let operands = [
        (Operand::Weight, float(wiring, 2, 3)?),
        (Operand::Bias, bias),
        (Operand::Lengths, wiring.optional(4).map(|lengths| wiring.cast(lengths, DatumType::I64)).transpose()?),
        (Operand::Hidden, float(wiring, 5, 3)?),
        (Operand::Cells, float(wiring, 6, 3)?),
        (Operand::Peepholes, float(wiring, 7, 2)?),
    ];
    let mut inputs = tvec!(sums);
    for (operand, value) in operands {
        spec.operands.extend(value.map(|_| operand));
        inputs.extend(value);
    }
    let name = format!("{}.steps", wiring.name);
    let outputs = wiring.model.wire_node(name, Recurrent::new(spec, of_state)?, &inputs)?;
    let wanted: Vec<usize> = (0..outputs.len()).filter(|&output| wiring.wants(output)).collect();
    let finish = |output: usize| {
        let batch_axis = if output == 0 { 2 } else { 1 };
        let y = if batch_first { wiring.op(AxisOp::Move(batch_axis, 0), &[outputs[output]])? } else { outputs[output] };
        wiring.cast(y, kind)
    };
    wanted.into_iter().map(finish).collect()
}
