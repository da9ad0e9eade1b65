//! Making nodes whose values have names that the model does not use.

use super::proto::{Attribute, Graph, Node, Tensor};
use super::tensor::{FLOAT, INT64};

pub const DOUBLE: i32 = 11;

pub struct Builder {
    pub nodes: Vec<Node>,
    pub opset: i64,
    prefix: String,
    count: usize,
}

/// `stem`, lengthened until no name in the graph starts with it.
pub fn fresh_prefix(graph: &Graph, stem: &str) -> String {
    fn taken(graph: &Graph, prefix: &str) -> bool {
        let values = graph.node.iter().flat_map(|node| node.output.iter().chain([&node.name]));
        let given =
            graph.input.iter().map(|input| &input.name).chain(graph.initializer.iter().map(|tensor| &tensor.name));
        values.chain(given).any(|name| name.starts_with(prefix))
            || graph.node.iter().flat_map(Node::subgraphs).any(|graph| taken(graph, prefix))
    }
    (0..).map(|count| format!("{stem}{count}_")).find(|prefix| !taken(graph, prefix)).expect("names are finite")
}

impl Builder {
    pub fn new(opset: i64, prefix: String) -> Builder {
        Builder { nodes: vec![], opset, prefix, count: 0 }
    }

    /// Adds a node and returns the name of its output.
    pub fn node(&mut self, domain: &str, op: &str, inputs: &[&str], attribute: Vec<Attribute>) -> String {
        self.count += 1;
        let (input, output) =
            (inputs.iter().map(|&input| input.into()).collect(), format!("{}{}", self.prefix, self.count));
        let (op_type, domain) = (op.into(), domain.into());
        self.nodes.push(Node { input, output: vec![output.clone()], op_type, domain, attribute, ..Node::default() });
        output
    }

    pub fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.node("", op, inputs, vec![])
    }

    fn constant(&mut self, data_type: i32, dims: &[usize], bytes: Vec<u8>) -> String {
        self.node(
            "",
            "Constant",
            &[],
            vec![Attribute::tensor("value", Tensor::new("", data_type, dims, Some(bytes.into())))],
        )
    }

    pub fn ints(&mut self, values: &[i64]) -> String {
        if self.opset < 9 {
            // A `Constant` holds only floats there.
            let bytes = values.iter().flat_map(|&value| (value as f64).to_le_bytes()).collect();
            let floats = self.constant(DOUBLE, &[values.len()], bytes);
            return self.cast(&floats, DOUBLE, INT64);
        }
        self.constant(INT64, &[values.len()], values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn scalar(&mut self, value: f32) -> String {
        self.constant(FLOAT, &[], value.to_le_bytes().into())
    }

    pub fn with_scalar(&mut self, op: &str, x: &str, value: f32) -> String {
        let value = self.scalar(value);
        self.op(op, &[x, &value])
    }

    pub fn cast(&mut self, x: &str, from: i32, to: i32) -> String {
        if from == to { x.into() } else { self.node("", "Cast", &[x], vec![Attribute::int("to", to.into())]) }
    }

    pub fn transpose(&mut self, x: &str, order: &[i64]) -> String {
        self.node("", "Transpose", &[x], vec![Attribute::ints("perm", order)])
    }

    pub fn reshape(&mut self, x: &str, shape: &[i64]) -> String {
        let shape = self.ints(shape);
        self.op("Reshape", &[x, &shape])
    }

    pub fn concat(&mut self, parts: &[&str], axis: i64) -> String {
        self.node("", "Concat", parts, vec![Attribute::int("axis", axis)])
    }

    pub fn slice(&mut self, x: &str, axis: i64, start: i64, end: i64) -> String {
        let bounds = [("starts", start), ("ends", end), ("axes", axis)];
        if self.opset < 10 {
            return self.node("", "Slice", &[x], bounds.map(|(name, value)| Attribute::ints(name, &[value])).into());
        }
        let [starts, ends, axes] = bounds.map(|(_, value)| self.ints(&[value]));
        self.op("Slice", &[x, &starts, &ends, &axes])
    }
}
