//! Reading a Hugging Face `preprocessor_config.json` as the image processors of `transformers` do.

use super::pixels::{Geometry, Normalization, Pixels, Placement, Resize};
use crate::output::read_json;
use image::imageops::FilterType;
use serde_json::Value;
use std::path::Path;
use tract_core::internal::*;

/// How a model wants its images. The default covers the input with the image's centre, and keeps pixels in 0-255.
#[derive(Clone, Debug, Default)]
pub struct Preprocessor {
    pub normalization: Normalization,
    /// The height and width of the result, if the file gives any.
    pub size: Option<[usize; 2]>,
    geometry: Geometry,
}

/// A file with none of these is not about images.
const IMAGE_KEYS: &[&str] = &["size", "crop_size", "image_mean", "image_std", "rescale_factor", "do_rescale"];

/// The `do_` switches that are honoured, and those that change no pixel of an RGB image.
const STEPS: &[&str] = &[
    "resize",
    "center_crop",
    "pad",
    "rescale",
    "normalize",
    "flip_channel_order",
    "flip_channels",
    "convert_rgb",
    "convert_annotations",
    "reduce_labels",
];

/// The processors for which a lone number as `size` is the shortest edge. For the others it is both sides.
const KEEP_ASPECT: &[&str] = &[
    "bit",
    "chineseclip",
    "clip",
    "conditionaldetr",
    "convnext",
    "deformabledetr",
    "detr",
    "levit",
    "mask2former",
    "maskformer",
    "mobilenetv1",
    "mobilenetv2",
    "mobilevit",
    "poolformer",
    "videomae",
    "vilt",
    "vithybrid",
    "yolos",
];

impl Preprocessor {
    /// `None` if the folder has no configuration.
    pub fn in_folder(folder: &Path) -> TractResult<Option<Preprocessor>> {
        for (name, only_nested) in [("preprocessor_config.json", false), ("processor_config.json", true)] {
            let path = folder.join(name);
            let Some(file) = read_json(&path)? else { continue };
            let nested = Some(&file["image_processor"]).filter(|nested| nested.is_object());
            if let Some(keys) = nested.or((!only_nested).then_some(&file)) {
                let parsed = Config::new(keys).preprocessor();
                return parsed.map(Some).with_context(|| format!("{} is not understood", path.display()));
            }
        }
        Ok(None)
    }

    /// The image at `path`, brought to this height and width. If that is not [`Preprocessor::size`],
    /// every length of the configuration is scaled to match.
    pub fn decode(&self, path: &Path, size: [usize; 2]) -> TractResult<Pixels> {
        let scale = [0, 1].map(|axis| size[axis] as f64 / self.size.map_or(1, |own| own[axis]) as f64);
        Pixels::decode(path, &self.geometry, scale, size).with_context(|| format!("cannot read {}", path.display()))
    }
}

struct Config<'a> {
    keys: &'a Value,
    /// The processor's class in lower case, without `ImageProcessor`. Some keys mean what their class says.
    class: String,
}

