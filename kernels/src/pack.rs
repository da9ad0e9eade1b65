//! Weights in the order that a kernel reads them.
//!
//! A panel is two vectors' worth of matrix rows, one row to a 32-bit lane. Panels follow each other
//! in memory, and so do a panel's steps, so a product reads its weights as one stream. With `P`
//! rows in a panel, a step is:
//!
//! ```text
//! scales   P x f16, or P x f32
//! factors  P x [i8; 4]          only if 4-bit and folded: each block's multiple of the scale
//! codes    lines of P x [u8; 4]
//! ```
//!
//! A step covers 16 or 32 weights, or 128 if folded; the last then has only the blocks that the rows need.
//! An 8-bit line holds 4 consecutive weights of each row.
//! A 4-bit line holds 8: the first 4 in the low nibbles, the next 4 in the high ones.
//! A float panel is one line of `P x f32` for each column.

use crate::storage::Storage;
use crate::{BLOCK, Bits, FloatMatrix, GROUP, HALF_BLOCK, Kernel, Precision, QuantizedMatrix, Scales};
use half::f16;
use std::fmt;
use std::ops::Range;

/// A matrix packed for one kernel.
pub struct Packed {
    pub(crate) kernel: Kernel,
    rows: usize,
    cols: usize,
    /// `None` for float weights.
    pub(crate) layout: Option<Layout>,
    activations: Precision,
    storage: Storage,
    /// `scale * (zero point - middle)`, as `[panel][step][lane]`.
    pub(crate) zero_terms: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub bits: Bits,
    pub half_scales: bool,
    /// Weights of each row in a step.
    pub span: usize,
}

impl Layout {
    /// Bytes for each lane before a step's codes.
    pub fn header(self) -> usize {
        (if self.half_scales { 2 } else { 4 }) + if self.has_factors() { 4 } else { 0 }
    }

    pub fn has_factors(self) -> bool {
        self.span == GROUP && self.bits == Bits::Four
    }

    /// Bytes for each lane in a step.
    pub fn step_bytes(self) -> usize {
        self.header() + self.bits.bytes(self.span)
    }

    /// Bytes of codes for each lane in a panel.
    fn code_bytes(self, cols: usize) -> usize {
        self.bits.bytes(cols.next_multiple_of(self.span.min(BLOCK)))
    }

    /// Bytes for each lane in a panel.
    fn lane_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.span) * self.header() + self.code_bytes(cols)
    }
}

