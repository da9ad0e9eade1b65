//! What each node reads, and an order of the nodes that can run.

use super::proto::{Graph, Node};
use std::collections::HashSet;
use tract_core::internal::*;

/// Every name that a node reads, its subgraphs' reads of outer values included.
pub fn reads(node: &Node) -> Vec<&str> {
    node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).chain(captured(node)).collect()
}

/// The outer values that a node's subgraphs read, each once.
pub fn captured(node: &Node) -> Vec<&str> {
    let mut names = Vec::new();
    for graph in node.subgraphs() {
        let made = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
        let local: HashSet<&str> = given(graph).chain(made).collect();
        let inner = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name.as_str()));
        names.extend(inner.filter(|name| !local.contains(name)));
    }
    names.sort_unstable();
    names.dedup();
    names
}

fn given(graph: &Graph) -> impl Iterator<Item = &str> {
    graph
        .input
        .iter()
        .map(|input| input.name.as_str())
        .chain(graph.initializer.iter().map(|tensor| tensor.name.as_str()))
        .chain(graph.sparse_initializer.iter().map(|sparse| sparse.values.name.as_str()))
}

/// The nodes of a graph and of all the graphs within it.
pub fn all_nodes(graph: &Graph) -> Vec<&Node> {
    graph.node.iter().flat_map(|node| [node].into_iter().chain(node.subgraphs().flat_map(all_nodes))).collect()
}

/// Puts each node after those that it reads from, moving as few as it can.
pub fn sort(graph: &mut Graph, outer: &[String]) -> TractResult<()> {
    let mut known: HashSet<&str> = given(graph).chain(outer.iter().map(String::as_str)).collect();
    let (mut order, mut waiting) = (Vec::new(), HashMap::<&str, Vec<usize>>::new());
    let mut unseen: Vec<Vec<&str>> = graph.node.iter().map(reads).collect();
    for index in 0..graph.node.len() {
        let mut ready = vec![index];
        while let Some(index) = ready.pop() {
            if let Some(missing) = std::iter::from_fn(|| unseen[index].pop()).find(|name| !known.contains(name)) {
                waiting.entry(missing).or_default().push(index);
                continue;
            }
            order.push(index);
            for output in &graph.node[index].output {
                known.insert(output);
                ready.extend(waiting.remove(output.as_str()).unwrap_or_default());
            }
        }
    }
    let made: HashSet<&str> = graph.node.iter().flat_map(|node| &node.output).map(String::as_str).collect();
    if let Some((name, nodes)) = waiting.iter().min_by_key(|(name, nodes)| (made.contains(**name), nodes[0])) {
        let node = graph.node[nodes[0]].label();
        ensure!(made.contains(name), "node {node:?} reads {name:?}, which nothing produces");
        bail!("its graph has a cycle through node {node:?}");
    }
    if let Some(output) = graph.output.iter().find(|output| !known.contains(output.name.as_str())) {
        bail!("nothing produces its output {:?}", output.name);
    }
    graph.node = order.into_iter().map(|index| std::mem::take(&mut graph.node[index])).collect();
    for node in &mut graph.node {
        let outer: Vec<String> = captured(node).into_iter().map(str::to_owned).collect();
        node.subgraphs_mut().try_for_each(|graph| sort(graph, &outer))?;
    }
    Ok(())
}
