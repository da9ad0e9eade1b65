//! Building a large graph from pieces of others, in time that is linear in its size.
//!
//! tract's `wire_node` and `add_const` look through every node that is already there.

use super::wire::wire;
use crate::ops::After;
use tract_core::internal::*;
use tract_core::ops::cast::cast;
use tract_core::ops::konst::Const;

#[derive(Clone)]
pub enum Value {
    /// It gets a node only once an op needs it at run time.
    Constant(Arc<Tensor>),
    Wire(OutletId),
}

#[derive(Default)]
pub struct Growing {
    pub model: TypedModel,
    constants: HashMap<Arc<Tensor>, OutletId>,
}

impl From<TypedModel> for Growing {
    fn from(model: TypedModel) -> Growing {
        Growing { model, constants: HashMap::new() }
    }
}

impl Growing {
    pub fn new(symbols: &SymbolScope) -> Growing {
        TypedModel { symbols: symbols.clone(), ..TypedModel::default() }.into()
    }

    pub fn outlet(&mut self, value: Value) -> TractResult<OutletId> {
        let tensor = match value {
            Value::Wire(outlet) => return Ok(outlet),
            Value::Constant(tensor) => tensor,
        };
        if let Some(&outlet) = self.constants.get(&tensor) {
            return Ok(outlet);
        }
        let (name, fact) = (format!("constant ({})", self.model.nodes().len()), TypedFact::try_from(tensor.clone())?);
        let outlet = self.model.add_node(name, Const::new(tensor.clone())?, tvec!(fact))?.into();
        self.constants.insert(tensor, outlet);
        Ok(outlet)
    }

    /// Copies the nodes that `outlet` of `from` depends on. `known` has those that are here already.
    pub fn graft(
        &mut self,
        from: &TypedModel,
        outlet: OutletId,
        known: &mut HashMap<OutletId, OutletId>,
    ) -> TractResult<Value> {
        let constant = |outlet: OutletId| {
            from.node(outlet.node).outputs[outlet.slot].fact.konst.clone().filter(|k| k.is_plain_ram())
        };
        let value = |outlet, known: &HashMap<_, _>| {
            constant(outlet).map(Value::Constant).or_else(|| known.get(&outlet).copied().map(Value::Wire))
        };
        let mut todo = vec![outlet];
        while let Some(&next) = todo.last() {
            let node = from.node(next.node);
            if value(next, known).is_some() {
                todo.pop();
            } else if let Some(&missing) = node.inputs.iter().find(|&&input| value(input, known).is_none()) {
                todo.push(missing);
            } else {
                let inputs = node.inputs.iter().filter_map(|&input| value(input, known));
                let inputs: TVec<OutletId> = inputs.map(|input| self.outlet(input)).collect::<TractResult<_>>()?;
                let id = self.model.add_node(
                    &node.name,
                    node.op.clone(),
                    node.outputs.iter().map(|output| output.fact.clone()).collect(),
                )?;
                for (slot, input) in inputs.into_iter().enumerate() {
                    self.model.add_edge(input, InletId::new(id, slot))?;
                }
                known.extend(
                    (0..node.outputs.len()).map(|slot| (OutletId::new(node.id, slot), OutletId::new(id, slot))),
                );
            }
        }
        value(outlet, known).context("it was just copied")
    }

    /// Symbolic integers go out as plain ones.
    pub fn finish(mut self, outputs: Vec<Value>) -> TractResult<TypedModel> {
        self.model.outputs.clear();
        for value in outputs {
            let mut output = self.outlet(value)?;
            if self.model.outlet_fact(output)?.datum_type.is_tdim() {
                output = wire(&mut self.model, "output.i64", cast(DatumType::I64), &[output])?;
            }
            self.model.outputs.push(output);
        }
        self.keep_origins()?;
        self.model.compact()?;
        Ok(self.model)
    }

    /// A node that finds a length must run, even if nothing but that length is used of it.
    fn keep_origins(&mut self) -> TractResult<()> {
        let (order, model) = (self.model.eval_order()?, &mut self.model);
        let lengths = |node: &TypedNode| {
            node.outputs
                .iter()
                .flat_map(|output| output.fact.shape.iter().chain(&output.fact.uniform_tdim).flat_map(TDim::symbols))
                .collect::<Vec<_>>()
        };
        let live = || order.iter().map(|&id| model.node(id));
        let origins = model
            .inputs
            .iter()
            .map(|input| model.node(input.node))
            .chain(live().filter(|node| node.op.mints_runtime_symbols()));
        let found: Vec<Symbol> = origins.flat_map(lengths).collect();
        let missing: Vec<Symbol> = live().flat_map(lengths).filter(|symbol| !found.contains(symbol)).collect();
        let needed = model.nodes().iter().filter(|node| {
            node.op.mints_runtime_symbols() && lengths(node).iter().any(|symbol| missing.contains(symbol))
        });
        let inputs: Vec<OutletId> =
            model.outputs.first().copied().into_iter().chain(needed.map(|node| node.id.into())).collect();
        if inputs.len() > 1 {
            model.outputs[0] = wire(model, "after", After, &inputs)?;
        }
        Ok(())
    }
}
