//! The small graph in which one ONNX node becomes tract ops.

use super::entry::{Import, LATEST_OPSET};
use super::sizes::Sizes;
use super::stock::Stock;
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::tensor::Unsupported;
use crate::ops::dynamic::check_size;
use std::fmt;
use tract_core::internal::*;
use tract_core::ops::array::MultiBroadcastTo;
use tract_core::ops::cast::cast;
use tract_core::ops::konst::Const;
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
    /// By input, whether its elements have four bits in the file. They have eight here.
    pub nibbles: TVec<bool>,
    pub stock: &'a Stock,
    pub sizes: &'a Sizes,
    /// The graph that the node will join, and its outlet for each source of `model`.
    pub outer: (&'a TypedModel, &'a HashMap<OutletId, OutletId>),
    /// Imports another node through the table.
    pub import: Import,
}

/// The error of an op that needs the value of this input before the run.
#[derive(Debug)]
pub struct NotKnown(usize);

impl fmt::Display for NotKnown {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "its input {} must be known before the run", self.0)
    }
}

impl std::error::Error for NotKnown {}

pub fn unsupported<T>(what: impl Into<String>) -> TractResult<T> {
    Err(Unsupported(what.into()).into())
}

impl Wiring<'_> {
    /// Hands the node, with `inputs` as they are now, to tract's own importer.
    pub fn stock(&mut self) -> TractResult<TVec<OutletId>> {
        let inputs = self.inputs.iter().flatten().copied().collect();
        let outputs = self.stock.wire(self.node, self.opset, &self.next_name(), &mut self.model, inputs)?;
        self.fold()?;
        Ok(outputs)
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
        import: Import,
    ) -> TractResult<TVec<OutletId>> {
        let name = self.next_name() + ".";
        let nibbles = tvec![false; inputs.len()];
        let mut inner = Wiring { nibbles, node, opset, name, model: std::mem::take(&mut self.model), inputs, ..*self };
        let outputs = import(&mut inner);
        self.model = inner.model;
        outputs
    }

    /// The value of an input that the op needs before the run. If this fails and the value follows from the sizes
    /// or from a small integer input, the graph is typed again for those that arrive.
    pub fn known(&self, index: usize) -> TractResult<Arc<Tensor>> {
        let value = self.fact(self.input(index)?).konst.clone();
        let plain = value.filter(|value| !value.datum_type().is_tdim() || value.cast_to::<i64>().is_ok());
        Ok(plain.ok_or(NotKnown(index))?)
    }

    /// The same for an optional list of integers.
    pub fn known_ints(&self, index: usize) -> TractResult<Option<Vec<i64>>> {
        rule_if!(self.optional(index).is_some());
        Ok(Some(self.known(index)?.cast_to::<i64>()?.try_as_plain_ram()?.as_slice()?.to_vec()))
    }

    /// A length that only the run knows. The op that gives it must say that it `mints_runtime_symbols`.
    pub fn fresh(&self) -> TDim {
        self.sizes.fresh(&self.model.symbols)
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

    /// A symbolic constant as integers that the run computes. Anything else stays as it is.
    pub fn runtime(&mut self, x: OutletId) -> TractResult<OutletId> {
        if self.fact(x).datum_type.is_tdim() { self.cast(x, DatumType::I64) } else { Ok(x) }
    }

    fn next_name(&self) -> String {
        format!("{}:{}", self.name, self.model.nodes().len())
    }

    /// Wires an op with one output. tract's `wire_node` would compute a constant result of any size.
    pub fn op(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: &[OutletId]) -> TractResult<OutletId> {
        let op = op.into();
        let mut facts = op.output_facts(&inputs.iter().map(|&x| self.fact(x)).collect::<TVec<_>>())?;
        // tract would go on with its algebra on values that were left to the run, at any cost.
        facts.iter_mut().for_each(|fact| fact.uniform_tdim = None);
        // An empty result needs no inputs, and tract's rewrites get its other lengths wrong.
        if let [fact] = &facts[..]
            && fact.shape.contains(&TDim::Val(0))
            && !(fact.shape.is_concrete() || op.is::<MultiBroadcastTo>() || op.mints_runtime_symbols())
        {
            let zero = self.constant(Tensor::zero_scalar_dt(fact.datum_type)?)?;
            return self.op(MultiBroadcastTo { shape: fact.shape.clone() }, &[zero]);
        }
        let id = self.model.add_node(self.next_name(), op, facts)?;
        inputs.iter().enumerate().try_for_each(|(slot, &x)| self.model.add_edge(x, InletId::new(id, slot)))?;
        self.fold_node(id)?;
        Ok(id.into())
    }

    pub fn constant(&mut self, value: impl IntoArcTensor) -> TractResult<OutletId> {
        let value = without_needless_symbols(value.into_arc_tensor());
        Ok(self.model.add_node(self.next_name(), Const::new(value.clone())?, tvec!(value.try_into()?))?.into())
    }

    pub fn cast(&mut self, x: OutletId, to: DatumType) -> TractResult<OutletId> {
        if self.fact(x).datum_type == to { Ok(x) } else { self.op(cast(to), &[x]) }
    }

    /// Gives each node whose inputs are constant its value, if that is small.
    pub fn fold(&mut self) -> TractResult<()> {
        (0..self.model.nodes().len()).try_for_each(|id| self.fold_node(id))
    }

    fn fold_node(&mut self, id: usize) -> TractResult<()> {
        let node = self.model.node(id);
        let facts = || node.outputs.iter().map(|output| &output.fact);
        if node.inputs.is_empty() || facts().any(|fact| fact.konst.is_some()) {
            return Ok(());
        }
        facts().try_for_each(|fact| check_size(fact.shape.iter().filter_map(TDim::as_i64)))?;
        let bytes = |fact: &TypedFact| {
            Some(fact.shape.as_concrete()?.iter().product::<usize>() as u64 * fact.datum_type.size_of() as u64)
        };
        let value = |&x: &OutletId| self.fact(x).konst.clone().filter(|k| k.is_plain_ram()).map(|k| k.into_tvalue());
        let values = if facts().all(|fact| bytes(fact) == Some(0)) {
            let empty =
                |fact: &TypedFact| Some(Tensor::zero_dt(fact.datum_type, fact.shape.as_concrete()?).ok()?.into());
            facts().map(empty).collect()
        } else if facts().all(|fact| bytes(fact).is_some_and(|bytes| bytes <= CONST_FOLD_MEM_BUDGET)) {
            // What fails here is left for the run, which may have the symbols that it needs.
            node.inputs
                .iter()
                .map(value)
                .collect::<Option<_>>()
                .and_then(|inputs| node.op.eval_out_of_plan(inputs).ok()?)
        } else {
            None
        };
        for (output, value) in self.model.node_mut(id).outputs.iter_mut().zip(values.into_iter().flatten()) {
            output.fact = value.into_arc_tensor().try_into()?;
        }
        Ok(())
    }
}

/// Plain integers, if it is a tensor of lengths that are all numbers.
fn without_needless_symbols(tensor: Arc<Tensor>) -> Arc<Tensor> {
    let dims = tensor.datum_type().is_tdim().then(|| tensor.to_plain_array_view::<TDim>().ok()).flatten();
    let plain = dims.is_some_and(|dims| dims.iter().all(|dim| dim.as_i64().is_some()));
    plain.then(|| Some(tensor.cast_to::<i64>().ok()?.into_owned().into())).flatten().unwrap_or(tensor)
}

/// A negative axis counts from the end.
pub fn axis(axis: i64, rank: usize) -> TractResult<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), "axis {axis} is out of range for {rank} dimensions");
    Ok(axis.rem_euclid(rank as i64) as usize)
}
