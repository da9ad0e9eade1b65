//! Encoders: the ways to choose a matrix's blocks from its weights alone.
//!
//! ```
//! use tract_quant::encode;
//! use tract_quant::kernels::{Bits, FloatMatrix};
//!
//! let weights: Vec<f32> = (0..64).map(|i| (i as f32).sin()).collect();
//! let matrix = FloatMatrix::from_rows(&weights, 32);
//! let (plain, searched) = (encode::round(&matrix, Bits::Four), encode::search(&matrix, Bits::Four));
//! assert!(searched.mse < plain.mse);
//! assert_eq!(encode::to_ggml(&searched.matrix).unwrap().len(), 2 * 18);
//! ```

mod ggml;
mod integer;
pub(crate) mod scales;

pub use ggml::{from_ggml, is_ggml, to_ggml};
pub use integer::{Granularity, Integers, Scheme, dynamic};

use half::f16;
use rayon::prelude::*;
use scales::Chooser;
use tract_quant_kernels::{BLOCK, Bits, FloatMatrix, Precision, QuantizedMatrix, Scales};

/// A matrix in blocks.
#[derive(Clone, Debug)]
pub struct Encoded {
    pub matrix: QuantizedMatrix,
    /// The mean squared difference from the float weights.
    pub mse: f64,
    /// To add to each output, where calibration found that the blocks shift its mean.
    pub(crate) bias: Option<Vec<f16>>,
}

/// Plain rounding, with the same bytes as GGML's reference quantizer.
pub fn round(matrix: &FloatMatrix, bits: Bits) -> Encoded {
    encode(matrix, bits, Precision::Per32, |_, weights, scales, codes| {
        for ((block, scale), codes) in weights.iter().zip(scales).zip(codes) {
            let peak = block.iter().fold(0.0f32, |peak, &w| if w.abs() > peak.abs() { w } else { peak });
            let step = if bits == Bits::Four { peak / -8.0 } else { peak.abs() / 127.0 };
            let inverse = if step == 0.0 { 0.0 } else { step.recip() };
            *scale = f16::from_f32(step);
            *codes = block.map(|weight| match bits {
                Bits::Four => ((weight * inverse + 8.5) as u8).min(15),
                Bits::Eight => ((weight * inverse).round() + 128.0) as u8,
            });
        }
    })
}

/// Scale search: of sixteen scales for each block, the one with the least squared error.
pub fn search(matrix: &FloatMatrix, bits: Bits) -> Encoded {
    search_weighted(matrix, bits, &vec![1.0; matrix.cols()])
}

/// Scale search with a weight on each column's error, such as the sum of its squared activations.
pub fn search_weighted(matrix: &FloatMatrix, bits: Bits, importance: &[f32]) -> Encoded {
    assert_eq!(importance.len(), matrix.cols(), "there is one importance for each column");
    // A block of columns that nothing has excited yet still needs a scale.
    let top = importance.iter().fold(f32::MIN_POSITIVE, |top, &value| top.max(value));
    let chooser = Chooser::new(
        bits,
        Precision::Per32,
        &importance.iter().map(|value| (value / top).max(1e-9)).collect::<Vec<_>>(),
    );
    encode(matrix, bits, Precision::Per32, |_, weights, scales, codes| {
        chooser.choose(weights, scales);
        for ((block, scale), codes) in weights.iter().zip(scales).zip(codes) {
            let inverse = scales::inverse(scale.to_f32());
            *codes = block.map(|weight| scales::code(bits, scales::level(bits, weight * inverse)));
        }
    })
}

/// The values that a matrix's codes stand for.
pub fn decode(matrix: &QuantizedMatrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows * matrix.cols];
    matrix.read_rows(0..matrix.rows, &mut values);
    values
}

/// Builds a matrix row by row, on all threads. `encoder` is given a row's index and its blocks,
/// padded with zeros, and fills in their scales and a byte for each code.
pub(crate) fn encode(
    matrix: &FloatMatrix,
    bits: Bits,
    activations: Precision,
    encoder: impl Fn(usize, &[[f32; BLOCK]], &mut [f16], &mut [[u8; BLOCK]]) + Sync,
) -> Encoded {
    const RUN: usize = 32;
    let (rows, cols) = (matrix.rows(), matrix.cols());
    let blocks = cols.div_ceil(BLOCK);
    let row_bytes = blocks * bits.bytes(BLOCK);
    let (mut codes, mut scales) = (vec![0u8; rows * row_bytes], vec![f16::ZERO; rows * blocks]);
    let runs = codes.par_chunks_mut(RUN * row_bytes).zip(scales.par_chunks_mut(RUN * blocks)).enumerate();
    let errors = runs.map(|(run, (packed, scales))| {
        let rows = run * RUN..rows.min((run + 1) * RUN);
        let mut values = vec![0.0; rows.len() * cols];
        matrix.read_rows(rows.clone(), &mut values);
        let (mut padded, mut codes) = (vec![[0.0; BLOCK]; blocks], vec![[0; BLOCK]; blocks]);
        let mut error = 0.0;
        for (((row, values), packed), scales) in
            rows.zip(values.chunks(cols)).zip(packed.chunks_mut(row_bytes)).zip(scales.chunks_mut(blocks))
        {
            padded.as_flattened_mut()[..cols].copy_from_slice(values);
            encoder(row, &padded, scales, &mut codes);
            codes.as_flattened_mut()[cols..].fill(bits.middle());
            error += squared_error(bits, &padded, scales, &codes);
            pack_codes(bits, codes.as_flattened(), packed);
        }
        error
    });
    let mse = errors.collect::<Vec<f64>>().iter().sum::<f64>() / (rows * cols) as f64;
    let (codes, scales) = (codes.into(), Scales::F16(scales));
    let matrix = QuantizedMatrix { rows, cols, bits, block: BLOCK, codes, scales, zero_points: None, activations };
    Encoded { matrix, mse, bias: None }
}

fn squared_error(bits: Bits, weights: &[[f32; BLOCK]], scales: &[f16], codes: &[[u8; BLOCK]]) -> f64 {
    let (mut sums, middle) = ([0.0f32; BLOCK], f32::from(bits.middle()));
    for ((weights, scale), codes) in weights.iter().zip(scales).zip(codes) {
        let scale = scale.to_f32();
        for ((sum, weight), &code) in sums.iter_mut().zip(weights).zip(codes) {
            *sum += (weight - (f32::from(code) - middle) * scale).powi(2);
        }
    }
    sums.into_iter().map(f64::from).sum()
}

pub(crate) fn pack_codes(bits: Bits, codes: &[u8], packed: &mut [u8]) {
    match bits {
        Bits::Four => {
            packed.iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4)
        }
        Bits::Eight => packed.copy_from_slice(codes),
    }
}
