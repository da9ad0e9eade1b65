//! The plain integer schemes: `code = round(value / scale) + zero point`, as ONNX's `QuantizeLinear` has it.

use super::{Encoded, pack_codes};
use rayon::prelude::*;
use std::fmt;
use std::str::FromStr;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, Bits, FloatMatrix, Precision, QuantizedMatrix, Scales};

/// The values that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    Tensor,
    /// A row of the matrix, which is an output of its product.
    Channel,
    /// This many values of a row: 16, 32, 64, 128 or 256.
    Block(usize),
}

/// A way to round to 4 or 8 bits. As text it is `int8` or `int4`, and then any of `-tensor`, `-channel`
/// or `-block64`; `-asym`; and `-p99.9`. INT8 is by channel unless told otherwise, and INT4 by blocks of 32.
///
/// ```
/// use tract_quant::encode::Scheme;
/// use tract_quant::kernels::FloatMatrix;
///
/// let matrix = FloatMatrix::from_rows(&[0.0, 1.0, 2.0, 3.0, -5.0, 0.0, 5.0, 10.0], 4);
/// let integers = "int4-channel-asym".parse::<Scheme>().unwrap().quantize(&matrix)?;
/// assert_eq!((integers.scales(), integers.zero_points()), (&[0.2, 1.0][..], &[0, 5][..]));
/// assert_eq!(integers.packed(), [0x50, 0xfa, 0x50, 0xfa]);
/// # Ok::<(), tract_quant::prelude::TractError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheme {
    pub bits: Bits,
    pub granularity: Granularity,
    /// Symmetric codes are signed, with no zero point. Others are unsigned.
    pub symmetric: bool,
    /// Clips the range to this percentile of the values, from 50 to 100. Without it, the range is all of them.
    pub percentile: Option<f32>,
}

/// A matrix in an integer scheme.
#[derive(Clone, Debug)]
pub struct Integers {
    scheme: Scheme,
    scales: Vec<f32>,
    zero_points: Vec<u8>,
    pub(crate) encoded: Encoded,
}

/// Rounds a tensor of activations as `DynamicQuantizeLinear` does: to unsigned bytes, with the range it has now.
pub fn dynamic(values: &[f32]) -> TractResult<Integers> {
    let scheme = Scheme { bits: Bits::Eight, granularity: Granularity::Tensor, symmetric: false, percentile: None };
    ensure!(!values.is_empty(), "there are no values");
    scheme.quantize(&FloatMatrix::from_rows(values, values.len()))
}

impl Scheme {
    fn check(&self) -> Result<(), String> {
        if matches!(self.granularity, Granularity::Block(len) if !len.is_power_of_two() || !(16..=256).contains(&len)) {
            return Err("a block has 16, 32, 64, 128 or 256 values".into());
        }
        self.percentile
            .is_none_or(|share| (50.0..=100.0).contains(&share))
            .then_some(())
            .ok_or("a percentile is from 50 to 100".into())
    }

    /// The length of a stored block. A scale for a whole row is repeated for each.
    pub(crate) fn block(&self) -> usize {
        if let Granularity::Block(len) = self.granularity { len } else { BLOCK }
    }

    /// The rows and columns of the scales.
    pub(crate) fn scale_shape(&self, rows: usize, cols: usize) -> [usize; 2] {
        match self.granularity {
            Granularity::Tensor => [1, 1],
            Granularity::Channel => [rows, 1],
            Granularity::Block(len) => [rows, cols.div_ceil(len)],
        }
    }

    /// What a matrix takes: codes in whole blocks, `f32` scales, and packed zero points.
    pub fn bytes(&self, rows: usize, cols: usize) -> usize {
        let [height, width] = self.scale_shape(rows, cols);
        let zeros = if self.symmetric { 0 } else { self.bits.bytes(width) };
        rows * self.bits.bytes(cols.next_multiple_of(self.block())) + height * (4 * width + zeros)
    }

