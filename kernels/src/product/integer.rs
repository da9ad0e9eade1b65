//! One panel of quantized weights times rows of int8 activations.
//!
//! A few rows make one tile, which decodes the packed stream in registers. For more, each stretch of
//! the panel is decoded once into scratch that stays in the first cache, and every tile reads that.

use super::PanelJob;
use super::chunk::Records;
use super::steps::{Decoded, Fetching, Steps, Stream, blocks};
use crate::simd::{Job, Simd, prefetch};
use crate::tile::with_rows;
use crate::{BLOCK, Bits, GROUP, HALF_BLOCK};
use std::ops::Range;

/// Weights of each row that are decoded at a time: 24 KiB on AVX-512.
const STRETCH: usize = 768;

pub struct IntegerPanel<'a> {
    pub job: PanelJob<'a>,
    /// Rounded with the weights' span.
    pub x: Records<'a>,
}

impl Job for IntegerPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let layout = self.job.weights.layout.expect("int8 activations meet quantized weights");
        assert!(self.x.steps.len() == self.job.weights.cols().div_ceil(layout.span));
        assert!(self.job.sums.len() == self.x.rows.len() * S::PANEL && self.job.weights.kernel.panel() == S::PANEL);
        match (layout.bits, layout.span) {
            (Bits::Four, BLOCK) => self.panel::<S, 4, BLOCK, true>(s),
            (Bits::Eight, BLOCK) => self.panel::<S, 8, BLOCK, false>(s),
            (Bits::Four, GROUP) => self.panel::<S, 4, GROUP, false>(s),
            (Bits::Eight, GROUP) => self.panel::<S, 8, GROUP, false>(s),
            (Bits::Four, _) => self.panel::<S, 4, HALF_BLOCK, true>(s),
            (Bits::Eight, _) => self.panel::<S, 8, HALF_BLOCK, false>(s),
        }
    }
}

impl IntegerPanel<'_> {
    #[inline(always)]
    fn panel<S: Simd, const BITS: usize, const SPAN: usize, const NIBBLES: bool>(&mut self, s: S) {
        let (&PanelJob { weights, panel, to, .. }, x) = (&self.job, self.x);
        let (stream, rows, cols) = (Stream::<BITS, SPAN>::new(weights, panel), x.rows.len(), weights.cols());
        if rows <= S::ROWS {
            let ahead = Prefetch { from: stream.start, stride: 0 };
            let tile =
                Tile { weights: Fetching(stream), x, len: cols, out: self.job.sums.as_mut_ptr(), add: false, ahead };
            // SAFETY: `run` checked that the activations and the sums cover this tile.
            with_rows!(rows, R => unsafe { tile.run::<S, R, SPAN>(s) });
            return self.finish(s, 0..rows, 0);
        }
        // Sums that nothing waits for go through the same few cache lines.
        let kept = cols > STRETCH;
        for first in (0..cols).step_by(STRETCH) {
            let len = STRETCH.min(cols - first);
            let steps = first / SPAN..(first + len).div_ceil(SPAN);
            // SAFETY: these steps lie within the panel.
            let weights = unsafe { Decoded::<SPAN, NIBBLES>::new(s, stream.skip(steps.start), len, self.job.scratch) };
            // The tiles take turns to fetch the stretch that comes next, in this panel or the next.
            let stride = stream.step_bytes.div_ceil(rows.div_ceil(S::ROWS)).next_multiple_of(64);
            let mut ahead = Prefetch { from: stream.skip(steps.end).start, stride };
            for row in (0..rows).step_by(S::ROWS) {
                let (rows, place) = (row..rows.min(row + S::ROWS), if kept { row * S::PANEL } else { 0 });
                if first == 0 {
                    to.prefetch::<S>(row);
                }
                let x = Records { rows: &x.rows[rows.clone()], steps: &x.steps[steps.clone()], ..x };
                let tile = Tile { weights, x, len, out: self.job.sums[place..].as_mut_ptr(), add: first > 0, ahead };
                // SAFETY: `run` checked that the activations and the sums cover every tile.
                with_rows!(rows.len(), R => unsafe { tile.run::<S, R, SPAN>(s) });
                ahead.from = ahead.from.wrapping_add(steps.len() * ahead.stride);
                if first + len == cols {
                    self.finish(s, rows, place);
                }
            }
        }
    }

    /// The sums of `rows` are whole, and start at `place`.
    #[inline(always)]
    fn finish<S: Simd>(&mut self, s: S, rows: Range<usize>, place: usize) {
        let sums = &mut self.job.sums[place..][..rows.len() * S::PANEL];
        if let Some(terms) = &self.job.weights.zero_terms {
            let terms = &terms[self.job.panel * self.x.steps.len() * S::PANEL..];
            let (x, span) = (Records { rows: &self.x.rows[rows.clone()], ..self.x }, self.job.weights.span());
            s.enter(ZeroPoints { terms, x, span: span.expect("the activations are rounded"), sums });
        }
        self.job.to.finish(s, rows.start, sums);
    }
}

