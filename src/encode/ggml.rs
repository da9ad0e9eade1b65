//! Q4_0 and Q8_0 blocks as GGML and tract store them: an f16 scale, then the codes.

use half::f16;
use tract_quant_kernels::{BLOCK, Bits, Precision, QuantizedMatrix, Scales};

/// Whether the matrix is Q4_0 or Q8_0.
pub fn is_ggml(matrix: &QuantizedMatrix) -> bool {
    matches!((&matrix.scales, matrix.block, &matrix.zero_points), (Scales::F16(_), BLOCK, None))
}

/// The matrix's blocks, row after row. `None` unless it is Q4_0 or Q8_0.
pub fn to_ggml(matrix: &QuantizedMatrix) -> Option<Vec<u8>> {
    let (Scales::F16(scales), true) = (&matrix.scales, is_ggml(matrix)) else { return None };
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
    let scales =
        bytes.chunks_exact(2 + bits.bytes(BLOCK)).map(|block| f16::from_le_bytes([block[0], block[1]])).collect();
    let mut codes = vec![0; bytes.len() / (2 + bits.bytes(BLOCK)) * bits.bytes(BLOCK)];
    match bits {
        Bits::Four => {
            for (out, block) in codes.as_chunks_mut::<16>().0.iter_mut().zip(bytes.as_chunks::<18>().0) {
                for (half, &bytes) in block[2..].as_chunks().0.iter().enumerate() {
                    let bytes = u64::from_le_bytes(bytes);
                    out[4 * half..][..4].copy_from_slice(&low_nibbles(bytes));
                    out[4 * half + 8..][..4].copy_from_slice(&low_nibbles(bytes >> 4));
                }
            }
        }
        Bits::Eight => {
            for (out, block) in codes.as_chunks_mut::<32>().0.iter_mut().zip(bytes.as_chunks::<34>().0) {
                out.iter_mut().zip(&block[2..]).for_each(|(out, code)| *out = code ^ 0x80);
            }
        }
    }
    let (codes, scales, activations) = (codes.into(), Scales::F16(scales), Precision::Per32);
    Some(QuantizedMatrix { rows, cols, bits, block: BLOCK, codes, scales, zero_points: None, activations })
}

/// Those of eight bytes, side by side.
#[inline(always)]
fn low_nibbles(bytes: u64) -> [u8; 4] {
    let x = bytes & 0x0f0f_0f0f_0f0f_0f0f;
    let x = (x | x >> 4) & 0x00ff_00ff_00ff_00ff;
    let x = (x | x >> 8) & 0x0000_ffff_0000_ffff;
    ((x | x >> 16) as u32).to_le_bytes()
}
