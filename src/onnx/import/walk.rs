//! Going through a graph's nodes, each of which is wired in a small graph of its own and then kept.

use super::dequantize::dynamic_scale;
use super::stock::Stock;
use super::wiring::{Wiring, unsupported};
use super::{ops, sites, table};
use crate::onnx::proto::{Graph, Node, Tensor as Stored};
use crate::onnx::tensor::is_nibbles;
use crate::onnx::{Document, MAX_NODES};
use crate::passes::{Growing, Value};
use std::collections::HashSet;
use tract_core::internal::*;

/// The most that the fixed dimensions of one value may multiply to.
const MAX_ELEMENTS: i64 = 1 << 32;

/// The values that a node can see.
#[derive(Default)]
pub struct Scope {
    values: HashMap<String, Value>,
    /// The constants whose elements have four bits in the file, and eight here.
    nibbles: HashSet<String>,
}

impl Scope {
    pub fn set(&mut self, name: &str, value: Value) {
        self.values.insert(name.to_owned(), value);
    }

    pub fn get(&self, name: &str) -> TractResult<Value> {
        self.values.get(name).cloned().with_context(|| format!("nothing produces {name:?}"))
    }

    /// The part of it that has these names.
    pub fn part(&self, names: &[&str]) -> TractResult<Scope> {
        let values = names.iter().map(|&name| Ok((name.to_owned(), self.get(name)?))).collect::<TractResult<_>>()?;
        let nibbles = names.iter().filter_map(|&name| self.nibbles.get(name).cloned()).collect();
        Ok(Scope { values, nibbles })
    }
}

pub struct Importer<'a> {
    document: &'a Document,
    stock: Stock,
    pub symbols: &'a SymbolScope,
    /// The symbols of the model's inputs.
    given: Vec<Symbol>,
    /// Nodes so far. It makes their names unique.
    count: usize,
}

/// Between shapes, these give shapes. With other integers they give plain ones, which are many times faster.
const ARITHMETIC: [&str; 13] = [
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Min",
    "Max",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "Where",
];

