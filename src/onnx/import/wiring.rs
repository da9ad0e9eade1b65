//! The small graph in which one ONNX node becomes tract ops.

use super::entry::LATEST_OPSET;
use super::stock::Stock;
use crate::onnx::proto::{Attribute, Node};
use crate::passes::wire;
use tract_core::internal::*;
use tract_core::ops::cast::cast;
use tract_core::optim::CONST_FOLD_MEM_BUDGET;

/// One node, and the graph that it is wired in.
pub struct Wiring<'a> {
    pub node: &'a Node,
    /// The version of the node's domain.
    pub opset: i64,
    pub name: String,
    pub model: TypedModel,
    /// `None` where the node leaves one out.
    pub inputs: TVec<Option<OutletId>>,
    pub stock: &'a Stock,
    /// Imports another node through the table.
    pub import: super::entry::Import,
}

/// An error that no sizes of the inputs would cure, so that the model is refused when it is loaded.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl std::fmt::Display for Unsupported {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} is not supported", self.0)
    }
}

impl std::error::Error for Unsupported {}

pub fn unsupported<T>(what: impl Into<String>) -> TractResult<T> {
    Err(Unsupported(what.into()).into())
}

impl Wiring<'_> {
    /// Hands the node, with `inputs` as they are now, to tract's own importer.
    pub fn stock(&mut self) -> TractResult<TVec<OutletId>> {
        let inputs = self.inputs.iter().flatten().copied().collect();
        self.stock.wire(self.node, self.opset, &self.name, &mut self.model, inputs)
    }

    /// Wires a standard op of the latest opset, for an op that is a function of others.
    pub fn onnx(&mut self, op_type: &str, inputs: &[OutletId], attribute: Vec<Attribute>) -> TractResult<OutletId> {
        let input = vec!["x".into(); inputs.len()];
        let node = Node { op_type: op_type.into(), input, output: vec!["y".into()], attribute, ..Node::default() };
        let inputs = inputs.iter().copied().map(Some).collect();
        Ok(self.nested(&node, LATEST_OPSET, inputs, self.import)?[0])
    }

    /// Wires another node in this one's graph.
    pub fn nested(
        &mut self,
        node: &Node,
        opset: i64,
        inputs: TVec<Option<OutletId>>,
        import: super::entry::Import,
    ) -> TractResult<TVec<OutletId>> {
        let name = format!("{}.{}", self.name, self.model.nodes().len());
        let mut inner = Wiring { node, opset, name, model: std::mem::take(&mut self.model), inputs, ..*self };
        let outputs = import(&mut inner);
        inner.fold();
        self.model = inner.model;
        outputs
    }

    /// The value of an input that the op needs before the run. If this fails and the value follows from the sizes
    /// or from a small integer input, the graph is typed again for those that arrive.
    pub fn known(&self, index: usize) -> TractResult<Arc<Tensor>> {
        let value = self.fact(self.input(index)?).konst.clone();
        let plain = value.filter(|value| !value.datum_type().is_tdim() || value.cast_to::<i64>().is_ok());
        plain.with_context(|| format!("its input {index} must be known before the run"))
    }

    /// The same for an optional list of integers.
    pub fn known_ints(&self, index: usize) -> TractResult<Option<Vec<i64>>> {
        rule_if!(self.optional(index).is_some());
        Ok(Some(self.known(index)?.cast_to::<i64>()?.try_as_plain_ram()?.as_slice()?.to_vec()))
    }

    /// A length that only the run knows. The op that gives it must say that it `mints_runtime_symbols`.
    pub fn fresh(&self) -> TDim {
        self.model.symbols.new_with_prefix("varying").into()
    }

    /// Whether the node names this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.output.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn input(&self, index: usize) -> TractResult<OutletId> {
        self.optional(index).with_context(|| format!("its input {index} is missing"))
    }

    pub fn optional(&self, index: usize) -> Option<OutletId> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn fact(&self, outlet: OutletId) -> &TypedFact {
        &self.model.node(outlet.node).outputs[outlet.slot].fact
    }

    /// Whether it is a constant with symbols in it.
    pub fn is_symbolic(&self, outlet: OutletId) -> bool {
        self.fact(outlet).datum_type.is_tdim() && self.fact(outlet).konst.is_some()
    }

    pub fn op(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: &[OutletId]) -> TractResult<OutletId> {
        wire(&mut self.model, &self.name, op, inputs)
    }

    pub fn broadcasting(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: [OutletId; 2]) -> TractResult<OutletId> {
        Ok(wire_with_rank_broadcast(
            format!("{}.{}", self.name, self.model.nodes().len()),
            &mut self.model,
            op,
            &inputs,
        )?[0])
    }

    pub fn constant(&mut self, value: Tensor) -> TractResult<OutletId> {
        self.model.add_const(format!("{}.constant", self.name), value)
    }

    pub fn cast(&mut self, x: OutletId, to: DatumType) -> TractResult<OutletId> {
        if self.fact(x).datum_type == to {
            Ok(x)
        } else {
            wire(&mut self.model, &format!("{}.input", self.name), cast(to), &[x])
        }
    }

    /// Gives each node whose inputs are constant its value, if that is small.
    pub fn fold(&mut self) {
        for id in 0..self.model.nodes().len() {
            let node = self.model.node(id);
            let small = |fact: &TypedFact| {
                fact.shape.as_concrete().is_some_and(|shape| {
                    shape.iter().fold(fact.datum_type.size_of() as u64, |bytes, &dim| bytes.saturating_mul(dim as u64))
                        <= CONST_FOLD_MEM_BUDGET
                })
            };
            if node.inputs.is_empty()
                || !node.outputs.iter().all(|output| output.fact.konst.is_none() && small(&output.fact))
            {
                continue;
            }
            let value = |&input: &OutletId| {
                self.fact(input).konst.clone().filter(|k| k.is_plain_ram()).map(|k| k.into_tvalue())
            };
            // What fails here is left for the run, which may have the symbols that it needs.
            if let Some(Ok(Some(values))) =
                node.inputs.iter().map(value).collect::<Option<_>>().map(|inputs| node.op.eval_out_of_plan(inputs))
            {
                for (output, value) in self.model.node_mut(id).outputs.iter_mut().zip(values) {
                    output.fact.konst = Some(value.into_arc_tensor());
                }
            }
        }
    }
}

/// A negative axis counts from the end.
pub fn axis(axis: i64, rank: usize) -> TractResult<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), "axis {axis} is out of range for {rank} dimensions");
    Ok(axis.rem_euclid(rank as i64) as usize)
}
