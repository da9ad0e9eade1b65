//! Going through a graph's nodes, each of which is wired in a small graph of its own and then kept.

use super::arithmetic::is_arithmetic;
use super::entry::{LATEST_OPSET, Method};
use super::scope::{Item, Scope};
use super::sizes::Sizes;
use super::stock::Stock;
use super::wiring::{Wiring, unsupported};
use super::{origins, sites, table};
use crate::onnx::MAX_NODES;
use crate::onnx::proto::{Attribute, Graph, Model, Node, Tensor as Stored};
use crate::onnx::tensor::{INT32, is_nibbles};
use crate::passes::{Growing, Value};
use crate::site::Site;
use tract_core::internal::*;

pub struct Importer<'a> {
    model: &'a Model,
    sites: &'a [Site],
    stock: Stock,
    pub symbols: &'a SymbolScope,
    pub sizes: Sizes,
    /// Nodes so far. It makes their names unique.
    count: usize,
    pub failure: Failure,
}

/// What the node that could not be typed, and those that hold it, were given.
#[derive(Default)]
pub struct Failure {
    /// The values that might have told it a size or a branch.
    pub reads: Vec<String>,
    /// Whether fixed sizes might have made a difference.
    pub symbolic: bool,
}

/// Ops that move the elements of their first input, and so can move symbolic lengths.
const MOVES: [&str; 11] = [
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Range",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

impl<'a> Importer<'a> {
    pub fn new(model: &'a Model, sites: &'a [Site], symbols: &'a SymbolScope, sizes: Sizes) -> Importer<'a> {
        Importer { model, sites, stock: Stock::new(symbols), symbols, sizes, count: 0, failure: Failure::default() }
    }

    /// Adds the graph's nodes to `target`, and returns its outputs. `scope` has its inputs.
    pub fn graph(&mut self, graph: &Graph, target: &mut Growing, mut scope: Scope) -> TractResult<Vec<Item>> {
        for tensor in &graph.initializer {
            scope.set(&tensor.name, self.stored(tensor).with_context(|| format!("tensor {:?}", tensor.name))?);
        }
        for sparse in &graph.sparse_initializer {
            let (name, dense) = (&sparse.values.name, sparse.dense().and_then(|dense| self.stored(&dense)));
            scope.set(name, dense.with_context(|| format!("tensor {name:?}"))?);
        }
        for node in &graph.node {
            if let Err(error) = self.node(node, target, &mut scope) {
                self.note_failure(node, target, &scope);
                return Err(error.context(format!("node {:?} ({})", node.label(), node.op_type)));
            }
        }
        graph.output.iter().map(|output| scope.get(&output.name)).collect()
    }

    pub fn finish(&mut self, mut target: Growing, outputs: Vec<Item>) -> TractResult<TypedModel> {
        let outputs = outputs.into_iter().map(|item| self.value(item, &mut target)).collect::<TractResult<_>>()?;
        target.finish(outputs)
    }

    fn note_failure(&mut self, node: &Node, target: &Growing, scope: &Scope) {
        self.failure.symbolic |= node.subgraphs().next().is_some();
        for (index, name) in node.input.iter().enumerate() {
            match scope.get(name) {
                Ok(Item::Tensor(Value::Wire(outlet))) => {
                    let fact = &target.model.node(outlet.node).outputs[outlet.slot].fact;
                    self.failure.symbolic |= !fact.shape.is_concrete() || !fact.datum_type.is_float();
                    self.failure.reads.extend((index > 0 || !fact.datum_type.is_float()).then(|| name.clone()));
                }
                Ok(Item::Tensor(Value::Constant(tensor))) => self.failure.symbolic |= tensor.datum_type().is_tdim(),
                Ok(Item::Nibbles(_)) | Err(_) => {}
                Ok(_) => self.failure.symbolic = true,
            }
        }
    }

    pub fn stored(&self, tensor: &Stored) -> TractResult<Item> {
        let loaded = self.stock.tensor(tensor)?;
        Ok(if is_nibbles(tensor.data_type) { Item::Nibbles(loaded.into()) } else { loaded.into() })
    }

    pub fn name(&self, node: &Node) -> String {
        format!("{} ({})", node.label(), self.count)
    }

    /// The item as a tensor of the type that the file gives it.
    pub fn value(&mut self, item: Item, target: &mut Growing) -> TractResult<Value> {
        match item {
            Item::Tensor(value) => Ok(value),
            Item::Lengths32(lengths) => self.narrowed(Value::Constant(lengths), target),
            Item::Nibbles(_) => unsupported("arithmetic on 4-bit integers"),
            _ => bail!("a sequence or an optional stands where a tensor must"),
        }
    }

    fn narrowed(&mut self, value: Value, target: &mut Growing) -> TractResult<Value> {
        let (input, output, attribute) =
            (vec!["x".into()], vec!["int32".into()], vec![Attribute::int("to", INT32.into())]);
        let cast = Node { op_type: "Cast".into(), input, output, attribute, ..Node::default() };
        Ok(self.wire(&cast, LATEST_OPSET, vec![Some(value)], tvec!(false), target)?.remove(0))
    }

    pub fn shape(&mut self, item: &Item, target: &mut Growing) -> TractResult<TVec<TDim>> {
        Ok(match self.value(item.clone(), target)? {
            Value::Constant(tensor) => tensor.shape().iter().map(TDim::from).collect(),
            Value::Wire(outlet) => target.model.outlet_fact(outlet)?.shape.to_tvec(),
        })
    }

    fn node(&mut self, node: &Node, target: &mut Growing, scope: &mut Scope) -> TractResult<()> {
        self.count += 1;
        // A loop's body is gone through again for each shape that turns out to vary.
        ensure!(self.count <= 8 * MAX_NODES, "its loops nest too deeply to be typed");
        self.sizes.enter_node(node.label());
        let opset = self.model.opset_of(node.domain_name());
        if let Some(Method::Structural(import)) = table::find(node, opset).map(|entry| entry.method) {
            let items = import(self, node, target, scope)?;
            node.output.iter().zip(items).for_each(|(name, item)| scope.set(name, item));
        } else {
            let inputs = node.input.iter().map(|name| scope.optional(name)).collect::<TractResult<_>>()?;
            let items = self.tensors(node, opset, inputs, target)?;
            node.output
                .iter()
                .filter(|name| !name.is_empty())
                .zip(items)
                .for_each(|(name, item)| scope.set(name, item));
        }
        Ok(())
    }

    /// Imports a standard op with this many outputs, as a part of `node`.
    pub fn helper(
        &mut self,
        node: &Node,
        op_type: &str,
        attribute: Vec<Attribute>,
        inputs: Vec<Item>,
        outputs: usize,
        target: &mut Growing,
    ) -> TractResult<Vec<Item>> {
        let (name, input, output) = (node.label().into(), vec!["x".into(); inputs.len()], vec!["y".into(); outputs]);
        let part = Node { name, op_type: op_type.into(), input, output, attribute, ..Node::default() };
        self.tensors(&part, LATEST_OPSET, inputs.into_iter().map(Some).collect(), target)
    }

    /// Imports an op on tensors. Symbolic lengths have no width, so this keeps track of those that should have 32 bits.
    fn tensors(
        &mut self,
        node: &Node,
        opset: i64,
        inputs: Vec<Option<Item>>,
        target: &mut Growing,
    ) -> TractResult<Vec<Item>> {
        let op = node.standard_op();
        let kind = |value: &Value, target: &Growing| match value {
            Value::Constant(tensor) => tensor.datum_type(),
            Value::Wire(outlet) => target.model.node(outlet.node).outputs[outlet.slot].fact.datum_type,
        };
        let is_narrow = |item: &Option<Item>| match item {
            Some(Item::Tensor(value)) => kind(value, target) == DatumType::I32,
            _ => matches!(item, Some(Item::Lengths32(_))),
        };
        let narrows = match op {
            "Cast" => node.int("to", 0) == i64::from(INT32),
            "CastLike" | "Where" => inputs.get(1).is_some_and(is_narrow),
            _ => (MOVES.contains(&op) || is_arithmetic(op)) && inputs.first().is_some_and(is_narrow),
        };
        let takes_lengths = narrows || MOVES.contains(&op) || matches!(op, "Cast" | "Shape" | "Size");
        let nibbles = inputs.iter().map(|item| matches!(item, Some(Item::Nibbles(_)))).collect();
        let mut values = vec![];
        for item in inputs {
            values.push(match item {
                Some(Item::Lengths32(tensor)) if takes_lengths => Some(Value::Constant(tensor)),
                Some(Item::Nibbles(tensor))
                    if matches!(op, "DequantizeLinear" | "Cast") || node.op_type == "GatherBlockQuantized" =>
                {
                    Some(Value::Constant(tensor))
                }
                _ => item.map(|item| self.value(item, target)).transpose()?,
            });
        }
        let outputs = match values.first() {
            Some(Some(x)) if narrows && op.starts_with("Cast") && kind(x, target).is_tdim() => vec![x.clone()],
            _ => self.wire(node, opset, values, nibbles, target)?,
        };
        let item = |value: Value| match (kind(&value, target), value) {
            (DatumType::TDim, Value::Constant(lengths)) if narrows => Ok(Item::Lengths32(lengths)),
            (DatumType::I64, value) if narrows => self.narrowed(value, target).map(Item::from),
            (_, value) => Ok(value.into()),
        };
        outputs.into_iter().map(item).collect()
    }

    fn wire(
        &mut self,
        node: &Node,
        opset: i64,
        inputs: Vec<Option<Value>>,
        nibbles: TVec<bool>,
        target: &mut Growing,
    ) -> TractResult<Vec<Value>> {
        self.count += 1;
        let (mut piece, mut known, mut outlets) = (Growing::new(self.symbols), HashMap::new(), tvec!());
        for (index, value) in inputs.into_iter().enumerate() {
            outlets.push(match value {
                Some(Value::Wire(outlet)) => {
                    let source =
                        piece.model.add_source(format!("{index} in"), target.model.outlet_fact(outlet)?.clone())?;
                    known.insert(source, outlet);
                    Some(source)
                }
                Some(Value::Constant(tensor)) => Some(piece.constant(tensor)?),
                None => None,
            });
        }
        let (name, stock, sizes, outer) = (self.name(node), &self.stock, &self.sizes, (&target.model, &known));
        let mut wiring = Wiring {
            node,
            opset,
            name,
            model: piece.model,
            inputs: outlets,
            nibbles,
            stock,
            sizes,
            outer,
            import: table::import,
        };
        let mut outputs = match sites::wire_placeholder(&mut wiring, self.sites)? {
            Some(outputs) => outputs,
            None => table::import(&mut wiring)?,
        };
        wiring.fold()?;
        origins::separate(&mut wiring, &mut outputs)?;
        let piece = wiring.model;
        outputs.into_iter().map(|y| target.graft(&piece, y, &mut known)).collect()
    }
}
