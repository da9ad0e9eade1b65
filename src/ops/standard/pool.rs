//! Windows that slide along axes: the pools, and `Col2Im`.

use super::taps::{Taps, separable};
use super::tensors::{Number, around, dims, gather, slice_mut, values, volume, widened, zeros};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use tract_core::internal::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub axis: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: Padding,
    /// Whether a last window may reach past the padding.
    pub ceil: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Padding {
    /// Before and after.
    Explicit(usize, usize),
    SameUpper,
    SameLower,
}

/// What a window's sum is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Divisor {
    One,
    Values,
    ValuesAndPadding,
}

impl Window {
    /// The length that it spans.
    pub fn span(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The padding after the input with which rounding down gives as many windows as `ceil` does. Rounding up adds
    /// a window unless that one would start past the input.
    pub fn padding_rounded_down(&self, after: usize) -> usize {
        if self.ceil { (after + self.stride).min(self.span()) - 1 } else { after }
    }

    pub fn outputs(&self, len: &TDim) -> TDim {
        let reach = match self.padding {
            Padding::Explicit(before, after) => (before + self.padding_rounded_down(after)) as i64 - self.span() as i64,
            _ => -1,
        };
        (len.clone() + reach + self.stride as i64) / self.stride as u64
    }

    /// Its place on an axis of this length.
    pub fn over(&self, len: usize) -> TractResult<Slide<'_>> {
        ensure!(self.size.min(self.stride).min(self.dilation) > 0, "its window has a size or a step of 0");
        let outputs = self.outputs(&len.to_dim()).to_i64()?;
        ensure!(
            outputs > 0 || (outputs, len) == (0, 0),
            "a length of {len} is too small for a window of {}",
            self.span()
        );
        let missing = ((outputs - 1) * self.stride as i64 + self.span() as i64 - len as i64).max(0) as usize;
        let (before, after) = match self.padding {
            Padding::Explicit(before, after) => (before, after),
            Padding::SameUpper => (missing / 2, missing.div_ceil(2)),
            Padding::SameLower => (missing.div_ceil(2), missing / 2),
        };
        Ok(Slide { window: self, len, outputs: outputs as usize, before, after })
    }
}

pub struct Slide<'a> {
    window: &'a Window,
    len: usize,
    pub outputs: usize,
    before: usize,
    after: usize,
}

impl Slide<'_> {
    /// Where a tap lies in the input, which may be outside it.
    pub fn position(&self, output: usize, tap: usize) -> i64 {
        (output * self.window.stride + tap * self.window.dilation) as i64 - self.before as i64
    }

    /// The taps of an output that lie between two positions.
    fn taps_within(&self, output: usize, bounds: [i64; 2]) -> Range<usize> {
        let [first, end] = bounds.map(|bound| {
            let distance = (bound - self.position(output, 0)).max(0) as usize;
            distance.div_ceil(self.window.dilation).min(self.window.size)
        });
        first..end
    }
}

pub fn average(x: &Tensor, windows: &[Window], divisor: Divisor) -> TractResult<Tensor> {
    let pass = |window: &Window| {
        let (slide, mut taps) = (window.over(around(x.shape(), window.axis)?[1])?, Taps::default());
        for output in 0..slide.outputs {
            let inside = slide.taps_within(output, [0, slide.len as i64]);
            let count = match divisor {
                Divisor::One => 1,
                Divisor::Values => inside.len(),
                Divisor::ValuesAndPadding => slide.taps_within(output, [0, (slide.len + slide.after) as i64]).end,
            };
            taps.push(inside.map(|tap| (slide.position(output, tap) as usize, 1.0 / count as f32)));
        }
        Ok((window.axis, taps))
    };
    separable(x, windows.iter().map(pass).collect::<TractResult<_>>()?)
}

/// Where each tap of each window lies in an image.
struct Patches {
    /// `[window][tap]`. `None` is padding.
    offsets: Vec<Option<usize>>,
    taps: usize,
    /// The number of windows along each axis.
    shape: Vec<usize>,
}

