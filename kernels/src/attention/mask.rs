//! The mask of a panel of queries: what it lets them skip, and what it adds to their scores.

use super::{PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::transpose;
use crate::simd::Simd;
use crate::tile::Strided;
use std::ops::Range;

/// A mask this low leaves a key no weight, beside any key that is not masked.
pub const HIDDEN: f32 = -1e30;

/// The task's rows of the mask, and how many of them differ.
#[inline(always)]
fn rows<'a>(task: &Task<'a>) -> Option<(Strided<'a, f32>, usize)> {
    task.mask.map(|mask| (mask.skip(task.rows.start, 0), if mask.stride == 0 { 1 } else { task.rows.len() }))
}

/// How many keys the task needs: those after them are hidden from all its queries, as by padding or a causal
/// mask. It is all of them, or a positive multiple of [`PAD`].
#[inline(always)]
pub fn visible_keys<S: Simd>(s: S, task: &Task) -> usize {
    let (mut end, stretch) = (task.attention.keys, S::LANES.max(PAD));
    let Some((mask, rows)) = rows(task) else { return end };
    while end > stretch {
        let (start, mut largest) = ((end - 1) / stretch * stretch, s.splat(HIDDEN));
        for row in 0..rows {
            for at in (start..start + stretch).step_by(S::LANES) {
                largest = s.max(largest, s.read_or(mask.row(row, end), at, HIDDEN));
            }
        }
        if s.largest(largest) > HIDDEN {
            break;
        }
        end = start;
    }
    end
}

/// Multiplies the scores of `keys` by `factors`, adds the mask, and returns their new peaks. Does nothing
/// where the mask is all zeros.
#[inline(always)]
pub fn apply<S: Simd, const N: usize>(
    s: S,
    task: &Task,
    keys: Range<usize>,
    factors: [S::F; N],
    scores: &mut [[S::F; N]],
    scratch: &mut Scratch,
) -> Option<[S::F; N]> {
    let (mask, rows) = rows(task)?;
    let (mask, len) = (mask.skip(0, keys.start), keys.len());
    if all_zero(s, mask, rows, len) {
        return None;
    }
    if rows > 1 {
        transpose(s, mask, [rows, len], N * S::LANES, scratch);
    }
    let (shared, lines, mut peaks) = (mask.row(0, len), scratch.lines::<S, N>(s, len), [s.splat(f32::MIN); N]);
    for ((scores, line), &shared) in scores.iter_mut().zip(lines).zip(shared) {
        for half in 0..N {
            scores[half] = s.mul_add(scores[half], factors[half], if rows > 1 { line[half] } else { s.splat(shared) });
            peaks[half] = s.max(scores[half], peaks[half]);
        }
    }
    Some(peaks)
}

#[inline(always)]
fn all_zero<S: Simd>(s: S, mask: Strided<f32>, rows: usize, cols: usize) -> bool {
    for row in 0..rows {
        let (row, mut largest) = (mask.row(row, cols), s.isplat(0));
        for at in (0..cols).step_by(S::LANES) {
            largest = s.imax(largest, s.magnitude(s.read(row, at)));
        }
        if s.ilargest(largest) != 0 {
            return false;
        }
    }
    true
}
