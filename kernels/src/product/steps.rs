//! The two places that a tile reads a panel's steps from: the packed stream, and scratch.

use crate::buffer::Scratch;
use crate::simd::{Codes, Simd, prefetch};
use crate::{BLOCK, GROUP, Packed};

/// A position in a panel's steps.
pub trait Steps: Codes {
    fn skip(self, steps: usize) -> Self;

    /// The scales of this step, for both halves of the panel.
    ///
    /// # Safety
    /// The position must lie within a panel that was packed for `S`.
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2];
}

/// The blocks that `step` has, among the steps that hold `len` weights of each row.
#[inline(always)]
pub fn blocks<const SPAN: usize>(len: usize, step: usize) -> usize {
    if SPAN > BLOCK { (len - step * SPAN).min(SPAN).div_ceil(BLOCK) } else { 1 }
}

/// Steps as `layout.rs` lays them out.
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
        assert!(layout.bits as usize == BITS && layout.span == SPAN);
        Stream {
            start: weights.panel(panel).as_ptr(),
            step_bytes: lanes * layout.step_bytes(),
            header_bytes: lanes * layout.header(),
            half_scales: layout.half_scales,
        }
    }

    /// An unsigned byte for each of the four weights from `4 * quad` on.
    ///
    /// # Safety
    /// As for [`Steps::scales`], and the quad must lie within the step.
    #[inline(always)]
    pub unsafe fn codes<S: Simd>(self, s: S, quad: usize) -> [S::I; 2] {
        let (line, mut codes) = (quad * BITS / 8, [s.isplat(0); 2]);
        for (half, codes) in codes.iter_mut().enumerate() {
            // SAFETY: the line lies within the step.
            *codes = unsafe { s.iload(self.start.add(self.header_bytes + (2 * line + half) * S::BYTES)) };
            if BITS == 4 {
                *codes = s.nibbles(*codes, quad % 2 == 1);
            }
            if BITS == 4 && SPAN == GROUP {
                // SAFETY: the factors follow the scales of a folded 4-bit step.
                let factors = unsafe { s.iload(self.start.add((2 + half) * S::BYTES)) };
                let factor = s.shift_right(s.shift_left(factors, 24 - 8 * (4 * quad / BLOCK) as i32), 24);
                // `(code - 8) * factor + 128` fits a byte, and is linear, so a lane does four at once.
                let zero = s.iadd(s.imul(factor, s.isplat(-0x0808_0808)), s.isplat(0x8080_8080_u32 as i32));
                *codes = s.iadd(s.imul(*codes, factor), zero);
            }
        }
        codes
    }
}

impl<const BITS: usize, const SPAN: usize> Codes for Stream<BITS, SPAN> {
    const DECODED: bool = false;
    const NIBBLES: bool = BITS == 4 && SPAN != GROUP;

    #[inline(always)]
    unsafe fn quad<S: Simd>(self, s: S, quad: usize) -> [S::I; 2] {
        // SAFETY: the caller's promise.
        let [first, second] = unsafe { self.codes(s, quad) };
        let flip = s.isplat(if S::SIGNED && !Self::NIBBLES { 0x8080_8080_u32 as i32 } else { 0 });
        [s.xor(first, flip), s.xor(second, flip)]
    }
}

impl<const BITS: usize, const SPAN: usize> Steps for Stream<BITS, SPAN> {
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
}

/// A stream that asks for one line from memory as it reads another. Asking for a step's at once draws a fifth less.
#[derive(Clone, Copy)]
pub struct Fetching<const BITS: usize, const SPAN: usize>(pub Stream<BITS, SPAN>);

impl<const BITS: usize, const SPAN: usize> Fetching<BITS, SPAN> {
    /// In bytes. On Zen 5, half of this is a tenth slower, and twice as much is no faster.
    const AHEAD: usize = 4096;

    #[inline(always)]
    fn fetch(self, offset: usize, len: usize) {
        (0..len).step_by(64).for_each(|at| prefetch(self.0.start.wrapping_add(Self::AHEAD + offset + at)));
    }
}

impl<const BITS: usize, const SPAN: usize> Codes for Fetching<BITS, SPAN> {
    const DECODED: bool = false;
    const NIBBLES: bool = Stream::<BITS, SPAN>::NIBBLES;

