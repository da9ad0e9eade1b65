//! From an ONNX document to a tract graph in which this crate's ops hold every site.
//!
//! Nodes are typed one at a time, in order, and shape arithmetic is folded on the way. That takes
//! time in proportion to the graph, where tract's own importer solves for the whole of it at once.

mod control;
mod dequantize;
mod entry;
mod inputs;
mod ops;
mod products;
mod recurrent;
mod sites;
mod standard;
mod stock;
mod table;
mod transformer;
mod walk;
mod wiring;

use super::Document;
use super::proto::Graph;
use super::rewrite::rewrite;
use crate::graph::{input_names, set_output_names, set_overridable_inputs};
use crate::ops::Linear;
use crate::passes::{Growing, Value, each_graph};
use tract_core::internal::*;
use walk::{Importer, Scope};

impl Document {
    /// The portable graph. Its weights are still slices of the file.
    pub fn import(&self) -> TractResult<TypedModel> {
        let (graph, symbols) = (rewrite(self, &mut sites::Placeholders), SymbolScope::default());
        let mut inputs = inputs::facts(&self.file.inputs_declared(), &symbols)?;
        let mut model = self.import_with(&graph, &inputs, &symbols)?;
        if bind_channels(&mut model, &mut inputs)? {
            model = self.import_with(&graph, &inputs, &symbols)?;
        }
        set_output_names(&mut model, graph.output.iter().map(|output| output.name.clone()).collect());
        let (given, declared) = (input_names(&model), graph.input.iter().map(|input| input.name.clone()));
        set_overridable_inputs(&mut model, declared.filter(|name| !given.contains(name)).collect());
        Ok(model)
    }

    fn import_with(
        &self,
        graph: &Graph,
        inputs: &[(String, TypedFact)],
        symbols: &SymbolScope,
    ) -> TractResult<TypedModel> {
        let (mut target, mut scope) = (Growing::new(symbols), Scope::default());
        for (name, fact) in inputs {
            scope.set(name, Value::Wire(target.model.add_source(name, fact.clone())?));
        }
        let outputs = Importer::new(self, symbols).graph(graph, &mut target, scope)?;
        target.finish(outputs)
    }
}

/// Exports may leave a number of channels symbolic that a weight fixes. Says whether any input changed.
#[allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]
fn bind_channels(model: &mut TypedModel, inputs: &mut [(String, TypedFact)]) -> TractResult<bool> {
    let (mut bound, mut changed) = (HashMap::new(), false);
    each_graph(model, &mut |model| {
        for node in model.nodes() {
            if let Some(linear) = node.op_as::<Linear>()
                && let Some(TDim::Sym(symbol)) = model.outlet_fact(node.inputs[0])?.shape.last()
            {
                bound.insert(symbol.clone(), linear.channels().to_dim());
            }
        }
        Ok(())
    })?;
    for (_, fact) in inputs {
        let shape: TVec<TDim> = fact.shape.iter().map(|dim| dim.substitute_all(&bound)).collect::<TractResult<_>>()?;
        changed |= *shape != *fact.shape;
        *fact = fact.datum_type.fact(shape);
    }
    Ok(changed)
}
