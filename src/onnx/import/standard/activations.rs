//! Functions of each element that need more than tract's importer does for them.

use super::build::*;
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use crate::ops::standard::Function;
use tract_core::internal::*;

/// Its bounds are attributes before opset 11, and inputs from then on.
pub fn clip(w: &mut Wiring) -> Outputs {
    let mut y = numbers(w, 0)?;
    for (index, name, op) in [(1, "min", "Max"), (2, "max", "Min")] {
        if w.optional(index).is_some() {
            let bound = reshape(w, w.input(index)?, &[])?;
            let bound = w.cast(bound, kind(w, y))?;
            y = apply(w, op, &[y, bound])?;
        } else if w.node.attribute(name).is_some() {
            y = with(w, op, y, w.node.float(name, 0.0))?;
        }
    }
    Ok(tvec!(y))
}

/// Before opset 7, a vector of slopes has one for each channel.
pub fn prelu(w: &mut Wiring) -> Outputs {
    let (x, mut slope) = (numbers(w, 0)?, numbers(w, 1)?);
    if w.opset < 7 && w.fact(slope).rank() == 1 && w.fact(x).rank() > 1 {
        slope = along(w, slope, 1, w.fact(x).rank())?;
    }
    let inputs = [with(w, "Less", x, 0)?, apply(w, "Mul", &[x, slope])?, x];
    Ok(tvec!(apply(w, "Where", &inputs)?))
}

/// ONNX Runtime's `Gelu`, `BiasGelu` and `FastGelu`.
pub fn biased_gelu(w: &mut Wiring) -> Outputs {
    let x = w.input(0)?;
    let x = w.optional(1).map_or(Ok(x), |bias| apply(w, "Add", &[x, bias]))?;
    let form = if w.node.op_type == "FastGelu" { "tanh" } else { "none" };
    Ok(tvec!(w.onnx("Gelu", &[x], vec![Attribute::text("approximate", form)])?))
}

pub fn quick_gelu(w: &mut Wiring) -> Outputs {
    Ok(tvec!(w.onnx("Swish", &[w.input(0)?], vec![Attribute::float("alpha", w.node.float("alpha", 1.702))])?))
}

/// `SwiGLU` and `GeGLU`.
pub fn gated(w: &mut Wiring) -> Outputs {
    let activation = if w.node.op_type == "SwiGLU" { "Swish" } else { "Gelu" };
    let gate = in_f32(w, w.input(0)?, |w, x| w.onnx(activation, &[x], w.node.attribute.clone()))?;
    Ok(tvec!(apply(w, "Mul", &[gate, w.input(1)?])?))
}

pub fn bit_cast(w: &mut Wiring) -> Outputs {
    let x = numbers(w, 0)?;
    let (from, to) = (kind(w, x), type_or(w.node, "to", kind(w, x))?);
    ensure!(from.is_copy() && to.is_copy() && from.size_of() == to.size_of(), "{from:?} and {to:?} differ in width");
    function(w, Function::BitCast, &[x], vec![(to, shape(w, x))])
}
