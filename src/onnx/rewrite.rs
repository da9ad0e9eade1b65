//! Replacing each use of a site with one of a few core operations, and the standard ops around it.
//!
//! The writer and the importer differ only in what they put in the core.

use super::Document;
use super::builder::{Builder, fresh_prefix};
use super::order::reads;
use super::proto::{Attribute, Graph, Node};
use super::tensor::FLOAT;
use super::uses::{Form, Use};
use std::collections::HashSet;

/// Each method adds nodes that take and give `f32`, and returns the name of their result.
pub trait Core {
    fn replaces(&self, site: usize) -> bool;
    /// `x · weightᵀ` over the last axis of `x`.
    fn product(&mut self, builder: &mut Builder, site: usize, x: &str) -> String;
    /// The rows at `indices`, padded to `width`.
    fn lookup(&mut self, builder: &mut Builder, site: usize, indices: &str, width: usize) -> String;
    /// The convolution that `node` describes. `bias` may be empty.
    fn conv(
        &mut self,
        builder: &mut Builder,
        site: usize,
        x: &str,
        bias: &str,
        node: &Node,
        window: &[usize],
    ) -> String;
    /// What stands for a node that stays whole, in its own types. Each of `uses` is a [`Form::Operand`].
    fn whole(&mut self, builder: &mut Builder, node: Node, uses: &[&Use]) -> Node;
}

/// The document's graph with uses replaced, less the constants that only they needed.
pub fn rewrite(document: &Document, core: &mut dyn Core) -> Graph {
    let mut graph = document.file.graph.clone();
    let builder = Builder::new(document.file.opset(), fresh_prefix(&graph, "q"));
    let mut rewriter = Rewriter { document, core, builder, position: 0, orphans: HashSet::new() };
    rewriter.graph(&mut graph);
    prune(&mut graph, &mut rewriter.orphans);
    graph
}

/// The values that are still there when every use has been replaced.
pub fn remaining_constants(document: &Document) -> HashSet<String> {
    struct Forget;
    impl Core for Forget {
        fn replaces(&self, _: usize) -> bool {
            true
        }
        fn product(&mut self, builder: &mut Builder, _: usize, x: &str) -> String {
            builder.op("", &[x])
        }
        fn lookup(&mut self, builder: &mut Builder, _: usize, indices: &str, _: usize) -> String {
            builder.op("", &[indices])
        }
        fn conv(&mut self, builder: &mut Builder, _: usize, x: &str, bias: &str, _: &Node, _: &[usize]) -> String {
            builder.op("", &[x, bias])
        }
        fn whole(&mut self, _: &mut Builder, mut node: Node, uses: &[&Use]) -> Node {
            uses.iter().for_each(|usage| node.input[usage.input].clear());
            node
        }
    }
    fn collect(graph: Graph, names: &mut HashSet<String>) {
        names.extend(graph.initializer.into_iter().map(|tensor| tensor.name));
        for mut node in graph.node {
            node.subgraphs_mut().for_each(|graph| collect(std::mem::take(graph), names));
            names.extend(node.output);
        }
    }
    let mut names = HashSet::new();
    collect(rewrite(document, &mut Forget), &mut names);
    names
}

struct Rewriter<'a> {
    document: &'a Document,
    core: &'a mut dyn Core,
    builder: Builder,
    position: usize,
    /// Values that have lost a reader.
    orphans: HashSet<String>,
}

