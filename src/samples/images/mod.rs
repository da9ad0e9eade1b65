//! Samples from image files, prepared as a Hugging Face `preprocessor_config.json` says.

mod config;
mod pixels;

pub use config::Preprocessor;

use super::{Sample, Samples, Source, has_extension};
use crate::interface::{Extent, Interface, Role};
use crate::output::{files_under, is_companion};
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub const EXTENSIONS: &[&str] = &["bmp", "jpeg", "jpg", "png", "webp"];

/// The files of a folder and its subfolders.
pub struct Listing {
    pub images: Vec<PathBuf>,
    /// Those that are neither images nor a model's configuration. The user should be told of them.
    pub others: Vec<PathBuf>,
}

pub fn list(path: &Path) -> TractResult<Listing> {
    let files = files_under(path)?.into_iter().filter(|file| !is_companion(file));
    let (images, others) = files.partition(|file| has_extension(file, EXTENSIONS));
    Ok(Listing { images, others })
}

impl Preprocessor {
    /// From the first of `folder` and the model's own that has the file.
    pub fn find(source: &Source, folder: Option<&Path>) -> TractResult<Preprocessor> {
        let mut folders = folder.into_iter().chain(source.beside.as_deref());
        let found = folders.find_map(|folder| Preprocessor::in_folder(folder).transpose());
        found.context("images need a preprocessor_config.json beside them or beside the model")?
    }

    /// The scale and offset that take a channel from [0, 1] to the model's range.
    pub fn normalization(&self, channel: usize) -> (f32, f32) {
        (self.normalization.scale[channel % 3], self.normalization.offset[channel % 3])
    }
}

pub fn read<'a>(source: &Source, files: Vec<PathBuf>, interface: &'a Interface) -> TractResult<Samples<'a>> {
    ensure!(
        interface.inputs.iter().any(|input| matches!(input.role, Role::Image(_))),
        "the model does not take images"
    );
    let preprocessor = Preprocessor::find(source, files[0].parent())?;
    let side = preprocessor.size.map_or(224, |[height, _]| height);
    let extent = Extent { batch: 1, length: interface.length_near(side), past: 0 };
    Ok(Box::new(files.into_iter().map(move |file| {
        let inputs = interface.feed(extent, &mut |input, shape| {
            let Role::Image(axis) = input.role else { bail!("input {:?} cannot be made from an image", input.name) };
            let size = if axis == 1 { [shape[2], shape[3]] } else { [shape[1], shape[2]] };
            let normalization = match input.fact.datum_type.is_float() {
                true => preprocessor.normalization,
                false => preprocessor.normalization.for_bytes(),
            };
            let tensor = preprocessor.decode(&file, size)?.tensor(&normalization, shape[axis])?;
            tensor.move_axis(3, axis)?.broadcast_to_shape(shape)
        });
        let name = file.display().to_string();
        Ok(Sample { inputs: inputs.with_context(|| format!("cannot use {name}"))?, name })
    })))
}
