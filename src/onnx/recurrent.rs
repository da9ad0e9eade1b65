//! What finding sites needs to know of `RNN`, `GRU` and `LSTM` nodes.

use super::constant::{Constant, Data, Scope, Stored, listed_ints};
use super::proto::Node;
use super::tensor::float_type;
use std::collections::HashMap;
use tract_quant_kernels::recurrent::Cell;

/// The most nodes between a layer and the tensors that its weight is assembled from.
const MAX_DEPTH: usize = 4;

pub fn cell(node: &Node) -> Option<Cell> {
    match node.standard_op() {
        "RNN" => Some(Cell::Rnn),
        "GRU" => Some(Cell::Gru { linear_before_reset: node.int("linear_before_reset", 0) != 0 }),
        "LSTM" => Some(Cell::Lstm { coupled: node.int("input_forget", 0) != 0 }),
        _ => None,
    }
}

/// For each direction, whether it runs backwards.
pub fn directions(node: &Node) -> &'static [bool] {
    match node.text("direction", "forward") {
        "bidirectional" => &[false, true],
        "reverse" => &[true],
        _ => &[false],
    }
}

/// PyTorch stores the gates in another order than ONNX does, and may leave it to the graph to cut
/// them apart and join them again. This follows such nodes, along the first axis.
pub struct Assembler<'a> {
    pub scope: &'a Scope,
    pub producers: &'a HashMap<&'a str, &'a Node>,
    /// The most bytes that one weight may come to.
    pub limit: usize,
}

impl Assembler<'_> {
    pub fn constant(&self, name: &str) -> Option<Constant> {
        self.follow(name, MAX_DEPTH)
    }

    fn follow(&self, name: &str, depth: usize) -> Option<Constant> {
        if let Some(constant) = self.scope.get(name) {
            return Some(constant.clone());
        }
        let node = self.producers.get(name).filter(|node| depth > 0 && node.input.len() <= 5)?;
        let first = self.follow(node.input(0), depth - 1)?;
        let (mut shape, (kind, bytes)) = (first.shape(), first.plain()?);
        let (list, size) = (|name, input| listed_ints(node, self.scope, name, input), float_type(kind)?.size());
        let bytes = match node.standard_op() {
            "Unsqueeze" if list("axes", 1)? == [0] => {
                shape.insert(0, 1);
                bytes.clone()
            }
            "Slice" if list("axes", 3)? == [0] && (node.input(4).is_empty() || list("steps", 4)? == [1]) => {
                let (len, row) = (*shape.first()?, size * shape[1..].iter().product::<usize>());
                let bound = |values: Vec<i64>| Some(usize::try_from(*values.first()?).ok()?.min(len));
                let (start, end) = (bound(list("starts", 1)?)?, bound(list("ends", 2)?)?);
                shape[0] = end.checked_sub(start)?;
                bytes.slice(start * row..end * row)
            }
            "Concat" if node.int("axis", 1) == 0 && !shape.is_empty() => {
                let mut joined = bytes.to_vec();
                for name in &node.input[1..] {
                    let part =
                        self.follow(name, depth - 1).filter(|part| part.shape().get(1..) == Some(&shape[1..]))?;
                    let (_, more) =
                        part.plain().filter(|(own, more)| *own == kind && joined.len() + more.len() <= self.limit)?;
                    joined.extend_from_slice(more);
                    shape[0] += part.axes[0].0;
                }
                joined.into()
            }
            _ => return None,
        };
        let stored =
            Stored { name: first.stored.name.clone(), shape, data: Data::Plain(kind, bytes), overridable: false };
        Some(Constant::new(stored, first.data_type))
    }
}
