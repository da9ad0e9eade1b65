//! Q4_0 and Q8_0 blocks as GGML and tract store them: an f16 scale, then the codes.

use half::f16;
use tract_quant_kernels::{BLOCK, Bits, Precision, QuantizedMatrix, Scales};

/// The matrix's blocks, row after row. `None` unless it is Q4_0 or Q8_0.
pub fn to_ggml(matrix: &QuantizedMatrix) -> Option<Vec<u8>> {
    let (Scales::F16(scales), BLOCK, None) = (&matrix.scales, matrix.block, &matrix.zero_points) else { return None };
    let mut bytes = Vec::with_capacity(matrix.stored_bytes());
    for (scale, codes) in scales.iter().zip(matrix.codes.chunks(matrix.bits.bytes(BLOCK))) {
        bytes.extend(scale.to_le_bytes());
        match matrix.bits {
            Bits::Four => {
                bytes.extend((0..16).map(|j| Bits::Four.code(codes, j) | Bits::Four.code(codes, j + 16) << 4))
            }
            Bits::Eight => bytes.extend(codes.iter().map(|code| code ^ 0x80)),
        }
    }
    Some(bytes)
}

/// Reads `[rows, cols]` weights from blocks. `None` if `bytes` has another length.
pub fn from_ggml(bytes: &[u8], bits: Bits, rows: usize, cols: usize) -> Option<QuantizedMatrix> {
    if bytes.len() != crate::format::block_bytes(bits, rows, cols) {
        return None;
    }
    let (mut scales, mut codes) = (Vec::new(), Vec::with_capacity(bytes.len()));
    for block in bytes.chunks(2 + bits.bytes(BLOCK)) {
        let (scale, block) = block.split_first_chunk()?;
        scales.push(f16::from_le_bytes(*scale));
        let nibble = |j: usize| (block[j % 16] >> (j / 16 * 4)) & 15;
        match bits {
            Bits::Four => codes.extend((0..16).map(|j| nibble(2 * j) | nibble(2 * j + 1) << 4)),
            Bits::Eight => codes.extend(block.iter().map(|code| code ^ 0x80)),
        }
    }
    let (codes, scales, activations) = (codes.into(), Scales::F16(scales), Precision::Per32);
    Some(QuantizedMatrix { rows, cols, bits, block: BLOCK, codes, scales, zero_points: None, activations })
}