impl Rewriter<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        for mut node in std::mem::take(&mut graph.node) {
            node.subgraphs_mut().for_each(|graph| self.graph(graph));
            let all = self.document.uses.get(&self.position).into_iter().flatten();
            let uses: Vec<&Use> = all.filter(|usage| self.core.replaces(usage.site)).collect();
            self.position += 1;
            let Some(usage) = uses.first() else {
                graph.node.push(node);
                continue;
            };
            self.orphans.extend(node.input.iter().cloned());
            if let Form::Operand { .. } = usage.form {
                let node = self.core.whole(&mut self.builder, node, &uses);
                self.builder.nodes.push(node);
            } else {
                let y = self.replace(&node, usage);
                self.builder.cast(&y, FLOAT, usage.data_type);
                let last = self.builder.nodes.last_mut().expect("a core adds a node");
                (last.name, last.output) = (node.name, node.output);
            }
            graph.node.append(&mut self.builder.nodes);
        }
    }

    fn replace(&mut self, node: &Node, usage: &Use) -> String {
        let (builder, core, site) = (&mut self.builder, &mut *self.core, usage.site);
        let weight = self.document.sites[site].weight.as_ref().expect("a use has a weight");
        let (rows, cols) = (weight.rows() as i64, weight.cols() as i64);
        let float = |builder: &mut Builder, input: usize| match node.input(input) {
            "" => String::new(),
            name => builder.cast(name, usage.data_type, FLOAT),
        };
        let other = 1 - usage.input;
        let is_transposed = node.int(["transA", "transB"][other], 0) != 0;
        let swap_last_two = |builder: &mut Builder, x: &str| {
            builder.node("", "Einsum", &[x], vec![Attribute::text("equation", "...ij->...ji")])
        };
        let operand = |builder: &mut Builder| {
            let x = float(builder, other);
            if is_transposed { swap_last_two(builder, &x) } else { x }
        };
        let scaled = |builder: &mut Builder, x: String, name: &str| match node.float(name, 1.0) {
            1.0 => x,
            factor => builder.with_scalar("Mul", &x, factor),
        };
        match &usage.form {
            Form::Operand { .. } => unreachable!("such a node stays whole"),
            Form::Einsum(contraction) => {
                let x = float(builder, other);
                contraction.build(builder, &x, cols, |builder, x| core.product(builder, site, x))
            }
            Form::Gather { columns: false } => core.lookup(builder, site, node.input(1), cols as usize),
            Form::GatherBlockQuantized(width) => core.lookup(builder, site, node.input(1), *width),
            Form::Gather { columns: true } => {
                let indices = builder.reshape(node.input(1), &[-1]);
                let picked = core.lookup(builder, site, &indices, cols as usize);
                let (y, height) = (builder.transpose(&picked, &[1, 0]), builder.ints(&[cols]));
                let tail = builder.op("Shape", &[node.input(1)]);
                let shape = builder.concat(&[&height, &tail], 0);
                builder.op("Reshape", &[&y, &shape])
            }
            Form::Conv(window) => {
                let (x, bias) = (float(builder, 0), float(builder, 2));
                core.conv(builder, site, &x, &bias, node, window)
            }
            Form::MatMul if usage.input == 0 => {
                // The rank is unknown here. `x` is `[..., cols, n]`, or `[cols]` with no `n`.
                let x = operand(builder);
                let shape = builder.op("Shape", &[&x]);
                let (batch, last_two) = (builder.slice(&shape, 0, 0, -2), builder.slice(&shape, 0, -2, i64::MAX));
                let (n, one) = (builder.slice(&last_two, 0, 1, 2), builder.ints(&[1]));
                let (lead, n_or_one) = (builder.ints(&[-1, cols]), builder.concat(&[&n, &one], 0));
                let n_or_one = builder.slice(&n_or_one, 0, 0, 1);
                let stacked = builder.concat(&[&lead, &n_or_one], 0);
                let x = builder.op("Reshape", &[&x, &stacked]);
                let x = builder.transpose(&x, &[0, 2, 1]);
                let y = core.product(builder, site, &x);
                let (y, height) = (builder.transpose(&y, &[0, 2, 1]), builder.ints(&[rows]));
                let shape = builder.concat(&[&batch, &height, &n], 0);
                let y = builder.op("Reshape", &[&y, &shape]);
                scaled(builder, y, "alpha")
            }
            Form::MatMul => {
                let x = operand(builder);
                let y = core.product(builder, site, &x);
                scaled(builder, y, "alpha")
            }
            Form::MatMulNBits(order) => {
                let (mut x, bias) = (float(builder, 0), float(builder, 5));
                if let Some(order) = order {
                    let order = builder.ints(order);
                    x = builder.node("", "Gather", &[&x, &order], vec![Attribute::int("axis", -1)]);
                }
                let y = core.product(builder, site, &x);
                if bias.is_empty() { y } else { builder.op("Add", &[&y, &bias]) }
            }
            Form::MatMulInteger { input, scale } => {
                let scale = builder.with_scalar("Max", scale, f32::MIN_POSITIVE);
                let unit = builder.op("Reciprocal", &[&scale]);
                let x = builder.op("Mul", &[input, &unit]);
                core.product(builder, site, &x)
            }
            Form::Gemm => {
                let mut x = float(builder, other);
                if is_transposed == (other == 0) {
                    // From opset 29 on, the left operand may have any rank.
                    x = match other == 0 && builder.opset >= 29 {
                        true => swap_last_two(builder, &x),
                        false => builder.transpose(&x, &[1, 0]),
                    };
                }
                let mut y = core.product(builder, site, &x);
                if other == 1 {
                    y = builder.transpose(&y, &[1, 0]);
                }
                y = scaled(builder, y, "alpha");
                if !node.input(2).is_empty() && node.float("beta", 1.0) != 0.0 {
                    let bias = float(builder, 2);
                    let bias = scaled(builder, bias, "beta");
                    y = builder.op("Add", &[&y, &bias]);
                }
                y
            }
        }
    }
}

/// Removes the orphans that nothing reads, and then what only they read.
fn prune(graph: &mut Graph, orphans: &mut HashSet<String>) {
    let mut live: HashSet<String> = graph.output.iter().chain(&graph.input).map(|value| value.name.clone()).collect();
    let mut kept = Vec::with_capacity(graph.node.len());
    for mut node in std::mem::take(&mut graph.node).into_iter().rev() {
        if matches!(&node.output[..], [output] if orphans.contains(output) && !live.contains(output)) {
            orphans.extend(node.input);
            continue;
        }
        node.subgraphs_mut().for_each(|graph| prune(graph, orphans));
        live.extend(reads(&node).into_iter().map(str::to_owned));
        kept.push(node);
    }
    kept.reverse();
    graph.node = kept;
    let stays = |name: &String| live.contains(name) || !orphans.contains(name);
    graph.initializer.retain(|tensor| stays(&tensor.name));
    graph.value_info.retain(|value| stays(&value.name));
}
