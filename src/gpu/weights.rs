//! Weights on the device, in the layout that `shaders/weights.wgsl` reads.

use super::Gpu;
use crate::encode::is_ggml;
use crate::weight::{Values, Weight};
use std::ops::Range;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, Bits, Scales, split_nibbles};

#[derive(Debug)]
pub struct Uploaded {
    /// 4, 8, or 32 for floats.
    pub bits: u32,
    pub blocks: usize,
    /// Each is within the adapter's limit on a buffer.
    pub parts: Vec<Part>,
}

#[derive(Debug)]
pub struct Part {
    pub rows: Range<usize>,
    pub codes: wgpu::Buffer,
    pub scales: wgpu::Buffer,
}

/// The bits of a weight that the shaders can read.
pub fn bits(weight: &Weight) -> Option<u32> {
    match &weight.values {
        Values::Float(_) => Some(32),
        Values::Blocks(matrix) if is_ggml(matrix) => Some(matrix.bits as u32),
        _ => None,
    }
}

impl Uploaded {
    pub fn new(gpu: &Gpu, weight: &Weight) -> TractResult<Uploaded> {
        let (bits, blocks) = (bits(weight).context("no shader reads it")?, weight.cols().div_ceil(BLOCK));
        let most = (gpu.limit / (blocks * BLOCK * bits as usize / 8)).max(1);
        let part = |first: usize| {
            let rows = first..weight.rows().min(first + most);
            let (codes, mut scales) = lay_out(weight, rows.clone(), blocks);
            scales.resize(scales.len().next_multiple_of(4), 0);
            let part = Part { rows, codes: gpu.constant(&codes)?, scales: gpu.constant(&scales)? };
            // This lets go of the copy that the upload is made from.
            gpu.finish([]).map(|()| part)
        };
        Ok(Uploaded { bits, blocks, parts: (0..weight.rows()).step_by(most).map(part).collect::<TractResult<_>>()? })
    }
}

/// The codes and the scales of some rows.
fn lay_out(weight: &Weight, rows: Range<usize>, blocks: usize) -> (Vec<u8>, Vec<u8>) {
    let Values::Blocks(matrix @ tract_quant_kernels::QuantizedMatrix { scales: Scales::F16(scales), .. }) =
        &weight.values
    else {
        let mut values = vec![0.0f32; rows.len() * blocks * BLOCK];
        rows.zip(values.chunks_mut(blocks * BLOCK))
            .for_each(|(row, out)| weight.read_row(row, &mut out[..weight.cols()]));
        return (bytemuck::cast_slice(&values).to_vec(), vec![]);
    };
    let words = rows.clone().flat_map(|row| matrix.row_codes(row).as_chunks().0);
    let codes: Vec<[u8; 4]> =
        words.map(|&word| if matrix.bits == Bits::Four { split_nibbles(word) } else { word }).collect();
    (
        codes.into_flattened(),
        scales[rows.start * blocks..rows.end * blocks].iter().flat_map(|scale| scale.to_le_bytes()).collect(),
    )
}
