//! Attention in float, for a tile of queries over packed keys and values.

use super::softmax::{ROWS, visible_keys, weigh};
use super::{Attention, Task};
use crate::buffer::Scratch;
use crate::simd::{Job, Simd};
use crate::tile::{FloatProduct, Strided};

#[derive(Default)]
pub struct Panels {
    /// `[panel of keys][depth][lane]`
    keys: Scratch,
    /// `[panel of depth][key][lane]`
    values: Scratch,
}

pub struct Pack<'a> {
    pub task: &'a Task<'a>,
    pub panels: &'a mut Panels,
}

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Attention { keys, depth, value_depth, .. } = *self.task.attention;
        let packed = self.panels.keys.take::<f32>(keys.next_multiple_of(S::PANEL) * depth);
        for key in 0..keys {
            let lines = packed[key / S::PANEL * S::PANEL * depth..].chunks_exact_mut(S::PANEL);
            lines.zip(self.task.k.row(key, depth)).for_each(|(line, &k)| line[key % S::PANEL] = k);
        }
        let packed = self.panels.values.take(value_depth.next_multiple_of(S::PANEL) * keys);
        for key in 0..keys {
            let value = self.task.v.row(key, value_depth);
            for at in (0..value_depth).step_by(S::LANES) {
                s.write(packed, (at / S::PANEL * keys + key) * S::PANEL + at % S::PANEL, s.read(value, at));
            }
        }
    }
}

pub struct Attend<'a> {
    pub task: &'a Task<'a>,
    pub panels: &'a Panels,
    pub scores: &'a mut Scratch,
    pub sums: &'a mut Scratch,
}

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let task = self.task;
        let Attention { keys, depth, value_depth, .. } = *task.attention;
        let (rows, visible) = (task.rows.len(), visible_keys(s, task));
        let (width, out_width) = (visible.next_multiple_of(S::PANEL), value_depth.next_multiple_of(S::PANEL));
        let (scores, sums) = (self.scores.take(rows * width), self.sums.take(rows * out_width));
        let x = task.q.skip(task.rows.start, 0);
        for key in (0..width).step_by(S::PANEL) {
            let panel = &self.panels.keys.get()[key * depth..][..S::PANEL * depth];
            FloatProduct { x, rows, panel, out: &mut scores[key..], out_stride: width, add: false }.run(s);
        }
        let mut totals = [0.0; ROWS];
        for ((row, scores), total) in task.rows.clone().zip(scores.chunks_exact_mut(width)).zip(&mut totals) {
            *total = weigh(s, task, row, scores, visible);
        }
        let x = Strided { values: scores, stride: width };
        for col in (0..out_width).step_by(S::PANEL) {
            let panel = &self.panels.values.get()[col * keys..][..S::PANEL * visible];
            FloatProduct { x, rows, panel, out: &mut sums[col..], out_stride: out_width, add: false }.run(s);
        }
        for ((row, sums), total) in task.rows.clone().zip(sums.chunks_exact(out_width)).zip(totals) {
            task.finish(s, row, sums, total);
        }
    }
}
