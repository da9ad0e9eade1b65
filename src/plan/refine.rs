//! Calibrating, checking, and raising sites until the error will do.

use super::allocate::Ladder;
use super::{Calibration, Choice, Options, Outcome, Plan, Subject};
use crate::calibrate::{
    CalibrationGraph, Check, Findings, MemoryBudget, Selection, Target, coarse_damages, damages, select_samples,
    settle, usual_limit, walk,
};
use crate::encode::Encoded;
use crate::evaluate::{Measures, OutputError, worst_damage, worst_excess};
use crate::format::Format;
use crate::graph::guard;
use crate::passes::Replacement;
use crate::progress::Progress;
use crate::runtime::Settings;
use crate::samples::{Origin, Sample};
use crate::site::{Reason, Site};
use std::sync::OnceLock;
use tract_core::internal::*;
use tract_quant_kernels::Precision;

/// A site takes one activation scale for 128 values, which saves a sixth of its time, if the share of the model's damage
/// that this causes is under this many times its share of the work.
const COARSE_COST: f64 = 0.3;

/// A check on generated inputs has few samples. A result that is ahead of scale search over them all has only tied in one
/// where its damage is within this many times scale search's, or under this part of its own worst.
const CHANCE: f64 = 1.25;
const NEGLIGIBLE: f64 = 0.1;

/// After this many rounds, every site that can be raised is.
const ROUNDS: usize = 4;

/// How a plan was checked, and the means to check what is made of it.
pub struct Checked {
    pub graph: CalibrationGraph,
    pub checks: Vec<Check>,
    pub findings: Findings,
}

/// Each site with no calibration, in each format, encoded when first asked for.
struct Plain<'a> {
    sites: &'a [Site],
    encoded: Vec<[OnceLock<Option<Encoded>>; 3]>,
}

impl Plain<'_> {
    fn get(&self, site: usize, format: Format) -> Option<&Encoded> {
        // A site has at most one integer scheme, and screening has kept from it the values that one refuses.
        let slot = if let Format::Integer(_) = format { 2 } else { format.bits().map(|_| format.rung())? };
        self.encoded[site][slot].get_or_init(|| format.encode(self.sites[site].as_float()?).ok()?).as_ref()
    }

    fn all(&self, choices: &[Choice]) -> Vec<Option<Encoded>> {
        choices.iter().enumerate().map(|(site, choice)| self.get(site, choice.format).cloned()).collect()
    }

    fn replacements(&self, encoded: &[Option<Encoded>]) -> Vec<Option<Replacement>> {
        self.sites
            .iter()
            .zip(encoded)
            .map(|(site, encoded)| Some(Replacement::new(site.weight.as_ref()?, encoded.as_ref()?)))
            .collect()
    }
}

pub struct Refiner<'a> {
    subject: &'a Subject<'a>,
    options: &'a Options,
    progress: &'a dyn Progress,
    plain: Plain<'a>,
    graph: CalibrationGraph,
    selection: Selection,
}

/// Why there is no checked plan.
pub enum Setback {
    Options(TractError),
    /// This runtime cannot load the model.
    Load(TractError),
    /// The model did not run on the samples.
    Run(TractError),
    /// There is too little memory, or the outputs show nothing.
    Unmeasurable(TractError),
}

impl From<TractError> for Setback {
    fn from(error: TractError) -> Setback {
        Setback::Run(error)
    }
}

/// Blocks for some choices, and their errors in each check.
struct Attempt {
    encoded: Vec<Option<Encoded>>,
    errors: Vec<Vec<OutputError>>,
    calibrated: bool,
}