impl Config<'_> {
    fn new(keys: &Value) -> Config<'_> {
        let class = keys["image_processor_type"].as_str().or(keys["feature_extractor_type"].as_str()).unwrap_or("");
        let stem = class.split_once("ImageProcessor").or(class.split_once("FeatureExtractor"));
        Config { keys, class: stem.map_or(class, |(stem, _)| stem).to_ascii_lowercase() }
    }

    /// `None` if the key is absent or null, and an error if `read` cannot make sense of it.
    fn get<T>(&self, key: &str, read: impl Fn(&Value) -> Option<T>) -> TractResult<Option<T>> {
        let value = Some(&self.keys[key]).filter(|value| !value.is_null());
        value.map(|value| read(value).with_context(|| format!("its {key:?} is {value}"))).transpose()
    }

    fn flag(&self, key: &str, default: bool) -> TractResult<bool> {
        Ok(self.get(key, Value::as_bool)?.unwrap_or(default))
    }

    fn preprocessor(&self) -> TractResult<Preprocessor> {
        ensure!(
            IMAGE_KEYS.iter().any(|key| !self.keys[key].is_null()),
            "it has none of the keys {}",
            IMAGE_KEYS.join(", ")
        );
        for (key, value) in self.keys.as_object().into_iter().flatten() {
            let unknown = key.strip_prefix("do_").is_some_and(|step| !STEPS.contains(&step));
            ensure!(!unknown || *value != true, "its {key:?} is not supported; give the samples as .npz files");
        }
        let (geometry, size) = self.geometry()?;
        Ok(Preprocessor { normalization: self.normalization()?, size, geometry })
    }

    fn normalization(&self) -> TractResult<Normalization> {
        let factor = self.get("rescale_factor", |value| value.as_f64().filter(|&factor| factor > 0.0))?;
        let (range, start) = match self.flag("do_rescale", true)? {
            true => (factor.map_or(1.0, |factor| 255.0 * factor), -f64::from(self.flag("rescale_offset", false)?)),
            false => (255.0, 0.0),
        };
        let mean = self.get("image_mean", channels)?;
        let deviation = self.get("image_std", |value| channels(value).filter(|all| !all.contains(&0.0)))?;
        let (mut scale, mut offset) = ([range; 3], [start; 3]);
        let mut standardize = |mean: Option<[f64; 3]>| -> TractResult<()> {
            let (mean, deviation) = mean.zip(deviation).context("it normalizes, but lacks image_mean or image_std")?;
            for channel in 0..3 {
                scale[channel] /= deviation[channel];
                offset[channel] = (offset[channel] - mean[channel]) / deviation[channel];
            }
            Ok(())
        };
        if self.flag("do_normalize", mean.or(deviation).is_some())? {
            standardize(mean)?;
        }
        // EfficientNet's classifiers divide by the deviation a second time.
        if self.flag("include_top", self.class == "efficientnet")? {
            standardize(Some([0.0; 3]))?;
        }
        let flip = self.flag("do_flip_channel_order", self.flag("do_flip_channels", self.class == "mobilevit")?)?;
        Ok(Normalization { scale: scale.map(|x| x as f32), offset: offset.map(|x| x as f32), flip })
    }

    fn resize(&self) -> TractResult<Option<Resize>> {
        let longest = self.get("max_size", length)?;
        self.get("size", |size| {
            let edge = |key: &str| length(&size[key]);
            if let Some(side) = length(size).filter(|_| KEEP_ASPECT.contains(&&*self.class)) {
                Some(Resize::ShortestEdge(side, longest))
            } else if let Some(side) = edge("shortest_edge") {
                Some(Resize::ShortestEdge(side, edge("longest_edge")))
            } else if let Some(side) = edge("longest_edge") {
                Some(Resize::Within([side; 2]))
            } else if let (Some(height), Some(width)) = (edge("max_height"), edge("max_width")) {
                Some(Resize::Within([height, width]))
            } else {
                sides(size).map(Resize::Stretch)
            }
        })
    }

    fn geometry(&self) -> TractResult<(Geometry, Option<[usize; 2]>)> {
        let (mut resize, resizes) = (self.resize()?, self.flag("do_resize", true)?);
        let crops = self.flag("do_center_crop", true)?;
        let mut crop = self.get("crop_size", sides)?.filter(|_| crops);
        let kept = self.get("crop_pct", |value| value.as_f64().filter(|kept| (0.1..=1.0).contains(kept)))?;
        resize = match (resize.filter(|_| resizes), &*self.class, kept) {
            (Some(Resize::ShortestEdge(side @ 384.0.., _)), "convnext", _) => Some(Resize::Stretch([side; 2])),
            (Some(Resize::ShortestEdge(side, _)), "convnext" | "levit", _)
            | (Some(Resize::ShortestEdge(side, _)), _, Some(_)) => {
                crop = crop.or(Some([side; 2]));
                Some(Resize::ShortestEdge((side / kept.unwrap_or(0.875)).floor(), None))
            }
            (Some(Resize::Stretch(size)), _, Some(kept)) => {
                crop = crop.or(Some(size));
                Some(Resize::Stretch(size.map(|side| (side / kept).floor())))
            }
            // With `keep_aspect_ratio`, depth models take whatever size is nearest, so no image is ever stretched.
            (Some(Resize::Stretch([height, width])), ..) if self.flag("keep_aspect_ratio", false)? => {
                Some(Resize::ShortestEdge(height.min(width), None))
            }
            (resize, ..) => resize,
        };
        let pads = self.flag("do_pad", true)?;
        let pad = self.get("pad_size", sides)?.filter(|_| pads);
        let (placement, size) = match (pad, crop, resize) {
            (Some(size), ..) | (None, None, Some(Resize::Within(size))) => (Placement::TopLeft, Some(size)),
            (_, Some(size), _) | (.., Some(Resize::Stretch(size))) => (Placement::Centre, Some(size)),
            (.., Some(Resize::ShortestEdge(side, _))) => {
                // A model that takes any size gets the centre, which a limit on the longest edge would leave short.
                resize = Some(Resize::ShortestEdge(side, None));
                (Placement::Centre, Some([side; 2]))
            }
            _ => (Placement::Centre, None),
        };
        let resize = match (resize, size) {
            // OWLv2 pads to a square before it resizes.
            (Some(Resize::Stretch(size)), _) if self.class == "owlv2" && pads => Resize::Within(size),
            (Some(resize), _) => resize,
            (None, Some(_)) => Resize::None,
            (None, None) => Geometry::default().resize,
        };
        let placement = if self.class == "owlv2" { Placement::TopLeft } else { placement };
        let filter = self.get("resample", |code| match code.as_u64()? {
            0 => Some(FilterType::Nearest),
            1 => Some(FilterType::Lanczos3),
            3 => Some(FilterType::CatmullRom),
            2 | 4 | 5 => Some(FilterType::Triangle),
            _ => None,
        })?;
        let geometry = Geometry { resize, placement, filter: filter.unwrap_or(FilterType::Triangle) };
        Ok((geometry, size.map(|size| size.map(|side| side as usize))))
    }
}

fn length(value: &Value) -> Option<f64> {
    value.as_f64().filter(|length| (1.0..=16384.0).contains(length))
}

/// A height and a width: by name, as a pair, or as one number.
fn sides(value: &Value) -> Option<[f64; 2]> {
    let both = |height: &Value, width: &Value| Some([length(height)?, length(width)?]);
    let pair = || value.as_array().filter(|pair| pair.len() == 2).and_then(|pair| both(&pair[0], &pair[1]));
    both(&value["height"], &value["width"]).or_else(pair).or_else(|| both(value, value))
}

/// A number for each of red, green and blue, or one for all.
fn channels(value: &Value) -> Option<[f64; 3]> {
    match value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        [all] => Some([all.as_f64()?; 3]),
        [red, green, blue] => Some([red.as_f64()?, green.as_f64()?, blue.as_f64()?]),
        _ => None,
    }
}
