//! Handing a node or a tensor to tract's own ONNX importer.

use crate::onnx::proto::{Node, Tensor as Stored};
use crate::onnx::tensor::Integers;
use prost::Message;
use tract_onnx::model::{Onnx, ParsingContext};
use tract_onnx::pb;
use tract_onnx::tract_hir::internal::*;

pub struct Stock {
    framework: Onnx,
    empty: pb::ModelProto,
    template: InferenceModel,
}

impl Stock {
    pub fn new(symbols: &SymbolScope) -> Stock {
        let template = InferenceModel { symbols: symbols.clone(), ..InferenceModel::default() };
        Stock { framework: tract_onnx::onnx(), empty: pb::ModelProto::default(), template }
    }

    fn context(&self, opset: i64) -> ParsingContext<'_> {
        ParsingContext {
            onnx_operator_set_version: opset,
            framework: &self.framework,
            model: &self.empty,
            parent_graphs: vec![],
            model_dir: None,
            template: self.template.clone(),
        }
    }

    /// 4-bit integers are widened to bytes.
    pub fn tensor(&self, stored: &Stored) -> TractResult<Tensor> {
        let bytes = stored.raw_data.clone().unwrap_or_default();
        let (data_type, raw_data) = match Integers::new(stored.data_type, &bytes) {
            Some(integers) => integers.widened(stored.dims.iter().product::<i64>() as usize),
            None => (stored.data_type, bytes.to_vec()),
        };
        let (dims, string_data) = (stored.dims.clone(), stored.string_data.iter().map(|text| text.to_vec()).collect());
        self.context(1).load_tensor(&pb::TensorProto { dims, data_type, raw_data, string_data, ..Default::default() })
    }

    /// Returns the outputs that the node names.
    pub fn wire(
        &self,
        node: &Node,
        opset: i64,
        name: &str,
        model: &mut TypedModel,
        inputs: Vec<OutletId>,
    ) -> TractResult<TVec<OutletId>> {
        let build = self.framework.op_register.0.get(&node.op_type);
        let build = build.with_context(|| format!("tract has no {} op", node.op_type))?;
        let (op, _) = build(&self.context(opset), &pb::NodeProto::decode(&*node.encode_to_vec())?)?;
        let (mut source, outputs) = (self.template.clone(), op.nboutputs()?);
        let id = source.add_node(name, op, tvec![InferenceFact::default(); outputs])?;
        source.node_mut(id).inputs = inputs;
        let node = source.node(id);
        node.op.to_typed(&source, node, model, &node.inputs.iter().map(|&input| (input, input)).collect())
    }
}
