//! From an ONNX document to a tract graph in which this crate's ops hold every site.

use super::builder::Builder;
use super::proto::{Attribute, Graph, Model, Node};
use super::rewrite::{Core, rewrite};
use super::{Document, tract_ops};
use crate::graph::{input_names, set_output_names, set_overridable_inputs};
use crate::ops::Linear;
use crate::passes::wire;
use prost::Message;
use tract_core::internal::*;
use tract_core::ops::cast::cast;
use tract_onnx::model::Onnx;
use tract_onnx::pb::tensor_shape_proto::dimension::Value;
use tract_onnx::pb::{self, type_proto};
use tract_onnx::prelude::InferenceModelExt;

impl Document {
    /// The portable graph. Its weights are still slices of the file.
    pub fn import(&self) -> TractResult<TypedModel> {
        let graph = rewrite(self, &mut Placeholders);
        let framework = tract_ops::framework(self.file.opset());
        check_ops(&graph, &framework)?;
        let opset_import = self.file.model.opset_import.clone();
        let model = Model { graph: Some(graph), opset_import, ..Model::default() };
        let mut proto = pb::ModelProto::decode(&*model.encode_to_vec())?;
        if let Some(graph) = &mut proto.graph {
            name_dimensions(graph);
            name_nodes(graph);
        }
        let weights = self.sites.iter().map(|site| site.weight.clone()).collect();
        let inference = tract_ops::with_weights(weights, || framework.model_for_proto_model(&proto))?;
        let mut model = bind_channels(inference.into_typed()?)?;
        for position in 0..model.outputs.len() {
            if model.output_fact(position)?.datum_type.is_tdim() {
                let output = model.outputs[position];
                model.outputs[position] = wire(&mut model, "output.i64", cast(DatumType::I64), &[output])?;
            }
        }
        set_output_names(&mut model, self.file.graph.output.iter().map(|output| output.name.clone()).collect());
        let (given, declared) = (input_names(&model), self.file.graph.input.iter().map(|input| input.name.clone()));
        set_overridable_inputs(&mut model, declared.filter(|name| !given.contains(name)).collect());
        Ok(model)
    }
}

/// Leaves nodes for the builders in `tract_ops.rs`.
struct Placeholders;

impl Core for Placeholders {
    fn replaces(&self, _: usize) -> bool {
        true
    }

    fn product(&mut self, builder: &mut Builder, site: usize, x: &str) -> String {
        builder.node("", tract_ops::PRODUCT, &[x], vec![Attribute::int("site", site as i64)])
    }

    fn lookup(&mut self, builder: &mut Builder, site: usize, indices: &str, width: usize) -> String {
        let attributes = vec![Attribute::int("site", site as i64), Attribute::int("width", width as i64)];
        builder.node("", tract_ops::LOOKUP, &[indices], attributes)
    }

    fn conv(
        &mut self,
        builder: &mut Builder,
        site: usize,
        x: &str,
        bias: &str,
        node: &Node,
        window: &[usize],
    ) -> String {
        let window: Vec<i64> = window.iter().map(|&taps| taps as i64).collect();
        let mut attributes = vec![Attribute::int("site", site as i64), Attribute::ints("window", &window)];
        attributes.extend(node.attribute.iter().cloned());
        builder.node("", tract_ops::CONV, &[x, bias], attributes)
    }
}

fn check_ops(graph: &Graph, framework: &Onnx) -> TractResult<()> {
    for node in &graph.node {
        ensure!(
            framework.op_register.0.contains_key(&node.op_type),
            "tract has no {} op, which node {:?} needs",
            node.op_type,
            node.label()
        );
        node.subgraphs().try_for_each(|graph| check_ops(graph, framework))?;
    }
    Ok(())
}

/// Gives every free dimension of an input a symbol that tract can parse.
fn name_dimensions(graph: &mut pb::GraphProto) {
    let (scope, mut length) = (SymbolScope::default(), None);
    for (input, value) in graph.input.iter_mut().enumerate() {
        let Some(pb::TypeProto { value: Some(type_proto::Value::TensorType(tensor)), .. }) = &mut value.r#type else {
            continue;
        };
        for (axis, dim) in tensor.shape.iter_mut().flat_map(|shape| &mut shape.dim).enumerate() {
            // Decoders are exported with a mask of `past + 1`, and then given prompts of any length.
            match (&mut dim.value, &length) {
                (Some(Value::DimParam(name)), _) if (input, axis) == (0, 1) => length = Some(name.clone()),
                (Some(Value::DimParam(name)), Some(length))
                    if axis == 1 && name.ends_with(" + 1") && *name != format!("{length} + 1") =>
                {
                    name.replace_range(name.len() - 1.., length);
                }
                _ => {}
            }
            let usable = match &dim.value {
                Some(Value::DimValue(size)) => *size >= 0,
                Some(Value::DimParam(name)) => tract_onnx::dim_expr::parse_onnx_dim(&scope, name).is_ok(),
                None => false,
            };
            if !usable {
                dim.value = Some(Value::DimParam(format!("input{input}_axis{axis}")));
            }
        }
    }
}

/// tract needs every node's name to differ from every other node's, and from every initializer's.
fn name_nodes(graph: &mut pb::GraphProto) {
    for (index, node) in graph.node.iter_mut().enumerate() {
        let label = if node.name.is_empty() { node.output.first().unwrap_or(&node.op_type) } else { &node.name };
        node.name = format!("{label} ({index})");
        node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()).for_each(name_nodes);
    }
}

/// Exports may leave a number of channels symbolic that a weight fixes.
fn bind_channels(model: TypedModel) -> TractResult<TypedModel> {
    #[allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]
    let mut bound = HashMap::new();
    for node in model.nodes() {
        if let Some(linear) = node.op_as::<Linear>()
            && let Some(TDim::Sym(symbol)) = model.outlet_fact(node.inputs[0])?.shape.last()
        {
            bound.insert(symbol.clone(), linear.channels().to_dim());
        }
    }
    if bound.is_empty() { Ok(model) } else { model.set_symbols(&bound) }
}
