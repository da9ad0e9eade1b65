//! Pooling and depthwise convolution, over channels-last pixels.

use crate::simd::{Job, Simd};
use crate::window::{Cursor, Lines};
use crate::{Activation, Axis, Kernel, Team, Window};
use std::cell::RefCell;
use std::ops::Range;

/// What a window makes of the values of one channel.
#[derive(Clone, Copy, Debug)]
pub enum Filter<'a> {
    Max,
    /// `weights` is `[tap][channel]`.
    Depthwise {
        weights: &'a [f32],
        bias: &'a [f32],
        activation: Activation,
    },
}

impl Filter<'_> {
    /// Slides `window` over the channels-last pixels of `x`.
    pub fn run(&self, kernel: Kernel, team: &Team, window: &Window, channels: usize, x: &[f32], out: &mut [f32]) {
        thread_local! {
            static LINES: RefCell<Lines> = RefCell::default();
        }
        team.rows(out, channels, 8 * window.taps(), &|first, out| {
            LINES.with_borrow_mut(|lines| {
                kernel.run(FilterPixels { filter: *self, window, channels, x, first, lines, out });
            });
        });
    }
}

struct FilterPixels<'a> {
    filter: Filter<'a>,
    window: &'a Window,
    channels: usize,
    x: &'a [f32],
    first: usize,
    lines: &'a mut Lines,
    out: &'a mut [f32],
}

impl Job for FilterPixels<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let FilterPixels { filter, window, channels, x, first, lines, out } = self;
        let mut cursor = Cursor::new(window, first, lines);
        for out in out.chunks_exact_mut(channels) {
            let (lines, taps, first) = cursor.advance();
            let patch = Patch { filter, width: window.0[2], x, lines, taps, first };
            let wide = channels - channels % (4 * S::LANES);
            for at in (0..wide).step_by(4 * S::LANES) {
                patch.vectors::<S, 4>(s, at, 4 * S::LANES, out);
            }
            for at in (wide..channels).step_by(S::LANES) {
                patch.vectors::<S, 1>(s, at, S::LANES.min(channels - at), out);
            }
        }
    }
}

/// What the window covers at one output pixel, as [`Cursor::advance`] gives it.
struct Patch<'a> {
    filter: Filter<'a>,
    width: Axis,
    x: &'a [f32],
    lines: &'a [Option<usize>],
    taps: Range<usize>,
    first: usize,
}

impl Patch<'_> {
    /// `len` channels from `at` on, in `N` vectors.
    #[inline(always)]
    fn vectors<S: Simd, const N: usize>(&self, s: S, at: usize, len: usize, out: &mut [f32]) {
        let mut ys = [s.splat(if let Filter::Max = self.filter { f32::NEG_INFINITY } else { 0.0 }); N];
        for (index, line) in self.lines.iter().enumerate() {
            let Some(line) = line else { continue };
            for tap in self.taps.clone() {
                let pixel = line + self.first + (tap - self.taps.start) * self.width.dilation;
                let x = &self.x[pixel * out.len() + at..][..len];
                if let Filter::Depthwise { weights, .. } = self.filter {
                    let weights = &weights[(index * self.width.taps + tap) * out.len() + at..][..len];
                    for (index, y) in ys.iter_mut().enumerate() {
                        *y = s.mul_add(s.read(x, index * S::LANES), s.read(weights, index * S::LANES), *y);
                    }
                } else {
                    for (index, y) in ys.iter_mut().enumerate() {
                        // `max` keeps a NaN only as its second operand, so it is asked both ways.
                        let x = s.read(x, index * S::LANES);
                        let (a, b) = (s.bits(s.max(*y, x)), s.bits(s.max(x, *y)));
                        *y = s.reinterpret(s.xor(s.xor(a, b), s.and(a, b)));
                    }
                }
            }
        }
        if let Filter::Depthwise { bias, activation, .. } = self.filter {
            for (index, y) in ys.iter_mut().enumerate() {
                *y = *y + s.read(bias, at + index * S::LANES);
            }
            activation.apply(s, &mut ys);
        }
        for (index, y) in ys.into_iter().enumerate() {
            s.write(out, at + index * S::LANES, y);
        }
    }
}
