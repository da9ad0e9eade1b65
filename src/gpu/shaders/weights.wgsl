// Blocks of 32 weights, row after row, and an f16 scale for each unless they are floats. A 4-bit word
// holds eight weights: the first four in the low nibbles, and the next four in the high ones.

@group(0) @binding(1) var<storage, read> codes: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> scales: array<u32>;

fn scale_of(block: u32) -> f32 {
    if BITS == 32u {
        return 1.0;
    }
    let pair = unpack2x16float(scales[block / 2u]);
    return select(pair.x, pair.y, block % 2u == 1u);
}

fn levels(bytes: u32, middle: f32) -> vec4<f32> {
    return vec4<f32>((vec4(bytes) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u)) - middle;
}

// Eight weights of a block, before its scale.
fn quarter(block: u32, which: u32) -> mat2x4<f32> {
    if BITS == 4u {
        let word = codes[block][which];
        return mat2x4(levels(word & 0x0f0f0f0fu, 8.0), levels((word >> 4u) & 0x0f0f0f0fu, 8.0));
    }
    if BITS == 8u {
        let words = codes[2u * block + which / 2u];
        return mat2x4(levels(words[which % 2u * 2u], 128.0), levels(words[which % 2u * 2u + 1u], 128.0));
    }
    let at = 8u * block + 2u * which;
    return mat2x4(bitcast<vec4<f32>>(codes[at]), bitcast<vec4<f32>>(codes[at + 1u]));
}
