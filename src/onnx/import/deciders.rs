//! The small inputs whose values, and not only their sizes, decide how a graph is typed.

use crate::onnx::order::{all_nodes, reads};
use crate::onnx::proto::{Graph, Node};
use std::collections::HashSet;
use tract_core::internal::*;

/// Longer inputs are data, and a plan for each of their values would never be used twice.
const LONGEST: usize = 16;

/// Whether an input may be typed as a constant.
pub fn is_small(fact: &TypedFact, floats: bool) -> bool {
    fact.rank() <= 1
        && fact.shape.iter().all(|dim| dim.as_i64().is_none_or(|len| len <= LONGEST as i64))
        && (floats || !fact.datum_type.is_float())
}

/// The conditions of its `If` nodes.
pub fn conditions(graph: &Graph) -> Vec<String> {
    all_nodes(graph).into_iter().filter(|node| node.standard_op() == "If").map(|node| node.input(0).into()).collect()
}

/// The values whose elements these are computed from, themselves included.
pub fn sources<'a>(graph: &'a Graph, names: &'a [String]) -> HashSet<&'a str> {
    // Sibling branches may use one name for different values.
    let mut producers = HashMap::<&str, Vec<&Node>>::new();
    for node in all_nodes(graph).into_iter().filter(|node| !matches!(node.standard_op(), "Shape" | "Size")) {
        node.output.iter().for_each(|name| producers.entry(name).or_default().push(node));
    }
    let (mut found, mut todo) = (HashSet::new(), names.iter().map(String::as_str).collect::<Vec<_>>());
    while let Some(name) = todo.pop() {
        if !name.is_empty() && found.insert(name) {
            todo.extend(producers.get(name).into_iter().flatten().flat_map(|node| reads(node)));
        }
    }
    found
}

/// The integer that an `Equal` node compares an input with, such as the sample rate that picks a branch.
pub fn tested_value(graph: &Graph, input: &str) -> Option<i64> {
    let (nodes, mut aliases) = (all_nodes(graph), HashSet::from([input]));
    let constant = |name: &str| {
        let node = nodes.iter().find(|node| node.standard_op() == "Constant" && node.output.iter().any(|y| y == name));
        let stored = node.and_then(|node| node.attribute.first()?.t.as_deref());
        match stored.or_else(|| graph.initializer.iter().find(|tensor| tensor.name == name)) {
            Some(tensor) => tensor.lone_integer(),
            None => node?.attribute("value_int")?.i,
        }
    };
    for node in &nodes {
        match node.standard_op() {
            "Cast" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" if aliases.contains(node.input(0)) => {
                aliases.extend(node.output.first().map(String::as_str));
            }
            "Equal" => {
                if let Some(at) = (0..2).find(|&at| aliases.contains(node.input(at))) {
                    return constant(node.input(1 - at));
                }
            }
            _ => {}
        }
    }
    None
}
