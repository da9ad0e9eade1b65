//! Choosing the samples to fit on and those to check on, within a budget of work and memory.
//!
//! Budgets count multiply-adds and bytes, never seconds, so that the same input gives the same file.

use super::rig::{Cost, Rig};
use crate::decoder::{Decoder, logits_position};
use crate::graph::pasts;
use crate::interface::Role;
use crate::passes::{self, Replacement};
use crate::progress::Progress;
use crate::samples::{Generator, Kind, Origin, Sample, Samples, Source};
use std::collections::HashSet;
use std::hash::BuildHasher;
use tract_core::internal::*;

/// How like real inputs some samples are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    /// Real inputs, or a language model's own text.
    Close,
    /// Real tokens in no order, or plain numbers.
    Partial,
    /// Pictures and signals of nothing.
    Distant,
}

pub struct Drawn {
    pub origin: Origin,
    pub likeness: Likeness,
    pub fit: Vec<Sample>,
    /// Held out from `fit`, unless there was only one.
    pub check: Vec<Sample>,
    /// Generated inputs that a result must also win on, where the user's are too few to tell.
    pub second_opinion: Vec<Sample>,
}

#[derive(Clone, Copy)]
struct Budget {
    macs: f64,
    /// Of what is kept for each sample.
    bytes: f64,
    /// Tokens, or rows of a batch.
    rows: f64,
}

/// Calibrating takes about four times these multiply-adds: under a minute on two cores.
const GENERATED: Budget = Budget { macs: 0.8e12, bytes: 0.6e9, rows: 10_240.0 };
/// Real samples repay more work.
const REAL: Budget = Budget { macs: 2e12, bytes: 0.7e9, rows: 32_768.0 };
const CHECK: Budget = Budget { macs: 1.4e11, bytes: 0.25e9, rows: 1024.0 };

/// One in this many real samples is held out.
const HELD_OUT: usize = 8;

/// With fewer distinct rows than this, held-out samples say little about other inputs.
const FEW_ROWS: f64 = 64.0;

struct Basket<'a> {
    rig: &'a Rig,
    budget: Budget,
    checking: bool,
    steps: usize,
    spent: Budget,
    samples: Vec<Sample>,
}

impl<'a> Basket<'a> {
    fn new(rig: &'a Rig, budget: Budget, checking: bool) -> Basket<'a> {
        let steps = if checking { rig.steps.len() } else { rig.last_new_site() };
        let budget = Budget { bytes: budget.bytes * rig.room.share, ..budget };
        Basket { rig, budget, checking, steps, spent: Budget { macs: 0.0, bytes: 0.0, rows: 0.0 }, samples: vec![] }
    }

    fn filled(&self) -> f64 {
        let (spent, budget) = (self.spent, self.budget);
        (spent.macs / budget.macs).max(spent.bytes / budget.bytes).max(spent.rows / budget.rows)
    }

    fn push(&mut self, sample: Sample) {
        let Cost { macs, live_bytes, output_bytes } = self.rig.cost(&sample, self.steps);
        self.spent.macs += macs;
        self.spent.bytes += if self.checking { output_bytes } else { live_bytes };
        self.spent.rows += rows(self.rig, &sample);
        self.samples.push(sample);
    }

    fn fill(mut self, samples: &mut Samples, progress: &dyn Progress) -> TractResult<Vec<Sample>> {
        while self.filled() < 1.0
            && let Some(sample) = samples.next()
        {
            let before = percent(self.filled());
            self.push(sample?);
            progress.advance(percent(self.filled()) - before);
        }
        Ok(self.samples)
    }
}

fn percent(share: f64) -> u64 {
    (100.0 * share.min(1.0)) as u64
}

/// How much a sample has to teach: a row for each token, and one for each patch of a picture or signal.
fn rows(rig: &Rig, sample: &Sample) -> f64 {
    let count = |(input, tensor): (&crate::interface::Input, &TValue)| match input.role {
        Role::Tokens(_) => tensor.len(),
        Role::Image(_) | Role::Signal => {
            tensor.shape()[0] * (tensor.len() / tensor.shape()[0].max(1) / 4096).clamp(4, 32)
        }
        _ => tensor.shape().first().copied().filter(|_| tensor.rank() > 1).unwrap_or(1),
    };
    rig.interface.inputs.iter().zip(&sample.inputs).map(count).max().unwrap_or(1).max(1) as f64
}

/// `given` are samples in memory, which take the place of the source's. `quick` has weights that are
/// good enough for a language model to write with.
pub fn draw(
    rig: &Rig,
    source: &Source,
    given: Option<&[Sample]>,
    quick: &dyn Fn() -> Vec<Option<Replacement>>,
    progress: &dyn Progress,
) -> TractResult<Drawn> {
    let real: Samples = match (given, &source.path) {
        (Some(samples), _) => Box::new(samples.iter().cloned().map(Ok)),
        (None, Some(path)) => source.read(path, &rig.interface, true)?,
        (None, None) => return generate(rig, source, quick, progress),
    };
    progress.stage("reading samples", 100);
    let (mut fit, mut check) = (Basket::new(rig, REAL, false), Basket::new(rig, CHECK, true));
    let (mut count, mut seen) = (0, HashSet::new());
    'reading: for sample in real {
        for sample in sample?.split(&rig.interface, 256)? {
            // A repeat teaches nothing, and would let the held-out samples be the fitted ones.
            if !seen
                .insert(seen.hasher().hash_one(sample.inputs.iter().map(|input| &**input).collect::<Vec<&Tensor>>()))
            {
                continue;
            }
            let before = percent(fit.filled());
            if count % HELD_OUT == 1 && check.filled() < 1.0 {
                check.push(sample)
            } else {
                fit.push(sample)
            }
            progress.advance(percent(fit.filled()) - before);
            count += 1;
            if fit.filled() >= 1.0 && count > 1 {
                break 'reading;
            }
        }
    }
    ensure!(count > 0, "there are no samples");
    let flat = |sample: &Sample| sample.inputs.iter().all(|input| input.len() < 2 || input.is_uniform());
    let varied: Vec<&Sample> = fit.samples.iter().filter(|sample| !flat(sample)).collect();
    let few = varied.len() < 4 || varied.iter().map(|sample| rows(rig, sample)).sum::<f64>() < FEW_ROWS;
    let second_opinion =
        if few { generated_checks(rig, &Generator::new(&rig.interface, source)).unwrap_or_default() } else { vec![] };
    let check = if check.samples.is_empty() { fit.samples.clone() } else { check.samples };
    Ok(Drawn { origin: Origin::Real, likeness: Likeness::Close, fit: fit.samples, check, second_opinion })
}

