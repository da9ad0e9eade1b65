//! From names of generators, files and tensors to problems.

use super::{Distribution, Matrix, Problem, importance};
use crate::calibrate::{CalibrationGraph, MemoryBudget, capture, read_samples, settle};
use crate::checkpoint::Checkpoint;
use crate::graph::guard;
use crate::mapped::Mapped;
use crate::ops::floats;
use crate::runtime::Settings;
use crate::samples::{Source, has_extension, list};
use crate::stored::Stored;
use std::path::{Path, PathBuf};
use tract_core::internal::*;
use wildmatch::WildMatch;

/// Takes a weight's name, its values, and its activations if they were captured.
type Found<'a> = dyn FnMut(&str, Matrix, Option<Matrix>) -> TractResult<()> + 'a;

const ARRAYS: [&str; 2] = ["f32bin", "npy"];

/// The most values that a generator makes.
const MAX_GENERATED: usize = 1 << 30;

/// Where weights, their inputs and their importance come from.
#[derive(Clone, Debug)]
pub struct Sources {
    /// The name of a [`Distribution`], an `.f32bin` or `.npy` file, a folder of them, or a model.
    pub weights: PathBuf,
    /// Of a model: the weights whose name, or one of whose nodes' names, matches a pattern with `*` and `?`.
    pub tensors: Vec<String>,
    /// Of generated weights.
    pub shape: [usize; 2],
    /// The name of a [`Distribution`], a file, or a folder with a file of the same stem for each weight.
    pub inputs: PathBuf,
    /// With a path, the inputs are captured from the model as it runs on these.
    pub samples: Source,
    /// The rows of inputs that are generated or captured.
    pub input_rows: usize,
    pub importance: Option<PathBuf>,
    /// In an imatrix. By default, the weight's name.
    pub importance_entry: Option<String>,
    pub seed: u64,
}

impl Default for Sources {
    fn default() -> Sources {
        Sources {
            weights: "gaussian".into(),
            tensors: vec![],
            shape: [1024, 1024],
            inputs: "gaussian".into(),
            samples: Source::default(),
            input_rows: 2048,
            importance: None,
            importance_entry: None,
            seed: 0,
        }
    }
}

impl Sources {
    /// Reads one problem at a time, and hands it to `visit`.
    pub fn each(
        &self,
        settings: &Settings,
        visit: &mut (dyn FnMut(Problem) -> TractResult<()> + Send),
    ) -> TractResult<()> {
        let mut found = |name: &str, weights: Matrix, captured: Option<Matrix>| {
            let inputs = captured.map_or_else(|| self.inputs_for(name, weights.cols), Ok)?;
            let entry = self.importance_entry.as_deref().unwrap_or(name);
            let importance =
                self.importance.as_ref().map(|path| importance::read(path, entry, weights.cols)).transpose()?;
            visit(Problem::new(name, weights, inputs, importance)?)
        };
        guard(|| settings.pool()?.install(|| self.each_weight(settings, &mut found)))
    }

    fn each_weight(&self, settings: &Settings, found: &mut Found<'_>) -> TractResult<()> {
        let (path, checkpoint) = (&self.weights, Checkpoint::locate(&self.weights));
        let arrays = checkpoint.is_none() && (path.is_dir() || has_extension(path, &ARRAYS));
        let graph = !arrays && checkpoint.is_none() && distribution(path).is_none();
        ensure!(graph || self.samples.path.is_none(), "{} has no graph to run on samples", path.display());
        ensure!(
            graph || checkpoint.is_some() || self.tensors.is_empty(),
            "{} is no model, and has no named tensors",
            path.display()
        );
        if let Some(generator) = distribution(path) {
            return found(&path.to_string_lossy(), self.generate(generator, self.shape, 0)?, None);
        }
        if arrays {
            let files: Vec<PathBuf> = list(path)?.into_iter().filter(|file| has_extension(file, &ARRAYS)).collect();
            ensure!(!files.is_empty(), "{} holds no .f32bin or .npy file", path.display());
            return files.iter().try_for_each(|file| {
                found(&file.file_stem().unwrap_or_default().to_string_lossy(), read_array(file)?, None)
            });
        }
        if let Some((path, _)) = checkpoint {
            let checkpoint = Checkpoint::open(&path)?;
            let matrices: Vec<_> = checkpoint
                .tensors
                .iter()
                .filter_map(|tensor| Some((&tensor.name, tensor.matrix().filter(|_| tensor.shape.len() > 1)?)))
                .collect();
            let chosen = self.choose(&matrices, |(name, _)| vec![name])?;
            return chosen.into_iter().try_for_each(|(name, matrix)| found(name, matrix.into(), None));
        }
        let stored = Stored::open(path)?;
        let sites = stored.sites()?;
        let matrices: Vec<_> =
            sites.iter().enumerate().filter_map(|(index, site)| Some((index, site, site.as_float()?))).collect();
        let chosen = self.choose(&matrices, |(_, site, _)| site.users.iter().chain([&site.name]).collect())?;
        let source = self.samples.beside(path);
        let open = || {
            let mut graph = CalibrationGraph::new(stored.import()?, settings, MemoryBudget::AMPLE)?;
            graph.state(&source)?;
            settle(
                &mut graph,
                &|inputs| inputs.map_or_else(|| stored.import(), |inputs| stored.import_for(inputs)),
                &source,
                None,
            )?;
            TractResult::Ok(graph)
        };
        let graph = source.path.is_some().then(open).transpose()?;
        for &(index, site, matrix) in chosen {
            let captured = graph.as_ref().zip(source.path.as_ref()).map(|(graph, samples)| {
                let values =
                    capture(graph, read_samples(graph, &source, samples, true, &mut vec![])?, index, self.input_rows);
                values
                    .map(|values| Matrix { values, cols: matrix.cols() })
                    .with_context(|| format!("weight {:?}", site.name))
            });
            // Exporters number their weights, and name their nodes.
            let by_node =
                site.users.iter().find(|user| self.tensors.iter().any(|pattern| WildMatch::new(pattern).matches(user)));
            found(by_node.unwrap_or(&site.name), matrix.into(), captured.transpose()?)?;
        }
        Ok(())
    }

