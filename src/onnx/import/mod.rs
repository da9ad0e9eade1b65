//! From an ONNX document to a tract graph in which this crate's ops hold every site.
//!
//! Nodes are typed one at a time, in order, and shape arithmetic is folded on the way. That takes
//! time in proportion to the graph, where tract's own importer solves for the whole of it at once.

mod arithmetic;
mod broadcasting;
mod contrib;
mod control;
mod deciders;
mod elements;
mod entry;
mod inputs;
#[cfg(test)]
mod manual;
mod origins;
mod pieces;
mod recurrent;
mod scope;
mod sequences;
mod shapes;
mod sites;
mod sizes;
mod standard;
mod stock;
mod table;
mod template;
mod transformer;
mod values;
mod walk;
mod wiring;

use super::Document;
use crate::ops::Typing;
use template::Template;
use tract_core::internal::*;

impl Document {
    pub fn template(&self) -> Arc<Template> {
        Arc::new(Template::new(self))
    }

    /// The portable graph. Its weights are still slices of the file.
    pub fn import(&self) -> TractResult<TypedModel> {
        self.template().import()
    }

    /// The portable graph for inputs such as these. The branches that they settle are inlined.
    pub fn import_for(&self, inputs: &[TValue]) -> TractResult<TypedModel> {
        let template = self.template();
        template.import_for(inputs, Typing::Similar).or_else(|_| template.import_for(inputs, Typing::Fixed))
    }
}
