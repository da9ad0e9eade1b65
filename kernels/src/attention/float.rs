//! Attention's products in float, with the keys and values read where they lie.

use super::tiled::{Products, Tile, tile_lines};
use super::{PAD, Task};
use crate::math::{PRECISE, halving};
use crate::simd::Simd;
use std::ops::Range;

impl Products for Task<'_> {
    #[inline(always)]
    fn weight<S: Simd>(s: S, x: S::F) -> S::F {
        halving(s, x, PRECISE)
    }

    #[inline(always)]
    fn prepare<S: Simd, const N: usize>(&self, s: S, _: &mut [[S::F; N]]) -> Option<[S::F; N]> {
        Some([s.splat(1.0); N])
    }

    #[inline(always)]
    fn scores<S: Simd, const N: usize>(&self, s: S, queries: &[[S::F; N]], first: usize) -> Tile<S::F, N> {
        let starts = std::array::from_fn(|line| (first + line).min(self.attention.keys - 1) * self.k.stride);
        tile(s, self.k.values, starts, 1, &queries[..self.attention.depth])
    }

    #[inline(always)]
    fn keep<S: Simd, const N: usize>(_: S, four: [[S::F; N]; 4], quad: usize, weights: &mut [[S::F; N]]) {
        weights.as_chunks_mut().0[quad] = four;
    }

    #[inline(always)]
    fn mix<S: Simd, const N: usize>(
        &self,
        s: S,
        weights: &[[S::F; N]],
        keys: Range<usize>,
        first: usize,
    ) -> Tile<S::F, N> {
        let starts = std::array::from_fn(|line| (first + line).min(self.attention.value_depth - 1));
        tile(s, self.v.skip(keys.start, 0).values, starts, self.v.stride, &weights[..keys.len()])
    }
}

/// For each of the rising `starts`, the sum over `k` of `x[start + k * stride] * lines[k]`.
#[inline(always)]
fn tile<S: Simd, const N: usize>(
    s: S,
    x: &[f32],
    starts: [usize; PAD],
    stride: usize,
    lines: &[[S::F; N]],
) -> Tile<S::F, N> {
    assert!(starts[PAD - 1] + lines.len().saturating_sub(1) * stride < x.len());
    let mut sums = [[s.splat(0.0); N]; PAD];
    for (k, line) in lines.iter().enumerate() {
        for index in 0..tile_lines::<S>() {
            // SAFETY: the last start is the largest, and was checked.
            let x = s.splat(unsafe { *x.as_ptr().add(k * stride).add(starts[index]) });
            for half in 0..N {
                sums[index][half] = s.mul_add(x, line[half], sums[index][half]);
            }
        }
    }
    sums
}
