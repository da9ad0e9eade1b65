//! The activations of the rows that a thread has in hand, in each form that has been asked for.

use super::Input;
use super::activations::{Gather, Quantize, SPANS, TRAILER, form};
use super::pixels::pixel_bytes;
use crate::buffer::Scratch;
use crate::simd::Simd;
use crate::tile::Strided;
use std::ops::Range;

const FLOATS: usize = SPANS.len();

#[derive(Default)]
pub struct Chunk {
    rows: Range<usize>,
    ready: [bool; FLOATS + 1],
    forms: [Scratch; FLOATS + 1],
    /// For each span, the offsets of the rows and of the steps.
    offsets: [[Vec<usize>; 2]; FLOATS],
    pub gather: Gather,
}

/// Int8 rows. A whole record lies in `bytes` at the sum of any row's offset and any step's.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub bytes: &'a [u8],
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

impl Chunk {
    pub fn select(&mut self, rows: Range<usize>) {
        if self.rows != rows {
            (self.rows, self.ready) = (rows, Default::default());
        }
    }

    pub fn floats<'a, S: Simd>(&'a mut self, s: S, input: &Input<'a>) -> Strided<'a, f32> {
        input.in_place(self.rows.start).unwrap_or_else(|| {
            let out = self.forms[FLOATS].take(self.rows.len() * input.cols());
            if !std::mem::replace(&mut self.ready[FLOATS], true) {
                s.enter(input.fetch(self.rows.start, &mut self.gather.lines, out, input.cols()));
            }
            Strided { values: out, stride: input.cols() }
        })
    }

    /// `pixels` are the input's, if they have been rounded with this span already.
    pub fn integers<'a, S: Simd>(
        &'a mut self,
        s: S,
        input: &Input,
        span: usize,
        pixels: Option<&'a [u8]>,
    ) -> Records<'a> {
        let (form, record) = (form(span), span + TRAILER);
        let ([rows, steps], own) = (&mut self.offsets[form], &mut self.forms[form]);
        if !std::mem::replace(&mut self.ready[form], true) {
            rows.clear();
            steps.clear();
            if pixels.is_some() {
                let bytes = pixel_bytes(input, span);
                rows.extend(input.window.corners(self.rows.clone()).map(|pixel| pixel * bytes));
                steps.extend(
                    input.window.padded_taps().flat_map(|tap| (tap * bytes..(tap + 1) * bytes).step_by(record)),
                );
            } else {
                let bytes = input.cols().div_ceil(span) * record;
                rows.extend((0..self.rows.len()).map(|row| row * bytes));
                steps.extend((0..bytes).step_by(record));
                let out = own.take(self.rows.len() * bytes);
                s.enter(Quantize { input, rows: self.rows.clone(), span, gather: &mut self.gather, out });
            }
            let farthest = |offsets: &[usize]| offsets.iter().copied().max().unwrap_or(0);
            assert!(farthest(rows) + farthest(steps) + record <= pixels.unwrap_or(own.get()).len());
        }
        Records { bytes: pixels.unwrap_or(own.get()), rows, steps }
    }
}
