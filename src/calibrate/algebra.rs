//! Row-major matrices, and faer's products on them in pieces that suit any number of threads.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;
use std::ops::Range;

/// Rows in a piece of work. It is fixed, so that the results do not depend on the threads.
pub const PIECE: usize = 192;

#[derive(Clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub cols: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Matrix {
        Matrix { values: vec![0.0; rows * cols], cols }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        self.part(0..self.rows())
    }

    pub fn part(&self, rows: Range<usize>) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.values[rows.start * self.cols..rows.end * self.cols], rows.len(), self.cols)
    }

    /// Calls `visit` with each row and its index, on all threads.
    pub fn each_row(&mut self, visit: impl Fn(usize, &mut [f32]) + Sync) {
        self.values.par_chunks_mut(self.cols).enumerate().with_min_len(64).for_each(|(index, row)| visit(index, row));
    }

    /// Calls `visit` with each piece and the index of its first row, on all threads.
    pub fn each_piece(&mut self, visit: impl Fn(usize, MatMut<f32>) + Sync) {
        let cols = self.cols;
        self.values.par_chunks_mut(PIECE * cols).enumerate().with_max_len(1).for_each(|(index, piece)| {
            visit(index * PIECE, MatMut::from_row_major_slice_mut(piece, piece.len() / cols, cols));
        });
    }

    /// Column `i` becomes what column `order[i]` was.
    pub fn reorder_cols(&mut self, order: &[usize]) {
        self.values.par_chunks_mut(self.cols).for_each_init(Vec::new, |old, row| {
            row.clone_into(old);
            row.iter_mut().zip(order).for_each(|(value, &col)| *value = old[col]);
        });
    }

    /// `self += factor * other`.
    pub fn add(&mut self, factor: f32, other: &Matrix) {
        self.each_row(|index, row| {
            row.iter_mut().zip(other.row(index)).for_each(|(value, other)| *value += factor * other)
        });
    }

    /// The sum of the products of corresponding values.
    pub fn dot(&self, other: &Matrix) -> f64 {
        (0..self.rows()).map(|row| f64::from(dot(self.row(row), other.row(row)))).sum()
    }

    /// For each column, the sum over the first rows of `weight * f(value)`.
    pub fn column_sums(&self, weights: &[f32], f: impl Fn(f32) -> f32) -> Vec<f32> {
        let mut sums = vec![0.0; self.cols];
        for (row, weight) in self.values.chunks(self.cols).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * f(value));
        }
        sums
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

/// `out = a b`, on this thread.
pub fn multiply(out: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>) {
    matmul(out, Accum::Replace, a, b, 1.0, Par::Seq);
}

pub fn product(a: MatRef<f32>, b: MatRef<f32>) -> Matrix {
    let mut out = Matrix::zeros(a.nrows(), b.ncols());
    out.each_piece(|first, piece| {
        let a = a.subrows(first, piece.nrows());
        multiply(piece, a, b);
    });
    out
}

/// The lower triangle of `xᵀ x`.
pub fn gram(x: MatRef<f32>) -> Matrix {
    let mut out = Matrix::zeros(x.ncols(), x.ncols());
    out.each_piece(|first, piece| {
        let rows = piece.nrows();
        multiply(piece.subcols_mut(0, first + rows), x.subcols(first, rows).transpose(), x.subcols(0, first + rows));
    });
    out
}
