//! Rounding activations to integers, as `QuantizeLinear` does.

use super::reduce::{Reduction, reduce};
use super::tensors::{scalar, slice_mut, values, zeros};
use tract_core::internal::*;

/// Adding it to a small float leaves the nearest integer, ties to even, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The scales are one for all of `x`, one for each position along an axis, or one for each value.
pub fn quantize(x: &Tensor, scales: &Tensor, zero_points: &Tensor, kind: DatumType) -> TractResult<Tensor> {
    fn codes<T: Datum>(inputs: [&Tensor; 3], range: [f32; 2], narrow: impl Fn(u32) -> T) -> TractResult<Tensor> {
        let ([x, scales, zero_points], mut y) = (inputs, zeros(T::datum_type(), inputs[0].shape())?);
        let shared = scales.shape().iter().rev().take_while(|&&len| len == 1).count();
        let run = x.shape()[x.rank() - shared..].iter().product::<usize>().max(1);
        let (x, scales, zero_points) = (values::<f32>(x)?, values::<f32>(scales)?, values::<f32>(zero_points)?);
        let runs = x.chunks_exact(run).zip(slice_mut::<T>(&mut y).chunks_exact_mut(run));
        for ((x, out), (&scale, &zero)) in runs.zip(scales.iter().cycle().zip(zero_points.iter().cycle())) {
            let [low, high] = range.map(|end| end - zero);
            for (x, out) in x.iter().zip(out) {
                let steps = (x / scale).max(low).min(high);
                *out = narrow((steps + ROUNDER + zero).to_bits());
            }
        }
        Ok(y)
    }
    let fits = scales.shape().iter().zip(x.shape()).all(|(own, len)| *own == 1 || own == len)
        && (scales.shape() == x.shape() || scales.shape().iter().filter(|&&len| len != 1).count() <= 1)
        && (zero_points.len() == 1 || zero_points.shape() == scales.shape());
    ensure!(fits && scales.rank() == x.rank(), "scales of shape {:?} do not fit {:?}", scales.shape(), x.shape());
    let inputs = [x, scales, zero_points];
    match kind {
        DatumType::U8 => codes(inputs, [0.0, 255.0], |bits| bits as u8),
        DatumType::I8 => codes(inputs, [-128.0, 127.0], |bits| bits as i8),
        DatumType::U16 => codes(inputs, [0.0, 65535.0], |bits| bits as u16),
        DatumType::I16 => codes(inputs, [-32768.0, 32767.0], |bits| bits as i16),
        _ => bail!("it cannot round to {kind:?}"),
    }
}

/// The scale and the zero point with which unsigned bytes span `x` and 0.
pub fn dynamic_range(x: &Tensor) -> TractResult<TVec<Tensor>> {
    let axes: Vec<usize> = (0..x.rank()).collect();
    let end = |reduction| scalar::<f32>(&reduce(x, &axes, reduction)?);
    let (low, high) = (end(Reduction::Min)?.min(0.0), end(Reduction::Max)?.max(0.0));
    let scale = if high == low { 1.0 } else { (high - low) / 255.0 };
    Ok(tvec!(tensor0(scale), tensor0((-low / scale).round_ties_even() as u8)))
}
