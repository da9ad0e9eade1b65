//! The ops that this crate adds to tract's ONNX importer, or replaces there.

use crate::ops::{Linear, Lookup};
use crate::passes::{wire, wire_conv};
use crate::weight::Weight;
use std::cell::RefCell;
use tract_core::ops::array::Slice;
use tract_core::ops::cnn::{PaddingSpec, PoolSpec};
use tract_core::ops::nn::DataFormat;
use tract_onnx::model::{Onnx, ParsingContext};
use tract_onnx::pb::NodeProto;
use tract_onnx::tract_hir::internal::*;

pub const PRODUCT: &str = "tract_quant.Product";
pub const LOOKUP: &str = "tract_quant.Lookup";
pub const CONV: &str = "tract_quant.Conv";

thread_local! {
    /// By site. tract's op builders are plain functions, which can capture nothing.
    static WEIGHTS: RefCell<Vec<Option<Arc<Weight>>>> = RefCell::default();
}

pub fn with_weights<R>(weights: Vec<Option<Arc<Weight>>>, parse: impl FnOnce() -> R) -> R {
    WEIGHTS.set(weights);
    let result = parse();
    WEIGHTS.take();
    result
}

/// Declared shapes other than the inputs' are ignored: they are often stale, and tract infers them.
pub fn framework(opset: i64) -> Onnx {
    let mut onnx = tract_onnx::onnx().with_ignore_value_info(true).with_ignore_output_shapes(true);
    onnx.op_register.insert(PRODUCT, |_, node| {
        let op = Linear::new(weight(node)?, None);
        wired("MatMul", move |name, model, inputs| model.wire_node(name, op.clone(), inputs))
    });
    onnx.op_register.insert(LOOKUP, |_, node| {
        let op = Lookup { weight: weight(node)?, width: node.get_attr("width")? };
        wired("Gather", move |name, model, inputs| model.wire_node(name, op.clone(), inputs))
    });
    onnx.op_register.insert(CONV, conv);
    onnx.op_register.insert("Flatten", flatten);
    if opset < 10 {
        onnx.op_register.insert("Slice", old_slice);
    }
    onnx
}

type Built = TractResult<(Box<dyn InferenceOp>, Vec<String>)>;

fn weight(node: &NodeProto) -> TractResult<Arc<Weight>> {
    let site: usize = node.get_attr("site")?;
    WEIGHTS.with_borrow(|weights| weights.get(site).cloned().flatten()).context("no such site")
}

fn conv(_: &ParsingContext, node: &NodeProto) -> Built {
    let (weight, kernel_shape) = (weight(node)?, node.get_attr_tvec::<usize>("window")?);
    let rank = kernel_shape.len();
    let list = |name: &str, len: usize, least: usize| -> TractResult<Option<TVec<usize>>> {
        let values = node.get_attr_opt_tvec::<usize>(name)?;
        let valid = values.as_ref().is_none_or(|v| v.len() == len && v.iter().all(|v| (least..1 << 24).contains(v)));
        ensure!(valid, "{name} {values:?} do not fit a convolution in {rank} dimensions");
        Ok(values)
    };
    let padding = match (node.get_attr_opt("auto_pad")?, list("pads", 2 * rank, 0)?) {
        (Some("SAME_UPPER"), _) => PaddingSpec::SameUpper,
        (Some("SAME_LOWER"), _) => PaddingSpec::SameLower,
        (_, Some(pads)) => PaddingSpec::Explicit(pads[..rank].into(), pads[rank..].into()),
        (_, None) => PaddingSpec::Valid,
    };
    let spec = PoolSpec {
        data_format: DataFormat::NCHW,
        padding,
        dilations: list("dilations", rank, 1)?,
        strides: list("strides", rank, 1)?,
        input_channels: weight.cols() / kernel_shape.iter().product::<usize>() * weight.groups,
        output_channels: weight.rows(),
        kernel_shape,
    };
    wired("Conv", move |name, model, inputs| {
        Ok(tvec!(wire_conv(model, name, &spec, &weight, inputs[0], inputs.get(1).copied())?))
    })
}

