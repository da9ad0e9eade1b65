//! The small graph in which one ONNX node becomes tract ops.

use crate::onnx::proto::Node;
use crate::passes::wire;
use tract_core::internal::*;
use tract_core::ops::cast::cast;
use tract_core::optim::CONST_FOLD_MEM_BUDGET;

/// One node, and the graph that it is wired in.
pub struct Wiring<'a> {
    pub node: &'a Node,
    pub opset: i64,
    pub name: String,
    pub model: TypedModel,
    /// `None` where the node leaves one out.
    pub inputs: TVec<Option<OutletId>>,
}

impl Wiring<'_> {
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
