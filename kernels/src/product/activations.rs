//! Rows of activations in the form that a product reads: rounded to int8, or gathered as floats.

use super::Input;
use crate::BLOCK;
use crate::buffer::Scratch;
use crate::simd::{Job, Simd};
use std::ops::Range;

/// Bytes after a step's codes: three floats. They are its scale, and -8 and -128 times the sum of its
/// rounded values, which take the zero point out of a product with nibbles and with bytes.
pub const TRAILER: usize = 12;

/// Steps smaller than this are zero: their reciprocal would overflow.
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

/// Rounds one row into records that lie `stride` bytes apart.
#[inline(always)]
fn quantize_row<S: Simd, const SPAN: usize>(s: S, row: &[f32], out: &mut [u8], stride: usize) {
    let (whole, tail) = row.as_chunks::<SPAN>();
    for (step, values) in whole.iter().enumerate() {
        quantize_step(s, values, &mut out[step * stride..]);
    }
    if !tail.is_empty() {
        let mut padded = [0.0; SPAN];
        padded[..tail.len()].copy_from_slice(tail);
        quantize_step(s, &padded, &mut out[whole.len() * stride..]);
    }
}

#[inline(always)]
fn quantize_step<S: Simd, const SPAN: usize>(s: S, values: &[f32; SPAN], out: &mut [u8]) {
    let mut largest = s.isplat(0);
    for at in (0..SPAN).step_by(S::LANES) {
        largest = s.imax(largest, s.magnitude(s.read(values, at)));
    }
    // A NaN becomes the scale, and so reaches every output of the row.
    let largest = f32::from_bits(s.ilargest(largest) as u32);
    let (scale, inverse) = if largest < NEGLIGIBLE { (0.0, 0.0) } else { (largest * (1.0 / 127.0), 127.0 / largest) };
    let mut sum = s.isplat(0);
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
    out[SPAN..SPAN + TRAILER].copy_from_slice(trailer.as_flattened());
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
        let Quantize { input, tiling, gather, .. } = self;
        let stride = tiling.tile_rows * tiling.record();
        for (index, row) in self.rows.enumerate() {
            let values = if input.window.is_pointwise() {
                input.pixel(row)
            } else {
                let values = gather.row.take(input.cols());
                input.gather(row, &mut gather.sources, values);
                values
            };
            let out = &mut self.out[tiling.offset(index, 0)..];
            match tiling.span {
                BLOCK => quantize_row::<S, BLOCK>(s, values, out, stride),
                _ => quantize_row::<S, { crate::GROUP }>(s, values, out, stride),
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
            _ => self.copy::<{ crate::GROUP + TRAILER }>(),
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
    row: Scratch,
}