impl<'a> Importer<'a> {
    pub fn new(document: &'a Document, symbols: &'a SymbolScope) -> Importer<'a> {
        Importer { document, stock: Stock::new(symbols), symbols, given: symbols.all_symbols(), count: 0 }
    }

    /// Adds the graph's nodes to `target`, and returns its outputs. `scope` has its inputs.
    pub fn graph(&mut self, graph: &Graph, target: &mut Growing, mut scope: Scope) -> TractResult<Vec<Value>> {
        for tensor in &graph.initializer {
            self.define(&tensor.name, tensor, &mut scope).with_context(|| format!("tensor {:?}", tensor.name))?;
        }
        for node in &graph.node {
            self.count += 1;
            // A loop's body is gone through again for each shape that turns out to vary.
            ensure!(self.count <= 8 * MAX_NODES, "its loops nest too deeply to be typed");
            self.node(node, target, &mut scope)
                .with_context(|| format!("node {:?} ({})", node.label(), node.op_type))?;
        }
        graph.output.iter().map(|output| scope.get(&output.name)).collect()
    }

    fn define(&self, name: &str, tensor: &Stored, scope: &mut Scope) -> TractResult<()> {
        scope.set(name, Value::Constant(self.stock.tensor(tensor)?.into()));
        scope.nibbles.extend(is_nibbles(tensor.data_type).then(|| name.to_owned()));
        Ok(())
    }

    pub fn name(&self, node: &Node) -> String {
        format!("{} ({})", node.label(), self.count)
    }

    fn node(&mut self, node: &Node, target: &mut Growing, scope: &mut Scope) -> TractResult<()> {
        let stored = node.attribute("value").and_then(|value| value.t.as_deref());
        let values = match (node.standard_op(), stored, node.output.first()) {
            ("Constant", Some(tensor), Some(name)) => return self.define(name, tensor, scope),
            ("If", ..) => self.branch(node, target, scope)?,
            ("Loop", ..) => self.repeat(node, target, scope)?,
            ("Scan", ..) => self.scan(node, target, scope)?,
            _ => self.plain(node, target, scope)?,
        };
        let names = node.output.iter().filter(|name| !name.is_empty() || node.subgraphs().next().is_some());
        names.zip(values).for_each(|(name, value)| scope.set(name, value));
        Ok(())
    }

    fn plain(&mut self, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Value>> {
        let op = node.op_type.as_str();
        ensure!(
            matches!(op, "DequantizeLinear" | "Cast") || !node.input.iter().any(|name| scope.nibbles.contains(name)),
            "tract cannot compute it on 4-bit integers"
        );
        let (name, opset) = (self.name(node), self.document.file.model.opset_of(node.domain_name()));
        let mut wiring = Wiring {
            node,
            opset,
            name,
            model: Growing::new(self.symbols).model,
            inputs: tvec!(),
            stock: &self.stock,
            import,
        };
        let mut known = HashMap::new();
        for (index, name) in node.input.iter().enumerate() {
            let outlet = match (!name.is_empty()).then(|| scope.get(name)).transpose()? {
                Some(Value::Constant(tensor)) => Some(wiring.model.add_const(index.to_string(), tensor)?),
                Some(Value::Wire(outlet)) => {
                    let source =
                        wiring.model.add_source(format!("{index} in"), target.model.outlet_fact(outlet)?.clone())?;
                    known.insert(source, outlet);
                    Some(source)
                }
                None => None,
            };
            wiring.inputs.push(outlet);
        }
        for index in (0..wiring.inputs.len()).filter(|_| ARITHMETIC.contains(&op) && !known.is_empty()) {
            if let Some(x) = wiring.optional(index).filter(|&x| wiring.fact(x).datum_type.is_tdim()) {
                wiring.inputs[index] = Some(wiring.cast(x, DatumType::I64)?);
            }
        }
        let outputs = match sites::wire(&mut wiring, &self.document.sites)? {
            Some(y) => tvec!(y),
            None => import(&mut wiring)?,
        };
        let outputs: TVec<OutletId> =
            outputs.into_iter().map(|y| ops::settle_lengths(&mut wiring, y)).collect::<TractResult<_>>()?;
        for fact in wiring.model.nodes().iter().flat_map(|node| &node.outputs).map(|output| &output.fact) {
            let len = fact
                .shape
                .iter()
                .filter_map(TDim::as_i64)
                .try_fold(1i64, |len, dim| len.checked_mul(dim).filter(|_| dim >= 0));
            ensure!(
                len.is_some_and(|len| len <= MAX_ELEMENTS),
                "it makes a tensor of the impossible shape [{:?}]",
                fact.shape
            );
        }
        ops::mend(&mut wiring, &self.given);
        wiring.fold();
        outputs.into_iter().map(|y| Ok(without_needless_symbols(target.graft(&wiring.model, y, &mut known)?))).collect()
    }
}

fn import(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let node = wiring.node;
    if let Some(entry) = table::find(node, wiring.opset) {
        if let Some(objection) = entry.objections(node).first() {
            return unsupported(format!("{} {objection}", node.op_type));
        }
        return (entry.import)(wiring);
    }
    match ops::wire(wiring)? {
        Some(y) => Ok(tvec!(y)),
        None if node.standard_op() == "DynamicQuantizeLinear" && node.output.len() == 3 => {
            let outputs = wiring.stock()?;
            Ok(tvec!(outputs[0], dynamic_scale(wiring)?, outputs[2]))
        }
        None => wiring.stock(),
    }
}

fn without_needless_symbols(value: Value) -> Value {
    match &value {
        Value::Constant(tensor) if tensor.datum_type().is_tdim() => {
            let plain =
                tensor.to_plain_array_view::<TDim>().is_ok_and(|dims| dims.iter().all(|dim| dim.as_i64().is_some()));
            plain
                .then(|| tensor.cast_to::<i64>().ok())
                .flatten()
                .map_or(value.clone(), |ints| Value::Constant(ints.into_owned().into()))
        }
        _ => value,
    }
}
