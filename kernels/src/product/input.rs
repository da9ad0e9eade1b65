//! The rows that go into a product.

use crate::Window;
use crate::rows::Norm;
use crate::simd::Simd;
use crate::tile::Strided;
use std::ops::Range;

/// Channels-last pixels, seen through a window.
#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub values: &'a [f32],
    /// Values in a pixel.
    pub channels: usize,
    /// The channels that take part: all, or one group of a convolution.
    pub used: Range<usize>,
    pub window: Window,
    /// What each row goes through on its way in. The rows must be whole pixels.
    pub norm: Option<Norm<'a>>,
}

impl<'a> Input<'a> {
    /// Row-major rows of `cols` values.
    pub fn matrix(values: &'a [f32], cols: usize) -> Self {
        Input { values, channels: cols, used: 0..cols, window: Window::POINT, norm: None }
    }

    pub fn rows(&self) -> usize {
        self.window.outputs(self.values.len() / self.channels)
    }

    pub fn cols(&self) -> usize {
        self.window.taps() * self.used.len()
    }

    /// Copies the listed rows into `out`, one after the other, as they are before the norm.
    pub fn read_rows(&self, rows: impl Iterator<Item = usize>, out: &mut [f32]) {
        let mut sources = Vec::new();
        for (row, out) in rows.zip(out.chunks_mut(self.cols())) {
            self.gather(row, &mut sources, out);
        }
    }

    /// The rows from `first` on, if they can be read where they lie.
    #[inline(always)]
    pub(super) fn in_place(&self, first: usize) -> Option<Strided<'a, f32>> {
        if !self.window.is_pointwise() || self.norm.is_some() {
            return None;
        }
        Some(Strided { values: self.values, stride: self.channels }.skip(first, self.used.start))
    }

    /// Writes a row to the start of `out`.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&self, s: S, row: usize, sources: &mut Vec<Option<usize>>, out: &mut [f32]) {
        match &self.norm {
            Some(norm) => norm.row(s, self.pixel(row), &mut out[..self.channels]),
            None => self.gather(row, sources, out),
        }
    }

    #[inline(always)]
    fn pixel(&self, pixel: usize) -> &'a [f32] {
        &self.values[pixel * self.channels..][self.used.clone()]
    }

    #[inline(always)]
    fn gather(&self, row: usize, sources: &mut Vec<Option<usize>>, out: &mut [f32]) {
        let (width, used) = (&self.window.0[2], self.used.len());
        self.window.lines(row, sources);
        let (first, taps) = width.reach(row % width.output);
        for (line, out) in sources.iter().zip(out.chunks_exact_mut(width.taps * used)) {
            if line.is_none() || taps.len() < width.taps {
                out.fill(0.0);
            }
            let (Some(line), out) = (line, &mut out[taps.start * used..taps.end * used]) else { continue };
            if width.dilation == 1 && used == self.channels && !out.is_empty() {
                out.copy_from_slice(&self.values[(line + first) * used..][..out.len()]);
            } else {
                let pixels = (line + first..).step_by(width.dilation);
                out.chunks_exact_mut(used).zip(pixels).for_each(|(out, pixel)| out.copy_from_slice(self.pixel(pixel)));
            }
        }
    }
}
