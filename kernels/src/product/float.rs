//! One panel of weights times rows of float activations.

use super::PanelJob;
use super::steps::{Steps, Stream};
use crate::simd::{Job, Simd};
use crate::tile::{FloatProduct, Strided};
use crate::{BLOCK, Bits, HALF_BLOCK, Packed};

/// Bytes of float weights that all rows run over before the next are read.
const STRETCH_BYTES: usize = 16 << 10;

pub struct FloatPanel<'a> {
    pub job: PanelJob<'a>,
    pub x: Strided<'a, f32>,
}

impl Job for FloatPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let PanelJob { weights, panel, scratch, sums, to } = self.job;
        let rows = sums.len() / S::PANEL;
        (0..rows).step_by(S::ROWS).for_each(|first| to.prefetch::<S>(first));
        let stretch = STRETCH_BYTES / (4 * S::PANEL);
        for first in (0..weights.cols()).step_by(stretch) {
            let depth = stretch.min(weights.cols() - first);
            let values: &[f32] = match weights.layout {
                // SAFETY: any bits are a float. Panels are aligned, so the floats start at once.
                None => &unsafe { weights.panel(panel).align_to() }.1[first * S::PANEL..],
                Some(layout) => {
                    let values = scratch.take(depth.next_multiple_of(BLOCK) * S::PANEL);
                    match (layout.bits, layout.span) {
                        (Bits::Four, BLOCK) => expand::<S, 4, BLOCK>(s, weights, panel, first, values),
                        (Bits::Eight, BLOCK) => expand::<S, 8, BLOCK>(s, weights, panel, first, values),
                        (Bits::Four, _) => expand::<S, 4, HALF_BLOCK>(s, weights, panel, first, values),
                        (Bits::Eight, _) => expand::<S, 8, HALF_BLOCK>(s, weights, panel, first, values),
                    }
                    values
                }
            };
            let (x, panel) = (self.x.skip(0, first), &values[..depth * S::PANEL]);
            s.enter(FloatProduct { x, rows, panel, out: sums, add: first > 0 });
        }
        for (index, sums) in sums.chunks(S::ROWS * S::PANEL).enumerate() {
            to.finish(s, index * S::ROWS, sums);
        }
    }
}

/// Fills `out` with the weights of whole steps, from column `first` on.
#[inline(always)]
fn expand<S: Simd, const BITS: usize, const SPAN: usize>(
    s: S,
    weights: &Packed,
    panel: usize,
    first: usize,
    out: &mut [f32],
) {
    let (stream, steps) = (Stream::<BITS, SPAN>::new(weights, panel), weights.cols().div_ceil(SPAN));
    assert!(weights.kernel.panel() == S::PANEL);
    for (step, out) in (first / SPAN..steps).zip(out.chunks_exact_mut(SPAN * S::PANEL)) {
        // SAFETY: the step lies within the panel, which was packed for `S`.
        let scales = unsafe { stream.skip(step).scales(s) };
        let mut zeros = [s.splat(0.0); 2];
        for half in 0..2 {
            zeros[half] = scales[half] * s.splat(-((1 << (BITS - 1)) as f32));
            if let Some(terms) = &weights.zero_terms {
                zeros[half] = zeros[half] - s.read(terms, (panel * steps + step) * S::PANEL + half * S::LANES);
            }
        }
        for quad in 0..SPAN / 4 {
            // SAFETY: as above.
            let codes = unsafe { stream.skip(step).codes(s, quad) };
            for byte in 0..4 {
                for half in 0..2 {
                    let code = s.float(s.and(s.shift_right(codes[half], 8 * byte as i32), s.isplat(255)));
                    let at = (4 * quad + byte) * S::PANEL + half * S::LANES;
                    s.write(out, at, s.mul_add(code, scales[half], zeros[half]));
                }
            }
        }
    }
}
