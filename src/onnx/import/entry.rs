//! One line of the table of ops: the forms of an ONNX op that are honoured, and how it is imported.

use super::scope::{Item, Scope};
use super::walk::Importer;
use super::wiring::Wiring;
use crate::onnx::MICROSOFT;
use crate::onnx::proto::{Attribute, Node};
use crate::passes::Growing;
use tract_core::internal::*;

/// The newest version of the standard ops that the table was written against.
pub const LATEST_OPSET: i64 = 29;

/// For an op that takes or gives any number of values.
pub const MANY: usize = usize::MAX;

/// Wires a node. Returns an outlet for each output that the node names, skipping those that it leaves empty.
pub type Import = fn(&mut Wiring) -> TractResult<TVec<OutletId>>;

/// Imports a node that needs more than its tensors: the values around it, or graphs of its own.
pub type Structural = fn(&mut Importer, &Node, &mut Growing, &Scope) -> TractResult<Vec<Item>>;

#[derive(Clone, Copy)]
pub enum Method {
    Wire(Import),
    Structural(Structural),
}

pub struct Entry {
    /// Empty for the standard ops.
    pub domain: &'static str,
    pub op_type: &'static str,
    /// The first and the last version of the domain.
    pub opsets: [i64; 2],
    /// Each is `name`, or `name=a|b` if only those strings or integers are honoured.
    pub attributes: &'static [&'static str],
    /// How many must be there, and how many may be.
    pub inputs: [usize; 2],
    pub outputs: usize,
    pub method: Method,
}

/// A standard op of every opset, with one input, one output and no attributes.
pub const fn op(op_type: &'static str, import: Import) -> Entry {
    entry(op_type, Method::Wire(import))
}

pub const fn structural(op_type: &'static str, import: Structural) -> Entry {
    entry(op_type, Method::Structural(import))
}

const fn entry(op_type: &'static str, method: Method) -> Entry {
    let opsets = [1, LATEST_OPSET];
    Entry { domain: "", op_type, opsets, attributes: &[], inputs: [1, 1], outputs: 1, method }
}

impl Entry {
    pub const fn domain(self, domain: &'static str) -> Entry {
        Entry { domain, ..self }
    }

    pub const fn microsoft(self) -> Entry {
        self.domain(MICROSOFT).until(1)
    }

    pub const fn since(self, first: i64) -> Entry {
        Entry { opsets: [first, self.opsets[1]], ..self }
    }

    pub const fn until(self, last: i64) -> Entry {
        Entry { opsets: [self.opsets[0], last], ..self }
    }

    pub const fn attributes(self, attributes: &'static [&'static str]) -> Entry {
        Entry { attributes, ..self }
    }

    pub const fn inputs(self, required: usize, most: usize) -> Entry {
        Entry { inputs: [required, most], ..self }
    }

    pub const fn outputs(self, outputs: usize) -> Entry {
        Entry { outputs, ..self }
    }

    /// Everything about the node that this entry does not honour.
    pub fn objections(&self, node: &Node) -> Vec<String> {
        let named = |names: &[String]| (0..names.len()).filter(|&at| !names[at].is_empty()).collect::<Vec<_>>();
        let attributes = node.attribute.iter().filter_map(|attribute| self.objection(attribute));
        let absent = (0..self.inputs[0]).filter(|&at| node.input(at).is_empty());
        let extra = named(&node.input).into_iter().filter(|&at| at >= self.inputs[1]);
        let outputs = named(&node.output).into_iter().filter(|&at| at >= self.outputs);
        attributes
            .chain(absent.map(|at| format!("without input {at}")))
            .chain(extra.map(|at| format!("with input {at}")))
            .chain(outputs.map(|at| format!("with output {at}")))
            .collect()
    }

    fn objection(&self, attribute: &Attribute) -> Option<String> {
        let name = attribute.name.as_str();
        // The first opsets had this hint about memory, which never changed a result.
        if name == "consumed_inputs" {
            return None;
        }
        let Some(rule) = self.attributes.iter().find(|rule| rule.split('=').next() == Some(name)) else {
            return Some(format!("with attribute {}", name.escape_debug()));
        };
        let (_, honoured) = rule.split_once('=')?;
        let texts = attribute.s.iter().chain(&attribute.strings).map(|text| text.escape_ascii().to_string());
        let integers = attribute.i.iter().chain(&attribute.ints).map(i64::to_string);
        let mut values = texts.chain(integers).chain(attribute.f.map(|value| value.to_string()));
        values.find(|value| !honoured.split('|').any(|one| one == value)).map(|value| format!("with {name} = {value}"))
    }
}
