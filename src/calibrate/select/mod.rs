//! Choosing the samples to fit on and those to check on, within a budget of work and memory.

mod basket;
mod generated;
mod real;

pub(super) use basket::probes;

use super::check::Check;
use super::graph::{CalibrationGraph, Import};
use crate::progress::Progress;
use crate::samples::{Generator, Sample, Samples, Source, holds_arrays};
use generated::{Maker, Quick};
use real::select_real;
use std::path::Path;
use tract_core::internal::*;

/// How like real inputs some samples are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    /// Real inputs, or a language model's own text.
    Close,
    /// Written text, real tokens in no order, or plain numbers.
    Partial,
    /// Made-up images and sounds.
    Distant,
}

pub struct Selection {
    pub likeness: Likeness,
    /// The part of the full budgets for work and for memory that this model and these samples get.
    pub effort: f64,
    pub space: f64,
    pub fit: Vec<Sample>,
    /// Held out from `fit`, unless there was only one sample. After real samples there may be generated ones, which a
    /// result must also win on where the real ones are too few to tell. It is empty if no input brings the model to life.
    pub checks: Vec<Check>,
    pub notes: Vec<String>,
}

/// The samples at `path`. Images that come with no configuration get the scalings that the model responds to.
pub fn read_samples<'a>(
    graph: &'a CalibrationGraph,
    source: &Source,
    path: &Path,
    shuffled: bool,
    notes: &mut Vec<String>,
) -> TractResult<Samples<'a>> {
    let plausible = || {
        let generator = Generator::new(&graph.interface, source);
        let readings = graph
            .settings
            .pool()?
            .install(|| Maker { graph, generator: &generator, quick: &Vec::new }.readings(false))?;
        let mut scalings = Vec::new();
        for scaling in readings.into_iter().filter_map(|reading| reading.0.scaling) {
            scalings.extend((!scalings.contains(&scaling)).then_some(scaling));
        }
        ensure!(
            !scalings.is_empty(),
            "images need a preprocessor_config.json or a stated range, as the model shows none"
        );
        Ok(scalings)
    };
    source.read(path, if holds_arrays(path) { &graph.declared } else { &graph.interface }, shuffled, &plausible, notes)
}

/// Makes the graph ready for the source's samples, or for those `given` in memory, and for generated ones.
pub fn settle(
    graph: &mut CalibrationGraph,
    import: Import,
    source: &Source,
    given: Option<&Sample>,
) -> TractResult<()> {
    graph.settle(import, source);
    // Images and text are brought to the graph's sizes. Arrays have their own.
    let arrays = source.path.as_ref().filter(|path| holds_arrays(path));
    let arrays = arrays
        .map(|path| read_samples(graph, source, path, true, &mut vec![])?.next().transpose())
        .transpose()?
        .flatten();
    given.or(arrays.as_ref()).map_or(Ok(()), |sample| graph.settle_on(sample, import, source))
}

/// Generated samples to check on, without any to fit on.
pub fn select_checks(graph: &CalibrationGraph, source: &Source) -> TractResult<Selection> {
    Maker { graph, generator: &Generator::new(&graph.interface, source), quick: &Vec::new }.generate(None)
}

/// `given` are samples in memory, which take the place of the source's. Real samples that are wrong for the model are
/// named, and generated ones take their place.
pub fn select_samples(
    graph: &CalibrationGraph,
    source: &Source,
    given: Option<&[Sample]>,
    quick: Quick,
    progress: &dyn Progress,
) -> TractResult<Selection> {
    let (generator, mut notes) = (Generator::new(&graph.interface, source), vec![]);
    let maker = Maker { graph, generator: &generator, quick };
    let real: Option<Samples> = match (given, &source.path) {
        (Some(samples), _) => Some(Box::new(samples.iter().cloned().map(Ok))),
        (None, Some(path)) => Some(read_samples(graph, source, path, true, &mut notes)?),
        (None, None) => None,
    };
    let selected = real.map(|real| select_real(&maker, real, &mut notes, progress)).transpose()?.flatten();
    let mut selection = match selected {
        Some(selection) => selection,
        None => {
            progress.stage("generating inputs", 100);
            maker.generate(Some(progress))?
        }
    };
    selection.notes.splice(0..0, notes);
    Ok(selection)
}
