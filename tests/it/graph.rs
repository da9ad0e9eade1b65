//! Small ONNX graphs, built in the tests.

use crate::Folder;
use prost::Message;
use tract_quant::prelude::*;
use tract_quant::tract_onnx::pb::tensor_shape_proto::{Dimension, dimension};
use tract_quant::tract_onnx::pb::*;
use tract_quant::{Options, Report};

pub struct Graph {
    pub proto: GraphProto,
    pub inputs: TVec<TValue>,
    pub rng: fastrand::Rng,
}

pub fn int(name: &str, i: i64) -> AttributeProto {
    AttributeProto { name: name.into(), r#type: 2, i, ..Default::default() }
}

pub fn ints(name: &str, ints: &[i64]) -> AttributeProto {
    AttributeProto { name: name.into(), r#type: 7, ints: ints.into(), ..Default::default() }
}

pub fn float(name: &str, f: f32) -> AttributeProto {
    AttributeProto { name: name.into(), r#type: 1, f, ..Default::default() }
}

fn type_code(tensor: &Tensor) -> i32 {
    match tensor.datum_type() {
        DatumType::F32 => 1,
        DatumType::I64 => 7,
        DatumType::F16 => 10,
        other => panic!("no test uses {other:?}"),
    }
}

impl Graph {
    pub fn new(seed: u64) -> Graph {
        Graph { proto: GraphProto::default(), inputs: tvec!(), rng: fastrand::Rng::with_seed(seed) }
    }

    pub fn noise(&mut self, shape: &[usize], scale: f32) -> Tensor {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| (self.rng.f32() + self.rng.f32() - 1.0) * 2.0 * scale).collect();
        Tensor::from_shape(shape, &values).unwrap()
    }

    /// An input that takes `value`. Its first axes have the symbolic `names`, but for empty ones.
    pub fn feed(&mut self, value: Tensor, names: &[&str]) -> String {
        let dim = |(axis, &len): (usize, &usize)| {
            let name =
                names.get(axis).filter(|name| !name.is_empty()).map(|&name| dimension::Value::DimParam(name.into()));
            Dimension { value: name.or(Some(dimension::Value::DimValue(len as i64))), ..Default::default() }
        };
        let shape = Some(TensorShapeProto { dim: value.shape().iter().enumerate().map(dim).collect() });
        let tensor = type_proto::Value::TensorType(type_proto::Tensor { elem_type: type_code(&value), shape });
        let (name, kind) = (format!("x{}", self.inputs.len()), TypeProto { value: Some(tensor), ..Default::default() });
        self.proto.input.push(ValueInfoProto { name: name.clone(), r#type: Some(kind), ..Default::default() });
        self.inputs.push(value.into());
        name
    }

    pub fn input(&mut self, shape: &[usize], names: &[&str]) -> String {
        let value = self.noise(shape, 1.0);
        self.feed(value, names)
    }

    pub fn constant(&mut self, value: Tensor) -> String {
        let (name, dims) =
            (format!("w{}", self.proto.initializer.len()), value.shape().iter().map(|&dim| dim as i64).collect());
        let (data_type, raw_data) = (type_code(&value), value.as_bytes().to_vec());
        self.proto.initializer.push(TensorProto {
            name: name.clone(),
            dims,
            data_type,
            raw_data,
            ..Default::default()
        });
        name
    }

    pub fn weight(&mut self, shape: &[usize]) -> String {
        let value = self.noise(shape, 0.2);
        self.constant(value)
    }

    pub fn node(&mut self, op: &str, inputs: &[&str], attribute: Vec<AttributeProto>) -> String {
        let (input, output) =
            (inputs.iter().map(|&input| input.into()).collect(), format!("y{}", self.proto.node.len()));
        self.proto.node.push(NodeProto {
            op_type: op.into(),
            input,
            output: vec![output.clone()],
            attribute,
            ..Default::default()
        });
        output
    }

    pub fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.node(op, inputs, vec![])
    }

    /// `op(x, constant)`.
    pub fn with(&mut self, op: &str, x: &str, constant: Tensor) -> String {
        let constant = self.constant(constant);
        self.op(op, &[x, &constant])
    }

    /// `op(x, a random constant of this shape)`.
    pub fn with_weight(&mut self, op: &str, x: &str, shape: &[usize]) -> String {
        let weight = self.weight(shape);
        self.op(op, &[x, &weight])
    }

    pub fn reshape(&mut self, x: &str, shape: &[i64]) -> String {
        self.with("Reshape", x, tensor1(shape))
    }

    pub fn transpose(&mut self, x: &str, order: &[i64]) -> String {
        self.node("Transpose", &[x], vec![ints("perm", order)])
    }

    pub fn output(&mut self, name: &str) -> &mut Graph {
        self.proto.output.push(ValueInfoProto { name: name.into(), ..Default::default() });
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 17 }];
        ModelProto { ir_version: 8, opset_import, graph: Some(self.proto.clone()), ..Default::default() }
            .encode_to_vec()
    }

    /// As stock tract imports it.
    pub fn typed(&self) -> TypedModel {
        onnx().model_for_read(&mut &*self.bytes()).unwrap().into_typed().unwrap()
    }

    /// What stock tract computes, with nothing optimized.
    pub fn expected(&self) -> TVec<TValue> {
        self.run(&self.typed().into_runnable().unwrap())
    }

    pub fn run(&self, model: &Arc<TypedRunnableModel>) -> TVec<TValue> {
        model.run(self.inputs.clone()).unwrap()
    }

    /// The bytes of the file that `quantize` writes.
    pub fn quantize(&self, options: &Options) -> TractResult<(Report, Vec<u8>)> {
        let folder = Folder::new();
        let report =
            tract_quant::quantize_file(folder.write("in.onnx", self.bytes()), folder.path("out.onnx"), options)?;
        Ok((report, std::fs::read(folder.path("out.onnx"))?))
    }
}

/// Layers of this width whose inputs are correlated, as a trained model's are.
pub fn perceptron(width: usize, layers: usize) -> Graph {
    let mut g = Graph::new(1);
    let x = g.input(&[64, 8], &["batch"]);
    let mut x = g.with_weight("MatMul", &x, &[8, width]);
    for _ in 0..layers {
        let (biased, weights) =
            (g.with_weight("Add", &x, &[width]), g.noise(&[width, width], (2.0 / width as f32).sqrt()));
        let active = g.op("Relu", &[&biased]);
        x = g.with("MatMul", &active, weights);
    }
    g.output(&x);
    g
}
