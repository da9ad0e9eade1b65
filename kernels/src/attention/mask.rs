//! The mask of a panel of queries: what it lets them skip, and what it adds to their scores.

use super::{PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::transpose_rows;
use crate::simd::Simd;
use crate::tile::Strided;
use std::ops::Range;

/// A mask this low leaves a key no weight, beside any key that is not masked. Many exports mask with -10,000,
/// which only scores in the thousands could overcome. Where rounding is allowed, that counts as hidden too.
#[inline(always)]
pub fn hidden(task: &Task) -> f32 {
    if task.attention.int8 { -9e3 } else { -1e30 }
}

/// Those of `keys` that the query of `row` sees.
#[inline(always)]
pub fn visible(task: &Task, row: usize, keys: Range<usize>) -> impl Iterator<Item = usize> {
    let (mask, hidden) = (task.mask.map(|mask| mask.row(row, keys.end)), hidden(task));
    keys.filter(move |&key| mask.is_none_or(|mask| mask[key] > hidden))
}

/// The mask, and those of the task's rows that differ in it.
#[inline(always)]
fn rows<'a>(task: &Task<'a>) -> Option<(Strided<'a, f32>, &'a [usize])> {
    task.mask.map(|mask| (mask, if mask.stride == 0 { &task.rows[..1] } else { task.rows }))
}

/// How many keys the task needs: those after them are hidden from all its queries, as by padding or a causal
/// mask. It is all of them, or a positive multiple of [`PAD`].
#[inline(always)]
pub fn visible_keys<S: Simd>(s: S, task: &Task) -> usize {
    let (mut end, stretch, hidden) = (task.attention.keys, S::LANES.max(PAD), hidden(task));
    let Some((mask, rows)) = rows(task) else { return end };
    while end > stretch {
        let (start, mut largest) = ((end - 1) / stretch * stretch, s.splat(hidden));
        for &row in rows {
            for at in (start..start + stretch).step_by(S::LANES) {
                largest = s.max(largest, s.read_or(mask.row(row, end), at, hidden));
            }
        }
        if s.largest(largest) > hidden {
            break;
        }
        end = start;
    }
    end
}

/// Adds `factor` times the mask to the scores of `keys`, and returns their new peaks. Does nothing where the
/// mask is all zeros.
#[inline(always)]
pub fn apply<S: Simd, const N: usize>(
    s: S,
    task: &Task,
    keys: Range<usize>,
    factor: f32,
    scores: &mut [[S::F; N]],
    scratch: &mut Scratch,
) -> Option<[S::F; N]> {
    let (mask, rows) = rows(task)?;
    let (mask, len) = (mask.skip(0, keys.start), keys.len());
    if all_zero(s, mask, rows, len) {
        return None;
    }
    if rows.len() > 1 {
        transpose_rows(s, mask, rows, len, N * S::LANES, scratch);
    }
    let (shared, lines, mut peaks) = (mask.row(rows[0], len), scratch.lines::<S, N>(s, len), [s.splat(f32::MIN); N]);
    for ((scores, line), &shared) in scores.iter_mut().zip(lines).zip(shared) {
        for half in 0..N {
            let term = if rows.len() > 1 { line[half] } else { s.splat(shared) };
            scores[half] = s.mul_add(term, s.splat(factor), scores[half]);
            peaks[half] = s.max(scores[half], peaks[half]);
        }
    }
    Some(peaks)
}

#[inline(always)]
fn all_zero<S: Simd>(s: S, mask: Strided<f32>, rows: &[usize], cols: usize) -> bool {
    for &row in rows {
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
