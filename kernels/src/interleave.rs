//! Moving a quantized matrix's rows into the lanes of the panels that `layout.rs` describes.

use crate::buffer::Scratch;
use crate::lanes::transpose;
use crate::layout::Layout;
use crate::simd::portable::Portable;
use crate::simd::{Job, Simd};
use crate::tile::Strided;
use crate::{BLOCK, Bits, GROUP, QuantizedMatrix, Scales};
use half::slice::HalfFloatSliceExt;
use std::ops::Range;

/// Fills `out` with whole panels. It gives `None` if the layout is folded and some scales do not fold.
pub struct Interleave<'a> {
    pub matrix: &'a QuantizedMatrix,
    pub rows: Range<usize>,
    pub layout: Layout,
    pub out: &'a mut [u8],
}

impl Job for Interleave<'_> {
    type Output = Option<()>;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Option<()> {
        let Interleave { matrix, rows, layout, out } = self;
        let (blocks, words, row_bytes) =
            (matrix.blocks_per_row(), layout.code_bytes(matrix.cols) / 4, matrix.row_codes(0).len());
        // The block of each 32 weights, or of each 16.
        let firsts = (0..matrix.cols.next_multiple_of(layout.span)).step_by(layout.span.min(BLOCK));
        let owners: Vec<usize> = firsts.map(|first| first.min(matrix.cols - 1) / matrix.block).collect();
        let [mut aligned, mut codes, mut scales]: [Scratch; 3] = Default::default();
        let panels = out.chunks_exact_mut(S::PANEL * layout.lane_bytes(matrix.cols));
        for (first, panel) in rows.clone().step_by(S::PANEL).zip(panels) {
            let count = S::PANEL.min(rows.end - first);
            aligned.take(count * row_bytes).copy_from_slice(&matrix.codes[first * row_bytes..][..count * row_bytes]);
            transpose(
                s,
                Strided { values: aligned.get(), stride: row_bytes / 4 },
                [count, words],
                S::PANEL,
                &mut codes,
            );
            let own = first * blocks..(first + count) * blocks;
            if !layout.half_scales {
                match &matrix.scales {
                    Scales::F16(all) => all[own.clone()].convert_to_f32_slice(aligned.take(own.len())),
                    Scales::F32(all) => aligned.take(own.len()).copy_from_slice(&all[own.clone()]),
                }
                transpose(s, Strided { values: aligned.get(), stride: blocks }, [count, blocks], S::PANEL, &mut scales);
            }
            let (scales, codes) = (scales.lines::<S, 2>(s, blocks), codes.lines::<S, 2>(s, words));
            let steps =
                panel.chunks_mut(S::PANEL * layout.step_bytes()).zip(owners.chunks(layout.span.div_ceil(BLOCK)));
            for ((step, owners), lines) in steps.zip(codes.chunks(matrix.bits.bytes(layout.span) / 4)) {
                let (header, step) = step.split_at_mut(S::PANEL * layout.header());
                match (&matrix.scales, owners) {
                    (_, &[a, b, c, d]) => {
                        for half in 0..2 {
                            let (unit, factors) = fold(s, matrix.bits, [a, b, c, d].map(|block| scales[block][half]))?;
                            s.write_bytes(&mut header[half * S::BYTES..], s.bits(unit));
                            if layout.has_factors() {
                                s.write_bytes(&mut header[(2 + half) * S::BYTES..], factors);
                            }
                        }
                    }
                    (Scales::F16(all), _) => {
                        let column = all[own.clone()][owners[0]..].iter().step_by(blocks);
                        header
                            .as_chunks_mut()
                            .0
                            .iter_mut()
                            .zip(column)
                            .for_each(|(to, scale)| *to = scale.to_le_bytes());
                    }
                    _ => {
                        s.write_bytes(header, s.bits(scales[owners[0]][0]));
                        s.write_bytes(&mut header[S::BYTES..], s.bits(scales[owners[0]][1]));
                    }
                }
                for (to, &words) in step.chunks_exact_mut(S::BYTES).zip(lines.as_flattened()) {
                    s.write_bytes(to, if matrix.bits == Bits::Four { split(s, s.bits(words)) } else { s.bits(words) });
                }
            }
        }
        Some(())
    }
}

/// [`split_nibbles`] in each lane.
#[inline(always)]
fn split<S: Simd>(s: S, mut x: S::I) -> S::I {
    for (distance, places) in [(8, 0x0000_ff00), (4, 0x00f0_00f0)] {
        let swap = s.and(s.xor(x, s.shift_right(x, distance)), s.isplat(places));
        x = s.xor(s.xor(x, swap), s.shift_left(swap, distance));
    }
    x
}

/// Reorders eight nibbles so that the first four are the bytes' low ones.
#[inline]
pub fn split_nibbles(quad: [u8; 4]) -> [u8; 4] {
    let s = Portable::detect().expect("every processor has it");
    split(s, s.isplat(i32::from_le_bytes(quad)))[0].to_le_bytes()
}

/// Each lane's unit, and a byte for each scale's multiple of it, if all of them fold without loss.
#[inline(always)]
fn fold<S: Simd>(s: S, bits: Bits, scales: [S::F; GROUP / BLOCK]) -> Option<(S::F, S::I)> {
    let (mut largest, mut unequal) = (s.bits(s.splat(1e-30)), s.isplat(0));
    for scale in scales {
        (largest, unequal) = (s.imax(largest, s.magnitude(scale)), s.imax(unequal, s.magnitude(scale - scales[0])));
    }
    if bits == Bits::Eight {
        return (s.ilargest(unequal) == 0).then_some((scales[0], unequal));
    }
    // Halving the unit doubles every factor, so a largest factor under 8 is never needed.
    let (largest, mut best) = (s.reinterpret(largest), s.isplat(0));
    for factor in 8..16 {
        let (unit, mut miss) = (largest / s.splat(factor as f32), s.isplat(0));
        let inverse = s.splat(1.0) / unit;
        for scale in scales {
            miss = s.imax(miss, s.magnitude(s.float(s.round(scale * inverse)) * unit - scale));
        }
        let exact = s.shift_right(s.iadd(miss, s.isplat(-1)), 31);
        best = s.imax(best, s.and(exact, s.isplat(factor)));
    }
    if s.largest(s.splat(0.0) - s.float(best)) == 0.0 {
        return None;
    }
    let (unit, mut factors) = (largest / s.float(best), s.isplat(0));
    for (index, scale) in scales.into_iter().enumerate() {
        factors = s.xor(factors, s.shift_left(s.and(s.round(scale / unit), s.isplat(255)), 8 * index as i32));
    }
    Some((unit, factors))
}
