//! Inlining model-local functions, which tract ignores and which may hide weights.

use super::builder::fresh_prefix;
use super::proto::{Function, Graph, Model, Node};
use super::{DOMAIN, MAX_DEPTH, MAX_NODES};
use tract_core::internal::*;

/// Replaces every call with the function's body. This crate's own functions stay.
/// A model past the limits on size and nesting is refused.
pub fn inline(model: &mut Model, graph: &mut Graph) -> TractResult<()> {
    let (own, functions): (Vec<_>, Vec<_>) =
        std::mem::take(&mut model.functions).into_iter().partition(|f| f.domain == DOMAIN);
    model.functions = own;

    for opset in functions.iter().flat_map(|function| &function.opset_import) {
        if model.opset_import.iter().all(|known| known.domain != opset.domain) {
            model.opset_import.push(opset.clone());
        }
    }
    let functions = functions.iter().map(|f| ((f.domain.as_str(), f.name.as_str(), f.overload.as_str()), f)).collect();
    let mut inliner = Inliner { functions, prefix: fresh_prefix(graph, "call"), calls: 0, nodes: 0 };
    graph.node = inliner.expand(std::mem::take(&mut graph.node), 0)?;
    Ok(())
}

struct Inliner<'a> {
    functions: HashMap<(&'a str, &'a str, &'a str), &'a Function>,
    prefix: String,
    calls: usize,
    nodes: usize,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: Vec<Node>, depth: usize) -> TractResult<Vec<Node>> {
        ensure!(depth <= MAX_DEPTH, "its functions and subgraphs nest more than {MAX_DEPTH} deep");
        self.nodes += nodes.len();
        ensure!(self.nodes <= MAX_NODES, "it has more than {MAX_NODES} nodes, counting those of its functions");
        let mut expanded = Vec::new();
        for mut node in nodes {
            let Some(&function) =
                self.functions.get(&(node.domain.as_str(), node.op_type.as_str(), node.overload.as_str()))
            else {
                for graph in node.subgraphs_mut() {
                    graph.node = self.expand(std::mem::take(&mut graph.node), depth + 1)?;
                }
                expanded.push(node);
                continue;
            };
            self.calls += 1;
            let mut body = function.node.clone();
            Call { function, node: &node, prefix: format!("{}{}/", self.prefix, self.calls) }.bind(&mut body);
            expanded.extend(self.expand(body, depth + 1)?);
        }
        Ok(expanded)
    }
}

struct Call<'a> {
    function: &'a Function,
    node: &'a Node,
    prefix: String,
}

impl Call<'_> {
    fn rename(&self, name: &mut String) {
        let position = |names: &[String]| names.iter().position(|formal| formal == name);
        let output = position(&self.function.output).and_then(|index| self.node.output.get(index));
        *name = match (position(&self.function.input), output.filter(|output| !output.is_empty())) {
            (Some(index), _) => self.node.input(index).to_owned(),
            (None, Some(output)) => output.clone(),
            (None, None) if name.is_empty() => return,
            (None, None) => format!("{}{name}", self.prefix),
        };
    }

    fn bind(&self, nodes: &mut [Node]) {
        for node in nodes {
            node.name.clear();
            node.input.iter_mut().chain(&mut node.output).for_each(|name| self.rename(name));
            for graph in node.subgraphs_mut() {
                graph.input.iter_mut().chain(&mut graph.output).for_each(|value| self.rename(&mut value.name));
                graph.initializer.iter_mut().for_each(|tensor| self.rename(&mut tensor.name));
                graph.value_info.clear();
                self.bind(&mut graph.node);
            }
            node.attribute.retain_mut(|attribute| {
                let reference = attribute.ref_attr_name.as_str();
                if reference.is_empty() {
                    return true;
                }
                let default = || self.function.attribute_proto.iter().find(|default| default.name == reference);
                let Some(mut value) = self.node.attribute(reference).or_else(default).cloned() else { return false };
                value.name = std::mem::take(&mut attribute.name);
                *attribute = value;
                true
            });
        }
    }
}
