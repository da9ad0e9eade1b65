//! Decoding an image to a given size, and turning its pixels into a model's values.

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};
use std::path::Path;
use tract_core::internal::*;

/// The most that one decoded image may take.
const MAX_DECODED_BYTES: u64 = 1 << 29;

/// An image is cut to its centre before resizing if one side is more than this many times the other.
const MAX_ASPECT: u32 = 16;

/// A value is `pixel * scale + offset`, for a pixel in [0, 1]. Both are listed as red, green, blue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalization {
    pub scale: [f32; 3],
    pub offset: [f32; 3],
    /// Whether the model takes blue first.
    pub flip: bool,
}

impl Default for Normalization {
    fn default() -> Normalization {
        Normalization { scale: [255.0; 3], offset: [0.0; 3], flip: false }
    }
}

impl Normalization {
    /// For an input of integers, which a model scales by itself.
    pub fn for_bytes(&self) -> Normalization {
        Normalization { flip: self.flip, ..Normalization::default() }
    }
}

/// Pairs of lengths are a height and a width.
#[derive(Clone, Copy, Debug)]
pub enum Resize {
    None,
    Stretch([f64; 2]),
    /// To this shortest edge, unless the longest would then pass the second length.
    ShortestEdge(f64, Option<f64>),
    /// As large as fits.
    Within([f64; 2]),
}

/// Where a resized image goes in the result, which crops or pads it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// Any padding is black.
    Centre,
    /// Any padding is zero after normalizing.
    TopLeft,
}

#[derive(Clone, Debug)]
pub struct Geometry {
    pub resize: Resize,
    pub placement: Placement,
    pub filter: FilterType,
}

/// For a result of one pixel, which is then scaled to the size that is wanted.
impl Default for Geometry {
    fn default() -> Geometry {
        Geometry { resize: Resize::ShortestEdge(1.0, None), placement: Placement::Centre, filter: FilterType::Triangle }
    }
}

impl Resize {
    /// The new size of an image of size `from`, with this rule's lengths multiplied by `scale`.
    fn apply(self, from: [f64; 2], scale: [f64; 2]) -> [f64; 2] {
        // A side that should come out whole must not lose a pixel to the rounding of its ratio.
        let zoom = |ratio: f64, round: f64| from.map(|side| (side * ratio + round).floor());
        let within = |size: [f64; 2]| (size[0] * scale[0] / from[0]).min(size[1] * scale[1] / from[1]);
        match self {
            Resize::None => from,
            Resize::Stretch(size) => [0, 1].map(|axis| (size[axis] * scale[axis]).round()),
            Resize::Within(size) => zoom(within(size), 0.5),
            Resize::ShortestEdge(shortest, longest) => {
                let cover = (shortest * scale[0] / from[0]).max(shortest * scale[1] / from[1]);
                zoom(longest.map_or(cover, |longest| cover.min(within([longest; 2]))), 1e-6)
            }
        }
    }
}

/// An image at a model's size.
pub struct Pixels {
    /// Rows of red, green and blue.
    pub rgb: Vec<u8>,
    /// The height and the width.
    pub size: [usize; 2],
    /// The part at the top left that is not padding.
    pub filled: [usize; 2],
}

impl Pixels {
    pub(super) fn decode(path: &Path, geometry: &Geometry, scale: [f64; 2], size: [usize; 2]) -> TractResult<Pixels> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let (width, height) = decoder.dimensions();
        ensure!(
            (1..=MAX_DECODED_BYTES).contains(&decoder.total_bytes()),
            "an image of {width} by {height} pixels is empty or too large"
        );
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        if let Resize::ShortestEdge(_, None) = geometry.resize {
            let most = image.width().min(image.height()).saturating_mul(MAX_ASPECT);
            let [left, top] = [image.width(), image.height()].map(|side| side.saturating_sub(most) / 2);
            image = if left + top > 0 { image.crop_imm(left, top, most, most) } else { image };
        }
        let from = [image.height(), image.width()].map(f64::from);
        let resized = geometry.resize.apply(from, scale).map(|side| side.max(1.0) as usize);
        let image = imageops::resize(&image.into_rgb8(), resized[1] as u32, resized[0] as u32, geometry.filter);

        let (corner, filled) = match geometry.placement {
            Placement::Centre => ([0, 1].map(|axis| -(resized[axis] as i64 - size[axis] as i64).div_euclid(2)), size),
            Placement::TopLeft => ([0; 2], [0, 1].map(|axis| resized[axis].min(size[axis]))),
        };
        let mut result = RgbImage::new(size[1] as u32, size[0] as u32);
        imageops::replace(&mut result, &image, corner[1], corner[0]);
        Ok(Pixels { rgb: result.into_raw(), size, filled })
    }

    /// Floats of shape `[1, height, width, channels]`. One channel is grey, and a fourth is opaque alpha.
    pub fn tensor(&self, normalization: &Normalization, channels: usize) -> TractResult<Tensor> {
        ensure!(matches!(channels, 1 | 3 | 4), "the model takes images with {channels} channels");
        let ([height, width], Normalization { scale, offset, flip }) = (self.size, normalization);
        // In this order, a scale of 255 gives back whole numbers, which survive a cast to integers.
        let value = |pixel: u8, channel: usize| f32::from(pixel) * (scale[channel] / 255.0) + offset[channel];
        let mut values = vec![0.0; height * width * channels];
        for (at, (&[red, green, blue], out)) in
            self.rgb.as_chunks().0.iter().zip(values.chunks_mut(channels)).enumerate()
        {
            if at / width >= self.filled[0] || at % width >= self.filled[1] {
                continue;
            }
            if channels == 1 {
                let grey = 0.299 * f32::from(red) + 0.587 * f32::from(green) + 0.114 * f32::from(blue);
                out[0] = value(grey.round() as u8, 0);
                continue;
            }
            out.copy_from_slice(&[value(red, 0), value(green, 1), value(blue, 2), value(u8::MAX, 0)][..channels]);
            if *flip {
                out.swap(0, 2);
            }
        }
        Tensor::from_shape(&[1, height, width, channels], &values)
    }
}
