//! Finding the sites of an ONNX graph and its subgraphs.

use super::activation::split_activations;
use super::constant::{Constant, Data, Dequantized, Scope, is_row_major};
use super::einsum::Contraction;
use super::order::{captured, reads};
use super::proto::{Graph, Node};
use super::recognize::{self, Blocks};
use super::recurrent::{self, Assembler};
use super::tensor::{FLOAT, float_type};
use super::uses::{Form, Use};
use super::{ACTIVATIONS_KEY, Document, File, MICROSOFT, forms, rewrite};
use crate::site::{Reason, Site, Sites};
use std::collections::HashSet;
use tract_core::internal::*;
use tract_quant_kernels::Precision;
use tract_quant_kernels::recurrent::Cell;

impl Document {
    pub fn new(mut file: File) -> TractResult<Document> {
        split_activations(&mut file.graph, file.model.opset());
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
        for usage in self.uses.values().flatten().filter(|usage| remaining.contains(&usage.source)) {
            self.sites[usage.site].reason.get_or_insert(Reason::OtherUses);
        }
    }
}

/// What lies before and after the values of one graph.
struct Neighbours<'a> {
    readers: HashMap<&'a str, Option<&'a Node>>,
    /// The nodes that may be steps in assembling a recurrent layer's weight.
    producers: HashMap<&'a str, &'a Node>,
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
        let steps = ["Slice", "Concat", "Unsqueeze"].into_iter().flat_map(nodes);
        let producers = steps.filter_map(|node| Some((node.output.first()?.as_str(), node))).collect();
        Neighbours { readers, producers, dequantized, dynamic }
    }

    fn only_reader(&self, node: &Node) -> Option<&'a Node> {
        *self.readers.get(node.output[0].as_str())?
    }
}

/// How a node sees one of its inputs as a matrix.
struct View {
    op: &'static str,
    input: usize,
    form: Form,
    groups: usize,
    /// The axes that the rows run over and those that the columns do, or why it is not a matrix.
    axes: Result<(Vec<usize>, Vec<usize>), Reason>,
}

