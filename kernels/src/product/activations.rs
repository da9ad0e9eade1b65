//! Rounding rows of activations to int8.
//!
//! A row is a record for each step: its codes, and then the [`TRAILER`].

use super::Input;
use crate::buffer::Scratch;
use crate::lanes::across;
use crate::simd::{Job, MAX_LANES, Simd};
use crate::tile::Strided;
use crate::window::Lines;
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

/// Values that go through each stage together: few enough to stay in the first cache.
const BATCH: usize = 2048;

/// Scratch for rounding, and for reading rows through a window.
#[derive(Default)]
pub struct Gather {
    pub lines: Lines,
    rows: Scratch,
    vectors: Scratch,
    numbers: Scratch,
}

/// Rounds rows of the product's input, each gathered through the window first.
pub struct Quantize<'a> {
    pub input: &'a Input<'a>,
    pub rows: Range<usize>,
    pub span: usize,
    pub gather: &'a mut Gather,
    pub out: &'a mut [u8],
}

impl Job for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.span {
            BLOCK => self.batches::<S, BLOCK, { BLOCK + TRAILER }>(s),
            HALF_BLOCK => self.batches::<S, HALF_BLOCK, { HALF_BLOCK + TRAILER }>(s),
            _ => self.batches::<S, GROUP, { GROUP + TRAILER }>(s),
        }
    }
}

impl Quantize<'_> {
    /// Each stage is done for a batch of rows before the next begins, so that a vector's worth of steps
    /// share the work across lanes, and none waits on its own maximum and division.
    #[inline(always)]
    fn batches<S: Simd, const SPAN: usize, const RECORD: usize>(self, s: S) {
        let Quantize { input, rows, gather, out, .. } = self;
        let (width, steps) = (input.cols().next_multiple_of(SPAN), input.cols().div_ceil(SPAN));
        let batch = (BATCH / width).clamp(1, rows.len().max(1));
        let room = (batch * steps).next_multiple_of(S::LANES);
        let vectors = gather.vectors.lines::<S, 1>(s, room).as_flattened_mut();
        let (scales, numbers) = gather.numbers.take(2 * room).split_at_mut(room);
        if input.cols() < width {
            // The padding of each row stays zero from batch to batch.
            gather.rows.take(batch * width).fill(0.0f32);
        }
        for (first, records) in
            rows.clone().step_by(batch).zip(out.as_chunks_mut::<RECORD>().0.chunks_mut(batch * steps))
        {
            let count = batch.min(rows.end - first);
            let x = if let Some(x) = input.in_place(first)
                && input.cols() == width
            {
                x
            } else {
                let out = gather.rows.take(count * width);
                s.enter(input.fetch(first, &mut gather.lines, out, width));
                Strided { values: out, stride: width }
            };
            // Rows that touch are one long row.
            let (count, steps) = if x.stride == width { (1, count * steps) } else { (count, steps) };
            let vectors = &mut vectors[..(count * steps).next_multiple_of(S::LANES)];
            for row in 0..count {
                for (values, peaks) in x.row(row, steps * SPAN).as_chunks().0.iter().zip(&mut vectors[row * steps..]) {
                    *peaks = magnitudes::<S, SPAN>(s, values);
                }
            }
            for (index, vectors) in vectors.chunks_exact(S::LANES).enumerate() {
                // A NaN becomes the scale, and so reaches every output of the row.
                let largest = across::<S, true>(s, vectors);
                s.write(numbers, index * S::LANES, s.splat(127.0) / s.max(s.splat(NEGLIGIBLE), largest));
                s.write(scales, index * S::LANES, largest * s.splat(1.0 / 127.0));
            }
            for row in 0..count {
                let (values, at) = (x.row(row, steps * SPAN).as_chunks().0.iter(), row * steps);
                for (((values, record), &inverse), sums) in
                    values.zip(&mut records[at..]).zip(&numbers[at..]).zip(&mut vectors[at..])
                {
                    *sums = round_step::<S, SPAN>(s, values, inverse, &mut record[..SPAN]);
                }
            }
            for (index, vectors) in vectors.chunks_exact(S::LANES).enumerate() {
                let sums = s.float(s.bits(across::<S, false>(s, vectors))) * s.read(scales, index * S::LANES);
                s.write(numbers, index * S::LANES, sums * s.splat(-8.0));
            }
            for ((record, scale), sum) in records.iter_mut().zip(&*scales).zip(&*numbers) {
                record[SPAN..].copy_from_slice([*scale, *sum, 16.0 * sum].map(f32::to_ne_bytes).as_flattened());
                // Vectorized, this loop would be scatters, which are far slower.
                std::hint::black_box(());
            }
        }
    }
}

/// The largest magnitude that each lane meets.
#[inline(always)]
fn magnitudes<S: Simd, const SPAN: usize>(s: S, values: &[f32; SPAN]) -> S::F {
    let mut largest = s.magnitude(s.read(values, 0));
    for at in (S::LANES..SPAN).step_by(S::LANES) {
        largest = s.imax(largest, s.magnitude(s.read(values, at)));
    }
    s.reinterpret(largest)
}

/// Returns integer lanes that add up to the sum of the codes.
#[inline(always)]
fn round_step<S: Simd, const SPAN: usize>(s: S, values: &[f32; SPAN], inverse: f32, out: &mut [u8]) -> S::F {
    let mut sum = s.isplat(0);
    for first in (0..SPAN).step_by(S::BYTES) {
        let mut codes = [s.isplat(0); 4];
        for (index, code) in codes.iter_mut().enumerate().take(SPAN / S::LANES) {
            *code = s.round(s.read(values, first + index * S::LANES) * s.splat(inverse));
        }
        let (codes, mut bytes, len) = (s.narrow(codes), [0u8; 4 * MAX_LANES], S::BYTES.min(SPAN));
        sum = s.dot(sum, s.isplat(0x0101_0101), codes);
        s.write_bytes(&mut bytes, codes);
        out[first..first + len].copy_from_slice(&bytes[..len]);
    }
    s.reinterpret(sum)
}
