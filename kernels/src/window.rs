//! The geometry of convolution and pooling over channels-last images.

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

    /// Replaces `sources` with the input pixel under each tap of pixel `output`, or `None` for
    /// padding.
    pub(crate) fn sources(&self, output: usize, sources: &mut Vec<Option<usize>>) {
        let [depth, height, width] = &self.0;
        let (x, rest) = (output % width.output, output / width.output);
        let (y, rest) = (rest % height.output, rest / height.output);
        let (z, image) = (rest % depth.output, rest / depth.output);
        sources.clear();
        for dz in 0..depth.taps {
            let plane = depth.source(z, dz).map(|z| image * depth.input + z);
            for dy in 0..height.taps {
                let line = plane.zip(height.source(y, dy)).map(|(plane, y)| (plane * height.input + y) * width.input);
                sources.extend((0..width.taps).map(|dx| Some(line? + width.source(x, dx)?)));
            }
        }
    }
}
