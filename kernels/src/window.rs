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

    /// The input that lies `offset` into the padded axis, unless that is padding.
    #[inline(always)]
    fn unpad(&self, offset: usize) -> Option<usize> {
        offset.checked_sub(self.pad).filter(|&at| at < self.input)
    }

    /// How much of the padded axis the window covers.
    fn extent(&self) -> usize {
        (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The taps that are not over padding at position `output`, and the input under the first of them.
    #[inline(always)]
    fn reach(&self, output: usize) -> (usize, Range<usize>) {
        let inside = |&tap: &usize| self.unpad(output * self.stride + tap * self.dilation).is_some();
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

    /// The first input pixel of the line that lies `offsets` into the padded depth and height of `image`, unless
    /// that is padding.
    fn line(&self, image: usize, offsets: [usize; 2]) -> Option<usize> {
        let [depth, height, width] = &self.0;
        Some(
            ((image * depth.input + depth.unpad(offsets[0])?) * height.input + height.unpad(offsets[1])?) * width.input,
        )
    }

    /// The image that a line of the output is in, and the offsets of its first tap in the padded depth and height.
    fn place(&self, line: usize) -> (usize, [usize; 2]) {
        let ([depth, height, _], plane) = (&self.0, line / self.0[1].output);
        (plane / depth.output, [plane % depth.output * depth.stride, line % height.output * height.stride])
    }

    /// The offsets of each line of taps from the first, in depth and height.
    fn tap_lines(&self) -> impl Iterator<Item = [usize; 2]> {
        let [depth, height, _] = self.0;
        (0..depth.taps).flat_map(move |z| (0..height.taps).map(move |y| [z * depth.dilation, y * height.dilation]))
    }
}

/// The *padded image* is all that the window covers, padding included.
impl Window {
    /// Its pixels for that many outputs, unless they are past counting.
    pub(crate) fn padded_pixels(&self, outputs: usize) -> Option<usize> {
        let images = outputs / self.0.iter().map(|axis| axis.output).product::<usize>();
        self.0.iter().try_fold(images, |pixels, axis| pixels.checked_mul(axis.extent()))
    }

    /// How many pixels from `pixel` on are all padding, or are consecutive input pixels, and the first of those.
    pub(crate) fn padded_run(&self, pixel: usize) -> (usize, Option<usize>) {
        let ([depth, height, width], axis) = (self.0.map(|axis| axis.extent()), &self.0[2]);
        let (line, x) = (pixel / width, pixel % width);
        match (self.line(line / height / depth, [line / height % depth, line % height]), axis.unpad(x)) {
            (Some(line), Some(at)) => ((axis.input - at).min(width - x), Some(line + at)),
            (Some(_), None) if x < axis.pad => (axis.pad.min(width) - x, None),
            _ => (width - x, None),
        }
    }

    /// The pixel under the first tap of each of `outputs`.
    pub(crate) fn corners(&self, outputs: Range<usize>) -> impl Iterator<Item = usize> {
        let ([depth, height, width], axis) = (self.0.map(|axis| axis.extent()), self.0[2]);
        (outputs.start / axis.output..outputs.end.div_ceil(axis.output)).flat_map(move |line| {
            let ((image, [z, y]), first) = (self.place(line), line * axis.output);
            let start = ((image * depth + z) * height + y) * width;
            (outputs.start.saturating_sub(first)..axis.output.min(outputs.end - first))
                .map(move |x| start + x * axis.stride)
        })
    }

    /// Each tap's distance from the first.
    pub(crate) fn padded_taps(&self) -> impl Iterator<Item = usize> {
        let ([_, height, width], axis) = (self.0.map(|axis| axis.extent()), self.0[2]);
        self.tap_lines()
            .flat_map(move |[z, y]| (0..axis.taps).map(move |x| (z * height + y) * width + x * axis.dilation))
    }
}

/// For each line of taps, the first input pixel of the image's line under it, or `None` for padding.
pub(crate) type Lines = Vec<Option<usize>>;

/// Goes through consecutive output pixels.
pub(crate) struct Cursor<'a> {
    window: &'a Window,
    lines: &'a mut Lines,
    line: usize,
    x: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(window: &'a Window, first: usize, lines: &'a mut Lines) -> Self {
        lines.clear();
        Cursor { window, lines, line: first / window.0[2].output, x: first % window.0[2].output }
    }

    /// The next pixel's lines, the taps of each that are not over padding, and how far into it the first of those is.
    #[inline(always)]
    pub fn advance(&mut self) -> (&[Option<usize>], Range<usize>, usize) {
        let width = &self.window.0[2];
        if self.x == width.output || self.lines.is_empty() {
            self.start_line();
        }
        let (first, taps) = width.reach(self.x);
        self.x += 1;
        (self.lines, taps, first)
    }

    fn start_line(&mut self) {
        let window = self.window;
        if self.x == window.0[2].output {
            (self.line, self.x) = (self.line + 1, 0);
        }
        let (image, [z, y]) = window.place(self.line);
        self.lines.clear();
        self.lines.extend(window.tap_lines().map(|[dz, dy]| window.line(image, [z + dz, y + dy])));
    }
}
