//! One panel of quantized weights times rows of int8 activations.
//!
//! A few rows make one tile, which decodes the packed stream in registers. For more, each stretch of
//! the panel is decoded once into scratch that stays in the first cache, and every tile reads that.

use super::activations::{TRAILER, Tiling};
use super::steps::{Decoded, Steps, Stream};
use super::{PanelJob, WIDTH};
use crate::simd::{Job, Simd, prefetch};
use crate::tile::with_rows;
use crate::{BLOCK, Bits, GROUP, HALF_BLOCK};

/// Weights of each row that are decoded at a time: 24 KiB on AVX-512.
const STRETCH: usize = 768;

/// How far ahead a streaming tile prefetches, in bytes: four pages.
const LOOKAHEAD: usize = 16 << 10;

pub struct IntegerPanel<'a> {
    pub job: PanelJob<'a>,
    pub x: &'a [u8],
    pub tiling: Tiling,
}

impl Job for IntegerPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let layout = self.job.weights.layout.expect("int8 activations meet quantized weights");
        assert!(self.tiling.span == layout.span && self.tiling.tile_rows == S::ROWS);
        assert!(self.tiling.steps == self.job.weights.cols().div_ceil(layout.span));
        assert!(self.x.len() >= self.tiling.bytes(self.job.rows) && self.job.weights.kernel.panel() == S::PANEL);
        assert!(self.job.out.len() + WIDTH >= self.job.rows * WIDTH + S::PANEL);
        match (layout.bits, layout.span) {
            (Bits::Four, BLOCK) => self.panel::<S, 4, BLOCK, true>(s),
            (Bits::Eight, BLOCK) => self.panel::<S, 8, BLOCK, false>(s),
            (Bits::Four, GROUP) if !S::SATURATES => self.panel::<S, 4, GROUP, false>(s),
            (Bits::Eight, GROUP) if !S::SATURATES => self.panel::<S, 8, GROUP, false>(s),
            (Bits::Four, _) => self.panel::<S, 4, HALF_BLOCK, true>(s),
            (Bits::Eight, _) => self.panel::<S, 8, HALF_BLOCK, false>(s),
        }
        self.subtract_zero_points(s);
    }
}

impl IntegerPanel<'_> {
    #[inline(always)]
    fn panel<S: Simd, const BITS: usize, const SPAN: usize, const NIBBLES: bool>(&mut self, s: S) {
        let PanelJob { weights, panel, rows, ref mut scratch, ref mut out, destination } = self.job;
        let (x, out, steps) = (self.x.as_ptr(), out.as_mut_ptr(), self.tiling.steps);
        let stream = Stream::<BITS, SPAN>::new(weights, panel);
        if rows <= S::ROWS {
            let lines = stream.step_bytes.div_ceil(64);
            let ahead = Prefetch { from: stream.start.wrapping_add(LOOKAHEAD), stride: stream.step_bytes, lines };
            let tile = Tile { weights: stream, x, steps, out, add: false, ahead };
            // SAFETY: `run` checked that the activations and the output cover this tile.
            return with_rows!(rows, R => unsafe { tile.run::<S, R, SPAN>(s) });
        }
        for first in (0..steps).step_by(STRETCH / SPAN) {
            let steps = (STRETCH / SPAN).min(steps - first);
            // SAFETY: these steps lie within the panel.
            let weights = unsafe { Decoded::<SPAN, NIBBLES>::new(s, stream.skip(first), steps, scratch) };
            // The tiles take turns to fetch the stretch that comes next, in this panel or the next.
            let lines = stream.step_bytes.div_ceil(64 * rows.div_ceil(S::ROWS));
            let mut ahead = Prefetch { from: stream.skip(first + steps).start, stride: 64 * lines, lines };
            for row in (0..rows).step_by(S::ROWS) {
                if first == 0 {
                    destination.prefetch::<S>(row..row + S::ROWS);
                }
                let x = x.wrapping_add(Tiling { span: SPAN, tile_rows: S::ROWS, ..self.tiling }.offset(row, first));
                let tile = Tile { weights, x, steps, out: out.wrapping_add(row * WIDTH), add: first > 0, ahead };
                // SAFETY: `run` checked that the activations and the output cover every tile.
                with_rows!(S::ROWS.min(rows - row), R => unsafe { tile.run::<S, R, SPAN>(s) });
                ahead.from = ahead.from.wrapping_add(steps * ahead.stride);
            }
        }
    }

    /// The tiles take the middle code for zero. This adds what other zero points change.
    #[inline(always)]
    fn subtract_zero_points<S: Simd>(&mut self, s: S) {
        let Some(terms) = &self.job.weights.zero_terms else { return };
        let terms = &terms[self.job.panel * self.tiling.steps * S::PANEL..];
        for row in 0..self.job.rows {
            let out = &mut self.job.out[row * WIDTH..];
            let mut sums = [s.read(out, 0), s.read(out, S::LANES)];
            let records = &self.x[self.tiling.offset(row, 0)..];
            for step in 0..self.tiling.steps {
                let trailer = records[step * S::ROWS * self.tiling.record() + self.tiling.span..].as_chunks().0;
                let x = s.splat(f32::from_ne_bytes(trailer[1]) / 8.0);
                for (half, sum) in sums.iter_mut().enumerate() {
                    *sum = s.mul_add(x, s.read(terms, step * S::PANEL + half * S::LANES), *sum);
                }
            }
            s.write(out, 0, sums[0]);
            s.write(out, S::LANES, sums[1]);
        }
    }
}

