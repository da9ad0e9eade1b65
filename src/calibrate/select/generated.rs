//! Generated samples, across the readings of the inputs that are plausible.

use super::basket::{Basket, Budget, CHECK, GENERATED};
use super::{Likeness, Selection};
use crate::calibrate::check::Check;
use crate::calibrate::graph::CalibrationGraph;
use crate::calibrate::plausible::Trial;
use crate::decoder::{Decoder, logits_position};
use crate::evaluate::Measures;
use crate::graph::pasts;
use crate::interface::Extent;
use crate::passes::{self, Replacement};
use crate::progress::Progress;
use crate::samples::{Content, Generator, Origin, Reading, Sample};
use tract_core::internal::*;

/// Content that was not fitted on is unlike what the model is for, and may show this many times the usual damage.
const UNFITTED_DAMAGE: f64 = 2.0;
/// A run with less work than this is mostly overhead, and takes `SMALL_BATCH` rows.
const SMALL_RUN: f64 = 2e7;
const SMALL_BATCH: usize = 32;

/// Gives weights that are good enough for a language model to write with.
pub type Quick<'a> = &'a dyn Fn() -> Vec<Option<Replacement>>;

/// Generates samples for a graph.
pub struct Maker<'a> {
    pub graph: &'a CalibrationGraph,
    pub generator: &'a Generator<'a>,
    pub quick: Quick<'a>,
}

impl<'a> Maker<'a> {
    pub fn trial(&self) -> Trial<'a> {
        let Maker { graph, generator, .. } = *self;
        let small = generator.usual().is_ok_and(|sample| graph.cost(&sample).work < SMALL_RUN);
        let batched = small
            && graph.interface.vocabulary().is_none()
            && graph.interface.accepts(Extent { batch: SMALL_BATCH, ..graph.interface.usual_extent() });
        Trial { graph, generator, batch: if batched { SMALL_BATCH } else { 1 } }
    }

    /// The model as a writer of its own inputs, if it is a language model with a cache that takes nothing but text.
    fn writer(&self) -> Option<Decoder> {
        let graph = self.graph;
        logits_position(&graph.lowered, &graph.interface)
            .filter(|_| !pasts(&graph.lowered).is_empty() && self.generator.scaled().is_none())?;
        let mut model = graph.lowered.clone();
        passes::swap(&mut model, &(self.quick)(), false);
        Decoder::new(model, &graph.settings).ok().and_then(|mut decoder| decoder.step(&[0]).is_ok().then_some(decoder))
    }

    pub fn readings(&self, has_writer: bool) -> TractResult<Vec<(Reading, f64)>> {
        let decodes =
            self.generator.follows_an_encoder() && logits_position(&self.graph.model, &self.graph.interface).is_some();
        self.trial().readings(&self.generator.contents(has_writer || decodes))
    }

    /// With no `progress`, there are no samples to fit on.
    pub fn generate(&self, progress: Option<&dyn Progress>) -> TractResult<Selection> {
        let (graph, generator, mut writer) = (self.graph, self.generator, self.writer());
        let (readings, batch) = (self.readings(writer.is_some())?, self.trial().batch);
        let likeness = match readings.first().map(|reading| reading.0.content) {
            Some(Content::OwnText) => Likeness::Close,
            Some(content) if content.is_image_or_sound() => Likeness::Distant,
            _ => Likeness::Partial,
        };
        let ceiling = if likeness == Likeness::Distant || generator.follows_an_encoder() {
            Measures::SYNTHETIC_CEILING
        } else {
            Measures::CEILING
        };
        let (effort, space) = (graph.effort(), graph.effort().min(graph.memory.share()));
        let (mut checks, mut fits, done) = (vec![], vec![], std::cell::Cell::new(0.0f64));
        for (reading, share) in &readings {
            let own =
                writer.take_if(|_| reading.content == Content::OwnText).map(|decoder| generator.own_text(decoder));
            let fresh = own.is_none().then(|| generator.stream(reading.clone(), false, batch));
            let mut stream = own.unwrap_or_else(|| generator.stream(reading.clone(), true, batch));
            let budget = CHECK.scaled(effort, space).part(0.25 * share + 0.75 / readings.len() as f64);
            let budget = Budget { rows: budget.rows * if batch > 1 { 4.0 } else { 1.0 }, ..budget };
            let samples = Basket::new(graph, budget, true).fill(&mut stream, reading.content, &|_| ())?;
            let ceiling = if *share > 0.0 { ceiling } else { ceiling.with_damage_times(UNFITTED_DAMAGE) };
            checks.push(graph.reference(reading.to_string(), Origin::Generated, ceiling, samples)?);
            if let Some(progress) = progress.filter(|_| *share > 0.0) {
                let advance = |part: f64| {
                    let before = done.replace(done.get() + 100.0 * share * part);
                    progress.advance(done.get() as u64 - before as u64);
                };
                let basket = Basket::new(graph, GENERATED.scaled(effort, space).part(*share), false);
                fits.push(basket.fill(&mut fresh.unwrap_or(stream), reading.content, &advance)?);
            }
        }
        checks.retain(Check::shows_anything);
        Ok(Selection { likeness, effort, space, fit: interleave(fits), checks, notes: generator.notes.clone() })
    }
}

/// One list in which each stretch has its share of each of `lists`.
fn interleave(lists: Vec<Vec<Sample>>) -> Vec<Sample> {
    let placed = |list: Vec<Sample>| {
        let len = list.len() as f64;
        list.into_iter().enumerate().map(move |(at, sample)| ((at as f64 + 0.5) / len, sample))
    };
    let mut all: Vec<(f64, Sample)> = lists.into_iter().flat_map(placed).collect();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all.into_iter().map(|placed| placed.1).collect()
}
