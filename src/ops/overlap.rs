//! The second half of a transposed convolution. The first is a product, which turns each pixel into a patch.

use super::{floats, floats_mut, op, output, with_team};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;

/// Lays overlapping patches onto an image, and adds them up.
///
/// The input is `[batch, pixels..., taps * channels]`, with channels innermost. A second input is a
/// bias for each channel. The output is channels-last too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverlapAdd {
    pub axes: Vec<Spread>,
    pub channels: usize,
}

/// Along one axis, tap `t` of patch `p` lands at `p * stride + t * dilation - crop[0]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// What is cut off each end of all that the patches cover. A negative length adds pixels.
    pub crop: [i64; 2],
}

impl Spread {
    fn len(&self, patches: &TDim) -> TDim {
        (patches.clone() - 1) * self.stride + ((self.taps - 1) * self.dilation + 1) as i64 - self.crop[0] - self.crop[1]
    }
}

/// For each output position along an axis, the offsets in the input of the taps that land on it.
struct Landings {
    /// Where each position's offsets start, and then where the last one's end.
    starts: Vec<usize>,
    offsets: Vec<usize>,
}

impl Landings {
    /// `strides` are the input's, from patch to patch and from tap to tap.
    fn new(axis: &Spread, patches: usize, len: usize, strides: [usize; 2]) -> Landings {
        let (mut starts, mut offsets) = (vec![0], vec![]);
        let (stride, dilation, reach) =
            (axis.stride as i64, axis.dilation as i64, ((axis.taps - 1) * axis.dilation) as i64);
        for at in (0..len as i64).map(|at| at + axis.crop[0]) {
            let near = (0..=at.div_euclid(stride).min(patches as i64 - 1)).rev();
            for (patch, gap) in near.map(|patch| (patch, at - patch * stride)).take_while(|&(_, gap)| gap <= reach) {
                if dilation == 1 || gap % dilation == 0 {
                    let tap = if dilation == 1 { gap } else { gap / dilation };
                    offsets.push(patch as usize * strides[0] + tap as usize * strides[1]);
                }
            }
            starts.push(offsets.len());
        }
        Landings { starts, offsets }
    }

    fn len(&self) -> usize {
        self.starts.len() - 1
    }

    fn at(&self, position: usize) -> &[usize] {
        &self.offsets[self.starts[position]..self.starts[position + 1]]
    }
}

impl OverlapAdd {
    fn patch_len(&self) -> usize {
        self.axes.iter().fold(self.channels, |len, axis| len.saturating_mul(axis.taps))
    }

    fn output_shape(&self, shape: &[TDim]) -> TractResult<TVec<TDim>> {
        let sound =
            |axis: &Spread| [axis.taps, axis.stride, axis.dilation].iter().all(|len| (1..1 << 24).contains(len));
        ensure!(
            !self.axes.is_empty()
                && self.channels > 0
                && self.axes.iter().all(sound)
                && shape.len() == self.axes.len() + 2,
            "a window over {} dimensions does not fit an input of rank {}",
            self.axes.len(),
            shape.len()
        );
        ensure!(shape[shape.len() - 1] == self.patch_len().to_dim(), "its window does not fit its weight");
        let pixels = self.axes.iter().zip(&shape[1..]).map(|(axis, patches)| axis.len(patches));
        Ok([shape[0].clone()].into_iter().chain(pixels).chain([self.channels.to_dim()]).collect())
    }
}

op!(OverlapAdd, |_| "OverlapAdd");

impl EvalOp for OverlapAdd {
    not_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (x, from, channels) = (floats(&inputs[0])?, inputs[0].shape(), self.channels);
        let shape = self.output_shape(&from.iter().map(ToDim::to_dim).collect::<TVec<_>>())?;
        let shape: Option<TVec<usize>> = shape.iter().map(|dim| dim.as_i64()?.try_into().ok()).collect();
        let shape = shape
            .with_context(|| format!("an input of size {:?} is too small for its padding", &from[1..from.len() - 1]))?;
        let zeros = vec![0.0; channels];
        let bias = inputs.get(1).map_or(Ok(&*zeros), |bias| floats(bias))?;
        ensure!(bias.len() == channels, "its bias has {} values, and must have {channels}", bias.len());
        let mut out = output(&shape)?;
        if out.len() == 0 {
            return Ok(tvec!(out.into()));
        }

        // From the last axis to the first.
        let (mut strides, mut landings) = ([self.patch_len(), channels], vec![]);
        for (index, axis) in self.axes.iter().enumerate().rev() {
            landings.push(Landings::new(axis, from[index + 1], shape[index + 1], strides));
            strides = [strides[0] * from[index + 1], strides[1] * axis.taps];
        }
        let (across, image_len) = (&landings[0], strides[0]);
        let fill = |first: usize, mut out: &mut [f32]| {
            let (mut line, mut column) = (first / across.len(), first % across.len());
            while let Some(run) =
                out.split_off_mut(..out.len().min((across.len() - column) * channels)).filter(|run| !run.is_empty())
            {
                // Where the patches and taps that land on this line start.
                let (mut sources, mut rest): (TVec<usize>, _) = (tvec![0], line);
                for axis in &landings[1..] {
                    let offsets = axis.at(rest % axis.len());
                    sources =
                        sources.iter().flat_map(|source| offsets.iter().map(move |offset| source + offset)).collect();
                    rest /= axis.len();
                }
                let image = &x[rest * image_len..];
                for (column, pixel) in (std::mem::take(&mut column)..).zip(run.chunks_exact_mut(channels)) {
                    add_up(pixel, bias, image, &sources, across.at(column));
                }
                line += 1;
            }
        };
        with_team(|team| team.rows(floats_mut(&mut out), channels, 32, &fill));
        Ok(tvec!(out.into()))
    }
}

/// Sets `pixel` to `bias` plus the values at each sum of a source and an offset.
#[inline(always)]
fn add_up(pixel: &mut [f32], bias: &[f32], image: &[f32], sources: &[usize], offsets: &[usize]) {
    // A run of fixed length is summed in registers.
    #[inline(always)]
    fn runs<const N: usize>(
        pixel: &mut [f32],
        bias: &[f32],
        image: &[f32],
        from: [&[usize]; 2],
        mut at: usize,
    ) -> usize {
        while at + N <= pixel.len() {
            let mut sums: [f32; N] = std::array::from_fn(|index| bias[at..at + N][index]);
            for source in from[0] {
                for offset in from[1] {
                    sums.iter_mut().zip(&image[source + offset + at..][..N]).for_each(|(sum, value)| *sum += value);
                }
            }
            pixel[at..at + N].copy_from_slice(&sums);
            at += N;
        }
        at
    }
    let done = runs::<16>(pixel, bias, image, [sources, offsets], 0);
    let done = runs::<4>(pixel, bias, image, [sources, offsets], done);
    runs::<1>(pixel, bias, image, [sources, offsets], done);
}

impl TypedOp for OverlapAdd {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(self.output_shape(&inputs.first().context("it has no input")?.shape)?)))
    }
}
