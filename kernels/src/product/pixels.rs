//! A convolution's input, rounded once for all its taps into an image that holds its own padding.
//!
//! Every row of the product then finds its steps at the same distances from its corner, and is never copied.

use super::activations::{Quantize, TRAILER};
use super::{Input, WORKSPACE};
use crate::buffer::Scratch;
use crate::{Kernel, Team, Window};

/// The rounded image, or `None` where a tap is not whole steps, or copying each row would take less.
pub fn round<'a>(
    team: &Team,
    kernel: Kernel,
    input: &Input,
    span: usize,
    scratch: &'a mut Scratch,
) -> Option<&'a [u8]> {
    let (window, bytes) = (&input.window, pixel_bytes(input, span));
    let pixels = window.padded_pixels(input.rows()).filter(|&pixels| pixels < input.rows() * window.taps())?;
    if !input.used.len().is_multiple_of(span) {
        return None;
    }
    let (input, out) = (&Input { window: Window::POINT, ..input.clone() }, scratch.take(pixels * bytes));
    team.rows(out, bytes, 16, &|mut pixel, mut out| {
        while !out.is_empty() {
            let (len, source) = window.padded_run(pixel);
            let (len, rest) = (len.min(out.len() / bytes), std::mem::take(&mut out));
            let (run, rest) = rest.split_at_mut(len * bytes);
            match source {
                Some(first) => WORKSPACE.with_borrow_mut(|space| {
                    kernel.run(Quantize {
                        input,
                        rows: first..first + len,
                        span,
                        gather: &mut space.chunk.gather,
                        out: run,
                    })
                }),
                None => run.fill(0),
            }
            (pixel, out) = (pixel + len, rest);
        }
    });
    Some(out)
}

pub fn pixel_bytes(input: &Input, span: usize) -> usize {
    input.used.len() / span * (span + TRAILER)
}
