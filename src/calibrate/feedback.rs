//! Error feedback (GPTQ, Frantar et al., 2022): rounding one column at a time, with the columns still
//! to come making up for the errors so far.
//!
//! With `H = L Lᵀ`, a row's output error is `|e L|²` for its weight error `e`. Entry `k` of `e L`
//! involves only columns `k` and up. So columns are taken from the last, the most important, and each
//! is rounded to make its entry as small as it can. No inverse is needed.

use super::algebra::{Matrix, multiply};
use super::moments::Moments;
use crate::encode::scales::{Chooser, inverse, level};
use faer::{MatMut, MatRef};
use half::f16;
use rayon::prelude::*;
use tract_quant_kernels::{BLOCK, Bits, Precision};

/// Rows that are rounded side by side.
const LANES: usize = 96;
/// Columns whose feedback from all later ones comes in one matrix product.
const STRIDE: usize = 32;

/// Rounds `weights`, whose columns are in the order of `moments`, in place. Returns each row's scales.
pub fn round(weights: &mut Matrix, moments: &Moments, bits: Bits, activations: Precision) -> Vec<f16> {
    let (cols, lower) = (weights.cols, moments.lower());
    let (blocks, mut importance) = (cols.div_ceil(BLOCK), vec![0.0; cols]);
    // What an error in a column costs once the columns to come have made up for it.
    for (at, &col) in moments.order.iter().enumerate() {
        importance[col] = lower[(at, at)].powi(2);
    }

    let chooser = Chooser::new(bits, activations, &importance);
    let mut scales = vec![f16::ZERO; weights.rows() * blocks];
    weights.values.par_chunks_mut(LANES * cols).zip(scales.par_chunks_mut(LANES * blocks)).for_each(
        |(rows, scales)| {
            // The scales are fixed first, on the blocks as they are stored, so no order needs storing.
            let (mut padded, mut steps) = (vec![[0.0; BLOCK]; blocks], vec![[0.0; LANES]; blocks]);
            let mut columns = vec![[0.0; LANES]; cols];
            for (lane, (row, scales)) in rows.chunks(cols).zip(scales.chunks_mut(blocks)).enumerate() {
                for ((&weight, &col), column) in row.iter().zip(&moments.order).zip(&mut columns) {
                    (padded.as_flattened_mut()[col], column[lane]) = (weight, weight);
                }
                chooser.choose(&padded, scales);
                steps.iter_mut().zip(scales).for_each(|(steps, scale)| steps[lane] = scale.to_f32());
            }
            round_columns(&mut columns, &steps, &moments.order, lower, bits);
            for (lane, row) in rows.chunks_mut(cols).enumerate() {
                row.iter_mut().zip(&columns).for_each(|(weight, column)| *weight = column[lane]);
            }
        },
    );
    scales
}

fn round_columns(
    columns: &mut [[f32; LANES]],
    steps: &[[f32; LANES]],
    order: &[usize],
    lower: MatRef<f32>,
    bits: Bits,
) {
    let cols = columns.len();
    let inverses: Vec<[f32; LANES]> = steps.iter().map(|steps| steps.map(inverse)).collect();
    let (mut errors, mut feedback) = (vec![[0.0; LANES]; cols], [[0.0; LANES]; STRIDE]);
    for first in (0..cols).step_by(STRIDE).rev() {
        let end = cols.min(first + STRIDE);
        multiply(
            MatMut::from_row_major_slice_mut(feedback[..end - first].as_flattened_mut(), end - first, LANES),
            lower.submatrix(end, first, cols - end, end - first).transpose(),
            MatRef::from_row_major_slice(errors[end..].as_flattened(), cols - end, LANES),
        );
        for k in (first..end).rev() {
            let (block, gain) = (order[k] / BLOCK, lower[(k, k)].recip());
            let (weights, pull, steps, inverses) = (columns[k], &feedback[k - first], &steps[block], &inverses[block]);
            columns[k] = std::array::from_fn(|i| level(bits, (weights[i] + pull[i] * gain) * inverses[i]) * steps[i]);
            errors[k] = std::array::from_fn(|i| weights[i] - columns[k][i]);
            for (j, feedback) in (first..k).zip(&mut feedback) {
                let coupling = lower[(k, j)];
                feedback.iter_mut().zip(&errors[k]).for_each(|(sum, error)| *sum += coupling * error);
            }
        }
    }
}
