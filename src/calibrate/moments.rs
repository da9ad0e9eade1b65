//! What a product's inputs say about how to round its weights.

use super::algebra::{Matrix, dot, gram, product};
use faer::linalg::solvers::{Llt, Solve};
use faer::{MatRef, Side};
use std::ops::Range;

/// Rows longer than this many times the median are scaled down to it. A few huge tokens would
/// otherwise decide everything.
const LONGEST_ROW: f32 = 2.0;

/// The rows of one product's input, weighted, perhaps centred, with columns by rising importance.
pub struct Moments {
    /// The original place of each column.
    pub order: Vec<usize>,
    /// The inputs of the graph as quantized so far.
    pub x: Matrix,
    /// The float graph's inputs, less `x`.
    pub drift: Matrix,
    /// The means that were taken out of the two. They are zero if the product has no bias.
    pub x_mean: Vec<f32>,
    pub drift_mean: Vec<f32>,
    /// Some of the last rows as they came, with their weights, to try rounding activations on.
    pub raw: Matrix,
    /// The rows that the fit learns from. The rest, from other samples, judge it.
    pub train: Range<usize>,
    pub valid: Range<usize>,
    pub weighting: Weighting,
    /// The mean diagonal of `xᵀx`.
    scale: f32,
    cholesky: Llt<f32>,
}

impl Moments {
    /// `emphasis` weighs each row, and
    /// `damping` pulls `xᵀx` towards its diagonal. `None` if the rows have nothing to teach.
    pub fn new(mut x: Matrix, float: Matrix, emphasis: &[f32], centred: bool, damping: f32) -> Option<Moments> {
        let (rows, cols) = (x.rows(), x.cols);
        let lengths: Vec<f32> = (0..rows).map(|row| dot(float.row(row), float.row(row)).sqrt()).collect();
        let mut sorted: Vec<f32> = lengths.iter().copied().filter(|&length| length > 0.0).collect();
        if sorted.len() < 16 || !lengths.iter().all(|length| length.is_finite()) {
            return None;
        }
        sorted.sort_unstable_by(f32::total_cmp);
        let cap = LONGEST_ROW * sorted[sorted.len() / 2];
        let weighting = Weighting {
            rows: lengths.iter().zip(emphasis).map(|(length, emphasis)| (cap / length).min(1.0) * emphasis).collect(),
            centred,
        };
        let held = (rows / 10).clamp(2, 768);
        let (train, valid) = (0..rows - held, rows - held..rows);
        let mut raw = Matrix { values: x.values[(rows - held.min(128)) * cols..].to_vec(), cols };
        let mut drift = float;
        drift.add(-1.0, &x);
        raw.each_row(|index, row| row.iter_mut().for_each(|x| *x *= weighting.rows[rows - held.min(128) + index]));

        let means = [weighting.apply(&mut x), weighting.apply(&mut drift)];
        let energy = x.column_sums(&vec![1.0; train.len()], |x| x * x);
        let mut order: Vec<usize> = (0..cols).collect();
        order.sort_by(|&a, &b| energy[a].total_cmp(&energy[b]));
        x.reorder_cols(&order);
        drift.reorder_cols(&order);
        let [x_mean, drift_mean] = means.map(|mean| order.iter().map(|&col| mean[col]).collect());

        let scale = Some(energy.iter().sum::<f32>() / cols as f32).filter(|scale| scale.is_normal())?;
        // Fewer rows for each column leave more of the correlations to chance.
        let damping = damping + 0.2 * cols as f32 / train.len() as f32;
        // A dead column has no energy of its own to be damped by.
        let floor = 0.3 * damping * (energy[order[cols / 2]] / scale).max(0.01);
        let mut h = gram(x.part(train.clone()));
        h.each_row(|index, row| {
            row.iter_mut().for_each(|value| *value /= scale);
            row[index] += damping * row[index] + floor;
        });
        let cholesky = h.view().llt(Side::Lower).ok()?;
        Some(Moments { order, x, drift, x_mean, drift_mean, raw, train, valid, weighting, scale, cholesky })
    }

    /// `L` of `L Lᵀ`, the damped `xᵀx` over its mean diagonal.
    pub fn lower(&self) -> MatRef<'_, f32> {
        self.cholesky.L()
    }

    /// The matrix `m` for which `x mᵀ` comes closest to `target`, by ridge regression.
    pub fn regress(&self, target: &Matrix) -> Matrix {
        let mut m = product(target.part(self.train.clone()).transpose(), self.x.part(self.train.clone()));
        m.each_row(|_, row| row.iter_mut().for_each(|value| *value /= self.scale));
        m.each_piece(|_, piece| self.cholesky.solve_in_place(piece.transpose_mut()));
        m
    }
}

pub struct Weighting {
    rows: Vec<f32>,
    centred: bool,
}

impl Weighting {
    /// Centres and weighs the rows of `values`, and returns the mean that it took out.
    pub fn apply(&self, values: &mut Matrix) -> Vec<f32> {
        let squares = self.rows.iter().map(|weight| weight * weight);
        let total: f32 = squares.clone().sum();
        let shares: Vec<f32> = squares.map(|square| square / total).filter(|_| self.centred).collect();
        let mean = values.column_sums(&shares, |x| x);
        values
            .each_row(|index, row| row.iter_mut().zip(&mean).for_each(|(x, mean)| *x = (*x - mean) * self.rows[index]));
        mean
    }
}