impl<'a> Refiner<'a> {
    pub fn new(
        subject: &'a Subject,
        options: &'a Options,
        choices: &[Choice],
        progress: &'a dyn Progress,
    ) -> Result<Refiner<'a>, Setback> {
        let plain = Plain { sites: subject.sites, encoded: subject.sites.iter().map(|_| Default::default()).collect() };
        let limit = options.max_memory.unwrap_or_else(usual_limit);
        let memory = MemoryBudget::within(limit, subject.sites).map_err(|needed| {
            anyhow!("that needs {} MB of memory, and has {}", needed / 1_000_000 + 1, limit / 1_000_000)
        })?;
        // A file goes to other processors, so it is fitted and checked with the coarsest rounding that any of them does.
        let (source, settings) =
            (options.source(), Settings { kernel: options.settings.kernel.always_folding(), ..options.settings });
        let mut graph =
            guard(|| CalibrationGraph::new((subject.graph)(None)?, &settings, memory)).map_err(Setback::Load)?;
        graph.state(&source).map_err(Setback::Options)?;
        let given = match &options.calibration {
            Calibration::Samples(all) => Some(
                all.iter()
                    .enumerate()
                    .map(|(index, inputs)| Sample::new(format!("sample {index}"), inputs, &graph.declared)),
            ),
            _ => None,
        };
        let given = given.map(Iterator::collect::<TractResult<Vec<_>>>).transpose()?;
        settle(&mut graph, subject.graph, &source, given.as_ref().and_then(|given| given.first()))?;
        let quick = || plain.replacements(&plain.all(choices));
        let selection = guard(|| select_samples(&graph, &source, given.as_deref(), &quick, progress))?;
        if selection.checks.is_empty() {
            return Err(Setback::Unmeasurable(anyhow!("its outputs do not respond to any generated input")));
        }
        Ok(Refiner { subject, options, progress, plain, graph, selection })
    }

    pub fn refine(self, mut choices: Vec<Choice>) -> TractResult<Plan> {
        for (choice, _) in choices
            .iter_mut()
            .zip(self.graph.uses(self.subject.sites.len()))
            .filter(|(choice, used)| choice.free && !used)
        {
            *choice = Choice { format: Format::Q8_0, reason: Some(Reason::Unchecked), free: false };
        }
        let (options, size) = (self.options, (self.subject.size)(&choices)?);
        let work = self.graph.work_shares(&self.selection.fit[0], choices.len());
        let ladder = &self.ladder(&choices, &work, size)?;
        let coarse = self.coarse_costs(&choices, &work)?;
        match (options.max_size, options.max_error) {
            (Some(budget), _) => self.fill(ladder, &mut choices, size, budget)?,
            (None, None) => ladder.raise_outsized(&mut choices, self.selection.likeness),
            _ => {}
        }
        // Only a budget of the user's is worth leaving much of a model in float for.
        let (highest, mut round) = (if options.max_error.is_some() { Format::Float } else { Format::Q8_0 }, 0);
        let attempt = loop {
            round += 1;
            let targets = self.targets(&choices, ladder, &coarse);
            let raise = |attempt: &Attempt| {
                let (excess, mut raised) = (self.excess(&attempt.errors), choices.clone());
                let part = if round == ROUNDS { 0.0 } else { 0.8f64.powi(round as i32) / excess };
                let wanted = excess > 1.0 && options.max_size.is_none() && round <= ROUNDS;
                (wanted && ladder.reduce(&mut raised, part, highest)).then_some(raised)
            };
            let fitted = self.calibrate(&targets, false)?;
            choices = match raise(&fitted) {
                Some(raised) => raised,
                None => {
                    let standing = self.against_scale_search(fitted, &targets)?;
                    let Some(raised) = raise(&standing) else { break standing };
                    raised
                }
            };
        };

        let (Attempt { encoded, errors, calibrated }, Selection { checks, mut notes, effort, space, .. }) =
            (attempt, self.selection);
        if !calibrated {
            notes.push(
                "Calibration lost to scale search on some held-out inputs, so the blocks are from scale search.".into(),
            );
        }
        if space < effort || self.graph.memory.frugal {
            notes.push(format!(
                "To fit in memory, calibration kept {:.0}% of its usual inputs{}.",
                100.0 * space / effort,
                if self.graph.memory.frugal { ", and read each weight as it was needed" } else { "" }
            ));
        }
        let checked = Checked { findings: Findings::of(&checks, &errors), graph: self.graph, checks };
        Ok(Plan { choices, encoded, outcome: Outcome::Checked(checked.into()), notes })
    }

    fn ladder(&self, choices: &[Choice], work: &[f64], size: usize) -> TractResult<Ladder> {
        let mut encoded: Vec<Option<Encoded>> = choices
            .iter()
            .enumerate()
            .map(|(site, c)| is_fitted(c).then(|| self.plain.get(site, Format::Q4_0))?.cloned())
            .collect();
        // The activations are judged apart, when each site is fitted.
        encoded.iter_mut().flatten().for_each(|encoded| encoded.matrix.activations = Precision::Float);
        let Selection { fit, effort, .. } = &self.selection;
        let damages = damages(&self.graph, fit, *effort, &self.plain.replacements(&encoded), self.progress)?;
        Ok(Ladder::new(self.subject.sites, choices, &damages, work, size))
    }

    /// Each site's damage from coarse activations, over its share of the work.
    fn coarse_costs(&self, choices: &[Choice], work: &[f64]) -> TractResult<Vec<Option<f64>>> {
        if !choices.iter().any(is_fitted) {
            return Ok(vec![None; choices.len()]);
        }
        let damages =
            coarse_damages(&self.graph, &self.selection.fit, self.selection.effort, choices.len(), self.progress)?;
        Ok(damages.into_iter().zip(work).map(|(damage, work)| Some(damage? / work)).collect())
    }

    /// The ladder's sizes leave out a few bytes of graph, so the result is measured.
    fn fill(&self, ladder: &Ladder, choices: &mut [Choice], size: usize, budget: usize) -> TractResult<()> {
        let (start, mut room) = (choices.to_vec(), budget - size);
        loop {
            choices.copy_from_slice(&start);
            ladder.fill(choices, room as f64 / size as f64);
            match (self.subject.size)(choices)?.saturating_sub(budget) {
                0 => return Ok(()),
                _ if room == 0 => break,
                over => room = room.saturating_sub(over.max(room / 64)),
            }
        }
        choices.copy_from_slice(&start);
        Ok(())
    }

    /// How many times the allowed damage the worst output has, on the worst kind of input.
    fn excess(&self, errors: &[Vec<OutputError>]) -> f64 {
        let findings = Findings::of(&self.selection.checks, errors);
        let within =
            |most: f64| worst_excess(&findings.outputs, &Measures { divergence: most, distance: most, changed: most });
        self.options.max_error.map_or(findings.excess, within)
    }

    fn targets(&self, choices: &[Choice], ladder: &Ladder, coarse: &[Option<f64>]) -> Vec<Option<Target<'_>>> {
        let total = ladder.total(choices);
        let target = |(site, choice): (usize, &Choice)| {
            Some(Target {
                plain: self.plain.get(site, choice.format)?,
                damage_share: ladder.damage(site, choice.format) / total,
                coarse: coarse[site].is_some_and(|cost| cost < COARSE_COST * total),
                shared: self.subject.sites[site].users.len() > 1,
            })
        };
        choices.iter().enumerate().map(target).collect()
    }

    fn check(&self, encoded: Vec<Option<Encoded>>, calibrated: bool) -> TractResult<Attempt> {
        let errors = self.graph.check(&self.selection.checks, &self.plain.replacements(&encoded), self.progress)?;
        Ok(Attempt { encoded, errors, calibrated })
    }

    fn calibrate(&self, targets: &[Option<Target>], wary: bool) -> TractResult<Attempt> {
        self.check(walk(&self.graph, &self.selection, targets, wary, self.progress)?, true)
    }

    /// A calibrated result stands only if it beats scale search in every check. One that wins only in some has believed
    /// its samples too much, and a warier one gets a try.
    fn against_scale_search(&self, fitted: Attempt, targets: &[Option<Target>]) -> TractResult<Attempt> {
        let searched =
            self.check(targets.iter().map(|target| Some(target.as_ref()?.plain.clone())).collect(), false)?;
        let damages =
            |attempt: &Attempt| attempt.errors.iter().map(|outputs| worst_damage(outputs)).collect::<Vec<_>>();
        let losses = |attempt: &Attempt| {
            let (own, plain) = (damages(attempt), damages(&searched));
            let ahead =
                self.selection.checks[0].origin == Origin::Generated && own.iter().sum::<f64>() < plain.iter().sum();
            let (margin, negligible) =
                if ahead { (CHANCE, NEGLIGIBLE * own.iter().copied().fold(0.0, f64::max)) } else { (1.0, 0.0) };
            own.into_iter().zip(plain).filter(|&(own, plain)| own > margin * plain && own > negligible).count()
        };
        let best = match losses(&fitted) {
            some if (1..searched.errors.len()).contains(&some) => self.calibrate(targets, true)?,
            _ => fitted,
        };
        Ok(if losses(&best) == 0 { best } else { searched })
    }
}

/// An integer scheme says for itself how to round.
fn is_fitted(choice: &Choice) -> bool {
    matches!(choice.format, Format::Q4_0 | Format::Q8_0)
}
