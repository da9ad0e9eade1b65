//! The float tile: up to six rows times one panel, summed in registers.

use crate::simd::{Job, Simd};

pub const FLOAT_ROWS: usize = 6;

/// Calls `$body` with `$rows`, from 1 to 6, as the constant `$name`.
macro_rules! with_rows {
    ($rows:expr, $name:ident => $body:expr) => {
        with_rows!($rows, $name => $body; 6 5 4 3 2 1)
    };
    ($rows:expr, $name:ident => $body:expr; $($count:literal)*) => {
        match $rows {
            $($count => {
                const $name: usize = $count;
                $body
            })*
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    };
}
pub(crate) use with_rows;

/// Rows of a matrix that lie `stride` values apart.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub values: &'a [T],
    pub stride: usize,
}

impl<'a, T> Strided<'a, T> {
    #[inline(always)]
    pub fn row(&self, row: usize, len: usize) -> &'a [T] {
        &self.values[row * self.stride..][..len]
    }

    #[inline(always)]
    pub fn skip(&self, rows: usize, cols: usize) -> Self {
        Strided { values: &self.values[rows * self.stride + cols..], stride: self.stride }
    }
}

/// `out[row][lane] (+)= sum over k of x[row][k] * panel[k][lane]`, for any number of rows.
pub struct FloatProduct<'a> {
    pub x: Strided<'a, f32>,
    pub rows: usize,
    pub panel: &'a [f32],
    pub out: &'a mut [f32],
    /// Whether to add to what `out` holds.
    pub add: bool,
}

impl Job for FloatProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        for first in (0..self.rows).step_by(FLOAT_ROWS) {
            with_rows!(FLOAT_ROWS.min(self.rows - first), R => self.tile::<S, R>(s, first));
        }
    }
}

impl FloatProduct<'_> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize>(&mut self, s: S, first: usize) {
        let depth = self.panel.len() / S::PANEL;
        let x = self.x.skip(first, 0).row(0, (R - 1) * self.x.stride + depth).as_ptr();
        let out = self.out[first * S::PANEL..][..R * S::PANEL].as_mut_ptr();
        let mut sums = [[s.splat(0.0); 2]; R];
        // SAFETY: the slices above cover `R` rows of `x` and `out`, and `depth` comes from the panel.
        unsafe {
            for k in 0..depth {
                let line = self.panel.as_ptr().add(k * S::PANEL);
                let weights = [s.load(line), s.load(line.add(S::LANES))];
                for (row, sums) in sums.iter_mut().enumerate() {
                    let x = s.splat(*x.add(row * self.x.stride + k));
                    *sums = [s.mul_add(x, weights[0], sums[0]), s.mul_add(x, weights[1], sums[1])];
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (half, &sum) in sums.iter().enumerate() {
                    let at = out.add(row * S::PANEL + half * S::LANES);
                    s.store(at, if self.add { sum + s.load(at) } else { sum });
                }
            }
        }
    }
}
