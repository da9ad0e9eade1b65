//! Budgets for samples, and collecting samples until one is spent.

use crate::calibrate::graph::CalibrationGraph;
use crate::graph::pasts;
use crate::interface::{Input, Role};
use crate::samples::{Content, Sample, Samples};
use tract_core::internal::*;

#[derive(Clone, Copy, Default)]
pub struct Budget {
    /// In multiply-adds.
    pub work: f64,
    /// Of what is kept for each sample.
    pub bytes: f64,
    /// Tokens, or rows of a batch.
    pub rows: f64,
}

/// Calibrating takes about four times this work: under a minute on two cores.
pub const GENERATED: Budget = Budget { work: 0.85e12, bytes: 0.4e9, rows: 10_240.0 };
/// Real samples repay more work.
pub const REAL: Budget = Budget { work: 2.1e12, bytes: 0.75e9, rows: 32_768.0 };
pub const CHECK: Budget = Budget { work: 1.5e11, bytes: 0.25e9, rows: 1024.0 };

impl Budget {
    pub fn scaled(self, effort: f64, space: f64) -> Budget {
        Budget { work: self.work * effort, bytes: self.bytes * space, ..self }
    }

    pub fn part(self, share: f64) -> Budget {
        Budget { rows: self.rows * share, ..self.scaled(share, share) }
    }
}

pub struct Basket<'a> {
    graph: &'a CalibrationGraph,
    budget: Budget,
    checking: bool,
    spent: Budget,
    pub samples: Vec<Sample>,
}

impl<'a> Basket<'a> {
    pub fn new(graph: &'a CalibrationGraph, budget: Budget, checking: bool) -> Basket<'a> {
        Basket { graph, budget, checking, spent: Budget::default(), samples: vec![] }
    }

    pub fn filled(&self) -> f64 {
        let (spent, budget) = (self.spent, self.budget);
        (spent.work / budget.work).max(spent.bytes / budget.bytes).max(spent.rows / budget.rows)
    }

    pub fn push(&mut self, sample: Sample) -> TractResult<()> {
        let cost = self.graph.cost(&sample);
        ensure!(
            self.graph.memory.runs_at_once(cost.live_bytes) > 0,
            "a run on {} holds {:.0} MB at once, which is more than there is memory for",
            sample.name,
            cost.live_bytes / 1e6
        );
        // A walk takes in more samples as their values shrink, so the last of them are what counts.
        let kept =
            if self.checking { cost.output_bytes } else { cost.later_bytes.last().copied().unwrap_or(0.0).into() };
        self.spent.work += if self.checking { cost.work } else { cost.walk_work };
        self.spent.bytes += cost.input_bytes + kept;
        self.spent.rows += rows(self.graph, &sample);
        self.samples.push(sample);
        Ok(())
    }

    /// Fills it with generated samples, which get their history.
    pub fn fill(mut self, stream: &mut Samples, content: Content, progress: &dyn Fn(f64)) -> TractResult<Vec<Sample>> {
        while (self.filled() < 1.0 || (self.checking && self.samples.len() < 2 && self.spent.bytes < self.budget.bytes))
            && let Some(sample) = stream.next().transpose()?
        {
            let before = self.filled();
            // A sample is run several times, and its history once.
            self.spent.work += self.graph.history_runs(&sample, content) * self.graph.cost(&sample).work
                / if self.checking { 4.0 } else { 2.0 };
            self.push(sample)?;
            progress(self.filled().min(1.0) - before.min(1.0));
        }
        self.graph.map(&self.samples, |at, sample| self.graph.add_history(sample, content, at))
    }
}

/// How much a sample has to teach: a row for each token, and one for each patch of an image or a sound.
pub fn rows(graph: &CalibrationGraph, sample: &Sample) -> f64 {
    let count = |(input, tensor): (&Input, &TValue)| {
        let batch = tensor.shape().first().copied().filter(|_| tensor.rank() > 1).unwrap_or(1);
        match input.role {
            Role::Tokens(_) => tensor.len(),
            Role::Image(_) | Role::Spectrogram(_) => batch * (tensor.len() / batch.max(1) / 4096).clamp(4, 32),
            Role::Waveform => batch * (tensor.len() / batch.max(1) / 1024).clamp(1, 32),
            _ => batch,
        }
    };
    graph.interface.inputs.iter().zip(&sample.inputs).map(count).max().unwrap_or(1).max(1) as f64
}

/// A few of `samples`, cut short if they are long sequences, that together take about this much work.
pub fn probes(graph: &CalibrationGraph, samples: &[Sample], work: f64) -> TractResult<Vec<Sample>> {
    const SHORTEST: usize = 32;
    let mut basket = Basket::new(graph, Budget { work, bytes: 0.1e9 * graph.memory.share(), rows: 256.0 }, true);
    let tokens = graph.interface.inputs.iter().position(|input| matches!(input.role, Role::Tokens(_)));
    let causal = tokens.filter(|_| graph.interface.vocabulary().is_some() && !pasts(&graph.lowered).is_empty());
    let mut live = 0.0;
    for sample in samples {
        let (mut sample, whole) = (sample.clone(), graph.cost(sample).work);
        if let Some(ids) =
            causal.map(|input| sample.inputs[input].cast_to::<u32>()).transpose()?.filter(|ids| ids.shape()[0] == 1)
        {
            let ids = ids.try_as_plain_ram()?.as_slice::<u32>()?;
            let kept = ((ids.len() as f64 * work / whole) as usize).max(SHORTEST).min(ids.len());
            sample.inputs = graph.interface.feed_tokens(&ids[..kept], 1, 0).unwrap_or_else(|_| sample.inputs.clone());
        }
        let cost = graph.cost(&sample);
        if !basket.samples.is_empty()
            && (basket.spent.work + cost.work > 1.2 * work || graph.memory.runs_at_once(live + cost.live_bytes) < 2)
        {
            continue;
        }
        live += cost.live_bytes;
        basket.push(sample)?;
        if basket.filled() >= 1.0 {
            break;
        }
    }
    Ok(basket.samples)
}
