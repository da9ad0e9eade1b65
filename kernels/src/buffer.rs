//! Aligned scratch, and slices that threads write side by side.

use crate::simd::Simd;
use std::marker::PhantomData;
use std::ops::Range;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Types for which every bit pattern is a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for f32 {}

/// Bytes that start on a cache line and only ever grow, so a steady run allocates nothing.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// `len` values, holding whatever they held.
    #[inline]
    pub fn take<T: Plain>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(64);
        if self.0.len() < lines {
            self.0.resize(lines, Line([0; 64]));
        }
        // SAFETY: the lines are initialized, aligned for `T` and long enough, and `T` is plain.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), len) }
    }

    /// `len` lines of `N` vectors, holding whatever they held.
    #[inline(always)]
    pub fn lines<S: Simd, const N: usize>(&mut self, _: S, len: usize) -> &mut [[S::F; N]] {
        // SAFETY: a vector is that many floats, and needs no more alignment than a cache line has.
        unsafe { std::slice::from_raw_parts_mut(self.take::<f32>(len * N * S::LANES).as_mut_ptr().cast(), len) }
    }

    /// Every whole value there is room for.
    #[inline]
    pub fn get<T: Plain>(&self) -> &[T] {
        // SAFETY: as in `take`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() * 64 / size_of::<T>()) }
    }
}

/// A slice whose disjoint parts several threads write.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: values are only reached through `part`, whose callers keep the parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Disjoint { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The start of `range`, which lies within the slice.
    #[inline(always)]
    pub fn start_of(&self, range: Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.wrapping_add(range.start)
    }

    /// # Safety
    /// No other live part may overlap `range`.
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the range is in bounds, and the caller holds it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(range.clone()), range.len()) }
    }
}
