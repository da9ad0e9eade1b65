//! The activations of the rows that a thread has in hand, in each form that has been asked for.

use super::Input;
use super::activations::{Assemble, Gather, Quantize, SPANS, Tiling, form};
use crate::buffer::Scratch;
use crate::simd::{Job, Simd};
use crate::tile::Strided;
use std::ops::Range;

const FLOATS: usize = SPANS.len();

#[derive(Default)]
pub struct Chunk {
    rows: Range<usize>,
    ready: [bool; FLOATS + 1],
    forms: [Scratch; FLOATS + 1],
    pub gather: Gather,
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
                s.enter(Fetch { input, first: self.rows.start, sources: &mut self.gather.sources, out });
            }
            Strided { values: out, stride: input.cols() }
        })
    }

    /// `pixels` are the input's, if they have been rounded with this span already.
    pub fn integers<S: Simd>(&mut self, s: S, input: &Input, span: usize, pixels: Option<&[u8]>) -> (&[u8], Tiling) {
        let tiling = Tiling { span, steps: input.cols().div_ceil(span), tile_rows: S::ROWS };
        let out = self.forms[form(span)].take(tiling.bytes(self.rows.len()));
        if !std::mem::replace(&mut self.ready[form(span)], true) {
            let (rows, gather) = (self.rows.clone(), &mut self.gather);
            match pixels {
                Some(pixels) => s.enter(Assemble { input, pixels, rows, tiling, gather, out }),
                None => s.enter(Quantize { input, rows, tiling, gather, out }),
            }
        }
        (out, tiling)
    }
}

struct Fetch<'a> {
    input: &'a Input<'a>,
    first: usize,
    sources: &'a mut Vec<Option<usize>>,
    out: &'a mut [f32],
}

impl Job for Fetch<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (row, out) in (self.first..).zip(self.out.chunks_exact_mut(self.input.cols())) {
            self.input.fetch(s, row, self.sources, out);
        }
    }
}
