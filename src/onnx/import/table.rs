//! The table of ONNX ops. A node is imported only if an entry honours all of it.

use super::entry::{Entry, Method};
use super::wiring::{Wiring, unsupported};
use super::{
    arithmetic, broadcasting, contrib, control, pieces, recurrent, sequences, shapes, sites, standard, transformer,
    values,
};
use crate::onnx::order::all_nodes;
use crate::onnx::proto::{Graph, Model, Node};
use crate::onnx::tensor::{datum_type, is_nibbles, type_name};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use tract_core::internal::*;

const LISTS: &[&[Entry]] = &[
    broadcasting::OPS,
    control::OPS,
    pieces::OPS,
    sequences::OPS,
    shapes::OPS,
    values::OPS,
    standard::OPS,
    transformer::OPS,
    recurrent::OPS,
    contrib::OPS,
];

/// The nodes that stand for the uses of sites have types that begin so.
const PLACEHOLDER: &str = "tract_quant.";

/// By domain and type.
pub static TABLE: LazyLock<BTreeMap<(&str, &str), Vec<&Entry>>> = LazyLock::new(|| {
    let mut table = BTreeMap::<_, Vec<_>>::new();
    for entry in LISTS.iter().copied().flatten() {
        table.entry((entry.domain, entry.op_type)).or_default().push(entry);
    }
    table
});

fn entries(node: &Node) -> &[&'static Entry] {
    let table: &BTreeMap<(&str, &str), Vec<&'static Entry>> = &TABLE;
    table.get(&(node.domain_name(), &node.op_type)).map_or(&[], Vec::as_slice)
}

/// The entry of the node's op in that version of its domain.
pub fn find(node: &Node, opset: i64) -> Option<&'static Entry> {
    entries(node).iter().copied().find(|entry| (entry.opsets[0]..=entry.opsets[1]).contains(&opset))
}

/// Each form in the node that the table does not honour.
fn objections(node: &Node, opset: i64) -> Vec<String> {
    let op = || match node.domain_name() {
        "" => node.op_type.escape_debug().to_string(),
        domain => format!("{}.{}", domain.escape_debug(), node.op_type.escape_debug()),
    };
    match find(node, opset) {
        Some(entry) => entry.objections(node).into_iter().map(|objection| format!("{} {objection}", op())).collect(),
        None if entries(node).is_empty() => vec![op()],
        None => vec![format!("{} of opset {opset}", op())],
    }
}

/// Every op, attribute, input and type in the graph that is not honoured, each with the first place that has it.
pub fn missing(graph: &Graph, model: &Model) -> Vec<String> {
    let mut found = BTreeMap::<String, (String, usize)>::new();
    let mut note = |what: String, kind: &str, name: &str| {
        found.entry(what).or_insert_with(|| (format!("{kind} {name:?}"), 0)).1 += 1
    };
    let unknown = |code: i32| datum_type(code).is_err().then(|| type_name(code));
    let nodes = all_nodes(graph);
    for input in &graph.input {
        let what = match input.tensor_type() {
            None => Some("an input that is not a tensor".into()),
            Some(tensor) => unknown(tensor.elem_type),
        };
        if !graph.initializer.iter().any(|tensor| what.is_some() && tensor.name == input.name) {
            what.into_iter().for_each(|what| note(what, "input", &input.name));
        }
    }
    let graphs = [graph].into_iter().chain(nodes.iter().flat_map(|node| node.subgraphs()));
    for tensor in graphs.flat_map(|graph| &graph.initializer).filter(|tensor| !is_nibbles(tensor.data_type)) {
        unknown(tensor.data_type).into_iter().for_each(|what| note(what, "tensor", &tensor.name));
    }
    for node in nodes {
        let original = sites::original(node);
        let Some(node) = original.as_ref().or(Some(node).filter(|node| !node.op_type.starts_with(PLACEHOLDER))) else {
            continue;
        };
        let stored = node.attribute.iter().filter_map(|attribute| Some(attribute.t.as_ref()?.data_type));
        let made = stored
            .filter(|&code| !is_nibbles(code))
            .chain((node.standard_op() == "Cast").then(|| node.int("to", 0) as i32));
        let objections = objections(node, model.opset_of(node.domain_name()));
        objections.into_iter().chain(made.filter_map(unknown)).for_each(|what| note(what, "node", node.label()));
    }
    let line = |(what, (place, count))| match count {
        1 => format!("{what} ({place})"),
        _ => format!("{what} ({place} and {} more)", count - 1),
    };
    found.into_iter().map(line).collect()
}

/// Wires a node by its entry. Arithmetic on lengths stays symbolic where that is exact.
pub fn import(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let node = wiring.node;
    if let Some(objection) = objections(node, wiring.opset).pop() {
        return unsupported(objection);
    }
    if arithmetic::is_arithmetic(node.standard_op()) && wiring.inputs.iter().flatten().any(|&x| wiring.is_symbolic(x)) {
        if let Some(value) = arithmetic::fold(wiring) {
            return Ok(tvec!(wiring.constant(value)?));
        }
        for index in 0..wiring.inputs.len() {
            // Lengths of 32 bits are here as 64, so the integers that they meet must be too.
            if let Some(x) = wiring
                .optional(index)
                .filter(|&x| matches!(wiring.fact(x).datum_type, DatumType::TDim | DatumType::I32))
            {
                wiring.inputs[index] = Some(wiring.cast(x, DatumType::I64)?);
            }
        }
    }
    let outputs = match find(node, wiring.opset).map(|entry| entry.method) {
        Some(Method::Wire(import)) => import(wiring)?,
        Some(Method::Structural(_)) if node.op_type == "Identity" => tvec!(wiring.input(0)?),
        _ => bail!("{} cannot be part of another op", node.op_type),
    };
    // Only constants hold symbols, and only those that need to.
    let settled = |y: OutletId| match wiring.fact(y).konst.clone() {
        Some(value) if value.datum_type().is_tdim() => wiring.constant(value),
        _ => wiring.runtime(y),
    };
    outputs.into_iter().map(settled).collect()
}
