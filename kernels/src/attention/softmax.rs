//! The steps of a softmax that every form of attention shares.

use super::Task;
use crate::math::{PRECISE, decay};
use crate::simd::Simd;

/// Queries in a tile.
pub const ROWS: usize = 6;

/// A mask this low leaves a key no weight, beside any key that is not masked.
const HIDDEN: f32 = -1e30;

/// How many keys the task's rows need: those after them are hidden from all, as by a causal mask.
#[inline(always)]
pub fn visible_keys<S: Simd>(s: S, task: &Task) -> usize {
    let keys = task.attention.keys;
    let mut needed = 0;
    for row in task.rows.clone() {
        let Some(mask) = task.mask(row) else { return keys };
        let mut end = keys;
        while end >= 4 * S::LANES {
            let run = &mask[end - 4 * S::LANES..end];
            let low = s.max(s.read(run, 0), s.read(run, S::LANES));
            if s.largest(s.max(low, s.max(s.read(run, 2 * S::LANES), s.read(run, 3 * S::LANES)))) > HIDDEN {
                break;
            }
            end -= run.len();
        }
        // A row that hides every key spreads its weight over them all.
        needed = needed.max(mask[..end].iter().rposition(|&m| m > HIDDEN).map_or(keys, |last| last + 1));
    }
    needed
}

/// Scales and masks the first `keys` scores in place, hides the rest, and returns the largest.
/// `scores` is a whole number of panels long.
#[inline(always)]
pub fn mask_scores<S: Simd>(s: S, scores: &mut [f32], keys: usize, scale: f32, mask: Option<&[f32]>) -> f32 {
    let (mut largest, whole) = ([s.splat(f32::NEG_INFINITY); 2], keys - keys % S::PANEL);
    for (index, panel) in scores[..whole].chunks_exact_mut(S::PANEL).enumerate() {
        for (half, largest) in largest.iter_mut().enumerate() {
            let mut score = s.read(panel, half * S::LANES) * s.splat(scale);
            if let Some(mask) = mask {
                score = score + s.read(mask, index * S::PANEL + half * S::LANES);
            }
            s.write(panel, half * S::LANES, score);
            *largest = s.max(*largest, score);
        }
    }
    let mut largest = s.largest(s.max(largest[0], largest[1]));
    for key in whole..keys {
        scores[key] = scores[key] * scale + mask.map_or(0.0, |mask| mask[key]);
        largest = if scores[key] > largest { scores[key] } else { largest };
    }
    scores[keys..].fill(f32::NEG_INFINITY);
    largest
}

/// Turns a row of scores into unnormalized weights, and returns their total.
#[inline(always)]
pub fn weigh<S: Simd>(s: S, task: &Task, row: usize, scores: &mut [f32], keys: usize) -> f32 {
    let largest = s.splat(mask_scores(s, scores, keys, task.attention.scale, task.mask(row)));
    let mut total = s.splat(0.0);
    for vector in scores.chunks_exact_mut(S::LANES) {
        let weight = decay(s, s.read(vector, 0) - largest, PRECISE);
        s.write(vector, 0, weight);
        total = total + weight;
    }
    s.sum(total)
}