/// Small models take many rows at a time, or a run would be all overhead.
fn batch(rig: &Rig, generator: &Generator) -> TractResult<usize> {
    Ok(if rig.cost(&generator.usual()?, rig.steps.len()).macs < 2e7 && rig.interface.vocabulary().is_none() {
        32
    } else {
        1
    })
}

fn generated_checks(rig: &Rig, generator: &Generator) -> TractResult<Vec<Sample>> {
    let batch = batch(rig, generator)?;
    let pairs = generator.stream(5, Kind::Natural, batch).zip(generator.stream(6, Kind::Other, batch));
    Basket::new(rig, CHECK, true).fill(&mut (Box::new(pairs.flat_map(<[_; 2]>::from)) as Samples), &crate::Silent)
}

/// Generated samples to check on, without any to fit on.
pub fn checks_only(rig: &Rig, source: &Source) -> TractResult<Vec<Sample>> {
    let generator = Generator::new(&rig.interface, source);
    match writer(rig, &Vec::new) {
        Some(decoder) => Basket::new(rig, CHECK, true).fill(&mut generator.own_text(decoder), &crate::Silent),
        None => generated_checks(rig, &generator),
    }
}

/// The model as a writer of its own inputs, if it is a language model with a cache.
fn writer(rig: &Rig, quick: &dyn Fn() -> Vec<Option<Replacement>>) -> Option<Decoder> {
    logits_position(&rig.lowered, &rig.interface).filter(|_| !pasts(&rig.lowered).is_empty())?;
    let mut model = rig.lowered.clone();
    passes::swap(&mut model, &quick(), false);
    Decoder::new(model, &rig.settings).ok().and_then(|mut decoder| decoder.step(&[0]).is_ok().then_some(decoder))
}

fn generate(
    rig: &Rig,
    source: &Source,
    quick: &dyn Fn() -> Vec<Option<Replacement>>,
    progress: &dyn Progress,
) -> TractResult<Drawn> {
    progress.stage("generating inputs", 100);
    let generator = Generator::new(&rig.interface, source);
    let writer = writer(rig, quick);
    let pictures = rig.interface.inputs.iter().any(|input| matches!(input.role, Role::Image(_) | Role::Signal));
    let likeness = if writer.is_some() {
        Likeness::Close
    } else if pictures {
        Likeness::Distant
    } else {
        Likeness::Partial
    };
    let (check, mut samples) = match writer {
        Some(decoder) => {
            let mut text = generator.own_text(decoder);
            (Basket::new(rig, CHECK, true).fill(&mut text, &crate::Silent)?, text)
        }
        None => (generated_checks(rig, &generator)?, generator.stream(4, Kind::Natural, batch(rig, &generator)?)),
    };
    let fit = Basket::new(rig, GENERATED, false).fill(&mut samples, progress)?;
    Ok(Drawn { origin: Origin::Generated, likeness, fit, check, second_opinion: vec![] })
}

/// A few of `samples`, cut short if they are long sequences, that together cost about `macs`.
pub(super) fn probes(rig: &Rig, samples: &[Sample], macs: f64) -> TractResult<Vec<Sample>> {
    const SHORTEST: usize = 32;
    let mut basket = Basket::new(rig, Budget { macs, bytes: 0.1e9, rows: 256.0 }, true);
    let tokens = rig.interface.inputs.iter().position(|input| matches!(input.role, Role::Tokens(_)));
    let causal = tokens.filter(|_| rig.interface.vocabulary().is_some() && !pasts(&rig.lowered).is_empty());
    for sample in samples {
        let (mut sample, cost) = (sample.clone(), rig.cost(sample, rig.steps.len()).macs);
        if let Some(ids) =
            causal.map(|input| sample.inputs[input].cast_to::<u32>()).transpose()?.filter(|ids| ids.shape()[0] == 1)
        {
            let ids = ids.try_as_plain_ram()?.as_slice::<u32>()?;
            let kept = ((ids.len() as f64 * macs / cost) as usize).max(SHORTEST).min(ids.len());
            sample.inputs = rig.interface.feed_tokens(&ids[..kept], 1, 0).unwrap_or_else(|_| sample.inputs.clone());
        }
        if !basket.samples.is_empty() && basket.spent.macs + rig.cost(&sample, rig.steps.len()).macs > 1.2 * macs {
            continue;
        }
        basket.push(sample);
        if basket.filled() >= 1.0 {
            break;
        }
    }
    Ok(basket.samples)
}