struct Finder<'a> {
    file: &'a File,
    sites: Sites,
    uses: HashMap<usize, Vec<Use>>,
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
            let uses: Vec<Use> = match recurrent::cell(node) {
                _ if node.input(0).is_empty() || node.input(1).is_empty() => vec![],
                Some(cell) => [1, 2]
                    .into_iter()
                    .filter_map(|input| self.recurrent_use(node, cell, input, &around, &scope))
                    .collect(),
                None if node.output.len() == 1 => self
                    .float_use(node, &around, &scope)
                    .or_else(|| self.quantized_use(node, &around, &scope))
                    .into_iter()
                    .collect(),
                None => vec![],
            };
            self.uses.extend((!uses.is_empty()).then_some((self.position, uses)));
            self.position += 1;
        }
    }

    fn float_use(&mut self, node: &Node, around: &Neighbours, scope: &Scope) -> Option<Use> {
        let flag = |name: &str| node.int(name, 0) != 0;
        let is_fused = (node.domain.as_str(), node.op_type.as_str()) == (MICROSOFT, "FusedMatMul");
        let ops = ["MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Gather"];
        let op = if is_fused { "MatMul" } else { ops.into_iter().find(|&op| op == node.standard_op())? };
        let on_left =
            op == "Gather" || (matches!(op, "MatMul" | "Gemm" | "Einsum") && !scope.contains_key(node.input(1)));
        let input = usize::from(!on_left);
        let constant = scope.get(node.input(input))?;
        let (shape, rank) = (constant.shape(), constant.axes.len());
        let groups = usize::try_from(node.int("group", 1)).ok().filter(|&groups| groups > 0)?;
        let matrix = |row: usize| Ok((vec![row], vec![1 - row]));
        let transposes = |input: usize| flag(["transA", "transB"][input]);
        // Only `Einsum` can transpose a value of unknown rank.
        if is_fused && (flag("transBatchA") || flag("transBatchB") || (transposes(1 - input) && self.file.opset() < 12))
        {
            return None;
        }
        let (form, axes) = match (op, rank) {
            ("MatMul", 2) => (Form::MatMul, matrix(input ^ usize::from(transposes(input)))),
            ("Gemm", 2) => (Form::Gemm, matrix(input ^ usize::from(transposes(input)))),
            ("Einsum", 2..) if node.input.len() == 2 => match Contraction::new(node, input, &shape) {
                Some(contraction) => (Form::Einsum(contraction.clone()), Ok(contraction.matrix_axes())),
                None => (Form::MatMul, Err(Reason::NotAMatrix)),
            },
            ("Gather", 2) => {
                let axis = node.int("axis", 0).rem_euclid(2) as usize;
                (Form::Gather { columns: axis == 1 }, matrix(axis))
            }
            ("Conv", 3..=5) if shape[0].is_multiple_of(groups) => {
                let axes = (vec![0], (2..rank).chain([1]).collect());
                (
                    Form::Conv(shape[2..].into()),
                    if groups > 1 && shape[1] == 1 { Err(Reason::Depthwise) } else { Ok(axes) },
                )
            }
            ("ConvTranspose", 3..) => {
                let rows: Vec<usize> = (2..rank).chain([1]).collect();
                let form = Form::Operand { order: [&rows[..], &[0]].concat(), shape };
                (form, if groups > 1 { Err(Reason::TransposedConv) } else { Ok((rows, vec![0])) })
            }
            ("MatMul", _) => (Form::MatMul, Err(Reason::NotAMatrix)),
            _ => return None,
        };
        self.add_use(
            node,
            constant,
            View { op, input, form, groups, axes },
            around.dequantized.contains(node.input(1 - input)),
        )
    }

    /// `input` is 1 for the weight of the layer's inputs, and 2 for that of its state. All directions are one matrix.
    fn recurrent_use(
        &mut self,
        node: &Node,
        cell: Cell,
        input: usize,
        around: &Neighbours,
        scope: &Scope,
    ) -> Option<Use> {
        let constant =
            Assembler { scope, producers: &around.producers, limit: self.file.len() }.constant(node.input(input))?;
        let (shape, directions) = (constant.shape(), recurrent::directions(node).len());
        if !matches!(shape[..], [found, rows, _] if found == directions && rows.is_multiple_of(cell.gates())) {
            return None;
        }
        let op = ["RNN", "GRU", "LSTM"].into_iter().find(|&op| op == node.op_type)?;
        let groups = if input == 2 { directions * cell.matrices() } else { 1 };
        let (form, axes) = (Form::Operand { shape, order: vec![0, 1, 2] }, Ok((vec![0, 1], vec![2])));
        self.add_use(node, &constant, View { op, input, form, groups, axes }, false)
    }

    /// `rounded` says whether the graph has rounded the activations already. They are not rounded a second time.
    fn add_use(&mut self, node: &Node, constant: &Constant, view: View, rounded: bool) -> Option<Use> {
        let View { op, input, form, groups, axes } = view;
        let (kind, stored) = (float_type(constant.data_type)?, &constant.stored);
        if constant.len() == 0 || constant.repeats(0) || constant.repeats(1) {
            return None;
        }
        let blocks = |matrix| Blocks { name: stored.name.clone(), matrix, data_type: constant.data_type };
        let site = match (axes, &stored.data) {
            (Err(reason), _) => {
                let site = self.sites.skipped(Site::skipped(&stored.name, stored.shape.clone(), kind, reason));
                self.sites.add_user(site, op, node.label());
                return None;
            }
            (Ok((rows, cols)), Data::Plain(..)) => {
                self.sites.float(&stored.name, stored.shape.clone(), groups, constant.matrix(&rows, &cols)?)
            }
            (Ok((rows, cols)), Data::Dequantized(weight)) => {
                let mut matrix = weight.matrix(constant, &rows, &cols)?;
                if rounded {
                    matrix.activations = Precision::Float;
                }
                self.quantized_site(blocks(matrix), groups)
            }
            (Ok((rows, cols)), Data::Blocks(matrix)) => {
                let in_order: Vec<_> = rows.iter().chain(&cols).map(|&axis| constant.axes[axis]).collect();
                let height: usize = in_order[..rows.len()].iter().map(|axis| axis.0).product();
                (is_row_major(&in_order) && height == matrix.rows)
                    .then(|| self.quantized_site(blocks(matrix.clone()), groups))?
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
        let (blocks, form, op, input) = if let Some((blocks, order)) = recognize::product(node, scope) {
            (blocks, Form::MatMulNBits(order), "MatMul", 1)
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
