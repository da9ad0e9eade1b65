//! Rows of activations in the form that a product reads: rounded to int8, or gathered as floats.

use super::Input;
use crate::buffer::Scratch;
use crate::simd::{Job, Simd};
use crate::tile::Strided;
use crate::{BLOCK, GROUP, HALF_BLOCK};
use std::ops::Range;

/// The numbers of values that may share a scale.
pub const SPANS: [usize; 3] = [HALF_BLOCK, BLOCK, GROUP];

/// The place of `span` in [`SPANS`].
pub fn form(span: usize) -> usize {
    SPANS.partition_point(|&known| known < span)
}

/// Bytes after a step's codes: three floats. They are its scale, and -8 and -128 times the sum of its
/// rounded values, which take the zero point out of a product with nibbles and with bytes.
pub const TRAILER: usize = 12;

/// Steps smaller than this round towards zero: their reciprocal would overflow.
const NEGLIGIBLE: f32 = 1e-35;

/// Int8 rows, in tiles that a kernel reads front to back.
///
/// ```text
/// [tile][step][row of the tile]  span codes, then the trailer
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    pub span: usize,
    pub steps: usize,
    pub tile_rows: usize,
}

impl Tiling {
    #[inline(always)]
    pub fn record(self) -> usize {
        self.span + TRAILER
    }

    pub fn bytes(self, rows: usize) -> usize {
        rows.next_multiple_of(self.tile_rows) * self.steps * self.record()
    }

    #[inline(always)]
    pub fn offset(self, row: usize, step: usize) -> usize {
        ((row / self.tile_rows * self.steps + step) * self.tile_rows + row % self.tile_rows) * self.record()
    }
}

/// The largest magnitude of a step. A NaN becomes the scale, and so reaches every output of the row.
#[inline(always)]
fn largest<S: Simd, const SPAN: usize>(s: S, values: &[f32; SPAN]) -> f32 {
    let mut largest = s.magnitude(s.read(values, 0));
    for at in (S::LANES..SPAN).step_by(S::LANES) {
        largest = s.imax(largest, s.magnitude(s.read(values, at)));
    }
    f32::from_bits(s.ilargest(largest) as u32)
}

#[inline(always)]
fn round_step<S: Simd, const SPAN: usize>(s: S, values: &[f32; SPAN], scale: f32, inverse: f32, out: &mut [u8]) {
    let (out, mut sum) = (&mut out[..SPAN + TRAILER], s.isplat(0));
    for first in (0..SPAN).step_by(S::BYTES) {
        let mut codes = [s.isplat(0); 4];
        for (index, code) in codes.iter_mut().enumerate().take(SPAN / S::LANES) {
            *code = s.round(s.read(values, first + index * S::LANES) * s.splat(inverse));
            sum = s.iadd(sum, *code);
        }
        let (mut bytes, len) = ([0u8; 64], S::BYTES.min(SPAN));
        // SAFETY: no vector is longer than the array.
        unsafe { s.istore(bytes.as_mut_ptr(), s.narrow(codes)) };
        out[first..first + len].copy_from_slice(&bytes[..len]);
    }
    let sum = s.isum(sum) as f32 * scale;
    let trailer = [scale.to_ne_bytes(), (-8.0 * sum).to_ne_bytes(), (-128.0 * sum).to_ne_bytes()];
    out[SPAN..].copy_from_slice(trailer.as_flattened());
}

/// Rounds rows of the product's input, each gathered through the window first.
pub struct Quantize<'a> {
    pub input: &'a Input<'a>,
    pub rows: Range<usize>,
    pub tiling: Tiling,
    pub gather: &'a mut Gather,
    pub out: &'a mut [u8],
}

impl Job for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.tiling.span {
            BLOCK => self.batches::<S, BLOCK>(s),
            HALF_BLOCK => self.batches::<S, HALF_BLOCK>(s),
            _ => self.batches::<S, GROUP>(s),
        }
    }
}

