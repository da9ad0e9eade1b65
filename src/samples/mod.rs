//! Inputs to run a model on: read from `.npz` files, text or images, or generated.

mod generate;
#[cfg(feature = "images")]
mod images;
mod npz;
mod pictures;
#[cfg(feature = "text")]
mod prose;
mod sample;

pub(crate) use generate::{Generator, Kind};
pub use npz::{read_npz, run_npz};
pub use sample::Sample;

use crate::interface::Interface;
use serde::Serialize;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

/// Whether a figure was measured on the user's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Real,
    Generated,
}

/// Where to get a model's inputs.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// An `.npz` file, a text file, or a folder of `.npz` files or of images. Without it, inputs are
    /// generated from what the graph shows.
    pub path: Option<PathBuf>,
    /// Sizes for the symbolic dimensions of generated inputs, by name.
    pub dims: Vec<(String, usize)>,
    /// By default, `tokenizer.json` in `beside`.
    pub tokenizer: Option<PathBuf>,
    /// The folder in which to look for `tokenizer.json` and `preprocessor_config.json`. Commands
    /// that are given a model's path use its folder.
    pub beside: Option<PathBuf>,
}

pub(crate) type Samples<'a> = Box<dyn Iterator<Item = TractResult<Sample>> + 'a>;

impl Source {
    /// The same source, looking beside the file at `model` unless it has a folder already.
    pub fn beside(&self, model: &Path) -> Source {
        Source {
            beside: self.beside.clone().or_else(|| Some(crate::output::folder_of(model).to_owned())),
            ..self.clone()
        }
    }

    pub fn origin(&self) -> Origin {
        if self.path.is_some() { Origin::Real } else { Origin::Generated }
    }

    #[cfg(any(feature = "text", feature = "images"))]
    fn companion(&self, name: &str) -> Option<PathBuf> {
        Some(self.beside.as_ref()?.join(name))
    }

    #[cfg(feature = "text")]
    fn tokenizer(&self) -> TractResult<crate::text::Tokenizer> {
        let path = self.tokenizer.clone().or_else(|| self.companion("tokenizer.json"));
        crate::text::Tokenizer::open(&path.context("text needs a tokenizer, and none was named")?)
    }

    /// The samples at `path`, read one at a time. `shuffled` puts them in a fixed random order, so
    /// that the first few are a fair part of the whole.
    pub(crate) fn read<'a>(&self, path: &Path, interface: &'a Interface, shuffled: bool) -> TractResult<Samples<'a>> {
        let mut files = list(path)?;
        if shuffled {
            shuffle(&mut files);
        }
        let arrays: Vec<PathBuf> = files.iter().filter(|file| has_extension(file, &["npz"])).cloned().collect();
        if !arrays.is_empty() {
            return Ok(Box::new(arrays.into_iter().map(|file| npz::read(&file, interface))));
        }
        #[cfg(feature = "images")]
        if files.iter().any(|file| has_extension(file, images::EXTENSIONS)) {
            files.retain(|file| has_extension(file, images::EXTENSIONS));
            return images::read(self, files, interface);
        }
        #[cfg(feature = "text")]
        if path.is_file() && interface.vocabulary().is_some() {
            return prose::read(path, self.tokenizer()?, interface, shuffled);
        }
        bail!("{} holds no samples for this model: give .npz files, PNG or JPEG images, or a text file", path.display())
    }
}

/// The first sample of `source` for a loaded model, as for timing it.
pub fn first(model: &TypedModel, source: &Source) -> TractResult<Sample> {
    let interface = Interface::new(model, &source.dims)?;
    match &source.path {
        Some(path) => source.read(path, &interface, false)?.next().context("there are no samples")?,
        None => Generator::new(&interface, source).usual(),
    }
}

fn shuffle<T>(items: &mut [T]) {
    fastrand::Rng::with_seed(1).shuffle(items);
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|extension| found.eq_ignore_ascii_case(extension)))
}

/// The file at `path`, or the files in that folder by name. Hidden ones, such as the `._` files that
/// macOS leaves in archives, are not samples.
pub(crate) fn list(path: &Path) -> TractResult<Vec<PathBuf>> {
    let unreadable = || format!("cannot read {}", path.display());
    if !path.metadata().with_context(unreadable)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in path.read_dir().with_context(unreadable)? {
        let entry = entry.with_context(unreadable)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