/// Reorders the cache lines of each run of four pages, so that going through them in turn reads the
/// four pages side by side. That draws a tenth more from memory than one stream does.
#[inline(always)]
fn interleave(address: usize) -> usize {
    let line = address % LOOKAHEAD / 64;
    address - address % LOOKAHEAD + line % 4 * (LOOKAHEAD / 4) + line / 4 * 64
}

/// At each step, `lines` cache lines are fetched, `stride` bytes further on than the last time.
#[derive(Clone, Copy)]
struct Prefetch {
    from: *const u8,
    stride: usize,
    lines: usize,
}

#[derive(Clone, Copy)]
struct Tile<W> {
    weights: W,
    x: *const u8,
    steps: usize,
    out: *mut f32,
    add: bool,
    ahead: Prefetch,
}

impl<W: Steps> Tile<W> {
    /// # Safety
    /// `weights` and `x` must hold `steps` steps, and `out` must hold `R` rows of a panel.
    #[inline(always)]
    unsafe fn run<S: Simd, const R: usize, const SPAN: usize>(self, s: S) {
        if R > S::ROWS {
            return;
        }
        let record = SPAN + TRAILER;
        let mut totals = [[s.splat(0.0); 2]; R];
        // SAFETY: every offset stays within the steps and rows that the caller promised.
        unsafe {
            if self.add {
                for (row, totals) in totals.iter_mut().enumerate() {
                    let out = self.out.add(row * WIDTH);
                    *totals = [s.load(out), s.load(out.add(S::LANES))];
                }
            }
            for step in 0..self.steps {
                for line in 0..self.ahead.lines {
                    let ahead = self.ahead.from.wrapping_add(step * self.ahead.stride + line * 64);
                    prefetch(if W::DECODED { ahead } else { ahead.map_addr(interleave) });
                }
                let (weights, x) = (self.weights.skip(step), self.x.add(step * S::ROWS * record));
                let sums = s.step::<W, R, SPAN>(weights, x, record);
                let scales = weights.scales(s);
                for (row, (totals, sums)) in totals.iter_mut().zip(&sums).enumerate() {
                    let trailer = x.add(row * record + SPAN).cast::<f32>();
                    let scale = s.splat(trailer.read_unaligned());
                    let offset = s.splat(trailer.add(if W::NIBBLES { 1 } else { 2 }).read_unaligned());
                    for half in 0..2 {
                        let sum = s.float(sums[half]);
                        let centred =
                            if S::SIGNED && !W::NIBBLES { sum * scale } else { s.mul_add(sum, scale, offset) };
                        totals[half] = s.mul_add(centred, scales[half], totals[half]);
                    }
                }
            }
            for (row, totals) in totals.iter().enumerate() {
                s.store(self.out.add(row * WIDTH), totals[0]);
                s.store(self.out.add(row * WIDTH + S::LANES), totals[1]);
            }
        }
    }
}