impl Quantize<'_> {
    /// Each stage is done for a batch of rows before the next begins. Step by step, the processor
    /// would wait on each maximum and division in turn, which takes twice as long.
    #[inline(always)]
    fn batches<S: Simd, const SPAN: usize>(self, s: S) {
        let Quantize { input, rows, tiling, gather, out } = self;
        let (width, steps) = (tiling.steps * SPAN, tiling.steps);
        let batch = (2048 / width).max(1);
        let (scales, inverses) = gather
            .scales
            .take(2 * (batch * steps).next_multiple_of(S::LANES))
            .split_at_mut((batch * steps).next_multiple_of(S::LANES));
        if input.cols() < width {
            // The padding of each row stays zero from batch to batch.
            gather.rows.take(batch * width).fill(0.0f32);
        }
        for first in rows.clone().step_by(batch) {
            let count = batch.min(rows.end - first);
            let x = if let Some(x) = input.in_place(first)
                && input.cols() == width
            {
                x
            } else {
                let values = gather.rows.take(count * width);
                for (row, out) in (first..).zip(values.chunks_exact_mut(width)) {
                    input.fetch(s, row, &mut gather.sources, out);
                }
                Strided { values, stride: width }
            };
            for (row, scales) in scales.chunks_exact_mut(steps).take(count).enumerate() {
                for (values, scale) in x.row(row, width).as_chunks::<SPAN>().0.iter().zip(scales) {
                    *scale = largest(s, values);
                }
            }
            for at in (0..count * steps).step_by(S::LANES) {
                let largest = s.read(scales, at);
                s.write(inverses, at, s.splat(127.0) / s.max(s.splat(NEGLIGIBLE), largest));
                s.write(scales, at, largest * s.splat(1.0 / 127.0));
            }
            for row in 0..count {
                let (out, factors) = (
                    &mut out[tiling.offset(first - rows.start + row, 0)..],
                    scales[row * steps..].iter().zip(&inverses[row * steps..]),
                );
                for (step, (values, (&scale, &inverse))) in
                    x.row(row, width).as_chunks::<SPAN>().0.iter().zip(factors).enumerate()
                {
                    round_step(s, values, scale, inverse, &mut out[step * tiling.tile_rows * (SPAN + TRAILER)..]);
                }
            }
        }
    }
}

/// Builds the rows of a convolution from pixels that were rounded once each.
pub struct Assemble<'a> {
    pub input: &'a Input<'a>,
    /// The records of each pixel, one pixel after the other.
    pub pixels: &'a [u8],
    pub rows: Range<usize>,
    pub tiling: Tiling,
    pub gather: &'a mut Gather,
    pub out: &'a mut [u8],
}

impl Job for Assemble<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        match self.tiling.span {
            BLOCK => self.copy::<{ BLOCK + TRAILER }>(),
            HALF_BLOCK => self.copy::<{ HALF_BLOCK + TRAILER }>(),
            _ => self.copy::<{ GROUP + TRAILER }>(),
        }
    }
}

impl Assemble<'_> {
    #[inline(always)]
    fn copy<const RECORD: usize>(self) {
        let (pixels, out) = (self.pixels.as_chunks::<RECORD>().0, self.out.as_chunks_mut::<RECORD>().0);
        let per_pixel = self.input.used.len() / self.tiling.span;
        for (index, row) in self.rows.enumerate() {
            self.input.window.sources(row, &mut self.gather.sources);
            let mut at = self.tiling.offset(index, 0) / RECORD;
            for source in &self.gather.sources {
                for step in 0..per_pixel {
                    match source {
                        Some(pixel) => out[at] = pixels[pixel * per_pixel + step],
                        None => out[at] = [0; RECORD],
                    }
                    at += self.tiling.tile_rows;
                }
            }
        }
    }
}

/// Scratch for reading a row through a window.
#[derive(Default)]
pub struct Gather {
    pub sources: Vec<Option<usize>>,
    rows: Scratch,
    scales: Scratch,
}
