//! Windows and Fourier transforms. A complex tensor has its two parts along the last axis.

use super::build::*;
use crate::onnx::import::wiring::{Wiring, axis};
use crate::onnx::proto::Attribute;
use crate::ops::standard::Function;
use std::f64::consts::TAU;
use tract_core::internal::*;
use tract_core::ops::fft::{Fft, Stft};

/// `HannWindow`, `HammingWindow` and `BlackmanWindow`, each a sum of cosines.
pub fn window(w: &mut Wiring) -> Outputs {
    let (node, size) = (w.node, w.input(0)?);
    let (first, others) = match node.op_type.as_str() {
        "HannWindow" => (0.5, vec![-0.5]),
        "BlackmanWindow" => (0.42, vec![-0.5, 0.08]),
        _ if w.opset < 29 => (25.0 / 46.0, vec![-21.0 / 46.0]),
        _ => (node.float("alpha", 0.54).into(), vec![(-node.float("beta", 0.46)).into()]),
    };
    let (steps, size) = (iota(w, size)?, w.cast(size, DatumType::F64)?);
    let inputs = [w.cast(steps, DatumType::F64)?, with(w, "Sub", size, u8::from(node.int("periodic", 1) == 0))?];
    let (turns, mut y) = (apply(w, "Div", &inputs)?, scalar(w, DatumType::F64, first)?);
    for (harmonic, weight) in (1..).zip(others) {
        let angles = with(w, "Mul", turns, TAU * f64::from(harmonic))?;
        let cosines = apply(w, "Cos", &[angles])?;
        let term = with(w, "Mul", cosines, weight)?;
        y = apply(w, "Add", &[y, term])?;
    }
    Ok(tvec!(w.cast(y, type_or(node, "output_datatype", DatumType::F32)?)?))
}

pub fn mel_weight_matrix(w: &mut Wiring) -> Outputs {
    let rows = w.dims(1).and_then(|len| len.first().cloned()).map_or_else(|| w.fresh(), |len| len / 2 + 1);
    let fact = (type_or(w.node, "output_datatype", DatumType::F32)?, tvec!(rows, lengths(w, 0, 1)?.remove(0)));
    let inputs = all_numbers(w)?;
    function(w, Function::MelWeightMatrix, &inputs, vec![fact])
}

/// Cuts an axis to a length, or pads it with zeros.
fn fit(w: &mut Wiring, x: OutletId, axis: usize, len: TDim) -> TractResult<OutletId> {
    let mut pads = vec![0.to_dim(); 2 * w.fact(x).rank()];
    pads[w.fact(x).rank() + axis] = len - &w.fact(x).shape[axis];
    if pads.iter().all(|pad| pad.as_i64() == Some(0)) {
        return Ok(x);
    }
    let pads = dims(w, &pads)?;
    apply(w, "Pad", &[x, pads])
}

fn complex(w: &mut Wiring, x: OutletId) -> TractResult<OutletId> {
    let parts = w.fact(x).shape.last().context("its input is a scalar")?.to_i64()?;
    ensure!(matches!(parts, 1 | 2), "its input's last axis has {parts} values, which is neither real nor complex");
    fit(w, x, w.fact(x).rank() - 1, 2.into())
}

/// The one value of an optional input that gives a length.
fn length(w: &Wiring, index: usize) -> TractResult<Option<TDim>> {
    rule_if!(w.optional(index).is_some());
    let known = || TractResult::Ok(w.known_ints(index)?.into_iter().flatten().map(TDim::from).collect());
    let lengths = w.dims(index).map_or_else(known, Ok)?;
    let [len] = &*lengths else { bail!("its input {index} must have one value") };
    ensure!(len.as_i64().is_none_or(|len| len > 0), "its input {index} is {len}, and must be positive");
    Ok(Some(len.clone()))
}