    /// The scale and the zero point, as an unsigned code, of some values.
    fn range(&self, values: &[f32]) -> (f32, u8) {
        let mut values = Cow::Borrowed(values);
        let (low, high) = match self.percentile {
            None => values.iter().fold((0.0f32, 0.0f32), |(low, high), &value| (low.min(value), high.max(value))),
            Some(share) => {
                let (last, values) = (values.len() - 1, values.to_mut());
                // Without a sign, all that is clipped lies at one end.
                let outside = (100.0 - f64::from(share)) / if self.symmetric { 100.0 } else { 200.0 };
                values.iter_mut().filter(|_| self.symmetric).for_each(|value| *value = value.abs());
                let cut = (outside * last as f64).round() as usize;
                [cut, last - cut].map(|at| *values.select_nth_unstable_by(at, f32::total_cmp).1).into()
            }
        };
        let (low, high, middle) = (low.min(0.0), high.max(0.0), f32::from(self.bits.middle()));
        let scale = if self.symmetric { high.max(-low) / (middle - 1.0) } else { (high - low) / (2.0 * middle - 1.0) };
        // Mostly zeros may leave a percentile no range, while the rest still needs one.
        if !scale.is_normal() && self.percentile.is_some() {
            return Scheme { percentile: None, ..*self }.range(&values);
        }
        let scale = if scale.is_normal() { scale } else { 1.0 };
        (scale, if self.symmetric { self.bits.middle() } else { (-low / scale).round_ties_even() as u8 })
    }

    /// An error if a value is not finite.
    pub fn quantize(&self, matrix: &FloatMatrix) -> TractResult<Integers> {
        self.check().map_err(|problem| anyhow!(problem))?;
        let (rows, cols, bits) = (matrix.rows(), matrix.cols(), self.bits);
        let mut values = vec![0.0; rows * cols];
        values
            .par_chunks_mut(64 * cols)
            .enumerate()
            .for_each(|(run, out)| matrix.read_rows(64 * run..64 * run + out.len() / cols, out));
        ensure!(values.iter().all(|value| value.abs() <= f32::MAX / 2.0), "a value is NaN, infinite or nearly so");
        let (width, top) = (cols.next_multiple_of(self.block()), f32::from(bits.middle()) * 2.0 - 1.0);
        let block = if let Granularity::Block(len) = self.granularity { len } else { width };
        let whole = (self.granularity == Granularity::Tensor).then(|| self.range(&values));

        let mut codes = vec![0; rows * bits.bytes(width)];
        let round_row = |(row, packed): (&[f32], &mut [u8])| {
            let (mut wide, mut error) = (vec![bits.middle(); width], 0.0);
            let round_block = |(values, codes): (&[f32], &mut [u8])| {
                let (scale, zero) = whole.unwrap_or_else(|| self.range(values));
                for (value, code) in values.iter().zip(codes) {
                    let level = ((value / scale).round_ties_even() + f32::from(zero)).clamp(0.0, top);
                    (*code, error) =
                        (level as u8, error + f64::from(value - (level - f32::from(zero)) * scale).powi(2));
                }
                (scale, zero)
            };
            let ranges: Vec<(f32, u8)> = row.chunks(block).zip(wide.chunks_mut(block)).map(round_block).collect();
            pack_codes(bits, &wide, packed);
            (ranges, error)
        };
        let rounded: Vec<_> =
            values.par_chunks(cols).zip(codes.par_chunks_mut(bits.bytes(width))).map(round_row).collect();
        let mse = rounded.iter().map(|row| row.1).sum::<f64>() / values.len() as f64;
        let (mut scales, mut zero_points): (Vec<f32>, Vec<u8>) = rounded.into_iter().flat_map(|row| row.0).unzip();

        let points = (!self.symmetric).then(|| zero_points.iter().map(|&zero| zero.into()).collect());
        let (codes, activations) = (codes.into(), Precision::Per32);
        let matrix = QuantizedMatrix {
            rows,
            cols,
            bits,
            block,
            codes,
            scales: Scales::F32(scales.clone()),
            zero_points: points,
            activations,
        };
        scales.truncate(self.scale_shape(rows, cols).iter().product());
        zero_points.truncate(if self.symmetric { 0 } else { scales.len() });
        Ok(Integers { scheme: *self, scales, zero_points, encoded: Encoded { matrix, mse, bias: None } })
    }
}

