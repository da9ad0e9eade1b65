//! The rows that go into a product.

use crate::rows::Norm;
use crate::simd::{Job, Simd};
use crate::tile::Strided;
use crate::window::{Cursor, Lines};
use crate::{Kernel, Window};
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
        let (input, kernel, mut lines) = (Input { norm: None, ..self.clone() }, Kernel::best(), Lines::new());
        for (row, out) in rows.zip(out.chunks_mut(self.cols())) {
            kernel.run(input.fetch(row, &mut lines, out, self.cols()));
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

    /// The job of writing the rows from `first` on to the start of each `stride` values of `out`.
    pub(super) fn fetch(&'a self, first: usize, lines: &'a mut Lines, out: &'a mut [f32], stride: usize) -> Fetch<'a> {
        Fetch { input: self, first, lines, out, stride }
    }

    #[inline(always)]
    fn pixel(&self, pixel: usize) -> &'a [f32] {
        &self.values[pixel * self.channels..][self.used.clone()]
    }
}

pub struct Fetch<'a> {
    input: &'a Input<'a>,
    first: usize,
    lines: &'a mut Lines,
    out: &'a mut [f32],
    stride: usize,
}

impl Job for Fetch<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (input, rows) = (self.input, self.out.chunks_exact_mut(self.stride));
        let (width, used) = (&input.window.0[2], input.used.len());
        if input.window.is_pointwise() {
            for (row, out) in (self.first..).zip(rows) {
                match &input.norm {
                    Some(norm) => norm.row(s, input.pixel(row), &mut out[..used]),
                    None => copy(s, input.pixel(row), out),
                }
            }
            return;
        }
        let (mut cursor, line_len) = (Cursor::new(&input.window, self.first, self.lines), width.taps * used);
        for out in rows {
            let (lines, taps, first) = cursor.advance();
            let whole = taps.len() == width.taps && width.dilation == 1 && used == input.channels;
            for (index, line) in lines.iter().enumerate() {
                let out = &mut out[index * line_len..][..line_len];
                if whole && let Some(line) = line {
                    copy(s, &input.values[(line + first) * used..][..line_len], out);
                    continue;
                }
                if line.is_none() || taps.len() < width.taps {
                    out.fill(0.0);
                }
                let (Some(line), out) = (line, &mut out[taps.start * used..taps.end * used]) else { continue };
                for tap in 0..taps.len() {
                    copy(s, input.pixel(line + first + tap * width.dilation), &mut out[tap * used..]);
                }
            }
        }
    }
}

/// A few vectors are copied in less time than it takes to call `memcpy`.
#[inline(always)]
fn copy<S: Simd>(s: S, from: &[f32], to: &mut [f32]) {
    let to = &mut to[..from.len()];
    let Some(last) = from.len().checked_sub(S::LANES) else { return to.copy_from_slice(from) };
    let mut at = 0;
    loop {
        // SAFETY: both slices go on for a vector from `last`.
        unsafe { s.store(to.as_mut_ptr().add(at), s.load(from.as_ptr().add(at))) };
        if at == last {
            return;
        }
        at = last.min(at + S::LANES);
    }
}
