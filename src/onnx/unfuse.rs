//! Taking the weights out of ONNX Runtime's fused ops, into the `MatMul` and `Gather` nodes where sites are found.
//!
//! What is left is written with that runtime's other fused ops, so that a quantized file still runs there as one
//! would expect. A node in any form that this does not know stays as it is, for the importer to run or refuse.

use super::MICROSOFT;
use super::builder::{Builder, fresh_prefix};
use super::proto::{Attribute, Graph, Model, Node};
use std::collections::{HashMap, HashSet};

pub fn expose_weights(model: &Model, graph: &mut Graph) {
    // `Range` came with this opset.
    let opset = model.opset_of("");
    if opset >= 11 && model.opset_import.iter().any(|opset| opset.domain == MICROSOFT) {
        rewrite(graph, &mut Builder::new(opset, fresh_prefix(graph, "unfused")), &mut Facts::default());
    }
}

/// A name means one value throughout a model, so subgraphs add to the same facts.
#[derive(Default)]
struct Facts {
    /// Of each constant matrix.
    widths: HashMap<String, i64>,
    /// The values that may be a mask in a form that only `Attention` takes.
    odd_masks: HashSet<String>,
}

fn rewrite(graph: &mut Graph, builder: &mut Builder, facts: &mut Facts) {
    let matrices = graph.initializer.iter().filter(|tensor| tensor.dims.len() == 2);
    facts.widths.extend(matrices.map(|tensor| (tensor.name.clone(), tensor.dims[1])));
    let ranks = graph.input.iter().filter_map(|input| Some((&input.name, input.tensor_type()?.shape?.dim.len())));
    facts.odd_masks.extend(ranks.filter(|(_, rank)| matches!(rank, 1 | 4)).map(|(name, _)| name.clone()));
    for mut node in std::mem::take(&mut graph.node) {
        node.subgraphs_mut().for_each(|graph| rewrite(graph, builder, facts));
        let is_odd = |name: &String| facts.odd_masks.contains(name);
        if matches!(node.standard_op(), "Cast" | "Concat" | "Identity") && node.input.iter().any(is_odd) {
            facts.odd_masks.extend(node.output.iter().cloned());
        }
        let replaced = match (node.domain_name(), node.op_type.as_str()) {
            (MICROSOFT, "Attention") => attention(builder, &node, facts),
            (MICROSOFT, "EmbedLayerNormalization") => embedding(builder, &node),
            _ => None,
        };
        let nodes = std::mem::take(&mut builder.nodes);
        if replaced.is_some() { graph.node.extend(nodes) } else { graph.node.push(node) }
    }
}

fn has_only(node: &Node, attributes: &[&str], inputs: usize, outputs: usize) -> bool {
    let unnamed = |names: &[String], from: usize| names.iter().skip(from).all(String::is_empty);
    node.attribute.iter().all(|attribute| attributes.contains(&attribute.name.as_str()))
        && unnamed(&node.input, inputs)
        && unnamed(&node.output, outputs)
}

fn output(node: &Node, index: usize) -> &str {
    node.output.get(index).map_or("", String::as_str)
}

/// Has the newest node give these outputs.
fn give(builder: &mut Builder, outputs: &[&str]) -> Option<()> {
    let named = outputs.iter().rposition(|name| !name.is_empty())?;
    builder.nodes.last_mut()?.output = outputs[..=named].iter().map(|&name| name.into()).collect();
    Some(())
}