impl Packed {
    /// Packs `rows` of a quantized matrix, for activations rounded as `activations` says.
    pub fn quantized(kernel: Kernel, matrix: &QuantizedMatrix, rows: Range<usize>, activations: Precision) -> Packed {
        assert!(matrix.block.is_multiple_of(HALF_BLOCK) && matrix.cols > 0 && rows.end <= matrix.rows);
        let whole = matrix.block.is_multiple_of(BLOCK);
        let coarse = whole && activations == Precision::Per128 && kernel.folds();
        let folds = if coarse { fold_scales(matrix, rows.clone()) } else { None };
        let folded = folds.is_some();
        let half_scales = !folded && matches!(matrix.scales, Scales::F16(_));
        let span = if folded {
            GROUP
        } else if whole {
            BLOCK
        } else {
            HALF_BLOCK
        };
        let layout = Layout { bits: matrix.bits, half_scales, span };

        let (lanes, steps) = (kernel.panel(), matrix.cols.div_ceil(layout.span));
        let (panels, step_bytes) = (rows.len().div_ceil(lanes), lanes * layout.step_bytes());
        let panel_bytes = lanes * layout.lane_bytes(matrix.cols);
        let mut storage = Storage::zeroed(panels * panel_bytes);
        let mut zero_terms = matrix.zero_points.as_ref().map(|_| vec![0.0; panels * steps * lanes]);
        let blocks: Vec<usize> = (0..steps).map(|step| step * span / matrix.block).collect();
        let (per_row, header_bytes, mut quads) = (matrix.blocks_per_row(), lanes * layout.header(), Vec::new());
        for (panel, records) in storage.bytes_mut().chunks_exact_mut(panel_bytes).enumerate() {
            for (lane, row) in (rows.start + panel * lanes..rows.end).take(lanes).enumerate() {
                let (index, blocks) = (panel * lanes + lane, blocks.iter().map(|block| row * per_row + block));
                let headers = records.chunks_mut(step_bytes);
                match (&folds, &matrix.scales) {
                    (Some(folds), _) => {
                        for (header, &(scale, factors)) in headers.zip(&folds[index * steps..]) {
                            header.as_chunks_mut().0[lane] = scale.to_le_bytes();
                            if layout.has_factors() {
                                header.as_chunks_mut().0[lanes + lane] = factors.map(|factor| factor as u8);
                            }
                        }
                    }
                    (None, Scales::F16(scales)) => headers
                        .zip(blocks.clone())
                        .for_each(|(header, block)| header.as_chunks_mut().0[lane] = scales[block].to_le_bytes()),
                    (None, Scales::F32(scales)) => headers
                        .zip(blocks.clone())
                        .for_each(|(header, block)| header.as_chunks_mut().0[lane] = scales[block].to_le_bytes()),
                }
                let (codes, words) = (
                    matrix.row_codes(row)[..layout.code_bytes(matrix.cols)].as_chunks().0,
                    &mut records.as_chunks_mut().0[header_bytes / 4 + lane..],
                );
                quads.clear();
                match matrix.bits {
                    Bits::Four => quads.extend(codes.iter().map(|&quad| split_nibbles(quad))),
                    Bits::Eight => quads.extend_from_slice(codes),
                }
                for (words, quads) in words.chunks_mut(step_bytes / 4).zip(quads.chunks(matrix.bits.bytes(span) / 4)) {
                    quads.iter().enumerate().for_each(|(line, &quad)| words[line * lanes] = quad);
                }
                if let Some(terms) = &mut zero_terms {
                    for (step, block) in blocks.enumerate() {
                        let shift = matrix.zero_point(block) - f32::from(matrix.bits.middle());
                        terms[(panel * steps + step) * lanes + lane] = shift * matrix.scales.get(block);
                    }
                }
            }
        }
        let activations = if folded { activations } else { activations.min(Precision::Per32) };
        Packed { kernel, rows: rows.len(), cols: matrix.cols, layout: Some(layout), activations, storage, zero_terms }
    }

    /// Packs `rows` of a float matrix.
    pub fn float(kernel: Kernel, matrix: &FloatMatrix, rows: Range<usize>) -> Packed {
        let (lanes, cols) = (kernel.panel(), matrix.cols());
        let mut storage = Storage::zeroed(rows.len().next_multiple_of(lanes) * cols * 4);
        let mut values = vec![0.0; lanes * cols];
        let panels = storage.bytes_mut().as_chunks_mut().0.chunks_mut(lanes * cols);
        for (first, panel) in rows.clone().step_by(lanes).zip(panels) {
            let count = lanes.min(rows.end - first);
            matrix.read_rows(first..first + count, &mut values[..count * cols]);
            for (col, line) in panel.chunks_mut(lanes).enumerate() {
                for (lane, out) in line[..count].iter_mut().enumerate() {
                    *out = values[lane * cols + col].to_ne_bytes();
                }
            }
        }
        let activations = Precision::Float;
        Packed { kernel, rows: rows.len(), cols, layout: None, activations, storage, zero_terms: None }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// How products with this matrix really round their activations.
    pub fn activations(&self) -> Precision {
        self.activations
    }

    /// The values that share a scale in a product's activations, if it rounds them.
    pub(crate) fn span(&self) -> Option<usize> {
        self.layout.filter(|_| self.activations != Precision::Float).map(|layout| layout.span)
    }

    pub fn byte_len(&self) -> usize {
        self.storage.bytes().len()
    }

    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        let lane_bytes = self.layout.map_or(4 * self.cols, |layout| layout.lane_bytes(self.cols));
        let len = lane_bytes * self.kernel.panel();
        &self.storage.bytes()[index * len..][..len]
    }

