//! Inputs to run a model on: read from `.npz` files, text or images, or generated.

mod generate;
#[cfg(feature = "images")]
mod images;
mod npz;
#[cfg(feature = "text")]
mod prose;
mod reading;
mod sample;
pub(crate) mod synthetic;
mod tokens;

pub use crate::interface::InputRole;
pub(crate) use generate::Generator;
pub use npz::{read_npz, run_npz, unused_by_run};
pub(crate) use reading::{Content, Reading, Scaling};
pub use sample::Sample;

use crate::interface::Interface;
use crate::output::{files_under, folder_of, is_companion, read_json};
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
    /// An `.npz`, `.npy`, image or text file, or a folder of arrays or of images. Without it, inputs are
    /// generated from what the graph shows.
    pub path: Option<PathBuf>,
    /// Sizes for the symbolic dimensions of generated inputs, by name.
    pub dims: Vec<(String, usize)>,
    /// What inputs are for, by name, where the graph does not show it.
    pub roles: Vec<(String, InputRole)>,
    /// The lowest and highest values of inputs, by name.
    pub ranges: Vec<(String, [f32; 2])>,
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
        Source { beside: self.beside.clone().or_else(|| Some(folder_of(model).to_owned())), ..self.clone() }
    }

    pub fn origin(&self) -> Origin {
        if self.path.is_some() { Origin::Real } else { Origin::Generated }
    }

    /// What the graph shows of its inputs, and what this source states.
    pub(crate) fn interface(&self, model: &TypedModel) -> TractResult<Interface> {
        let mut interface = Interface::with_roles(model, &self.roles)?;
        interface.pin(&self.dims)?;
        interface.set_ranges(&self.ranges)?;
        Ok(interface)
    }

    /// The JSON file of this name beside the model, or null.
    fn config(&self, name: &str) -> TractResult<serde_json::Value> {
        Ok(self.beside.as_ref().map(|folder| read_json(&folder.join(name))).transpose()?.flatten().unwrap_or_default())
    }

    #[cfg(feature = "text")]
    fn tokenizer_path(&self) -> Option<PathBuf> {
        self.tokenizer.clone().or_else(|| Some(self.beside.as_ref()?.join("tokenizer.json")))
    }

    /// The samples at `path`, read one at a time. `shuffled` puts them in a fixed random order, so that the first few
    /// are a fair part of the whole. `plausible` gives the scalings for images that come with no configuration.
    /// What is left out or inferred goes in `notes`.
    #[allow(unused_variables, reason = "only images need a scaling")]
    pub(crate) fn read<'a>(
        &self,
        path: &Path,
        interface: &'a Interface,
        shuffled: bool,
        plausible: &dyn Fn() -> TractResult<Vec<Scaling>>,
        notes: &mut Vec<String>,
    ) -> TractResult<Samples<'a>> {
        let all = files_under(path)?;
        let mut take = |extensions: &[&str]| {
            let mut files: Vec<PathBuf> = all.iter().filter(|file| has_extension(file, extensions)).cloned().collect();
            notes.extend(unused(&all, extensions, &|_| true).filter(|_| !files.is_empty()));
            if shuffled {
                shuffle(&mut files);
            }
            Some(files).filter(|files| !files.is_empty())
        };
        if let Some(arrays) = take(npz::EXTENSIONS) {
            return Ok(Box::new(arrays.into_iter().map(|file| npz::read(&file, interface))));
        }
        #[cfg(feature = "images")]
        if let Some(files) = take(images::EXTENSIONS) {
            return images::read(
                self,
                if path.is_dir() { path } else { folder_of(path) },
                files,
                interface,
                plausible,
                notes,
            );
        }
        #[cfg(feature = "text")]
        if path.is_file() && interface.vocabulary().is_some() {
            let tokenizer = self.tokenizer_path().context("text needs a tokenizer, and none was named")?;
            return prose::read(path, crate::text::Tokenizer::open(&tokenizer)?, interface, shuffled);
        }
        let found = all.iter().find(|file| !is_companion(file) && path.is_dir());
        bail!(
            "{} holds no samples for this model: give .npz or .npy files, PNG, JPEG, WebP or BMP images, or a text file{}",
            path.display(),
            found.map(|file| format!(", and not files such as {}", file.display())).unwrap_or_default()
        )
    }
}

/// A note that names the files which are not samples, if there are any: those without one of these extensions, and
/// those that are not `wanted`.
fn unused(files: &[PathBuf], extensions: &[&str], wanted: &dyn Fn(&Path) -> bool) -> Option<String> {
    const SHOWN: usize = 5;
    let others = files.iter().filter(|file| !(is_companion(file) || has_extension(file, extensions) && wanted(file)));
    let names: Vec<String> = others.map(|file| file.display().to_string()).collect();
    let more = if names.len() > SHOWN { format!(", and {} more", names.len() - SHOWN) } else { String::new() };
    (!names.is_empty())
        .then(|| format!("These files were not used as samples: {}{more}.", names[..names.len().min(SHOWN)].join(", ")))
}

/// The first sample of `source` for a loaded model, as for timing it.
pub fn first(model: &TypedModel, source: &Source) -> TractResult<Sample> {
    let first = |interface: &Interface| {
        let commonest = || Ok(Generator::new(interface, source).scalings().into_iter().flatten().take(1).collect());
        match &source.path {
            Some(path) => {
                source.read(path, interface, false, &commonest, &mut vec![])?.next().context("there are no samples")?
            }
            None => Generator::new(interface, source).usual(),
        }
    };
    let interface = source.interface(model)?;
    let alternatives =
        if source.path.as_ref().is_some_and(|path| holds_arrays(path)) { vec![] } else { interface.alternatives() };
    if alternatives.len() > 1 {
        let plan = TypedSimplePlan::new(model.clone())?;
        let runs = |sample: &Sample| plan.spawn().and_then(|mut state| sample.run(&mut state)).is_ok();
        if let Some(sample) = alternatives.iter().map_while(|interface| first(interface).ok()).find(runs) {
            return Ok(sample);
        }
    }
    first(&interface)
}

pub(crate) fn holds_arrays(path: &Path) -> bool {
    files_under(path).is_ok_and(|files| files.iter().any(|file| has_extension(file, npz::EXTENSIONS)))
}

fn shuffle<T>(items: &mut [T]) {
    fastrand::Rng::with_seed(1).shuffle(items);
}

pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|extension| found.eq_ignore_ascii_case(extension)))
}

/// The file at `path`, or the files in that folder by name, without those of its subfolders.
pub(crate) fn list(path: &Path) -> TractResult<Vec<PathBuf>> {
    Ok(files_under(path)?.into_iter().filter(|file| is_directly_in(file, path)).collect())
}

fn is_directly_in(file: &Path, path: &Path) -> bool {
    file == path || file.parent() == Some(path)
}