    fn choose<'a, T>(&self, all: &'a [T], names: impl Fn(&'a T) -> Vec<&'a String>) -> TractResult<Vec<&'a T>> {
        let shown = self.weights.display();
        ensure!(!self.tensors.is_empty(), "say which weights of {shown} to try with --tensor; `inspect` lists them");
        let matches = |pattern: &str, item: &'a T| names(item).iter().any(|name| WildMatch::new(pattern).matches(name));
        if let Some(pattern) = self.tensors.iter().find(|pattern| !all.iter().any(|item| matches(pattern, item))) {
            bail!("{pattern:?} matches no float matrix of {shown}; `inspect` lists them");
        }
        Ok(all.iter().filter(|item| self.tensors.iter().any(|pattern| matches(pattern, item))).collect())
    }

    fn generate(&self, generator: Distribution, [rows, cols]: [usize; 2], stream: u64) -> TractResult<Matrix> {
        ensure!(
            (1..=MAX_GENERATED).contains(&rows.saturating_mul(cols)),
            "a generated matrix has from 1 to {MAX_GENERATED} values, not {rows}x{cols}"
        );
        Ok(generator.matrix(rows, cols, self.seed.wrapping_mul(2) + stream))
    }

    fn inputs_for(&self, name: &str, cols: usize) -> TractResult<Matrix> {
        if let Some(generator) = distribution(&self.inputs) {
            return self.generate(generator, [self.input_rows, cols], 1);
        }
        let own = |file: &PathBuf| {
            !self.inputs.is_dir() || (has_extension(file, &ARRAYS) && file.file_stem().is_some_and(|stem| stem == name))
        };
        let file = list(&self.inputs)?
            .into_iter()
            .find(own)
            .with_context(|| format!("{} has no inputs for {name}", self.inputs.display()))?;
        let inputs = read_array(&file)?;
        ensure!(inputs.cols == cols, "{} has {} columns, and {name} has {cols}", file.display(), inputs.cols);
        Ok(inputs)
    }
}

fn distribution(name: &Path) -> Option<Distribution> {
    name.to_str()?.parse().ok()
}

/// An `.npy` array, whose last axis is the columns, or an `.f32bin` matrix.
fn read_array(path: &Path) -> TractResult<Matrix> {
    let (bytes, shown) = (Mapped::open(path)?.bytes(), path.display());
    if has_extension(path, &["npy"]) {
        let tensor = tract_data::npy::read_npy(&bytes[..], bytes.len() as u64)
            .with_context(|| format!("{shown} is not a usable .npy file"))?;
        return Ok(Matrix {
            cols: tensor.shape().last().copied().unwrap_or(1),
            values: floats(&*tensor.cast_to::<f32>()?)?.into(),
        });
    }
    let &[rows, cols, ..] = bytes.as_chunks().0 else { bail!("{shown} is too short to be an .f32bin file") };
    let (rows, cols) = (i64::from_le_bytes(rows), i64::from_le_bytes(cols));
    let fits = rows > 0
        && cols > 0
        && rows.checked_mul(cols).and_then(|len| len.checked_mul(4)) == Some(bytes.len() as i64 - 16);
    ensure!(fits, "the header of {shown} says {rows}x{cols}, which disagrees with its {} bytes", bytes.len());
    Ok(Matrix {
        values: bytes[16..].as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        cols: cols as usize,
    })
}
