//! Weighted sums along one axis. Resizing, average pooling and sampling all come down to these.

use super::tensors::{around, slice_mut, values, volume, with_len};
use crate::ops::{output, with_team};
use tract_core::internal::*;

/// For each output, the positions in the input that it sums, with their weights.
#[derive(Default)]
pub struct Taps {
    taps: Vec<(usize, f32)>,
    /// Where each output's taps end.
    ends: Vec<usize>,
    /// The value of an output that has no taps.
    pub fill: f32,
}

impl Taps {
    /// Adds an output.
    pub fn push(&mut self, taps: impl IntoIterator<Item = (usize, f32)>) {
        self.taps.extend(taps);
        self.ends.push(self.taps.len());
    }

    pub fn clear(&mut self) {
        self.taps.clear();
        self.ends.clear();
    }

    pub fn outputs(&self) -> usize {
        self.ends.len()
    }

    pub fn of(&self, output: usize) -> &[(usize, f32)] {
        &self.taps[output.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[output]]
    }

    /// `x` is `[outer][len][inner]`, and `out` is `[outer][outputs][inner]`.
    pub fn run(&self, x: &[f32], len: usize, inner: usize, out: &mut [f32]) {
        let (outputs, cost) = (self.outputs(), 8 * self.taps.len().div_ceil(self.outputs().max(1)).max(1));
        with_team(|team| {
            if inner == 1 {
                team.rows(out, outputs, 4 * cost, &|first, out| {
                    for (row, out) in (first..).zip(out.chunks_exact_mut(outputs)) {
                        self.sum_values(&x[row * len..][..len], out);
                    }
                });
            } else {
                team.rows(out, inner, cost, &|first, out| {
                    for (row, out) in (first..).zip(out.chunks_exact_mut(inner)) {
                        self.sum_rows(&x[row / outputs * len * inner..], self.of(row % outputs), out);
                    }
                });
            }
        });
    }

    fn sum_values(&self, x: &[f32], out: &mut [f32]) {
        let mut start = 0;
        for (out, &end) in out.iter_mut().zip(&self.ends) {
            *out = match self.taps[start..end] {
                [] => self.fill,
                [(a, u), (b, v)] => u * x[a] + v * x[b],
                ref taps => taps.iter().map(|&(at, weight)| weight * x[at]).sum(),
            };
            start = end;
        }
    }

    /// Takes the taps two at a time, which halves the passes over `out`.
    fn sum_rows(&self, x: &[f32], taps: &[(usize, f32)], out: &mut [f32]) {
        let inner = out.len();
        let row = |at: usize| &x[at * inner..][..inner];
        let (first, rest) = taps.split_at(if taps.len().is_multiple_of(2) { taps.len().min(2) } else { 1 });
        match *first {
            [(a, u)] => out.iter_mut().zip(row(a)).for_each(|(y, a)| *y = u * a),
            [(a, u), (b, v)] => out.iter_mut().zip(row(a)).zip(row(b)).for_each(|((y, a), b)| *y = u * a + v * b),
            _ => out.fill(self.fill),
        }
        for &[(a, u), (b, v)] in rest.as_chunks().0 {
            out.iter_mut().zip(row(a)).zip(row(b)).for_each(|((y, a), b)| *y += u * a + v * b);
        }
    }
}

/// Orders passes over `(axis, outputs)` so that the innermost axis, whose pass is not vectorized, meets the least data.
pub fn pass_order(shape: &[usize], axis: usize, outputs: usize) -> isize {
    if outputs <= shape[axis] { axis as isize - shape.len() as isize } else { (shape.len() - axis) as isize }
}

/// Applies each axis's taps in turn.
pub fn separable(x: &Tensor, mut passes: Vec<(usize, Taps)>) -> TractResult<Tensor> {
    passes.sort_by_key(|(axis, taps)| pass_order(x.shape(), *axis, taps.outputs()));
    let mut last: Option<Tensor> = None;
    for (axis, taps) in passes {
        let x = last.as_ref().unwrap_or(x);
        let ([_, len, inner], shape) = (around(x.shape(), axis)?, with_len(x.shape(), axis, taps.outputs()));
        volume(&shape)?;
        let mut y = output(&shape)?;
        taps.run(&values(x)?, len, inner, slice_mut(&mut y));
        last = Some(y);
    }
    Ok(last.unwrap_or_else(|| x.clone()))
}