    #[inline(always)]
    unsafe fn quad<S: Simd>(self, s: S, quad: usize) -> [S::I; 2] {
        let (offset, stride) = (quad * BITS * S::PANEL / 2, 64.max(2 * S::BYTES));
        if offset.is_multiple_of(stride) {
            self.fetch(self.0.header_bytes + offset, stride);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.quad(s, quad) }
    }
}

impl<const BITS: usize, const SPAN: usize> Steps for Fetching<BITS, SPAN> {
    #[inline(always)]
    fn skip(self, steps: usize) -> Self {
        Fetching(self.0.skip(steps))
    }

    #[inline(always)]
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2] {
        self.fetch(0, if BITS == 4 && SPAN == GROUP { 4 * S::BYTES } else { 2 * S::BYTES });
        // SAFETY: the caller's promise.
        unsafe { self.0.scales(s) }
    }
}

/// Steps in scratch: two vectors of `f32` scales, then two of bytes for each quad.
#[derive(Clone, Copy)]
pub struct Decoded<const SPAN: usize, const NIBBLES: bool> {
    start: *const u8,
    step_bytes: usize,
}

impl<const SPAN: usize, const NIBBLES: bool> Decoded<SPAN, NIBBLES> {
    /// Decodes the steps that hold `len` weights of each row into `scratch`, which must then be left alone while
    /// they are in use.
    ///
    /// # Safety
    /// `from` must hold that many weights, packed for `S`.
    #[inline(always)]
    pub unsafe fn new<S: Simd>(s: S, from: impl Steps, len: usize, scratch: &mut Scratch) -> Self {
        let (step_bytes, steps) = (S::PANEL * (4 + SPAN), len.div_ceil(SPAN));
        let start = scratch.take::<u8>(steps * step_bytes).as_mut_ptr();
        for step in 0..steps {
            // SAFETY: the caller vouches for `from`, and the scratch was sized for these writes.
            unsafe {
                let (from, to) = (from.skip(step), start.add(step * step_bytes));
                let scales = from.scales(s);
                s.store(to.cast(), scales[0]);
                s.store(to.add(S::BYTES).cast(), scales[1]);
                for block in 0..blocks::<SPAN>(len, step) {
                    // A block is read whole before any of it is written, so that its factors are read once.
                    let (first, mut pairs) = (block * BLOCK / 4, [[[s.isplat(0); 2]; 2]; BLOCK / 8]);
                    let pairs = &mut pairs[..SPAN.min(BLOCK) / 8];
                    for (index, pair) in pairs.iter_mut().enumerate() {
                        *pair = s.arrange([from.quad(s, first + 2 * index), from.quad(s, first + 2 * index + 1)]);
                    }
                    for (index, &codes) in pairs.as_flattened().as_flattened().iter().enumerate() {
                        s.istore(to.add((2 + 2 * first + index) * S::BYTES), codes);
                    }
                }
            }
        }
        Decoded { start, step_bytes }
    }
}

impl<const SPAN: usize, const NIBBLES: bool> Codes for Decoded<SPAN, NIBBLES> {
    const DECODED: bool = true;
    const NIBBLES: bool = NIBBLES;

    #[inline(always)]
    unsafe fn quad<S: Simd>(self, s: S, quad: usize) -> [S::I; 2] {
        // SAFETY: `new` wrote them there.
        unsafe {
            let line = self.start.add((2 + 2 * quad) * S::BYTES);
            [s.iload(line), s.iload(line.add(S::BYTES))]
        }
    }
}

impl<const SPAN: usize, const NIBBLES: bool> Steps for Decoded<SPAN, NIBBLES> {
    #[inline(always)]
    fn skip(self, steps: usize) -> Self {
        Decoded { start: self.start.wrapping_add(steps * self.step_bytes), ..self }
    }

    #[inline(always)]
    unsafe fn scales<S: Simd>(self, s: S) -> [S::F; 2] {
        // SAFETY: `new` wrote them there.
        unsafe { [s.load(self.start.cast()), s.load(self.start.add(S::BYTES).cast())] }
    }
}
