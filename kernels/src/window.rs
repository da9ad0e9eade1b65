//! The geometry of convolution and pooling over channels-last images.

use std::ops::Range;

/// How a window slides along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Padding before the first input.
    pub pad: usize,
}

impl Axis {
    /// An axis that is not there.
    pub const UNIT: Axis = Axis { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, pad: 0 };

    /// The input under `tap` at position `output`, unless that is padding.
    #[inline(always)]
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        let at = (output * self.stride + tap * self.dilation).wrapping_sub(self.pad);
        (at < self.input).then_some(at)
    }

    /// The taps that are not over padding at position `output`, and the input under the first of them.
    #[inline(always)]
    pub(crate) fn reach(&self, output: usize) -> (usize, Range<usize>) {
        let inside = |&tap: &usize| self.source(output, tap).is_some();
        let (first, last) = ((0..self.taps).find(inside), (0..self.taps).rfind(inside));
        first.zip(last).map_or((0, 0..0), |(first, last)| {
            (output * self.stride + first * self.dilation - self.pad, first..last + 1)
        })
    }
}

/// A window over depth, height and width. Output pixels are numbered image after image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window(pub [Axis; 3]);

impl Window {
    /// The window of a plain matrix product: each row is an image of one pixel.
    pub const POINT: Window = Window([Axis::UNIT; 3]);

    pub fn taps(&self) -> usize {
        self.0.iter().map(|axis| axis.taps).product()
    }

    /// Output pixels for `pixels` of input, in however many images that is.
    pub fn outputs(&self, pixels: usize) -> usize {
        let images = pixels.checked_div(self.0.iter().map(|axis| axis.input).product()).unwrap_or(0);
        images * self.0.iter().map(|axis| axis.output).product::<usize>()
    }

    /// Whether each output pixel reads just the input pixel of the same number.
    pub(crate) fn is_pointwise(&self) -> bool {
        self.0.iter().all(|a| a.taps == 1 && a.stride == 1 && a.pad == 0 && a.input == a.output)
    }

    /// Replaces `lines` with the first input pixel of each line of the image that the window covers at
    /// pixel `output`, or `None` for a line of padding.
    #[inline(always)]
    pub(crate) fn lines(&self, output: usize, lines: &mut Vec<Option<usize>>) {
        let [depth, height, width] = &self.0;
        let rest = output / width.output;
        let (y, rest) = (rest % height.output, rest / height.output);
        let (z, image) = (rest % depth.output, rest / depth.output);
        lines.clear();
        for dz in 0..depth.taps {
            let plane = depth.source(z, dz).map(|z| image * depth.input + z);
            lines
                .extend((0..height.taps).map(|dy| Some((plane? * height.input + height.source(y, dy)?) * width.input)));
        }
    }

    /// Replaces `sources` with the input pixel under each tap of pixel `output`, or `None` for
    /// padding.
    pub(crate) fn sources(&self, output: usize, sources: &mut Vec<Option<usize>>) {
        let (width, x) = (&self.0[2], output % self.0[2].output);
        self.lines(output, sources);
        let lines = sources.len();
        sources.resize(lines * width.taps, None);
        for index in (0..lines).rev() {
            let line = sources[index];
            for (dx, source) in sources[index * width.taps..][..width.taps].iter_mut().enumerate() {
                *source = line.zip(width.source(x, dx)).map(|(line, x)| line + x);
            }
        }
    }
}
