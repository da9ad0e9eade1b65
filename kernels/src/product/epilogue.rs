//! What happens to a product's sums on their way to the output.
//!
//! It follows each tile, so that its loads and stores overlap the next tile's arithmetic.

use super::Affine;
use crate::Activation;
use crate::simd::{Job, Simd, prefetch};
use std::ops::Range;

/// Where one panel's sums go, and what is done to them.
pub struct Destination<'a> {
    factors: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    activation: Activation,
    /// What the results are multiplied by, in rows that are a panel wide.
    pub gate: Option<&'a [f32]>,
    pub residual: bool,
    pub rectify: bool,
    out: Rows,
    len: usize,
}

/// Rows of an output, from the first column of a panel on.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: *mut f32,
    pub stride: usize,
    pub count: usize,
    /// How far on the panel lies that is likely to be written next.
    pub ahead: usize,
}

impl<'a> Destination<'a> {
    /// # Safety
    /// While it lives, nothing else may use `out`, whose rows must be as long as `cols`.
    #[inline(always)]
    pub unsafe fn new(affine: &Affine<'a>, cols: Range<usize>, out: Rows) -> Self {
        let [factors, bias] = [affine.factors, affine.bias].map(|values| Some(&values?[cols.clone()]));
        for values in [factors, bias].into_iter().flatten() {
            [0, 16, values.len() - 1].into_iter().for_each(|at| prefetch(values.as_ptr().wrapping_add(at).cast()));
        }
        let (activation, len) = (affine.activation, cols.len());
        Destination { factors, bias, activation, gate: None, residual: false, rectify: false, out, len }
    }

    /// The rows lie too far apart for the processor to see them coming, so each tile asks for those of the next panel.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, first: usize) {
        for row in first..first + S::ROWS {
            for line in (0..S::PANEL).step_by(16) {
                prefetch(self.out.start.wrapping_add(self.out.ahead + row * self.out.stride + line).cast());
            }
        }
    }

    /// Finishes the rows of a panel that `sums` has, from row `first` on.
    #[inline(always)]
    pub fn finish<S: Simd>(&self, s: S, first: usize, sums: &[f32]) {
        if self.len == S::PANEL && sums.len() == S::ROWS * S::PANEL {
            s.enter(Epilogue::<true> { to: self, first, sums });
        } else {
            for (first, sums) in (first..).zip(sums.chunks_exact(S::PANEL)) {
                s.enter(Epilogue::<false> { to: self, first, sums });
            }
        }
    }
}

/// A `WHOLE` tile, or else one row of any length.
struct Epilogue<'a, const WHOLE: bool> {
    to: &'a Destination<'a>,
    first: usize,
    sums: &'a [f32],
}

impl<const WHOLE: bool> Job for Epilogue<'_, WHOLE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (to, mut tile) = (self.to, [s.splat(0.0); 12]);
        let (rows, len) = if WHOLE { (S::ROWS, S::PANEL) } else { (1, to.len) };
        assert!(self.first < to.out.count && rows <= to.out.count - self.first);
        let (tile, sums) = (&mut tile[..2 * rows], &self.sums[..rows * S::PANEL]);
        let (factors, bias) = (columns(s, to.factors, len, 1.0), columns(s, to.bias, len, 0.0));
        for (index, y) in tile.iter_mut().enumerate() {
            *y = s.mul_add(s.read(sums, index * S::LANES), factors[index % 2], bias[index % 2]);
        }
        to.activation.apply(s, tile);
        if let Some(gate) = to.gate {
            let gate = &gate[self.first * S::PANEL..][..sums.len()];
            for (index, y) in tile.iter_mut().enumerate() {
                *y = *y * s.read(gate, index * S::LANES);
            }
        }
        let (Rows { start, stride, .. }, residual) = (to.out, to.residual);
        let floor = s.splat(if to.rectify { 0.0 } else { f32::NEG_INFINITY });
        for (row, &[mut first, mut second]) in (self.first..).zip(tile.as_chunks().0) {
            // SAFETY: the row is one of the destination's, and is that long.
            let out = unsafe { std::slice::from_raw_parts_mut(start.add(row * stride), len) };
            if residual {
                (first, second) = (first + s.read(out, 0), second + s.read(out, S::LANES));
            }
            s.write(out, 0, s.max(floor, first));
            s.write(out, S::LANES, s.max(floor, second));
        }
    }
}

#[inline(always)]
fn columns<S: Simd>(s: S, values: Option<&[f32]>, len: usize, default: f32) -> [S::F; 2] {
    let Some(values) = values else { return [s.splat(default); 2] };
    [s.read(&values[..len], 0), s.read(&values[..len], S::LANES)]
}
