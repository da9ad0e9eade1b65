//! Work across lanes, done for a square of vectors at a time.

use crate::buffer::Scratch;
use crate::simd::{Job, MAX_LANES, Simd};
use crate::tile::Strided;

/// Fills `to` with a row of `stride` values, a whole number of vectors, for each column of `from`. The
/// last row of `from` stands in for those past it, and columns of zeros pad it to a multiple of 8.
#[inline(always)]
pub fn transpose<S: Simd>(s: S, from: Strided<f32>, [rows, cols]: [usize; 2], stride: usize, to: &mut Scratch) {
    s.enter(Transpose { from, picked: None, rows, cols, stride, to });
}

/// As [`transpose`], for the rows with these indices.
#[inline(always)]
pub fn transpose_rows<S: Simd>(s: S, from: Strided<f32>, rows: &[usize], cols: usize, stride: usize, to: &mut Scratch) {
    s.enter(Transpose { from, picked: Some(rows), rows: rows.len(), cols, stride, to });
}

struct Transpose<'a> {
    from: Strided<'a, f32>,
    picked: Option<&'a [usize]>,
    rows: usize,
    cols: usize,
    stride: usize,
    to: &'a mut Scratch,
}

impl Job for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Transpose { from, picked, rows, cols, stride, to } = self;
        assert!(rows > 0 && stride.is_multiple_of(S::LANES));
        let to = to.take::<f32>(cols.next_multiple_of(S::LANES.max(8)) * stride);
        for first in (0..stride).step_by(S::LANES) {
            let mut sources: [&[f32]; MAX_LANES] = [&[]; MAX_LANES];
            for (lane, source) in sources.iter_mut().enumerate().take(S::LANES) {
                let row = (first + lane).min(rows - 1);
                *source = from.row(picked.map_or(row, |picked| picked[row]), cols);
            }
            for (index, to) in to.chunks_exact_mut(S::LANES * stride).enumerate() {
                let (col, mut square) = (index * S::LANES, [s.splat(0.0); MAX_LANES]);
                if col + S::LANES <= cols {
                    for (lane, vector) in square.iter_mut().enumerate().take(S::LANES) {
                        // SAFETY: each source has `cols` values.
                        *vector = unsafe { s.load(sources[lane].as_ptr().add(col)) };
                    }
                } else {
                    for (lane, vector) in square.iter_mut().enumerate().take(S::LANES) {
                        *vector = s.read(sources[lane], col);
                    }
                }
                for _ in 0..S::LANES.ilog2() {
                    let before = square;
                    for pair in 0..S::LANES / 2 {
                        [square[2 * pair], square[2 * pair + 1]] = s.zip(before[pair], before[pair + S::LANES / 2]);
                    }
                }
                for (lane, &vector) in square.iter().enumerate().take(S::LANES) {
                    // SAFETY: the chunk has a row for each lane, and rows are whole vectors.
                    unsafe { s.store(to.as_mut_ptr().add(lane * stride + first), vector) };
                }
            }
        }
    }
}

/// In each lane, the `LARGEST` or the sum of the integer lanes of the vector with its index.
#[inline(always)]
pub fn across<S: Simd, const LARGEST: bool>(s: S, vectors: &[S::F]) -> S::F {
    let mut left = [s.splat(0.0); MAX_LANES];
    left[..S::LANES].copy_from_slice(vectors);
    for round in 1..S::LANES.ilog2() + 1 {
        for index in 0..MAX_LANES / 2 {
            if index < S::LANES >> round {
                let [a, b] = s.zip(left[index], left[index + (S::LANES >> round)]);
                left[index] =
                    s.reinterpret(if LARGEST { s.imax(s.bits(a), s.bits(b)) } else { s.iadd(s.bits(a), s.bits(b)) });
            }
        }
    }
    left[0]
}
