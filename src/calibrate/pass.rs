//! One sample on its way through a graph, a node at a time.

use crate::samples::Sample;
use tract_core::internal::*;
use tract_core::ops::konst::Const;

#[derive(Clone)]
pub struct Pass {
    /// By node.
    values: Vec<Option<TVec<TValue>>>,
    pub symbols: SymbolValues,
    /// Nodes whose values are given, whatever they would compute.
    pub held: Vec<(usize, TValue)>,
}

impl Pass {
    pub fn new(model: &TypedModel, sample: &Sample, symbols: SymbolValues) -> Pass {
        let mut values = vec![None; model.nodes().len()];
        model
            .inputs
            .iter()
            .zip(&sample.inputs)
            .for_each(|(input, value)| values[input.node] = Some(tvec!(value.clone())));
        Pass { values, symbols, held: vec![] }
    }

    pub fn value(&self, model: &TypedModel, outlet: OutletId) -> TractResult<TValue> {
        let constant = || Some(model.node(outlet.node).op_as::<Const>()?.val().clone().into_tvalue());
        self.values[outlet.node]
            .as_ref()
            .map(|values| values[outlet.slot].clone())
            .or_else(constant)
            .context("a value was dropped too soon")
    }

    pub fn inputs(&self, model: &TypedModel, node: &TypedNode) -> TractResult<TVec<TValue>> {
        node.inputs.iter().map(|&input| self.value(model, input)).collect()
    }

    pub fn outputs(&self, model: &TypedModel) -> TractResult<TVec<TValue>> {
        model.outputs.iter().map(|&output| self.value(model, output)).collect()
    }

    /// Whether a node's values have the same shapes here as in `other`.
    pub fn has_shapes_of(&self, other: &Pass, node: usize) -> bool {
        let [own, other] = [self, other].map(|pass| pass.values[node].iter().flatten().map(|value| value.shape()));
        own.eq(other)
    }

    /// Computes `node` with `op`. The values of the nodes in `done` are not needed after that.
    pub fn step(&mut self, model: &TypedModel, node: &TypedNode, op: &dyn TypedOp, done: &[usize]) -> TractResult<()> {
        self.step_on(self.inputs(model, node)?, node, op, done)
    }

    /// As [`Pass::step`], with other inputs.
    pub fn step_on(
        &mut self,
        inputs: TVec<TValue>,
        node: &TypedNode,
        op: &dyn TypedOp,
        done: &[usize],
    ) -> TractResult<()> {
        done.iter().for_each(|&id| self.values[id] = None);
        let context = EvalContext { symbols: &self.symbols, node_id: node.id, ..EvalContext::out_of_plan() };
        let outputs = match op.state(&context)? {
            Some(mut state) => state.eval(&context, op.as_op(), inputs),
            None => op.eval(&context, inputs),
        };
        let mut outputs = outputs.with_context(|| format!("evaluating {node}"))?;
        if let Some((_, value)) =
            self.held.iter().find(|(id, value)| *id == node.id && value.shape() == outputs[0].shape())
        {
            outputs[0] = value.clone();
        }
        // Some ops make a length that no input has.
        for (dim, &len) in
            node.outputs.iter().zip(&outputs).flat_map(|(output, value)| output.fact.shape.iter().zip(value.shape()))
        {
            if let TDim::Sym(symbol) = dim {
                self.symbols.set(symbol, len as i64);
            }
        }
        self.values[node.id] = Some(outputs);
        Ok(())
    }
}