    /// Decodes one row.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let lanes = self.kernel.panel();
        let (panel, lane) = (self.panel(row / lanes), row % lanes);
        let Some(layout) = self.layout else {
            let lines = panel.as_chunks().0.chunks(lanes);
            return out.iter_mut().zip(lines).for_each(|(out, line)| *out = f32::from_ne_bytes(line[lane]));
        };
        let steps = self.cols.div_ceil(layout.span);
        let records = panel.chunks(lanes * layout.step_bytes());
        for (step, (record, out)) in records.zip(out.chunks_mut(layout.span)).enumerate() {
            let (header, lines) = record.split_at(lanes * layout.header());
            let scale = match layout.half_scales {
                true => f16::from_le_bytes(header.as_chunks().0[lane]).to_f32(),
                false => f32::from_le_bytes(header.as_chunks().0[lane]),
            };
            let factors: [u8; 4] = if layout.has_factors() { header.as_chunks().0[lanes + lane] } else { [1; 4] };
            let zero = self.zero_terms.as_ref().map_or(0.0, |z| z[(row / lanes * steps + step) * lanes + lane]);
            let lines = lines.as_chunks::<4>().0;
            for (quad, out) in out.chunks_mut(4).enumerate() {
                let codes = match layout.bits {
                    Bits::Four => lines[quad / 2 * lanes + lane].map(|byte| (byte >> (quad % 2 * 4)) & 15),
                    Bits::Eight => lines[quad * lanes + lane],
                };
                let scale = scale * f32::from(factors[quad / 8] as i8);
                for (out, code) in out.iter_mut().zip(codes) {
                    *out = (f32::from(code) - f32::from(layout.bits.middle())) * scale - zero;
                }
            }
        }
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}] packed for {}", self.rows, self.cols, self.kernel)
    }
}

/// Reorders eight nibbles so that the first four are the bytes' low ones.
#[inline]
pub fn split_nibbles(quad: [u8; 4]) -> [u8; 4] {
    let x = u32::from_le_bytes(quad);
    let swap = (x ^ (x >> 8)) & 0x0000_ff00;
    let x = x ^ swap ^ (swap << 8);
    let swap = (x ^ (x >> 4)) & 0x00f0_00f0;
    (x ^ swap ^ (swap << 4)).to_le_bytes()
}

/// Each group's scale and its blocks' multiples of it, if all of them fold without loss.
fn fold_scales(matrix: &QuantizedMatrix, rows: Range<usize>) -> Option<Vec<(f32, [i8; 4])>> {
    if matrix.zero_points.is_some() {
        return None;
    }
    let mut folds = Vec::new();
    for first_block in rows.map(|row| row * matrix.blocks_per_row()) {
        for start in (0..matrix.cols).step_by(GROUP) {
            let scales: [f32; 4] = std::array::from_fn(|block| {
                matrix.scales.get(first_block + (start + block * BLOCK).min(matrix.cols - 1) / matrix.block)
            });
            folds.push(match matrix.bits {
                Bits::Four => common_factor(scales)?,
                Bits::Eight => scales.iter().all(|&s| s == scales[0]).then_some((scales[0], [1; 4]))?,
            });
        }
    }
    Some(folds)
}

fn common_factor(scales: [f32; 4]) -> Option<(f32, [i8; 4])> {
    let largest = scales.iter().fold(0.0f32, |max, scale| max.max(scale.abs()));
    // Halving the unit doubles every factor, so a largest factor under 8 is never needed.
    (8..=15u8).rev().find_map(|factor| {
        let unit = largest / f32::from(factor);
        let factors = scales.map(|scale| (scale / unit + 0.5f32.copysign(scale)) as i8);
        (factors.map(|factor| f32::from(factor) * unit) == scales).then_some((unit, factors))
    })
}
