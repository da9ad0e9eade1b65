//! Weight matrices before packing. Each is `[rows, cols]`, and a product reduces over `cols`.

use bytes::Bytes;
use half::{bf16, f16};
use std::fmt;
use std::ops::Range;

/// Values in a Q4_0 or Q8_0 block.
pub const BLOCK: usize = 32;

/// Values in the finest step of a kernel, which only other tools' blocks need.
pub const HALF_BLOCK: usize = 16;
/// Values that share an activation scale under [`Precision::Per128`].
pub const GROUP: usize = 128;

/// The width of a weight's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

impl Bits {
    /// The code that means zero where there are no zero points.
    pub fn middle(self) -> u8 {
        1 << (self as u8 - 1)
    }

    /// The bytes that `codes` codes fill.
    pub fn bytes(self, codes: usize) -> usize {
        (codes * self as usize).div_ceil(8)
    }

    /// Code `index` of `bytes`. An even code is a low nibble.
    #[inline]
    pub fn code(self, bytes: &[u8], index: usize) -> u8 {
        match self {
            Bits::Four => (bytes[index / 2] >> (index % 2 * 4)) & 15,
            Bits::Eight => bytes[index],
        }
    }
}

/// How a product rounds its activations, from finest to coarsest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    /// Not at all.
    Float,
    /// To int8, with a scale for each 32 values of a row.
    #[default]
    Per32,
    /// To int8, with a scale for each 128 values, if the kernel [folds](crate::Kernel::folds) and
    /// the four block scales of each such group are integer multiples of one number: at most 15
    /// times it for 4 bits, and once for 8. Otherwise as [`Precision::Per32`].
    Per128,
}

/// One scale for each block, row after row.
#[derive(Clone, Debug, PartialEq)]
pub enum Scales {
    F16(Vec<f16>),
    F32(Vec<f32>),
}

impl Scales {
    #[inline]
    pub fn get(&self, index: usize) -> f32 {
        match self {
            Scales::F16(scales) => scales[index].to_f32(),
            Scales::F32(scales) => scales[index],
        }
    }
}

/// A matrix in blocks along its rows. A weight is `(code - zero point) * scale`.
#[derive(Clone, PartialEq)]
pub struct QuantizedMatrix {
    pub rows: usize,
    pub cols: usize,
    pub bits: Bits,
    /// Weights that share a scale. Packing needs a multiple of [`HALF_BLOCK`].
    pub block: usize,
    /// Row after row, each padded to whole blocks, in the order of [`Bits::code`].
    pub codes: Bytes,
    pub scales: Scales,
    /// One for each block. Without them, [`Bits::middle`].
    pub zero_points: Option<Vec<f32>>,
    pub activations: Precision,
}

impl QuantizedMatrix {
    pub fn blocks_per_row(&self) -> usize {
        self.cols.div_ceil(self.block)
    }

    pub fn row_codes(&self, row: usize) -> &[u8] {
        let len = self.blocks_per_row() * self.bits.bytes(self.block);
        &self.codes[row * len..][..len]
    }

    pub(crate) fn zero_point(&self, block: usize) -> f32 {
        self.zero_points.as_ref().map_or(self.bits.middle().into(), |points| points[block])
    }

    /// The bytes of the codes, scales and zero points in a file.
    pub fn stored_bytes(&self) -> usize {
        let scales = match &self.scales {
            Scales::F16(scales) => 2 * scales.len(),
            Scales::F32(scales) => 4 * scales.len(),
        };
        self.codes.len() + scales + self.zero_points.as_ref().map_or(0, |z| self.bits.bytes(z.len()))
    }

    /// Decodes `rows` into `out`, one after the other.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut [f32]) {
        for (row, out) in rows.zip(out.chunks_mut(self.cols)) {
            let codes = self.row_codes(row).chunks(self.bits.bytes(self.block));
            for (block, (codes, out)) in (row * self.blocks_per_row()..).zip(codes.zip(out.chunks_mut(self.block))) {
                let (scale, zero) = (self.scales.get(block), self.zero_point(block));
                let value = |code: u8| (f32::from(code) - zero) * scale;
                if self.bits == Bits::Eight {
                    out.iter_mut().zip(codes).for_each(|(out, &code)| *out = value(code));
                    continue;
                }
                let (pairs, odd) = out.as_chunks_mut();
                for (pair, &byte) in pairs.iter_mut().zip(codes) {
                    *pair = [value(byte & 15), value(byte >> 4)];
                }
                if let [last] = odd {
                    *last = value(codes[pairs.len()] & 15);
                }
            }
        }
    }
}