impl Patches {
    fn new(windows: &[Window], image: &[usize]) -> TractResult<Patches> {
        ensure!(windows.len() == image.len(), "a window of {} dimensions does not fit {image:?}", windows.len());
        let mut patches = Patches { offsets: vec![Some(0)], taps: 1, shape: vec![] };
        for (window, &len) in windows.iter().zip(image) {
            let slide = window.over(len)?;
            let mut offsets = Vec::with_capacity(volume(&[patches.offsets.len(), slide.outputs, window.size])?);
            for patch in patches.offsets.chunks_exact(patches.taps) {
                for (output, &offset) in (0..slide.outputs).flat_map(|at| patch.iter().map(move |tap| (at, tap))) {
                    let inside = |tap| usize::try_from(slide.position(output, tap)).ok().filter(|&at| at < len);
                    offsets.extend((0..window.size).map(|tap| Some(offset? * len + inside(tap)?)));
                }
            }
            (patches.offsets, patches.taps) = (offsets, patches.taps * window.size);
            patches.shape.push(slide.outputs);
        }
        Ok(patches)
    }
}

/// The maxima of a channels-first image, and where they are in all of it.
pub fn max(x: &Tensor, windows: &[Window], column_major: bool) -> TractResult<TVec<Tensor>> {
    fn winners<T: Number>(x: &Tensor, plane: usize, patches: &Patches) -> TractResult<Vec<usize>> {
        let (x, mut winners) = (values::<T>(x)?, vec![]);
        for (index, x) in x.chunks_exact(plane.max(1)).enumerate() {
            for patch in patches.offsets.chunks_exact(patches.taps) {
                let best = patch.iter().flatten().reduce(|best, at| if x[*at] > x[*best] { at } else { best });
                winners.push(index * plane + best.context("a window holds nothing but padding")?);
            }
        }
        Ok(winners)
    }
    let (planes, image) = x.shape().split_at_checked(2).context("its input has no channels")?;
    let (patches, plane) = (Patches::new(windows, image)?, image.iter().product::<usize>());
    let (winners, shape) = (widened!(x.datum_type(), winners(x, plane, &patches))?, [planes, &patches.shape].concat());
    let index = |&at: &usize| {
        let reverse = |(rest, index): (usize, usize), &len: &usize| (rest / len, index * len + rest % len);
        let within = if column_major { image.iter().rev().fold((at % plane, 0), reverse).1 } else { at % plane };
        (at - at % plane + within) as i64
    };
    let indices = Tensor::from_shape(&shape, &winners.iter().map(index).collect::<Vec<_>>())?;
    Ok(tvec!(gather(x, &winners, 1, &shape)?, indices))
}

/// Adds each window's column to the pixels that the window covers.
pub fn col2im(x: &Tensor, image: &Tensor, windows: &[Window]) -> TractResult<Tensor> {
    fn add<T: Number>(x: &Tensor, patches: &Patches, shape: &[usize]) -> TractResult<Tensor> {
        let (x, mut y) = (values::<T>(x)?, zeros(T::datum_type(), shape)?);
        let (plane, count) = (shape[2..].iter().product::<usize>(), patches.offsets.len() / patches.taps);
        let planes = slice_mut::<T>(&mut y).chunks_exact_mut(plane.max(1));
        for (y, x) in planes.zip(x.chunks_exact(patches.offsets.len().max(1))) {
            for (window, patch) in patches.offsets.chunks_exact(patches.taps).enumerate() {
                for (tap, at) in patch.iter().enumerate().filter_map(|(tap, at)| Some((tap, (*at)?))) {
                    y[at] = y[at].plus(x[tap * count + window]);
                }
            }
        }
        Ok(y)
    }
    let image: Vec<usize> = values::<i64>(image)?.iter().map(|&len| len.try_into()).collect::<Result<_, _>>()?;
    volume(&image)?;
    let ([batch, rows, count], patches) = (dims(x, "input")?, Patches::new(windows, &image)?);
    ensure!(
        rows.is_multiple_of(patches.taps) && count * patches.taps == patches.offsets.len(),
        "columns of shape {:?} do not fit {:?} windows of {} values",
        x.shape(),
        patches.shape,
        patches.taps
    );
    widened!(x.datum_type(), add(x, &patches, &[&[batch, rows / patches.taps], &image[..]].concat()))
}
