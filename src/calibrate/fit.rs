//! Choosing the blocks and bias of one product, given its inputs.

use super::algebra::{Matrix, dot, product};
use super::feedback;
use super::moments::Moments;
use crate::encode::Encoded;
use crate::encode::scales::round_activations;
use half::f16;
use std::cell::OnceCell;
use std::ops::Range;
use tract_quant_kernels::{BLOCK, FloatMatrix, Precision};

/// The rows of one group of a site, rounded, with columns back in their own order.
pub struct Fitted {
    pub values: Matrix,
    pub scales: Vec<f16>,
    pub bias: Vec<f16>,
    pub activations: Precision,
}

pub struct Fitter {
    moments: Moments,
    /// Predicts the input's drift from the input. The products that share an input share it.
    drift_model: OnceCell<Matrix>,
}

/// The squared errors that each kind of rounding alone adds to a product's output.
pub struct Noise {
    pub weights: f64,
    /// With a scale for each 32.
    pub activations: f64,
}

fn read(rows: Range<usize>, cols: usize, read_rows: impl Fn(Range<usize>, &mut [f32])) -> Matrix {
    let mut matrix = Matrix::zeros(rows.len(), cols);
    read_rows(rows, &mut matrix.values);
    matrix
}

impl Fitter {
    pub fn new(moments: Moments) -> Fitter {
        Fitter { moments, drift_model: OnceCell::new() }
    }

    /// `plain` is the matrix as scale search rounds it.
    pub fn noise(&self, matrix: &FloatMatrix, plain: &Encoded) -> Noise {
        let (rows, raw) = (0..matrix.rows().min(1024), &self.moments.raw);
        let weights = read(rows.clone(), raw.cols, |rows, out| matrix.read_rows(rows, out));
        let mut error = read(rows, raw.cols, |rows, out| plain.matrix.read_rows(rows, out));
        error.add(-1.0, &weights);
        let power = |x: &Matrix, weights: &Matrix| {
            let y = product(weights.view(), x.view().transpose());
            y.dot(&y)
        };
        let mut rounding = raw.clone();
        rounding.each_row(|_, row| row.chunks_mut(BLOCK).for_each(round_activations));
        rounding.add(-1.0, raw);
        Noise { weights: power(raw, &error), activations: power(&rounding, &weights) }
    }

    /// Rounds `rows` of the matrix. `residual` is the drift of what is added to the product's output.
    /// `plain` stands unless the result beats it on rows that it was not fitted to. `trust` is the part of
    /// the drift correction to make.
    pub fn fit(
        &self,
        matrix: &FloatMatrix,
        rows: Range<usize>,
        plain: &Encoded,
        activations: Precision,
        trust: f32,
        mut residual: Option<Matrix>,
    ) -> Fitted {
        let (moments, cols) = (&self.moments, matrix.cols());
        let mut weights = read(rows.clone(), cols, |rows, out| matrix.read_rows(rows, out));
        weights.reorder_cols(&moments.order);
        let residual_mean = residual.as_mut().map(|residual| moments.weighting.apply(residual));
        let output_drift = |rows: Range<usize>| {
            let mut drift = product(moments.drift.part(rows.clone()), weights.view().transpose());
            if let Some(residual) = &residual {
                drift.each_row(|index, row| {
                    row.iter_mut().zip(residual.row(rows.start + index)).for_each(|(sum, more)| *sum += more)
                });
            }
            drift
        };
        let wanted = output_drift(moments.valid.clone());
        let effect = |change: &Matrix| product(moments.x.part(moments.valid.clone()), change.view().transpose());

        // Drift correction: move the weights to undo what they can of the error that came before.
        let mut rounded = weights.clone();
        if trust > 0.0 && wanted.dot(&wanted) > 0.0 {
            let change = if residual.is_some() || 2 * weights.rows() < cols {
                moments.regress(&output_drift(moments.train.clone()))
            } else {
                product(weights.view(), self.drift_model.get_or_init(|| moments.regress(&moments.drift)).view())
            };
            // The step is only as long as the held-out rows bear out.
            let effect = effect(&change);
            let step = (effect.dot(&wanted) / effect.dot(&effect)) as f32;
            rounded.add(if step > 0.0 { step.min(1.0) * trust } else { 0.0 }, &change);
        }
        let mut scales = feedback::round(&mut rounded, moments, plain.matrix.bits, activations);

        let loss = |mut change: Matrix| {
            change.add(-1.0, &weights);
            let mut miss = effect(&change);
            miss.add(-1.0, &wanted);
            miss.dot(&miss)
        };
        let mut rival = read(rows.clone(), cols, |rows, out| plain.matrix.read_rows(rows, out));
        rival.reorder_cols(&moments.order);
        let won = loss(rounded.clone()) <= loss(rival.clone());
        if !won {
            let blocks = plain.matrix.blocks_per_row();
            (rounded, scales) = (
                rival,
                (rows.start * blocks..rows.end * blocks).map(|at| f16::from_f32(plain.matrix.scales.get(at))).collect(),
            );
        }
        let shift = |row: usize| {
            let float = dot(weights.row(row), &moments.x_mean) + dot(weights.row(row), &moments.drift_mean);
            let shift =
                float + residual_mean.as_ref().map_or(0.0, |mean| mean[row]) - dot(rounded.row(row), &moments.x_mean);
            Some(f16::from_f32(shift)).filter(|shift| shift.is_finite()).unwrap_or_default()
        };
        let bias = (0..weights.rows()).map(shift).collect();

        let mut back = vec![0; cols];
        moments.order.iter().enumerate().for_each(|(at, &col)| back[col] = at);
        rounded.reorder_cols(&back);
        Fitted {
            values: rounded,
            scales,
            bias,
            activations: if won { activations } else { activations.min(Precision::Per32) },
        }
    }
}
