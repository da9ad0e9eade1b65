//! Ops on integers that stand for floats.

use super::build::*;
use super::products::{einsum, weight_sizes, with_channels};
use super::window::windows;
use crate::onnx::import::wiring::{Wiring, axis, unsupported};
use crate::onnx::proto::{Attribute, Node};
use crate::ops::standard::Function;
use tract_core::internal::*;
use tract_core::ops::array::Gather;

/// Scales or zero points as floats of the rank of `x`, which broadcast to it.
fn spread(w: &mut Wiring, values: OutletId, x: OutletId) -> TractResult<OutletId> {
    let (values, shape) = (w.cast(values, DatumType::F32)?, shape(w, x));
    if w.fact(values).shape.volume().is_one() {
        return reshape(w, values, &vec![1.into(); shape.len()]);
    }
    let axis = axis(w.node.int("axis", 1), shape.len())?;
    let block @ 1.. = w.node.int("block_size", 0) else { return along(w, values, axis, shape.len()) };
    let len = shape[axis].to_usize().context("the axis of its blocks has no fixed length")?;
    let covers = w.fact(values).shape.get(axis) == Some(&len.div_ceil(block as usize).to_dim());
    ensure!(len <= 1 << 28 && covers, "its blocks do not cover its input");
    let blocks = w.constant(tensor1(&(0..len as i64).map(|at| at / block).collect::<Vec<_>>()))?;
    w.op(Gather::new(axis), &[values, blocks])
}

pub fn dequantize(w: &mut Wiring) -> Outputs {
    let (x, scales) = (w.input(0)?, w.input(1)?);
    let mut y = w.cast(x, DatumType::F32)?;
    if let Some(zeros) = w.optional(2) {
        let zeros = spread(w, zeros, x)?;
        y = apply(w, "Sub", &[y, zeros])?;
    }
    let factors = spread(w, scales, x)?;
    y = apply(w, "Mul", &[y, factors])?;
    Ok(tvec!(w.cast(y, type_or(w.node, "output_dtype", kind(w, scales))?)?))
}

pub fn quantize(w: &mut Wiring) -> Outputs {
    let x = w.input(0)?;
    let zeros = match w.optional(2) {
        Some(zeros) => zeros,
        None => scalar(w, type_or(w.node, "output_dtype", DatumType::U8)?, 0.0)?,
    };
    let codes = kind(w, zeros);
    if !codes.is_integer() || codes.size_of() > 2 {
        return unsupported(format!("QuantizeLinear to {codes:?}"));
    }
    let inputs = [x, spread(w, w.input(1)?, x)?, spread(w, zeros, x)?];
    function(w, Function::Quantize, &inputs, vec![(codes, shape(w, x))])
}

/// The scale is apart from the codes, which need not be made if only packed products read them.
pub fn dynamic_quantize(w: &mut Wiring) -> Outputs {
    let x = w.input(0)?;
    let range = function(w, Function::DynamicRange, &[x], vec![(DatumType::F32, tvec!()), (DatumType::U8, tvec!())])?;
    let codes = apply(w, "QuantizeLinear", &[x, range[0], range[1]])?;
    wanted(w, [codes, range[0], range[1]])
}

/// `MatMulInteger`, `QLinearMatMul`, `ConvInteger` and `QLinearConv`. tract takes scales in `f32`, and a single value
/// as a scalar.
pub fn integer_product(w: &mut Wiring) -> Outputs {
    let weights = if w.node.op_type.starts_with("QLinear") { 3 } else { 1 };
    for index in (1..w.inputs.len().min(8)).filter(|&index| index != weights) {
        let Some(mut x) = w.optional(index) else { continue };
        if w.fact(x).shape.volume().is_one() {
            x = reshape(w, x, &[])?;
        }
        w.inputs[index] = Some(if kind(w, x).is_float() { w.cast(x, DatumType::F32)? } else { x });
    }
    if w.node.op_type.contains("Conv") {
        let sizes = weight_sizes(w, weights)?;
        windows(w.node, &sizes[2..])?;
        w.inputs[0] = Some(with_channels(w, w.input(0)?, sizes[1] * count(w.node, "group", 1, 1)?)?);
    }
    einsum(w)
}