/// The tiles take the middle code for zero. This adds what other zero points change.
struct ZeroPoints<'a> {
    terms: &'a [f32],
    x: Records<'a>,
    span: usize,
    sums: &'a mut [f32],
}

impl Job for ZeroPoints<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (row, out) in self.x.rows.iter().zip(self.sums.chunks_exact_mut(S::PANEL)) {
            let mut sums = [s.read(out, 0), s.read(out, S::LANES)];
            for (step, terms) in self.x.steps.iter().zip(self.terms.chunks_exact(S::PANEL)) {
                let x = s.splat(f32::from_ne_bytes(self.x.bytes[row + step + self.span..].as_chunks().0[1]) / 8.0);
                sums = [s.mul_add(x, s.read(terms, 0), sums[0]), s.mul_add(x, s.read(terms, S::LANES), sums[1])];
            }
            s.write(out, 0, sums[0]);
            s.write(out, S::LANES, sums[1]);
        }
    }
}

/// Each step over decoded weights fetches the next `stride` bytes.
#[derive(Clone, Copy)]
struct Prefetch {
    from: *const u8,
    stride: usize,
}

#[derive(Clone, Copy)]
struct Tile<'a, W> {
    weights: W,
    x: Records<'a>,
    /// Weights of each row.
    len: usize,
    out: *mut f32,
    add: bool,
    ahead: Prefetch,
}

impl<W: Steps> Tile<'_, W> {
    /// # Safety
    /// `weights` must hold `len` weights, in as many steps as `x` has, and `out` must hold `R` rows of a panel.
    #[inline(always)]
    unsafe fn run<S: Simd, const R: usize, const SPAN: usize>(self, s: S) {
        if R > S::ROWS {
            return;
        }
        let rows: [*const u8; R] = std::array::from_fn(|row| self.x.bytes.as_ptr().wrapping_add(self.x.rows[row]));
        let (mut totals, mut ahead) = ([[s.splat(0.0); 2]; R], self.ahead.from);
        // SAFETY: every offset stays within the steps and rows that the caller promised.
        unsafe {
            if self.add {
                for (row, totals) in totals.iter_mut().enumerate() {
                    let out = self.out.add(row * S::PANEL);
                    *totals = [s.load(out), s.load(out.add(S::LANES))];
                }
            }
            for (step, &offset) in self.x.steps.iter().enumerate() {
                let end = self.ahead.from.wrapping_add((step + 1) * self.ahead.stride);
                while W::DECODED && ahead < end {
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(64);
                }
                let (weights, x) = (self.weights.skip(step), rows.map(|row| row.add(offset)));
                let sums = s.step::<W, R, SPAN>(weights, x, blocks::<SPAN>(self.len, step));
                let scales = weights.scales(s);
                for (row, (totals, sums)) in totals.iter_mut().zip(&sums).enumerate() {
                    let trailer = x[row].add(SPAN).cast::<f32>();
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
                s.store(self.out.add(row * S::PANEL), totals[0]);
                s.store(self.out.add(row * S::PANEL + S::LANES), totals[1]);
            }
        }
    }
}
