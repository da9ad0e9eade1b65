//! The ways of rounding that the laboratory knows.

use super::Matrix;
use crate::calibrate::error_feedback;
use crate::encode::{self, Encoded, Scheme};
use crate::format::Format;
use crate::ops::floats;
use rayon::prelude::*;
use tract_core::internal::*;
use tract_linalg::block_quant::{BlockQuant, Q4_K, Q5_K, Q6_K};
use tract_quant_kernels::Bits;

/// A way to round a matrix. `examples/own_approach.rs` adds one.
pub trait Approach {
    fn name(&self) -> String;

    fn round(&self, weights: &Matrix, evidence: &Evidence) -> TractResult<Rounded>;
}

pub struct Rounded {
    /// What each weight has become.
    pub values: Vec<f32>,
    /// What they take to store.
    pub bytes: usize,
}

/// What an approach may learn from. One that looks at the inputs is scored on other rows.
pub struct Evidence<'a> {
    pub(super) inputs: &'a Matrix,
    pub(super) importance: Option<&'a [f32]>,
    pub(super) seen: std::cell::Cell<bool>,
}

impl Evidence<'_> {
    pub fn inputs(&self) -> &Matrix {
        self.seen.set(true);
        self.inputs
    }

    /// A number for each column: the one given, or else the sum of the inputs' squares.
    pub fn importance(&self) -> Vec<f32> {
        let column = |col: usize| self.inputs().values.iter().skip(col).step_by(self.inputs.cols).map(|x| x * x).sum();
        self.importance.map_or_else(|| (0..self.inputs.cols).map(column).collect(), Vec::from)
    }
}

type Method = fn(&Matrix, &Evidence) -> TractResult<Rounded>;

fn blocks(encoded: Encoded) -> TractResult<Rounded> {
    Ok(Rounded { values: encode::decode(&encoded.matrix), bytes: encoded.matrix.stored_bytes() })
}

/// Rows are padded to whole blocks of 256, and the padding counts.
fn k_quant(format: impl BlockQuant, weights: &Matrix) -> TractResult<Rounded> {
    let width = weights.cols.next_multiple_of(format.block_len());
    let round = |row: &[f32]| {
        let padded = [row, &vec![0.0; width - row.len()]].concat();
        Ok(floats(&format.dequant_f32(&format.quant_f32(&padded)?)?)?[..row.len()].to_vec())
    };
    let rows: Vec<Vec<f32>> = weights.values.par_chunks(weights.cols).map(round).collect::<TractResult<_>>()?;
    Ok(Rounded { values: rows.concat(), bytes: rows.len() * width / format.block_len() * format.block_bytes() })
}

const METHODS: [(&str, Method); 8] = [
    ("q4_0", |weights, _| blocks(encode::round(&weights.to_float_matrix(), Bits::Four))),
    ("q4_0-search", |weights, _| blocks(encode::search(&weights.to_float_matrix(), Bits::Four))),
    ("q4_0-importance", |weights, evidence| {
        blocks(encode::search_weighted(&weights.to_float_matrix(), Bits::Four, &evidence.importance()))
    }),
    ("q4_0-feedback", |weights, evidence| {
        let values = error_feedback(&weights.to_float_matrix(), &evidence.inputs().values, Bits::Four)?;
        Ok(Rounded { values, bytes: Format::Q4_0.bytes(weights.rows(), weights.cols) })
    }),
    ("q8_0", |weights, _| blocks(encode::round(&weights.to_float_matrix(), Bits::Eight))),
    ("q4_k", |weights, _| k_quant(Q4_K, weights)),
    ("q5_k", |weights, _| k_quant(Q5_K, weights)),
    ("q6_k", |weights, _| k_quant(Q6_K, weights)),
];

const SCHEMES: [&str; 7] = [
    "int8-tensor",
    "int8-channel",
    "int4-channel",
    "int4-channel-p99.9",
    "int4-block32",
    "int4-block32-asym",
    "int4-block128-asym",
];

impl Approach for (&str, Method) {
    fn name(&self) -> String {
        self.0.into()
    }

    fn round(&self, weights: &Matrix, evidence: &Evidence) -> TractResult<Rounded> {
        self.1(weights, evidence)
    }
}

impl Approach for Scheme {
    fn name(&self) -> String {
        self.to_string()
    }

    fn round(&self, weights: &Matrix, _: &Evidence) -> TractResult<Rounded> {
        let integers = self.quantize(&weights.to_float_matrix())?;
        Ok(Rounded { values: integers.dequantize(), bytes: integers.bytes() })
    }
}

/// One of the [`standard_approaches`], or any integer [`Scheme`].
pub fn approach(name: &str) -> TractResult<Box<dyn Approach>> {
    match METHODS.into_iter().find(|method| method.0.eq_ignore_ascii_case(name)) {
        Some(method) => Ok(Box::new(method)),
        None => {
            Ok(Box::new(name.parse::<Scheme>().map_err(|problem| {
                anyhow!("{problem}, and is none of {}", METHODS.map(|method| method.0).join(", "))
            })?))
        }
    }
}

/// Q4_0 by each encoder, Q8_0, tract's K-quants, and a choice of integer schemes.
pub fn standard_approaches() -> Vec<Box<dyn Approach>> {
    METHODS.map(|method| method.0).into_iter().chain(SCHEMES).filter_map(|name| approach(name).ok()).collect()
}
