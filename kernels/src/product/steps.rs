//! The two places that a tile reads a panel's steps from: the packed stream, and scratch.

use crate::buffer::Scratch;
use crate::simd::Simd;
use crate::{BLOCK, GROUP, Packed};

/// A position in a panel's steps.
pub trait Steps: Copy {
    /// Whether the steps come from memory rather than from cache.
    const STREAMED: bool;
    fn skip(self, steps: usize) -> Self;

    /// The scales of this step, for both halves of the panel.
    ///
    /// # Safety
    /// The position must lie within a panel that was packed for `S`.
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2];

    /// A byte for each of the four weights from `4 * quad` on, in `block` of this step.
    ///
    /// # Safety
    /// As for [`Steps::scales`], and the block and quad must lie within the step.
    unsafe fn codes<S: Simd>(self, s: S, block: usize, quad: usize) -> [S::I; 2];
}

/// Steps as `pack.rs` lays them out.
#[derive(Clone, Copy)]
pub struct Stream<const BITS: usize, const SPAN: usize> {
    pub start: *const u8,
    pub step_bytes: usize,
    header_bytes: usize,
    half_scales: bool,
}

impl<const BITS: usize, const SPAN: usize> Stream<BITS, SPAN> {
    #[inline(always)]
    pub fn new(weights: &Packed, panel: usize) -> Self {
        let (layout, lanes) = (weights.layout.expect("the weights are quantized"), weights.kernel.panel());
        assert!(layout.bits as usize == BITS && layout.span() == SPAN);
        Stream {
            start: weights.panel(panel).as_ptr(),
            step_bytes: lanes * layout.step_bytes(),
            header_bytes: lanes * layout.header(),
            half_scales: layout.half_scales,
        }
    }
}

impl<const BITS: usize, const SPAN: usize> Steps for Stream<BITS, SPAN> {
    const STREAMED: bool = true;
    #[inline(always)]
    fn skip(self, steps: usize) -> Self {
        Stream { start: self.start.wrapping_add(steps * self.step_bytes), ..self }
    }

    #[inline(always)]
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2] {
        // SAFETY: a step starts with a panel's worth of scales of this type.
        unsafe {
            if self.half_scales {
                [s.load_f16(self.start), s.load_f16(self.start.add(2 * S::LANES))]
            } else {
                [s.load(self.start.cast()), s.load(self.start.add(S::BYTES).cast())]
            }
        }
    }

    #[inline(always)]
    unsafe fn codes<S: Simd>(self, s: S, block: usize, quad: usize) -> [S::I; 2] {
        let line = (block * BLOCK / 4 + quad) * BITS / 8;
        let mut codes = [s.isplat(0); 2];
        for (half, codes) in codes.iter_mut().enumerate() {
            // SAFETY: the line lies within the step.
            *codes = unsafe { s.iload(self.start.add(self.header_bytes + (2 * line + half) * S::BYTES)) };
            if BITS == 4 {
                *codes = s.and(s.shift_right(*codes, quad as i32 % 2 * 4), s.isplat(0x0f0f_0f0f));
            }
            if BITS == 4 && SPAN == GROUP {
                // SAFETY: the factors follow the scales of a folded 4-bit step.
                let factors = unsafe { s.iload(self.start.add((2 + half) * S::BYTES)) };
                let factor = s.shift_right(s.shift_left(factors, 24 - 8 * block as i32), 24);
                // `(code - 8) * factor + 128` fits a byte, and is linear, so a lane does four at once.
                let centred = s.iadd(*codes, s.isplat(-0x0808_0808));
                *codes = s.iadd(s.imul(centred, factor), s.isplat(0x8080_8080_u32 as i32));
            }
        }
        codes
    }
}

/// Steps in scratch: two vectors of `f32` scales, then two of bytes for each quad.
#[derive(Clone, Copy)]
pub struct Decoded<const SPAN: usize> {
    start: *const u8,
    step_bytes: usize,
}

impl<const SPAN: usize> Decoded<SPAN> {
    /// Decodes `steps` steps into `scratch`, which must then be left alone while they are in use.
    ///
    /// # Safety
    /// `from` must hold that many steps, packed for `S`.
    #[inline(always)]
    pub unsafe fn new<S: Simd>(s: S, from: impl Steps, steps: usize, scratch: &mut Scratch) -> Self {
        let step_bytes = S::PANEL * (4 + SPAN);
        let start = scratch.take::<u8>(steps * step_bytes).as_mut_ptr();
        for step in 0..steps {
            // SAFETY: the caller vouches for `from`, and the scratch was sized for these writes.
            unsafe {
                let (from, to) = (from.skip(step), start.add(step * step_bytes));
                let scales = from.scales(s);
                s.store(to.cast(), scales[0]);
                s.store(to.add(S::BYTES).cast(), scales[1]);
                for block in 0..SPAN / BLOCK {
                    for quad in 0..BLOCK / 4 {
                        let (codes, to) = (from.codes(s, block, quad), to.add(Self::line::<S>(block, quad)));
                        s.istore(to, codes[0]);
                        s.istore(to.add(S::BYTES), codes[1]);
                    }
                }
            }
        }
        Decoded { start, step_bytes }
    }

    #[inline(always)]
    fn line<S: Simd>(block: usize, quad: usize) -> usize {
        2 * S::BYTES * (1 + block * BLOCK / 4 + quad)
    }
}

impl<const SPAN: usize> Steps for Decoded<SPAN> {
    const STREAMED: bool = false;
    #[inline(always)]
    fn skip(self, steps: usize) -> Self {
        Decoded { start: self.start.wrapping_add(steps * self.step_bytes), ..self }
    }

    #[inline(always)]
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2] {
        // SAFETY: `new` wrote them there.
        unsafe { [s.load(self.start.cast()), s.load(self.start.add(S::BYTES).cast())] }
    }

    #[inline(always)]
    unsafe fn codes<S: Simd>(self, s: S, block: usize, quad: usize) -> [S::I; 2] {
        // SAFETY: `new` wrote them there.
        unsafe {
            let line = self.start.add(Self::line::<S>(block, quad));
            [s.iload(line), s.iload(line.add(S::BYTES))]
        }
    }
}
