//! How packed weights lie in memory.
//!
//! A panel is two vectors' worth of matrix rows, one row to a 32-bit lane. Panels follow each other
//! in memory, and so do a panel's steps, so a product reads its weights as one stream. With `P`
//! rows in a panel, a step is:
//!
//! ```text
//! scales   P x f16, or P x f32
//! factors  P x [i8; 4]          only if 4-bit and folded: each block's multiple of the scale
//! codes    lines of P x [u8; 4]
//! ```
//!
//! A step covers 16 or 32 weights, or 128 if folded; the last then has only the blocks that the rows need.
//! An 8-bit line holds 4 consecutive weights of each row.
//! A 4-bit line holds 8: the first 4 in the low nibbles, the next 4 in the high ones.
//! A float panel is one line of `P x f32` for each column.

use crate::{BLOCK, Bits, GROUP};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub bits: Bits,
    pub half_scales: bool,
    /// Weights of each row in a step.
    pub span: usize,
}

impl Layout {
    /// Bytes for each lane before a step's codes.
    pub fn header(self) -> usize {
        (if self.half_scales { 2 } else { 4 }) + if self.has_factors() { 4 } else { 0 }
    }

    pub fn has_factors(self) -> bool {
        self.span == GROUP && self.bits == Bits::Four
    }

    /// Bytes for each lane in a step.
    pub fn step_bytes(self) -> usize {
        self.header() + self.bits.bytes(self.span)
    }

    /// Bytes of codes for each lane in a panel.
    pub fn code_bytes(self, cols: usize) -> usize {
        self.bits.bytes(cols.next_multiple_of(self.span.min(BLOCK)))
    }

    /// Bytes for each lane in a panel.
    pub fn lane_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.span) * self.header() + self.code_bytes(cols)
    }
}
