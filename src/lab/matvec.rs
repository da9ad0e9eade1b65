//! One vector times a large matrix, which memory bounds: in `f32`, and in Q4_0.

use super::Distribution;
use crate::encode;
use crate::runtime::{Device, Settings};
use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;
use serde::Serialize;
use std::time::Instant;
use tract_core::internal::*;
use tract_quant_kernels::{Bits, Input, Packed, Precision, Product, Team, limits, multiply};

/// The copies of a matrix together take this much: far more than any cache.
const STREAM_BYTES: usize = 768 << 20;
/// A matrix too small to fill that with this many copies is timed from cache.
const MOST_COPIES: usize = 4096;
const MAX_WEIGHTS: usize = 1 << 30;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Matvec {
    pub results: Vec<MatvecResult>,
    /// What the same threads read from memory when they do nothing else.
    pub bandwidth_gb_per_s: f64,
    /// What the GPU reads and writes when it copies.
    pub gpu_bandwidth_gb_per_s: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MatvecResult {
    pub backend: &'static str,
    pub ms: f64,
    /// Of the weights as that back end stores them.
    pub gb_per_s: f64,
    /// Against the `f32` result, on the same weights.
    pub relative_error: f64,
}

/// The least time for each copy, in seconds, of four rounds through them all.
fn time<T>(copies: &[T], mut product: impl FnMut(&T)) -> f64 {
    let round = |_| {
        let start = Instant::now();
        copies.iter().for_each(&mut product);
        start.elapsed().as_secs_f64() / copies.len() as f64
    };
    (0..4).map(round).fold(f64::INFINITY, f64::min)
}

fn copies<T>(bytes: usize, copy: impl Fn() -> T) -> Vec<T> {
    (0..STREAM_BYTES.div_ceil(bytes).min(MOST_COPIES)).map(|_| copy()).collect()
}

/// An error if the back ends disagree by more than rounding the vector to int8 explains.
pub fn matvec(rows: usize, cols: usize, settings: &Settings) -> TractResult<Matvec> {
    ensure!(
        (1..=MAX_WEIGHTS).contains(&rows.saturating_mul(cols)),
        "the matrix has from 1 to {MAX_WEIGHTS} weights, not {rows}x{cols}"
    );
    let (pool, threads, kernel) = (settings.pool()?, settings.thread_count(), settings.kernel);
    let blocks = pool
        .install(|| encode::round(&Distribution::Uniform.matrix(rows, cols, 1).to_float_matrix(), Bits::Four))
        .matrix;
    let (weights, x) = (encode::decode(&blocks), Distribution::Gaussian.matrix(1, cols, 2).values);

    let (mut expected, share) = (vec![0.0f32; rows], rows.div_ceil(threads));
    let part = |(y, weights): (&mut [f32], &[f32])| {
        let (weights, x) =
            (MatRef::from_row_major_slice(weights, y.len(), cols), MatRef::from_column_major_slice(&x, cols, 1));
        matmul(MatMut::from_column_major_slice_mut(y, weights.nrows(), 1), Accum::Replace, weights, x, 1.0, Par::Seq);
    };
    let float_time = pool.install(|| {
        time(&copies(4 * weights.len(), || weights.clone()), |weights| {
            expected.par_chunks_mut(share).zip(weights.par_chunks(share * cols)).for_each(part)
        })
    });
    let result = |backend: &'static str, seconds: f64, bytes: usize, found: &[f32]| {
        let noise: f64 = expected.iter().zip(found).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        // An output's usual size, which a few outputs may fall far short of by chance.
        let relative_error = (noise / (rows as f64 * x.iter().map(|&x| f64::from(x * x)).sum::<f64>())).sqrt();
        ensure!(relative_error < 0.05, "the {backend} product differs from the f32 one by {relative_error}");
        Ok(MatvecResult { backend, ms: seconds * 1e3, gb_per_s: bytes as f64 / seconds / 1e9, relative_error })
    };
    let mut results = vec![result("f32", float_time, 4 * weights.len(), &expected)?];

    let (team, mut found) = (Team::new(pool.clone()), vec![0.0; rows]);
    let activations = if settings.float_activations { Precision::Float } else { Precision::Per32 };
    let seconds =
        time(&copies(blocks.stored_bytes(), || Packed::quantized(kernel, &blocks, 0..rows, activations)), |packed| {
            multiply(&team, &Input::matrix(&x, cols), &[Product::plain(packed)], &mut [&mut found]);
        });
    results.push(result("cpu", seconds, blocks.stored_bytes(), &found)?);

    let bandwidth: f64 = pool.broadcast(|_| limits::read_bandwidth(kernel, STREAM_BYTES / threads)).into_iter().sum();
    let gpu_bandwidth = match settings.device {
        Device::Cpu => None,
        #[cfg(feature = "gpu")]
        Device::Gpu => {
            let (seconds, found) = on_gpu(&blocks, &x, settings)?;
            results.push(result("gpu", seconds, blocks.stored_bytes(), &found)?);
            Some(crate::gpu::Gpu::shared()?.bandwidth()? / 1e9)
        }
    };
    Ok(Matvec { results, bandwidth_gb_per_s: bandwidth / 1e9, gpu_bandwidth_gb_per_s: gpu_bandwidth })
}

/// The time of each of many products in one submission, and their mean result. Each adds to the last, so
/// that there is one result to download.
#[cfg(feature = "gpu")]
fn on_gpu(
    blocks: &tract_quant_kernels::QuantizedMatrix,
    x: &[f32],
    settings: &Settings,
) -> TractResult<(f64, Vec<f32>)> {
    use crate::weight::{Values, Weight};
    let mut model = TypedModel::default();
    let (mut inputs, weights) = (
        vec![model.add_source("x", f32::fact([x.len()]))?],
        copies(blocks.stored_bytes(), || Weight::new(0, 1, Values::Blocks(blocks.clone()))),
    );
    let count = weights.len();
    for (index, weight) in weights.into_iter().enumerate() {
        let mut op = crate::ops::Linear::new(weight, None);
        op.branches[0].residual = index > 0;
        inputs = vec![inputs[0], model.wire_node(index.to_string(), op, &inputs)?[0]];
    }
    model.select_output_outlets(&inputs[1..])?;
    let (mut state, x) = (settings.plan(model, &RunOptions::default())?.spawn()?, tvec!(tensor1(x).into_tvalue()));
    let mut sum = state.run(x.clone());
    let seconds = time(&[()], |()| sum = state.run(x.clone())) / count as f64;
    Ok((seconds, crate::ops::floats(&sum?[0])?.iter().map(|sum| sum / count as f32).collect()))
}
