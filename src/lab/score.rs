//! Scoring approaches against the exact product, in `f64`.

use super::{Approach, Evidence, Matrix, Problem};
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;
use serde::Serialize;
use tract_core::internal::*;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    pub name: String,
    /// Bits a weight, scales and padding included.
    pub bpw: f64,
    /// The root of the mean squared error of a weight, and of an output of the product.
    pub rmse: f64,
    pub matmul_error: f64,
    /// Of `matmul_error` to the baseline's on the same rows.
    pub ratio: f64,
    /// Whether it was scored on the last quarter of the rows alone, since it or the baseline saw the rest.
    pub held_out: bool,
}

struct Trial {
    bytes: usize,
    squared: f64,
    /// The mean squared error of the outputs of each row of the inputs.
    by_row: Vec<f64>,
    learned: bool,
}

fn attempt(problem: &Problem, taught: &Matrix, approach: &dyn Approach) -> TractResult<Trial> {
    let Problem { weights, inputs, importance, .. } = problem;
    let evidence = Evidence { inputs: taught, importance: importance.as_deref(), seen: false.into() };
    let rounded = approach.round(weights, &evidence)?;
    ensure!(
        rounded.values.len() == weights.values.len(),
        "it gave {} values for {} weights",
        rounded.values.len(),
        weights.values.len()
    );
    let errors: Vec<f64> =
        rounded.values.iter().zip(&weights.values).map(|(&a, &b)| f64::from(a) - f64::from(b)).collect();
    let change = MatRef::from_row_major_slice(&errors, weights.rows(), weights.cols);
    let some_rows = |x: &[f32]| {
        let x = Mat::from_fn(weights.cols, x.len() / weights.cols, |col, row| f64::from(x[row * weights.cols + col]));
        let mut y = Mat::zeros(weights.rows(), x.ncols());
        matmul(&mut y, Accum::Replace, change, &x, 1.0, Par::Seq);
        y.col_iter().map(|outputs| outputs.squared_norm_l2() / weights.rows() as f64).collect::<Vec<_>>()
    };
    let by_row = inputs.values.par_chunks(128 * inputs.cols).flat_map_iter(some_rows).collect();
    Ok(Trial { bytes: rounded.bytes, squared: change.squared_norm_l2(), by_row, learned: evidence.seen.get() })
}

/// Rounds the problem's weights by each approach. The work is shared out on rayon's current pool.
pub fn compare(
    problem: &Problem,
    approaches: &[Box<dyn Approach>],
    baseline: &dyn Approach,
) -> TractResult<Vec<Score>> {
    let (Matrix { values, cols }, count) = (&problem.inputs, problem.weights.values.len() as f64);
    let taught = Matrix { values: values[..problem.inputs.rows() * 3 / 4 * cols].into(), cols: *cols };
    let attempt = |approach: &dyn Approach| {
        attempt(problem, &taught, approach).with_context(|| format!("{} on {}", approach.name(), problem.name))
    };
    let base = attempt(baseline)?;
    let score = |approach: &dyn Approach| {
        let trial = attempt(approach)?;
        let held_out = trial.learned || base.learned;
        let [matmul_error, base_error] = [&trial, &base].map(|trial| {
            let rows = &trial.by_row[if held_out { taught.rows() } else { 0 }..];
            (rows.iter().sum::<f64>() / rows.len() as f64).sqrt()
        });
        let (bpw, rmse) = (8.0 * trial.bytes as f64 / count, (trial.squared / count).sqrt());
        let ratio = if matmul_error == base_error { 1.0 } else { matmul_error / base_error };
        Ok(Score { name: approach.name(), bpw, rmse, matmul_error, ratio, held_out })
    };
    approaches.iter().map(|approach| score(&**approach)).collect()
}

/// The scores of several problems as one: the mean of the bits, the RMS of the errors and the geometric mean
/// of the ratios.
pub fn pool(each: &[Vec<Score>]) -> Vec<Score> {
    let pooled = |(at, first): (usize, &Score)| {
        let mean =
            |value: fn(&Score) -> f64| each.iter().map(|scores| value(&scores[at])).sum::<f64>() / each.len() as f64;
        let (rmse, matmul_error) = (mean(|s| s.rmse.powi(2)).sqrt(), mean(|s| s.matmul_error.powi(2)).sqrt());
        Score { bpw: mean(|s| s.bpw), rmse, matmul_error, ratio: mean(|s| s.ratio.ln()).exp(), ..first.clone() }
    };
    each.first().into_iter().flatten().enumerate().map(pooled).collect()
}
