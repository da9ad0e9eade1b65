//! `Resize` in all its modes, one axis at a time.

use super::taps::{Taps, pass_order, separable};
use super::tensors::{around, scalar, slice_mut, take, values, volume};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;
use tract_core::ops::nn::resize::cubic_kernel;

/// Its inputs are the image and a target for each of `axes`. A crop adds the region and the value outside the image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resize {
    pub axes: Vec<usize>,
    pub target: Target,
    pub interpolation: Interpolation,
    pub coordinates: Coordinates,
    pub antialias: bool,
    pub exclude_outside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Scales,
    Sizes,
    /// Sizes to fit within, keeping the aspect ratio.
    NotLarger,
    /// Sizes to cover, keeping the aspect ratio.
    NotSmaller,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interpolation {
    Nearest(Rounding),
    Linear,
    /// With the kernel's coefficient.
    Cubic(f32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rounding {
    Floor,
    Ceil,
    PreferFloor,
    PreferCeil,
    /// Down when enlarging and up when shrinking, as before opset 11.
    ByDirection,
}

/// ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TfHalfPixel,
    AlignCorners,
    Asymmetric,
    Crop,
}

struct Line {
    axis: usize,
    len: usize,
    outputs: usize,
    scale: f32,
    region: [f32; 2],
}

impl Resize {
    /// The new length and the scale of each axis.
    pub fn lengths(&self, lens: &[usize], target: &Tensor) -> TractResult<Vec<(usize, f32)>> {
        ensure!(target.len() == lens.len(), "it has {} scales or sizes for {} axes", target.len(), lens.len());
        if self.target == Target::Scales {
            let scales = values::<f32>(target)?;
            ensure!(scales.iter().all(|scale| scale.is_finite() && *scale > 0.0), "{scales:?} are not positive scales");
            return Ok(lens
                .iter()
                .zip(&*scales)
                .map(|(&len, &scale)| ((len as f32 * scale) as usize, scale))
                .collect());
        }
        let sizes = values::<i64>(target)?;
        ensure!(sizes.iter().all(|size| *size >= 0), "{sizes:?} are not sizes");
        let ratio = |(&len, &size): (&usize, &i64)| if len == 0 { 1.0 } else { size as f32 / len as f32 };
        let ratios = lens.iter().zip(&*sizes).map(ratio);
        let scale = match self.target {
            Target::NotLarger => ratios.fold(f32::INFINITY, f32::min),
            Target::NotSmaller => ratios.fold(0.0, f32::max),
            _ => return Ok(sizes.iter().map(|&size| size as usize).zip(ratios).collect()),
        };
        Ok(lens.iter().map(|&len| ((len as f32 * scale).round() as usize, scale)).collect())
    }

    pub(super) fn run(&self, x: &Tensor, target: &Tensor, crop: Option<(&Tensor, &Tensor)>) -> TractResult<Tensor> {
        let (mut lines, mut shape) = (self.lines(x.shape(), target, crop.map(|crop| crop.0))?, TVec::from(x.shape()));
        lines.iter().for_each(|line| shape[line.axis] = line.outputs);
        if volume(&shape)? == 0 {
            return Tensor::zero_dt(x.datum_type(), &shape);
        }
        ensure!(x.len() > 0, "it cannot make a shape of {shape:?} from an empty one of {:?}", x.shape());
        if let (Interpolation::Nearest(rounding), None) = (self.interpolation, crop) {
            lines.sort_by_key(|line| pass_order(x.shape(), line.axis, line.outputs));
            let mut y = Cow::Borrowed(x);
            for line in lines {
                let positions = (0..line.outputs).map(|at| line.nearest(self.source(&line, at), rounding));
                y = Cow::Owned(take(&y, line.axis, &positions.collect::<Vec<_>>())?);
            }
            return Ok(y.into_owned());
        }
        let fill = crop.map_or(Ok(0.0), |crop| scalar(crop.1))?;
        let mut y = separable(x, lines.iter().map(|line| (line.axis, self.taps(line, fill))).collect())?;
        if !x.datum_type().is_float() && y.datum_type() == DatumType::F32 {
            slice_mut::<f32>(&mut y).iter_mut().for_each(|y| *y = y.round_ties_even());
        }
        Ok(y)
    }

    /// The axes that change.
    fn lines(&self, shape: &[usize], target: &Tensor, region: Option<&Tensor>) -> TractResult<Vec<Line>> {
        let lens = self.axes.iter().map(|&axis| Ok(around(shape, axis)?[1])).collect::<TractResult<Vec<_>>>()?;
        let (count, region) = (lens.len(), region.map(values::<f32>).transpose()?);
        ensure!(region.as_ref().is_none_or(|region| region.len() == 2 * count), "its roi does not fit {count} axes");
        let line = |(at, (outputs, scale)): (usize, (usize, f32))| {
            let region = region.as_ref().map_or([0.0, 1.0], |region| [region[at], region[count + at]]);
            Line { axis: self.axes[at], len: lens[at], outputs, scale, region }
        };
        let changes = |line: &Line| line.outputs != line.len || line.scale != 1.0 || line.region != [0.0, 1.0];
        Ok(self.lengths(&lens, target)?.into_iter().enumerate().map(line).filter(changes).collect())
    }

    /// Where an output lies in the input. It is computed in `f32` and in this order, as other runtimes do, so that a
    /// position halfway between two pixels falls to the same side.
    fn source(&self, line: &Line, output: usize) -> f32 {
        let (at, len, outputs, [start, end]) = (output as f32, line.len as f32, line.outputs as f32, line.region);
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if line.outputs == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => (at + 0.5) / line.scale - 0.5,
            Coordinates::HalfPixelSymmetric => {
                len / 2.0 * (1.0 - outputs / (line.scale * len)) + (at + 0.5) / line.scale - 0.5
            }
            Coordinates::TfHalfPixel => (at + 0.5) / line.scale,
            Coordinates::AlignCorners => at * (len - 1.0) / (outputs - 1.0),
            Coordinates::Asymmetric => at / line.scale,
            Coordinates::Crop if line.outputs == 1 => 0.5 * (start + end) * (len - 1.0),
            Coordinates::Crop => start * (len - 1.0) + at * (end - start) * (len - 1.0) / (outputs - 1.0),
        }
    }

    fn taps(&self, line: &Line, fill: f32) -> Taps {
        let (mut taps, mut weights, last) = (Taps::default(), vec![], line.len as i64 - 1);
        taps.fill = fill;
        let narrowing = if self.antialias { line.scale.min(1.0) } else { 1.0 };
        for source in (0..line.outputs).map(|at| self.source(line, at)) {
            let (reach, cubic) = match self.interpolation {
                _ if self.coordinates == Coordinates::Crop && !(0.0..=last as f32).contains(&source) => {
                    taps.push([]);
                    continue;
                }
                Interpolation::Nearest(rounding) => {
                    taps.push([(line.nearest(source, rounding), 1.0)]);
                    continue;
                }
                Interpolation::Linear => (1.0 / narrowing, None),
                Interpolation::Cubic(coefficient) => (2.0 / narrowing, Some(coefficient)),
            };
            weights.clear();
            for at in (source - reach).ceil() as i64..=(source + reach).floor() as i64 {
                let distance = (at as f32 - source).abs() * narrowing;
                let weight = cubic.map_or((1.0 - distance).max(0.0), |a| cubic_kernel(distance, a));
                if weight != 0.0 && (!self.exclude_outside || (0..=last).contains(&at)) {
                    weights.push((at.clamp(0, last) as usize, weight));
                }
            }
            let total: f32 = weights.iter().map(|tap| tap.1).sum();
            taps.push(weights.iter().map(|&(at, weight)| (at, weight / total)));
        }
        taps
    }
}

impl Line {
    fn nearest(&self, source: f32, rounding: Rounding) -> usize {
        let at = match rounding {
            Rounding::ByDirection if self.scale < 1.0 => source.ceil(),
            Rounding::Floor | Rounding::ByDirection => source.floor(),
            Rounding::Ceil => source.ceil(),
            Rounding::PreferFloor => (source - 0.5).ceil(),
            Rounding::PreferCeil => source.round(),
        };
        (at as usize).min(self.len - 1)
    }
}
