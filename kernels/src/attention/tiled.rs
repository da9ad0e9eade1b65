//! What the float and int8 paths share: a panel of queries, each in a lane of its own.
//!
//! The softmax then never looks across lanes, and keys and values are broadcast in the order that they
//! have. Keys are taken a run at a time, whose scores stay in the first cache. A *line* is one value
//! for each query: `N` vectors.

use super::{PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::{transpose, transpose_rows};
use crate::math::{PRECISE, halving};
use crate::simd::{MAX_LANES, Simd};
use crate::tile::Strided;

/// Keys whose softmax weights are relative to one peak.
pub const RUN: usize = 128;

/// The lines of a tile that are in use: AVX-512 has the registers for all.
pub const fn tile_lines<S: Simd>() -> usize {
    if S::LANES == 16 { PAD } else { PAD / 2 }
}

pub type Tile<T, const N: usize> = [[T; N]; PAD];

/// One of attention's two products.
pub trait Tiles<S: Simd, const N: usize> {
    /// Its lines from `first` on.
    fn tile(&self, s: S, first: usize) -> Tile<S::F, N>;
}

#[derive(Default)]
pub struct Lines {
    pub queries: Scratch,
    pub scores: Scratch,
    pub weights: Scratch,
    pub sums: Scratch,
    pub turned: Scratch,
}

/// A line for each column of the task's queries, and then zeros up to a multiple of [`PAD`].
#[inline(always)]
pub fn load_queries<'a, S: Simd, const N: usize>(s: S, task: &Task, to: &'a mut Scratch) -> &'a mut [[S::F; N]] {
    transpose_rows(s, task.q, task.rows, task.attention.depth, N * S::LANES, to);
    to.lines(s, task.attention.depth.next_multiple_of(PAD))
}

/// Fills the lines of `scores`, and returns their peaks.
#[inline(always)]
pub fn fill_scores<S: Simd, const N: usize>(s: S, product: &impl Tiles<S, N>, scores: &mut [[S::F; N]]) -> [S::F; N] {
    let mut peaks = [s.splat(f32::MIN); N];
    for (index, lines) in scores.chunks_exact_mut(tile_lines::<S>()).enumerate() {
        let tile = product.tile(s, index * tile_lines::<S>());
        for line in 0..tile_lines::<S>() {
            lines[line] = tile[line];
            for (peak, score) in peaks.iter_mut().zip(tile[line]) {
                *peak = s.max(score, *peak);
            }
        }
    }
    peaks
}

/// Each query's value in a line.
#[inline(always)]
pub fn lanes<S: Simd, const N: usize>(s: S, line: [S::F; N]) -> [f32; 2 * MAX_LANES] {
    let mut lanes = [0.0; 2 * MAX_LANES];
    for (half, vector) in line.into_iter().enumerate() {
        s.write(&mut lanes, half * S::LANES, vector);
    }
    lanes
}

/// What the earlier runs and a new one are multiplied by, to be relative to the same peaks.
#[derive(Clone, Copy)]
pub struct Factors<F, const N: usize> {
    pub old: [F; N],
    pub new: [F; N],
}

/// The runs so far. The totals and sums are relative to the peaks.
pub struct Softmax<'a, S: Simd, const N: usize> {
    /// What turns a score into a logarithm to base 2.
    to_log2: f32,
    peaks: [S::F; N],
    totals: [S::F; N],
    /// A line for each of `columns`.
    sums: &'a mut Scratch,
    columns: usize,
}

impl<'a, S: Simd, const N: usize> Softmax<'a, S, N> {
    #[inline(always)]
    pub fn new(s: S, task: &Task, to_log2: f32, sums: &'a mut Scratch) -> Self {
        let (columns, zeros) = (task.attention.value_depth.next_multiple_of(PAD), [s.splat(0.0); N]);
        sums.lines(s, columns).fill(zeros);
        Softmax { to_log2, peaks: [s.splat(f32::MIN); N], totals: zeros, sums, columns }
    }

    /// Takes in the peaks and totals of a run, whose sums are to follow.
    #[inline(always)]
    pub fn advance(&mut self, s: S, peaks: [S::F; N], totals: [S::F; N]) -> Factors<S::F, N> {
        let (mut old, mut new) = (peaks, peaks);
        for half in 0..N {
            let peak = s.max(peaks[half], self.peaks[half]);
            old[half] = halving(s, (self.peaks[half] - peak) * s.splat(self.to_log2), PRECISE);
            new[half] = halving(s, (peaks[half] - peak) * s.splat(self.to_log2), PRECISE);
            self.peaks[half] = peak;
            self.totals[half] = s.mul_add(self.totals[half], old[half], totals[half] * new[half]);
        }
        Factors { old, new }
    }

    #[inline(always)]
    pub fn mix(&mut self, s: S, product: &impl Tiles<S, N>, Factors { old, new }: Factors<S::F, N>) {
        for (index, sums) in self.sums.lines::<S, N>(s, self.columns).chunks_exact_mut(tile_lines::<S>()).enumerate() {
            let tile = product.tile(s, index * tile_lines::<S>());
            for line in 0..tile_lines::<S>() {
                for half in 0..N {
                    sums[line][half] = s.mul_add(tile[line][half], new[half], sums[line][half] * old[half]);
                }
            }
        }
    }

    #[inline(always)]
    pub fn lowest_peak(&self, s: S) -> f32 {
        -s.largest(s.splat(0.0) - s.min(self.peaks[0], self.peaks[N - 1]))
    }

    /// Each query's sums and total.
    #[inline(always)]
    pub fn rows<'b>(self, s: S, task: &Task, turned: &'b mut Scratch) -> impl Iterator<Item = (&'b [f32], f32)> {
        let (depth, sums) = (task.attention.value_depth, Strided { values: self.sums.get(), stride: N * S::LANES });
        let stride = depth.next_multiple_of(S::LANES);
        transpose(s, sums, [depth, task.rows.len()], stride, turned);
        turned.get().chunks_exact(stride).zip(lanes(s, self.totals))
    }
}
