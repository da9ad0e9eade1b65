//! What the laboratory borrows from calibration: a site's inputs, and error feedback on them.

use super::algebra::Matrix;
use super::fit::Fitter;
use super::graph::CalibrationGraph;
use super::moments::Moments;
use crate::encode;
use crate::ops::Linear;
use crate::samples::Samples;
use tract_core::internal::*;
use tract_quant_kernels::{Bits, FloatMatrix, Precision};

/// The rows that the float graph multiplies `site` with, sample after sample, until there are `wanted`.
pub fn capture(graph: &CalibrationGraph, samples: Samples, site: usize, wanted: usize) -> TractResult<Vec<f32>> {
    let product =
        |id: usize| graph.model.node(id).op_as::<Linear>().filter(|op| op.projections().any(|p| p.weight.site == site));
    let mut steps = graph.steps.iter().enumerate();
    let (step, op) = steps
        .find_map(|(at, step)| Some((at, product(step.0)?)))
        .context("no product uses it, so it has no inputs to capture")?;
    let (mut rows, cols) = (Vec::new(), op.branches[0].main.weight.cols());
    for sample in samples {
        let mut pass = graph.start(&sample?);
        graph.advance(&graph.model, &mut pass, 0..step)?;
        let x = pass.value(&graph.model, graph.model.node(graph.steps[step].0).inputs[0])?;
        let input = op.input(&x, 0)?;
        // One large picture should not be all of the rows.
        let (picked, start) = ((0..input.rows()).step_by((input.rows() * 4).div_ceil(wanted).max(1)), rows.len());
        rows.resize(start + picked.len() * cols, 0.0);
        input.read_rows(picked, &mut rows[start..]);
        if rows.len() >= wanted * cols {
            break;
        }
    }
    rows.truncate(wanted * cols);
    Ok(rows)
}

/// The values of `matrix` in blocks, rounded with error feedback on the rows of `inputs`.
pub fn error_feedback(matrix: &FloatMatrix, inputs: &[f32], bits: Bits) -> TractResult<Vec<f32>> {
    let x = Matrix { values: inputs.into(), cols: matrix.cols() };
    let moments = Moments::new(x.clone(), x.clone(), &vec![1.0; x.rows()], false, super::layer::DAMPING);
    let fitter = Fitter::new(moments.context("error feedback needs 16 or more rows of inputs that are not zero")?);
    Ok(fitter.fit(matrix, 0..matrix.rows(), &encode::search(matrix, bits), Precision::Per32, 0.0, None).values.values)
}