impl Integers {
    /// One for the tensor, one for each row, or one for each block, row after row.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// One for each scale, or none if the scheme is symmetric.
    pub fn zero_points(&self) -> &[u8] {
        &self.zero_points
    }

    /// The codes as an ONNX tensor holds them: row after row with no padding, signed if the scheme is
    /// symmetric, and at 4 bits two to a byte, the first in the low nibble.
    pub fn packed(&self) -> Vec<u8> {
        let (matrix, bits) = (self.matrix(), self.scheme.bits);
        let flip = bits.middle() * u8::from(self.scheme.symmetric);
        let row = |row: usize| (0..matrix.cols).map(move |col| bits.code(matrix.row_codes(row), col) ^ flip);
        let (codes, mut packed): (Vec<u8>, _) =
            ((0..matrix.rows).flat_map(row).chain([0]).collect(), vec![0; bits.bytes(matrix.rows * matrix.cols)]);
        pack_codes(bits, &codes[..packed.len() * 8 / bits as usize], &mut packed);
        packed
    }

    /// As the kernels take it.
    pub fn matrix(&self) -> &QuantizedMatrix {
        &self.encoded.matrix
    }

    /// The values that the codes stand for.
    pub fn dequantize(&self) -> Vec<f32> {
        super::decode(self.matrix())
    }

    pub fn bytes(&self) -> usize {
        self.scheme.bytes(self.matrix().rows, self.matrix().cols)
    }

    /// Against `f32`.
    pub fn compression_ratio(&self) -> f64 {
        (4 * self.matrix().rows * self.matrix().cols) as f64 / self.bytes() as f64
    }

    pub fn rmse(&self) -> f64 {
        self.encoded.mse.sqrt()
    }
}

impl FromStr for Scheme {
    type Err = String;

    fn from_str(text: &str) -> Result<Scheme, String> {
        let lower = text.to_ascii_lowercase();
        let mut words = lower.split('-');
        let (bits, granularity) = match words.next() {
            Some("int8") => (Bits::Eight, Granularity::Channel),
            Some("int4") => (Bits::Four, Granularity::Block(BLOCK)),
            _ => return Err(format!("{text:?} starts with neither int8 nor int4")),
        };
        let mut scheme = Scheme { bits, granularity, symmetric: true, percentile: None };
        for word in words {
            match (word, word.strip_prefix("block").map(str::parse), word.strip_prefix('p').map(str::parse)) {
                ("tensor", ..) => scheme.granularity = Granularity::Tensor,
                ("channel", ..) => scheme.granularity = Granularity::Channel,
                ("sym" | "asym", ..) => scheme.symmetric = word == "sym",
                (_, Some(Ok(len)), _) => scheme.granularity = Granularity::Block(len),
                (_, _, Some(Ok(share))) => scheme.percentile = Some(share),
                _ => {
                    return Err(format!(
                        "{word:?} in {text:?} is none of tensor, channel, block32, sym, asym and p99.9"
                    ));
                }
            }
        }
        scheme.check().map(|()| scheme)
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.granularity {
            Granularity::Tensor => write!(f, "int{}-tensor", self.bits as u8),
            Granularity::Channel => write!(f, "int{}-channel", self.bits as u8),
            Granularity::Block(len) => write!(f, "int{}-block{len}", self.bits as u8),
        }?;
        f.write_str(if self.symmetric { "" } else { "-asym" })?;
        self.percentile.map_or(Ok(()), |share| write!(f, "-p{share}"))
    }
}