/// The inputs at these positions as values, scale and zero point, of which the last may be left out.
fn linear(w: &mut Wiring, op: &str, x: OutletId, scale: usize, axis: i64) -> TractResult<OutletId> {
    let inputs: Vec<OutletId> = [x, w.input(scale)?].into_iter().chain(w.optional(scale + 1)).collect();
    w.onnx(op, &inputs, vec![Attribute::int("axis", axis)])
}

fn floats(w: &mut Wiring, index: usize) -> TractResult<OutletId> {
    linear(w, "DequantizeLinear", w.input(index)?, index + 1, 1)
}

/// The codes of `y`. Without a zero point, they have the type of `like`.
fn codes(w: &mut Wiring, y: OutletId, scale: usize, like: usize) -> Outputs {
    let zero = w.optional(scale + 1).map_or_else(|| scalar(w, kind(w, w.input(like)?), 0.0), Ok)?;
    Ok(tvec!(apply(w, "QuantizeLinear", &[y, w.input(scale)?, zero])?))
}

/// ONNX Runtime's `QLinearAdd` and its like: the standard op between the floats that the codes stand for.
pub fn through_floats(w: &mut Wiring) -> Outputs {
    let (node, op) = (w.node, w.node.op_type.trim_start_matches("QLinear"));
    let (operands, scale): (Vec<usize>, usize) = match op {
        "Add" | "Mul" => (vec![0, 3], 6),
        "Concat" => ((2..w.inputs.len()).step_by(3).collect(), 0),
        _ => (vec![0], 3),
    };
    let like = *operands.first().context("it has no operand")?;
    let inputs = operands.into_iter().map(|index| floats(w, index).map(Some)).collect::<TractResult<TVec<_>>>()?;
    let mut attribute = node.attribute.clone();
    attribute.retain(|attribute| !matches!(attribute.name.as_str(), "channels_last" | "opset"));
    let (input, output) = (vec!["x".into(); inputs.len()], vec!["y".into()]);
    let standard = Node { op_type: op.into(), input, output, attribute, ..Node::default() };
    let y = w.nested(&standard, node.int("opset", 19), inputs, w.import)?[0];
    codes(w, y, scale, like)
}

/// Its bias is in steps of the product of the two scales. It gives floats unless it has a scale for its output.
pub fn integer_gemm(w: &mut Wiring) -> Outputs {
    let (node, left) = (w.node, floats(w, 0)?);
    let mut inputs = vec![left, linear(w, "DequantizeLinear", w.input(3)?, 4, i64::from(!flag(node, "transB")))?];
    if let Some(bias) = w.optional(6) {
        let factors = [w.cast(bias, DatumType::F32)?, apply(w, "Mul", &[w.input(1)?, w.input(4)?])?];
        inputs.push(apply(w, "Mul", &factors)?);
    }
    let beta = Attribute::float("beta", node.float("alpha", 1.0));
    let y = w.onnx("Gemm", &inputs, node.attribute.iter().cloned().chain([beta]).collect())?;
    if w.optional(7).is_some() { codes(w, y, 7, 0) } else { Ok(tvec!(y)) }
}

/// `DynamicQuantizeMatMul` and `MatMulIntegerToFloat`.
pub fn scaled_matmul(w: &mut Wiring) -> Outputs {
    let dynamic = w.node.op_type == "DynamicQuantizeMatMul";
    let (left, right, bias) = if dynamic {
        let node = Node { output: vec!["y".into(); 3], ..Node::default() };
        let left = w.nested(&node, 11, tvec!(w.optional(0)), dynamic_quantize)?;
        ([Some(left[0]), Some(left[1]), Some(left[2])], [1, 2, 3].map(|index| w.optional(index)), w.optional(4))
    } else {
        ([0, 2, 4].map(|index| w.optional(index)), [1, 3, 5].map(|index| w.optional(index)), w.optional(6))
    };
    let mut sides = vec![];
    for side in [left, right] {
        let side: Vec<OutletId> = side.into_iter().flatten().collect();
        sides.push(w.onnx("DequantizeLinear", &side, vec![Attribute::int("axis", -1)])?);
    }
    let y = apply(w, "MatMul", &sides)?;
    Ok(tvec!(bias.map_or(Ok(y), |bias| apply(w, "Add", &[y, bias]))?))
}