fn attention(builder: &mut Builder, node: &Node, facts: &Facts) -> Option<()> {
    const KEPT: [&str; 4] = ["mask_filter_value", "num_heads", "scale", "unidirectional"];
    const OFF: [&str; 2] = ["do_rotary", "past_present_share_buffer"];
    let known = has_only(node, &[&KEPT[..], &OFF, &["qkv_hidden_sizes"]].concat(), 6, 2);
    let usual = OFF.iter().all(|name| node.int(name, 0) == 0) && !facts.odd_masks.contains(node.input(3));
    let width = *facts.widths.get(node.input(1)).filter(|_| known && usual)?;
    let [q, k, v]: [i64; 3] =
        node.ints("qkv_hidden_sizes").map_or(Some([width / 3; 3]), |sizes| sizes.try_into().ok())?;
    ([q, k, v].iter().all(|part| (1..width).contains(part)) && q.checked_add(k)?.checked_add(v)? == width)
        .then_some(())?;

    let mut packed = builder.op("MatMul", &[node.input(0), node.input(1)]);
    builder.nodes.last_mut()?.name = node.name.clone();
    if !node.input(2).is_empty() {
        packed = builder.op("Add", &[&packed, node.input(2)]);
    }
    let [queries, keys, values] =
        [[0, q], [q, q + k], [q + k, width]].map(|[start, end]| builder.slice(&packed, 2, start, end));
    // `[keys and values, batch, heads, length, depth]`
    let (past, present) = (node.input(4), output(node, 1));
    if !present.is_empty() {
        let both = builder.slice(&packed, 2, q, width);
        let both = builder.reshape(&both, &[0, 0, 2, node.int("num_heads", 0), -1]);
        let new = builder.transpose(&both, &[2, 0, 3, 1, 4]);
        if !past.is_empty() {
            builder.concat(&[past, &new], 3);
        }
        give(builder, &[present])?;
    }
    let [past_keys, past_values] = [0, 1].map(|layer| match past {
        "" => String::new(),
        _ => {
            let layer = scalar(builder, layer);
            builder.op("Gather", &[past, &layer])
        }
    });
    let inputs = [&*queries, &keys, &values, "", node.input(3), node.input(5), &past_keys, &past_values];
    let attributes = node.attribute.iter().filter(|attribute| KEPT.contains(&attribute.name.as_str())).cloned();
    let unread = builder.node(MICROSOFT, "MultiHeadAttention", &inputs, attributes.collect());
    // ONNX Runtime reads a past only by way of the present.
    let presents =
        ["keys", "values"].map(|part| if past.is_empty() { String::new() } else { format!("{unread}_{part}") });
    give(builder, &[output(node, 0), &presents[0], &presents[1]])
}

fn scalar(builder: &mut Builder, value: i64) -> String {
    let list = builder.ints(&[value]);
    builder.reshape(&list, &[])
}

fn embedding(builder: &mut Builder, node: &Node) -> Option<()> {
    let [tokens, types, words, places, kinds, scale, bias, mask, positions] = std::array::from_fn(|at| node.input(at));
    let whole =
        [tokens, words, places, scale].iter().all(|name| !name.is_empty()) && types.is_empty() == kinds.is_empty();
    (whole && has_only(node, &["epsilon", "mask_index_type"], 9, 3)).then_some(())?;
    if !output(node, 1).is_empty() {
        // The number of tokens in each sequence, or zeros.
        let flags = if mask.is_empty() { builder.op("Sub", &[tokens, tokens]) } else { mask.into() };
        let (mut attributes, mut inputs) = (vec![Attribute::int("keepdims", 0)], vec![flags]);
        if builder.opset < 13 {
            attributes.push(Attribute::ints("axes", &[1]))
        } else {
            inputs.push(builder.ints(&[1]))
        }
        builder.node("", "ReduceSum", &inputs.iter().map(String::as_str).collect::<Vec<_>>(), attributes);
        give(builder, &[output(node, 1)])?;
    }
    let mut sum = builder.op("Gather", &[words, tokens]);
    if !types.is_empty() {
        let rows = builder.op("Gather", &[kinds, types]);
        sum = builder.op("Add", &[&sum, &rows]);
    }
    let mut positions = positions.to_owned();
    if positions.is_empty() {
        let (shape, [zero, one]) = (builder.op("Shape", &[tokens]), [0, 1].map(|value| scalar(builder, value)));
        let length = builder.op("Gather", &[&shape, &one]);
        positions = builder.op("Range", &[&zero, &length, &one]);
    }
    let rows = builder.op("Gather", &[places, &positions]);
    let epsilon = Attribute::float("epsilon", node.float("epsilon", 1e-12));
    builder.node(MICROSOFT, "SkipLayerNormalization", &[&sum, &rows, scale, bias], vec![epsilon]);
    give(builder, &[output(node, 0), "", "", output(node, 2)])
}
