//! ONNX Runtime's `FusedConv` and `FusedGemm`, as the standard ops that it made them from.
//!
//! Their weights are then sites like any other, and each runtime fuses the activations again in its own way.

use super::MICROSOFT;
use super::builder::{Builder, fresh_prefix};
use super::proto::{Attribute, Graph, Node};

/// The activations that are taken apart, each with its parameters in order.
const ACTIVATIONS: &[(&str, &[&str])] = &[
    ("", &[]),
    ("Clip", &["min", "max"]),
    ("Elu", &["alpha"]),
    ("HardSigmoid", &["alpha", "beta"]),
    ("HardSwish", &[]),
    ("LeakyRelu", &["alpha"]),
    ("Relu", &[]),
    ("Selu", &["alpha", "gamma"]),
    ("Sigmoid", &[]),
    ("Softplus", &[]),
    ("Softsign", &[]),
    ("Tanh", &[]),
    ("ThresholdedRelu", &["alpha"]),
];

/// A node with any other activation stays as it is.
pub fn split_activations(graph: &mut Graph, opset: i64) {
    if has_fused_node(graph) {
        split_with(&mut Builder::new(opset, fresh_prefix(graph, "split")), graph);
    }
}

fn standard_type(node: &Node) -> Option<&str> {
    node.op_type.strip_prefix("Fused").filter(|op| node.domain == MICROSOFT && matches!(*op, "Conv" | "Gemm"))
}

fn has_fused_node(graph: &Graph) -> bool {
    graph.node.iter().any(|node| standard_type(node).is_some() || node.subgraphs().any(has_fused_node))
}

fn split_with(builder: &mut Builder, graph: &mut Graph) {
    for mut node in std::mem::take(&mut graph.node) {
        node.subgraphs_mut().for_each(|inner| split_with(builder, inner));
        if expand(builder, &node).is_none() {
            graph.node.push(node);
            continue;
        }
        builder.nodes[0].name = node.name;
        builder.nodes.last_mut().expect("the product is there").output = node.output;
        graph.node.append(&mut builder.nodes);
    }
}

/// Adds nothing if it gives `None`.
fn expand(builder: &mut Builder, node: &Node) -> Option<String> {
    let (op, activation) = (standard_type(node)?, node.text("activation", ""));
    let (_, names) = ACTIVATIONS.iter().find(|known| known.0 == activation)?;
    let value = |(index, &name): (usize, &&'static str)| {
        let listed = node.floats("activation_params").and_then(|values| values.get(index).copied());
        Some((name, listed.or_else(|| node.attribute(&format!("activation_{name}"))?.f)?))
    };
    let parameters: Vec<(&str, f32)> = names.iter().enumerate().filter_map(value).collect();
    if node.output.len() != 1 || (activation == "Clip" && parameters.len() != 2) {
        return None;
    }
    let own = node.attribute.iter().filter(|attribute| !attribute.name.starts_with("activation")).cloned().collect();
    let inputs = [0, 1, 2].map(|input| node.input(input));
    let mut y = builder.node("", op, &inputs[..if inputs[2].is_empty() { 2 } else { 3 }], own);
    if !node.input(3).is_empty() {
        y = builder.op("Add", &[&y, node.input(3)]);
    }
    Some(match activation {
        "" => y,
        "Clip" if builder.opset >= 11 => {
            let [low, high] = [0, 1].map(|bound| builder.scalar(parameters[bound].1));
            builder.op("Clip", &[&y, &low, &high])
        }
        _ => builder.node(
            "",
            activation,
            &[&y],
            parameters.iter().map(|&(name, value)| Attribute::float(name, value)).collect(),
        ),
    })
}
