//! Samples from image files, prepared as a Hugging Face `preprocessor_config.json` says.

use super::{Sample, Samples, Source};
use crate::interface::{Extent, Interface, Role};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use serde_json::Value;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub const EXTENSIONS: &[&str] = &["jpg", "jpeg", "png"];

const CONFIG: &str = "preprocessor_config.json";

pub struct Preprocessor(Value);

impl Preprocessor {
    /// From the first of `folder` and the model's own that has the file.
    pub fn find(source: &Source, folder: Option<&Path>) -> TractResult<Preprocessor> {
        let mut places = folder.map(|folder| folder.join(CONFIG)).into_iter().chain(source.companion(CONFIG));
        let path = places
            .find(|path| path.is_file())
            .with_context(|| format!("images need a {CONFIG} beside them or beside the model"))?;
        let parse = || -> TractResult<Value> {
            Ok(serde_json::from_str(std::fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?)
        };
        parse().map(Preprocessor).with_context(|| format!("cannot read {}", path.display()))
    }

    fn does(&self, step: &str) -> bool {
        self.0[format!("do_{step}")].as_bool().unwrap_or(true)
    }

    /// The scale and offset that take a channel from [0, 1] to the model's range.
    pub fn normalization(&self, channel: usize) -> (f32, f32) {
        let listed =
            |key: &str| self.0[key][channel].as_f64().or(self.0[key].as_f64()).filter(|_| self.does("normalize"));
        let range = if self.does("rescale") {
            self.0["rescale_factor"].as_f64().map_or(1.0, |factor| 255.0 * factor)
        } else {
            255.0
        };
        let (mean, deviation) = (listed("image_mean").unwrap_or(0.0), listed("image_std").unwrap_or(1.0));
        ((range / deviation) as f32, (-mean / deviation) as f32)
    }

    fn side(&self, key: &str) -> Option<f64> {
        [&self.0[key], &self.0[key]["height"], &self.0[key]["shortest_edge"]].into_iter().find_map(Value::as_f64)
    }

    /// A size given as a height and a width is stretched to. Any other is cropped to, about the centre.
    fn fit(&self, image: &DynamicImage, width: u32, height: u32) -> DynamicImage {
        let crop = self
            .side("crop_size")
            .zip(self.side("size"))
            .filter(|_| self.does("center_crop"))
            .map(|(crop, size)| crop / size);
        let kept = crop.or(self.0["crop_pct"].as_f64()).unwrap_or(1.0).clamp(0.1, 1.0);
        let [wide, high] = [width, height].map(|side| (f64::from(side) / kept) as u32);
        let filter = if self.0["resample"] == 3 { FilterType::CatmullRom } else { FilterType::Triangle };
        let resized = if self.0["size"]["height"].is_null() {
            image.resize_to_fill(wide, high, filter)
        } else {
            image.resize_exact(wide, high, filter)
        };
        resized.crop_imm((wide - width) / 2, (high - height) / 2, width, height)
    }

    fn tensor(&self, path: &Path, shape: &[usize], channel_axis: usize) -> TractResult<Tensor> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        let (channels, sides) = (shape[channel_axis], if channel_axis == 1 { &shape[2..] } else { &shape[1..3] });
        let image = self.fit(&image, sides[1] as u32, sides[0] as u32);
        let mut values = match channels {
            1 => image.to_luma32f().into_raw(),
            3 => image.to_rgb32f().into_raw(),
            _ => bail!("the model takes images with {channels} channels"),
        };
        for channel in 0..channels {
            let (scale, offset) = self.normalization(channel);
            values.iter_mut().skip(channel).step_by(channels).for_each(|value| *value = *value * scale + offset);
        }
        Tensor::from_shape(&[1, sides[0], sides[1], channels], &values)?
            .move_axis(3, channel_axis)?
            .broadcast_to_shape(shape)
    }
}

pub fn read<'a>(source: &Source, files: Vec<PathBuf>, interface: &'a Interface) -> TractResult<Samples<'a>> {
    ensure!(
        interface.inputs.iter().any(|input| matches!(input.role, Role::Image(_))),
        "the model does not take images"
    );
    let preprocessor = Preprocessor::find(source, files[0].parent())?;
    let side = preprocessor.side("crop_size").or(preprocessor.side("size")).map_or(224, |side| side as usize);
    let extent = Extent { batch: 1, length: interface.length_near(side), past: 0 };
    Ok(Box::new(files.into_iter().map(move |file| {
        let inputs = interface.feed(extent, &mut |input, shape| match input.role {
            Role::Image(channel_axis) => preprocessor.tensor(&file, shape, channel_axis),
            _ => bail!("input {:?} cannot be made from an image", input.name),
        });
        let name = file.display().to_string();
        Ok(Sample { inputs: inputs.with_context(|| format!("cannot use {name}"))?, name })
    })))
}
