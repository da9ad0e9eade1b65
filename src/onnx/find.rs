//! Finding the sites of an ONNX graph and its subgraphs.

use super::constant::{Constant, Data, Dequantized, Scope, is_row_major};
use super::document::{Document, Form, Use};
use super::order::{captured, reads};
use super::proto::{Graph, Node};
use super::recognize::{self, Blocks};
use super::tensor::{FLOAT, float_type};
use super::{ACTIVATIONS_KEY, File, forms, rewrite};
use crate::site::{Reason, Site, Sites};
use std::collections::HashSet;
use tract_core::internal::*;
use tract_quant_kernels::Precision;

impl Document {
    pub fn new(file: File) -> TractResult<Document> {
        let activations =
            file.model.metadata(ACTIVATIONS_KEY).map(forms::parse_activations).transpose()?.unwrap_or_default();
        let mut finder =
            Finder { file: &file, sites: Sites::default(), uses: HashMap::new(), position: 0, activations };
        finder.graph(&file.graph, Scope::new());
        let mut document = Document { sites: finder.sites.into_list(), uses: finder.uses, file };
        if document.sites.iter().any(|site| site.as_float().is_some()) {
            document.mark_other_uses();
        }
        Ok(document)
    }

    /// Finds the float tensors that would stay in the file even if every site were quantized.
    fn mark_other_uses(&mut self) {
        let remaining = rewrite::remaining_constants(self);
        for usage in self.uses.values().filter(|usage| remaining.contains(&usage.source)) {
            self.sites[usage.site].reason.get_or_insert(Reason::OtherUses);
        }
    }
}

/// What lies before and after the values of one graph.
struct Neighbours<'a> {
    readers: HashMap<&'a str, Option<&'a Node>>,
    /// The outputs of `DequantizeLinear`.
    dequantized: HashSet<&'a str>,
    /// Each `DynamicQuantizeLinear`, by its codes and its zero point.
    dynamic: HashMap<[&'a str; 2], &'a Node>,
}

impl<'a> Neighbours<'a> {
    fn new(graph: &'a Graph) -> Neighbours<'a> {
        let mut readers: HashMap<&str, Option<&Node>> =
            graph.output.iter().map(|output| (&*output.name, None)).collect();
        for node in &graph.node {
            for name in reads(node) {
                readers.entry(name).and_modify(|reader| *reader = None).or_insert(Some(node));
            }
        }
        let nodes = |op: &'static str| graph.node.iter().filter(move |node| node.standard_op() == op);
        let dequantized = nodes("DequantizeLinear").flat_map(|node| &node.output).map(String::as_str).collect();
        let dynamic = nodes("DynamicQuantizeLinear")
            .filter(|node| node.output.len() == 3 && node.output.iter().all(|name| !name.is_empty()))
            .map(|node| ([&*node.output[0], &*node.output[2]], node))
            .collect();
        Neighbours { readers, dequantized, dynamic }
    }

    fn only_reader(&self, node: &Node) -> Option<&'a Node> {
        *self.readers.get(node.output[0].as_str())?
    }
}

struct Finder<'a> {
    file: &'a File,
    sites: Sites,
    uses: HashMap<usize, Use>,
    position: usize,
    activations: HashMap<String, Precision>,
}

