//! Samples from image files, prepared as a Hugging Face `preprocessor_config.json` says.

mod config;
mod pixels;

use super::reading::Scaling;
use super::{Sample, Samples, Source};
use crate::interface::{Extent, Interface, Role};
use config::Preprocessor;
use pixels::Normalization;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub const EXTENSIONS: &[&str] = &["bmp", "jpeg", "jpg", "png", "webp"];

/// From the first of `folder` and the model's own that has a configuration.
fn find(source: &Source, folder: Option<&Path>) -> TractResult<Option<Preprocessor>> {
    let mut folders = folder.into_iter().chain(source.beside.as_deref());
    folders.find_map(|folder| Preprocessor::in_folder(folder).transpose()).transpose()
}

/// The scaling that the configuration beside the model gives to pixels, in the order of the model's channels.
pub fn configured_scaling(source: &Source) -> TractResult<Option<Scaling>> {
    rule_if_some!(preprocessor = find(source, None)?);
    let Normalization { mut scale, mut offset, flip } = preprocessor.normalization;
    if flip {
        scale.reverse();
        offset.reverse();
    }
    Ok(Some(Scaling { name: "with pixels as the preprocessor scales them".into(), scale, offset }))
}

/// `folder` is the one that the user named. With no configuration and no stated range, the images take turns at the
/// scalings that `plausible` gives, and `notes` says so.
pub fn read<'a>(
    source: &Source,
    folder: &Path,
    files: Vec<PathBuf>,
    interface: &'a Interface,
    plausible: &dyn Fn() -> TractResult<Vec<Scaling>>,
    notes: &mut Vec<String>,
) -> TractResult<Samples<'a>> {
    let input = interface.inputs.iter().find(|input| matches!(input.role, Role::Image(_)));
    let (input, found) = (input.context("the model does not take images")?, find(source, Some(folder))?);
    let (configured, preprocessor) = (found.is_some(), found.unwrap_or_default());
    let like = |scaling: &Scaling| Normalization {
        scale: scaling.scale,
        offset: scaling.offset,
        ..preprocessor.normalization
    };
    let normalizations = match input.range {
        Some(_) => Scaling::of(input).iter().map(like).collect(),
        None if !input.fact.datum_type.is_float() => vec![preprocessor.normalization.for_bytes()],
        None if configured => vec![preprocessor.normalization],
        None => {
            let scalings = plausible()?;
            notes.push(format!(
                "There is no preprocessor_config.json, so going by the model, the images were given {}. State the input's range to settle it.",
                scalings.iter().map(|scaling| &*scaling.name).collect::<Vec<_>>().join(", and ")
            ));
            scalings.iter().map(like).collect::<Vec<_>>()
        }
    };
    let length = preprocessor.size.map(|[height, _]| interface.length_near(height));
    let extent = length.map_or_else(|| interface.usual_extent(), |length| Extent { batch: 1, length, past: 0 });
    Ok(Box::new(files.into_iter().zip(normalizations.into_iter().cycle()).map(move |(file, normalization)| {
        let inputs = interface.feed(extent, &mut |input, shape| {
            let Role::Image(axis) = input.role else { bail!("input {:?} cannot be made from an image", input.name) };
            let (last, sides) = (shape.len() - 1, &shape[shape.len() - 3..]);
            let size = if axis == last { [sides[0], sides[1]] } else { [sides[1], sides[2]] };
            let mut tensor = preprocessor.decode(&file, size)?.tensor(&normalization, shape[axis])?;
            if last == 2 {
                tensor.remove_axis(0)?;
            }
            tensor.move_axis(last, axis)?.broadcast_to_shape(shape)
        });
        let name = file.display().to_string();
        Ok(Sample { inputs: inputs.with_context(|| format!("cannot use {name}"))?, name })
    })))
}