pub fn dft(w: &mut Wiring) -> Outputs {
    let (x, inverse, onesided) = (w.input(0)?, flag(w.node, "inverse"), flag(w.node, "onesided"));
    let given = w.known_ints(2)?.and_then(|axes| axes.first().copied());
    let rank = w.fact(x).rank();
    let axis = axis(given.unwrap_or(w.node.int("axis", if w.opset < 20 { 1 } else { -2 })), rank)?;
    ensure!(axis + 1 < rank, "its axis is that of the real and imaginary parts");
    let own = w.fact(x).shape[axis].clone();
    let len = length(w, 1)?.unwrap_or(if inverse && onesided { (own - 1) * 2 } else { own });
    let bins = len.clone() / 2 + 1;
    let y = in_f32(w, x, |w, x| {
        let mut x = complex(w, x)?;
        if inverse && onesided {
            x = fit(w, x, axis, bins.clone())?;
            x = weigh_mirrored(w, x, axis, len.clone())?;
        }
        let x = fit(w, x, axis, len.clone())?;
        let y = w.op(Fft { axis, inverse }, &[x])?;
        if !inverse {
            return if onesided { slice(w, y, axis, 0.into(), bins) } else { Ok(y) };
        }
        let (y, len) = (if onesided { slice(w, y, rank - 1, 0.into(), 1.into())? } else { y }, dim(w, len)?);
        let len = w.cast(len, kind(w, y))?;
        apply(w, "Div", &[y, len])
    })?;
    Ok(tvec!(y))
}

/// A real signal's spectrum is its own mirror image. Counting twice each bin that has an image gives the same real part.
fn weigh_mirrored(w: &mut Wiring, x: OutletId, axis: usize, len: TDim) -> TractResult<OutletId> {
    let (bins, len) = (positions(w, w.fact(x).shape[axis].clone(), axis, w.fact(x).rank())?, dim(w, len)?);
    let inputs = [with(w, "Mul", bins, 2)?, w.cast(len, DatumType::I64)?];
    let inputs = [apply(w, "Less", &inputs)?, with(w, "Greater", bins, 0)?];
    let mirrored = apply(w, "And", &inputs)?;
    let mirrored = w.cast(mirrored, kind(w, x))?;
    let weights = with(w, "Add", mirrored, 1)?;
    apply(w, "Mul", &[x, weights])
}

pub fn stft(w: &mut Wiring) -> Outputs {
    let (mut x, window) = (w.input(0)?, w.optional(2));
    // PyTorch leaves out the last axis of a real signal.
    if w.fact(x).rank() == 2 {
        x = w.op(AxisOp::Add(2), &[x])?;
    }
    let [_, samples, _] = fixed_rank(w, x)?;
    let stride = length(w, 1)?.context("it has no frame_step")?.to_usize()?;
    let span = window.map(|window| w.fact(window).shape.volume());
    let frame = length(w, 3)?.or(span.clone()).unwrap_or(samples.clone()).to_usize()?;
    ensure!(span.is_none_or(|span| span == frame.into()), "its window is not as long as its frames");
    ensure!(samples.as_i64().is_none_or(|len| len >= frame as i64), "{samples} samples do not fill a frame of {frame}");
    let y = in_f32(w, x, |w, x| {
        let (x, window) = (complex(w, x)?, window.map(|window| w.cast(window, kind(w, x))).transpose()?);
        let y = match window.map(|window| (window, w.fact(window).konst.clone())) {
            Some((window, None)) => {
                let starts = positions(w, (samples - frame) / stride + 1, 0, 2)?;
                let inputs = [with(w, "Mul", starts, stride as f64)?, positions(w, frame.into(), 1, 2)?];
                let indices = apply(w, "Add", &inputs)?;
                let inputs =
                    [w.onnx("Gather", &[x, indices], vec![Attribute::int("axis", 1)])?, along(w, window, 2, 4)?];
                let frames = apply(w, "Mul", &inputs)?;
                w.op(Fft { axis: 2, inverse: false }, &[frames])?
            }
            known => w.op(Stft { axis: 1, frame, stride, window: known.and_then(|known| known.1) }, &[x])?,
        };
        if w.node.int("onesided", 1) != 0 { slice(w, y, 2, 0.into(), (frame / 2 + 1).into()) } else { Ok(y) }
    })?;
    Ok(tvec!(y))
}