impl Finder<'_> {
    fn graph(&mut self, graph: &Graph, mut scope: Scope) {
        let inputs: HashSet<&str> = graph.input.iter().map(|input| input.name.as_str()).collect();
        scope.retain(|name, _| !inputs.contains(name.as_str()));
        for tensor in &graph.initializer {
            let constant = Constant::of_tensor(&tensor.name, tensor, inputs.contains(tensor.name.as_str()));
            scope.extend(constant.map(|constant| (tensor.name.clone(), constant)));
        }
        for node in &graph.node {
            let constant = Constant::of_node(node, &scope)
                .or_else(|| recognize::decoded(node, &scope))
                .or_else(|| Dequantized::of_node(node, &scope));
            scope.extend(node.output.first().cloned().zip(constant));
        }
        let around = Neighbours::new(graph);
        for node in &graph.node {
            let outer: Scope =
                captured(node).into_iter().filter_map(|name| Some((name.into(), scope.get(name)?.clone()))).collect();
            node.subgraphs().for_each(|inner| self.graph(inner, outer.clone()));
            if node.output.len() == 1 && !node.input(0).is_empty() && !node.input(1).is_empty() {
                let usage = self.float_use(node, &around, &scope).or_else(|| self.quantized_use(node, &around, &scope));
                self.uses.extend(usage.map(|usage| (self.position, usage)));
            }
            self.position += 1;
        }
    }

    fn float_use(&mut self, node: &Node, around: &Neighbours, scope: &Scope) -> Option<Use> {
        let op =
            ["MatMul", "Gemm", "Conv", "ConvTranspose", "Gather"].into_iter().find(|&op| op == node.standard_op())?;
        let on_left = op == "Gather" || (matches!(op, "MatMul" | "Gemm") && !scope.contains_key(node.input(1)));
        let input = usize::from(!on_left);
        let constant = scope
            .get(node.input(input))
            .filter(|constant| constant.len() > 0 && !constant.repeats(0) && !constant.repeats(1))?;
        let (kind, stored, rank) = (float_type(constant.data_type)?, &constant.stored, constant.axes.len());
        let groups = usize::try_from(node.int("group", 1)).ok().filter(|&groups| groups > 0)?;
        let matrix = |row: usize| Ok((row, vec![1 - row]));
        let (form, axes) = match (op, rank) {
            ("MatMul", 2) => (Form::MatMul, matrix(input)),
            ("Gemm", 2) => (Form::Gemm, matrix(input ^ usize::from(node.int(["transA", "transB"][input], 0) != 0))),
            ("Gather", 2) => {
                let axis = node.int("axis", 0).rem_euclid(2) as usize;
                (Form::Gather { columns: axis == 1 }, matrix(axis))
            }
            ("Conv", 3..=5) if constant.axes[0].0.is_multiple_of(groups) => {
                let form = Form::Conv(constant.axes[2..].iter().map(|axis| axis.0).collect());
                let depthwise = groups > 1 && constant.axes[1].0 == 1;
                (form, if depthwise { Err(Reason::Depthwise) } else { Ok((0, (2..rank).chain([1]).collect())) })
            }
            ("ConvTranspose", _) => (Form::MatMul, Err(Reason::TransposedConv)),
            ("MatMul", _) => (Form::MatMul, Err(Reason::NotAMatrix)),
            _ => return None,
        };
        let site = match (axes, &stored.data) {
            (Err(reason), _) => {
                let site = self.sites.skipped(Site::skipped(&stored.name, stored.shape.clone(), kind, reason));
                self.sites.add_user(site, op, node.label());
                return None;
            }
            (Ok((row, cols)), Data::Plain(..)) => {
                self.sites.float(&stored.name, stored.shape.clone(), groups, constant.matrix(row, &cols)?)
            }
            (Ok((row, cols)), Data::Dequantized(weight)) => {
                let mut matrix = weight.matrix(constant, row, &cols)?;
                // Activations that the graph has rounded already are not rounded a second time.
                if around.dequantized.contains(node.input(1 - input)) {
                    matrix.activations = Precision::Float;
                }
                self.quantized_site(Blocks { name: stored.name.clone(), matrix, data_type: constant.data_type }, groups)
            }
            (Ok((row, cols)), Data::Blocks(matrix)) => {
                let in_order: Vec<_> = [row].iter().chain(&cols).map(|&axis| constant.axes[axis]).collect();
                let blocks =
                    Blocks { name: stored.name.clone(), matrix: matrix.clone(), data_type: constant.data_type };
                (is_row_major(&in_order) && in_order[0].0 == matrix.rows)
                    .then(|| self.quantized_site(blocks, groups))?
            }
        };
        self.file.release_pages();
        let found = self.sites.add_user(site, op, node.label());
        if stored.overridable {
            found.reason = Some(Reason::Overridable);
        }
        Some(Use { site, form, input, data_type: constant.data_type, source: stored.name.clone() })
    }

    fn quantized_use(&mut self, node: &Node, around: &Neighbours, scope: &Scope) -> Option<Use> {
        let (blocks, form, op, input) = if let Some(blocks) = recognize::product(node, scope) {
            (blocks, Form::MatMulNBits, "MatMul", 1)
        } else if around
            .only_reader(node)
            .is_some_and(|reader| reader.standard_op() == "Cast" && reader.int("to", 0) == i64::from(FLOAT))
            && let Some(dynamic) = around.dynamic.get(&[node.input(0), node.input(2)])
        {
            let form = Form::MatMulInteger { input: dynamic.input(0).into(), scale: dynamic.output[1].clone() };
            (recognize::integer_product(node, scope)?, form, "MatMul", 1)
        } else {
            let mut blocks = recognize::table(node, scope)?;
            let width = blocks.matrix.cols;
            // Without its padding, a tied table is the very matrix that its product has.
            if let Some(reader) = around.only_reader(node) {
                blocks.matrix.cols = recognize::kept_columns(reader, scope, &blocks.matrix).unwrap_or(width);
            }
            (blocks, Form::GatherBlockQuantized(width), "Gather", 0)
        };
        let (data_type, source) = (blocks.data_type, blocks.name.clone());
        let site = self.quantized_site(blocks, 1);
        self.sites.add_user(site, op, node.label());
        Some(Use { site, form, input, data_type, source })
    }

    fn quantized_site(&mut self, mut blocks: Blocks, groups: usize) -> usize {
        blocks.matrix.activations = self.activations.get(&blocks.name).copied().unwrap_or(blocks.matrix.activations);
        self.sites.quantized(&blocks.name, groups, blocks.matrix)
    }
}
