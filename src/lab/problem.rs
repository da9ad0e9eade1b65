//! A weight, and the activations that it is judged on.

use std::str::FromStr;
use tract_core::internal::*;
use tract_quant_kernels::FloatMatrix;

/// Rows of floats, one after the other.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub cols: usize,
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.values.len().checked_div(self.cols).unwrap_or(0)
    }

    /// As the encoders take it.
    pub fn to_float_matrix(&self) -> FloatMatrix {
        FloatMatrix::from_rows(&self.values, self.cols)
    }
}

impl From<&FloatMatrix> for Matrix {
    fn from(matrix: &FloatMatrix) -> Matrix {
        let mut values = vec![0.0; matrix.rows() * matrix.cols()];
        matrix.read_rows(0..matrix.rows(), &mut values);
        Matrix { values, cols: matrix.cols() }
    }
}

/// Each has a variance of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    Gaussian,
    Laplace,
    Uniform,
    /// Gaussian with a mean of 2, which wastes half of a symmetric scheme's codes.
    Offset,
}

impl Distribution {
    pub fn matrix(self, rows: usize, cols: usize, seed: u64) -> Matrix {
        let mut rng = fastrand::Rng::with_seed(seed);
        let draw = |_| {
            let (u, v) = (1.0 - rng.f32(), rng.f32());
            let gaussian = || (-2.0 * u.ln()).sqrt() * (std::f32::consts::TAU * v).cos();
            match self {
                Distribution::Gaussian => gaussian(),
                Distribution::Laplace => u.ln().copysign(v - 0.5) / 2f32.sqrt(),
                Distribution::Uniform => (v - 0.5) * 12f32.sqrt(),
                Distribution::Offset => 2.0 + gaussian(),
            }
        };
        Matrix { values: (0..rows * cols).map(draw).collect(), cols }
    }
}

impl FromStr for Distribution {
    type Err = String;

    fn from_str(name: &str) -> Result<Distribution, String> {
        match name.to_ascii_lowercase().as_str() {
            "gaussian" => Ok(Distribution::Gaussian),
            "laplace" => Ok(Distribution::Laplace),
            "uniform" => Ok(Distribution::Uniform),
            "offset" => Ok(Distribution::Offset),
            _ => Err(format!("{name:?} is none of gaussian, laplace, uniform and offset")),
        }
    }
}

/// The product `inputs · weightsᵀ`.
#[derive(Clone, Debug)]
pub struct Problem {
    pub name: String,
    pub(super) weights: Matrix,
    pub(super) inputs: Matrix,
    pub(super) importance: Option<Vec<f32>>,
}

impl Problem {
    /// `importance` has a number for each column, such as the sum of its squared activations.
    pub fn new(name: &str, weights: Matrix, inputs: Matrix, importance: Option<Vec<f32>>) -> TractResult<Problem> {
        for (what, matrix) in [("weights", &weights), ("inputs", &inputs)] {
            ensure!(
                matrix.rows() > 0 && matrix.values.len().is_multiple_of(matrix.cols),
                "the {what} of {name} are not whole rows"
            );
            ensure!(matrix.values.iter().all(|value| value.is_finite()), "the {what} of {name} hold NaN or infinity");
        }
        ensure!(
            inputs.cols == weights.cols,
            "{name} has {} columns, and its inputs have {}",
            weights.cols,
            inputs.cols
        );
        let fits = |values: &Vec<f32>| {
            values.len() == weights.cols && values.iter().all(|value| value.is_finite() && *value >= 0.0)
        };
        ensure!(
            importance.as_ref().is_none_or(fits),
            "the importance of {name} must be {} numbers of 0 or more",
            weights.cols
        );
        Ok(Problem { name: name.into(), weights, inputs, importance })
    }

    /// The rows and columns of the weights.
    pub fn shape(&self) -> [usize; 2] {
        [self.weights.rows(), self.weights.cols]
    }
}