impl fmt::Debug for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}] in blocks of {} x {} bits", self.rows, self.cols, self.block, self.bits as u8)
    }
}

/// The element type of a [`FloatMatrix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl FloatType {
    pub fn size(self) -> usize {
        if self == FloatType::F32 { 4 } else { 2 }
    }
}

/// A matrix of little-endian floats, seen through strides so that nothing is copied.
#[derive(Clone)]
pub struct FloatMatrix {
    bytes: Bytes,
    kind: FloatType,
    /// The element at which each row starts, and each column's distance from it.
    row_axes: Vec<(usize, usize)>,
    col_offsets: Vec<usize>,
}

impl FloatMatrix {
    /// A view whose rows run over `row_axes` and whose columns over `col_axes`. An axis is a
    /// length and a stride in elements, and the last runs fastest.
    pub fn new(bytes: Bytes, kind: FloatType, row_axes: &[(usize, usize)], col_axes: &[(usize, usize)]) -> Self {
        let cols = col_axes.iter().map(|axis| axis.0).product();
        let col_offsets = (0..cols).map(|col| offset(col_axes, col)).collect();
        FloatMatrix { bytes, kind, row_axes: row_axes.to_vec(), col_offsets }
    }

    /// A copy of row-major `values`.
    pub fn from_rows(values: &[f32], cols: usize) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        FloatMatrix::new(bytes.into(), FloatType::F32, &[(values.len() / cols, cols)], &[(cols, 1)])
    }

    pub fn rows(&self) -> usize {
        self.row_axes.iter().map(|axis| axis.0).product()
    }

    pub fn cols(&self) -> usize {
        self.col_offsets.len()
    }

    pub fn kind(&self) -> FloatType {
        self.kind
    }

    /// The first `cols` columns, or as many as there are.
    pub fn left(&self, cols: usize) -> FloatMatrix {
        let col_offsets = self.col_offsets[..cols.min(self.cols())].to_vec();
        FloatMatrix { bytes: self.bytes.clone(), kind: self.kind, row_axes: self.row_axes.clone(), col_offsets }
    }

    /// Copies `rows` into `out`, one after the other.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut [f32]) {
        match self.kind {
            FloatType::F32 => self.gather(rows, out, f32::from_le_bytes),
            FloatType::F16 => self.gather(rows, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            FloatType::Bf16 => self.gather(rows, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        }
    }

    fn gather<const N: usize>(&self, rows: Range<usize>, out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
        // Squares of this side keep a transposed read within a few cache lines and pages.
        const SIDE: usize = 16;
        let (values, cols) = (self.bytes.as_chunks::<N>().0, self.cols());
        let transposed = self.row_axes.last().is_some_and(|axis| axis.1 == 1);
        let run = if transposed { SIDE } else { cols };
        for (first, out) in rows.step_by(SIDE).zip(out.chunks_mut(SIDE * cols)) {
            let mut starts = [0; SIDE];
            for (row, (start, _)) in (first..).zip(starts.iter_mut().zip(out.chunks(cols))) {
                *start = offset(&self.row_axes, row);
            }
            for (index, offsets) in self.col_offsets.chunks(run).enumerate() {
                for (out, start) in out.chunks_mut(cols).zip(starts) {
                    for (out, offset) in out[index * run..].iter_mut().zip(offsets) {
                        *out = decode(values[start + offset]);
                    }
                }
            }
        }
    }
}

fn offset(axes: &[(usize, usize)], mut index: usize) -> usize {
    let mut offset = 0;
    for &(len, stride) in axes.iter().rev() {
        offset += index % len * stride;
        index /= len;
    }
    offset
}

impl fmt::Debug for FloatMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}] of {:?}", self.rows(), self.cols(), self.kind)
    }
}
