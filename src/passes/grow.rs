//! Building a large graph from pieces of others, in time that is linear in its size.
//!
//! tract's `wire_node` and `add_const` look through every node that is already there.

use super::wire::wire;
use crate::ops::{After, symbols_of};
use tract_core::internal::*;
use tract_core::ops::cast::cast;
use tract_core::ops::konst::Const;

/// A constant gets another node for every so many readers, since tract's passes compare each pair of a node's readers.
const MOST_READERS: usize = 256;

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
        if let Some(&outlet) = self.constants.get(&tensor)
            && self.model.outlet_successors(outlet).len() < MOST_READERS
        {
            return Ok(outlet);
        }
        let outlet = self.constant(tensor.clone())?;
        self.constants.insert(tensor, outlet);
        Ok(outlet)
    }

    /// A node for the tensor, whether or not it has one.
    pub fn constant(&mut self, tensor: Arc<Tensor>) -> TractResult<OutletId> {
        let (name, fact) = (format!("constant ({})", self.model.nodes().len()), TypedFact::try_from(tensor.clone())?);
        Ok(self.model.add_node(name, Const::new(tensor)?, tvec!(fact))?.into())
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
    #[allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]
    fn keep_origins(&mut self) -> TractResult<()> {
        let model = &mut self.model;
        let mut origins = HashMap::new();
        for node in model.nodes().iter().filter(|node| node.op.mints_runtime_symbols()) {
            for symbol in node.outputs.iter().flat_map(|output| output.fact.shape.iter()).flat_map(TDim::symbols) {
                origins.entry(symbol).or_insert(node.id);
            }
        }
        origins.retain(|_, id| !model.node(*id).inputs.is_empty());
        let (mut live, mut wanted, mut inputs) = (vec![false; model.nodes().len()], vec![], vec![]);
        let mut todo: Vec<usize> =
            model.outputs.iter().map(|output| output.node).filter(|_| !origins.is_empty()).collect();
        loop {
            while let Some(id) = todo.pop() {
                if !std::mem::replace(&mut live[id], true) {
                    todo.extend(model.node(id).inputs.iter().map(|input| input.node));
                    wanted.extend(symbols_of(model.node(id)).iter().filter_map(|symbol| origins.get(symbol)));
                }
            }
            let Some(dead) = std::iter::from_fn(|| wanted.pop()).find(|&id: &usize| !live[id]) else { break };
            todo.push(dead);
            inputs.push(dead.into());
        }
        if !inputs.is_empty() {
            inputs.insert(0, model.outputs[0]);
            model.outputs[0] = wire(model, "after", After, &inputs)?;
        }
        Ok(())
    }
}