/// tract's own refuses more than one symbolic dimension.
fn flatten(_: &ParsingContext, node: &NodeProto) -> Built {
    let axis: i64 = node.get_attr_opt("axis")?.unwrap_or(1);
    wired("Flatten", move |name, model, inputs| {
        let shape = model.outlet_fact(inputs[0])?.shape.to_tvec();
        let split = if axis < 0 { axis + shape.len() as i64 } else { axis } as usize;
        let (outer, inner) = shape.split_at_checked(split).with_context(|| format!("axis {axis} is out of range"))?;
        let flat = tvec!(outer.iter().product(), inner.iter().product());
        model.wire_node(name, AxisOp::Reshape(0, shape, flat), inputs)
    })
}

/// tract's own takes no negative axis, and no bound past the end.
fn old_slice(_: &ParsingContext, node: &NodeProto) -> Built {
    let (starts, ends) = (node.get_attr_vec::<i64>("starts")?, node.get_attr_vec::<i64>("ends")?);
    let axes = node.get_attr_opt_vec::<i64>("axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    wired("Slice", move |name, model, inputs| {
        let mut x = inputs[0];
        for ((&start, &end), &axis) in starts.iter().zip(&ends).zip(&axes) {
            let shape = &model.outlet_fact(x)?.shape;
            let axis = if axis < 0 { axis + shape.rank() as i64 } else { axis } as usize;
            let len = shape.get(axis).context("an axis is out of range")?;
            let [start, end] = [start, end].map(|bound| match len.as_i64() {
                Some(len) => (if bound < 0 { bound + len } else { bound }).clamp(0, len).to_dim(),
                None if bound < 0 => len.clone() + bound,
                None if bound >= i32::MAX.into() => len.clone(),
                None => bound.to_dim(),
            });
            x = wire(model, name, Slice { axis, start, end }, &[x])?;
        }
        Ok(tvec!(x))
    })
}

type Wiring = dyn Fn(&str, &mut TypedModel, &[OutletId]) -> TractResult<TVec<OutletId>> + Send + Sync;

/// An op with one output, whose type and shape are found by wiring it.
#[derive(Clone)]
struct Wired(&'static str, Arc<Wiring>);

fn wired(
    name: &'static str,
    wiring: impl Fn(&str, &mut TypedModel, &[OutletId]) -> TractResult<TVec<OutletId>> + Send + Sync + 'static,
) -> Built {
    Ok((expand(Wired(name, Arc::new(wiring))), vec![]))
}

impl std::fmt::Debug for Wired {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl Expansion for Wired {
    fn name(&self) -> StaticName {
        self.0.into()
    }

    fn wire(&self, name: &str, model: &mut TypedModel, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        (self.1)(name, model, inputs)
    }

    fn runs_out_of_plan(&self) -> bool {
        matches!(self.0, "Flatten" | "Slice")
    }

    fn rules<'r, 'p: 'r, 's: 'r>(
        &'s self,
        s: &mut Solver<'r>,
        inputs: &'p [TensorProxy],
        outputs: &'p [TensorProxy],
    ) -> InferenceResult {
        ensure!(!inputs.is_empty() && outputs.len() == 1, "{} needs an input and one output", self.0);
        s.given_2(&inputs[0].datum_type, &inputs[0].shape, move |s, datum_type, shape| {
            let mut model = TypedModel::default();
            let x = model.add_source("x", datum_type.fact(shape))?;
            let y = self.wire("y", &mut model, &[x])?[0];
            let fact = model.outlet_fact(y)?;
            s.equals(&outputs[0].datum_type, fact.datum_type)?;
            s.equals(&outputs[0].shape, fact.shape.to_tvec())
        })
    }
}
