//! Weights in the order that a kernel reads them, which `layout.rs` describes.

use crate::interleave::Interleave;
use crate::layout::Layout;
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

impl Packed {
    /// Packs `rows` of a quantized matrix, for activations rounded as `activations` says.
    pub fn quantized(kernel: Kernel, matrix: &QuantizedMatrix, rows: Range<usize>, activations: Precision) -> Packed {
        assert!(matrix.block.is_multiple_of(HALF_BLOCK) && matrix.cols > 0 && rows.end <= matrix.rows);
        let whole = matrix.block.is_multiple_of(BLOCK);
        let coarse = whole && activations == Precision::Per128 && kernel.folds() && matrix.zero_points.is_none();
        let pack = |span: usize, activations: Precision| {
            let half_scales = span != GROUP && matches!(matrix.scales, Scales::F16(_));
            let layout = Layout { bits: matrix.bits, half_scales, span };
            let mut storage =
                Storage::zeroed(rows.len().next_multiple_of(kernel.panel()) * layout.lane_bytes(matrix.cols));
            kernel.run(Interleave { matrix, rows: rows.clone(), layout, out: storage.bytes_mut() })?;
            let zero_terms =
                matrix.zero_points.as_ref().map(|_| zero_terms(matrix, rows.clone(), span, kernel.panel()));
            Some(Packed {
                kernel,
                rows: rows.len(),
                cols: matrix.cols,
                layout: Some(layout),
                activations,
                storage,
                zero_terms,
            })
        };
        let unfolded = || pack(if whole { BLOCK } else { HALF_BLOCK }, activations.min(Precision::Per32));
        coarse.then(|| pack(GROUP, activations)).flatten().or_else(unfolded).expect("only folding can fail")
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

fn zero_terms(matrix: &QuantizedMatrix, rows: Range<usize>, span: usize, lanes: usize) -> Vec<f32> {
    let steps = matrix.cols.div_ceil(span);
    let mut terms = vec![0.0; rows.len().next_multiple_of(lanes) * steps];
    for (index, row) in rows.enumerate() {
        for step in 0..steps {
            let block = row * matrix.blocks_per_row() + step * span / matrix.block;
            let shift = matrix.zero_point(block) - f32::from(matrix.bits.middle());
            terms[(index / lanes * steps + step) * lanes + index % lanes] = shift * matrix.scales.get(block);
        }
    }
    terms
}
