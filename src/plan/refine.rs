//! Calibrating, checking, and raising sites until the error will do.

use super::allocate::Ladder;
use super::{Calibration, Choice, Options, Plan, Subject};
use crate::calibrate::{
    Drawn, Likeness, Reference, Rig, Room, Target, coarse_damages, damages, draw, usual_limit, walk,
};
use crate::encode::Encoded;
use crate::evaluate::{OutputError, worst_damage, worst_error};
use crate::format::Format;
use crate::graph::guard;
use crate::passes::Replacement;
use crate::progress::Progress;
use crate::samples::{Origin, Sample};
use crate::site::Site;
use std::sync::OnceLock;
use tract_core::internal::*;
use tract_quant_kernels::Precision;

/// The errors above which the default goes on raising sites to Q8_0.
const CEILING_RELATIVE: f64 = 0.25;
const CEILING_KL: f64 = 0.15;
/// A classifier is unsure of pictures of nothing, and diverges about twice as far on them as on real ones.
const CEILING_KL_DISTANT: f64 = 0.3;

/// A site takes one activation scale for 128 values, which saves a sixth of its time, if the share of the model's damage
/// that this causes is under this many times its share of the work.
const COARSE_COST: f64 = 0.3;

/// After this many rounds, every site that can be raised is.
const ROUNDS: usize = 4;

/// How a plan was checked, and the means to check what is made of it.
pub struct Checked {
    pub rig: Rig,
    pub reference: Reference,
    pub origin: Origin,
    pub outputs: Vec<OutputError>,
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
    rig: Rig,
    origin: Origin,
    likeness: Likeness,
    fit: Vec<Sample>,
    reference: Reference,
    second_opinion: Option<Reference>,
}

/// Why there is no checked plan.
pub enum Setback {
    Options(TractError),
    /// The model did not run on the samples.
    Run(TractError),
    /// It ran, and its outputs show nothing.
    Unmeasurable(TractError),
}

impl From<TractError> for Setback {
    fn from(error: TractError) -> Setback {
        Setback::Run(error)
    }
}

/// Blocks for some choices, and their error.
struct Attempt {
    encoded: Vec<Option<Encoded>>,
    outputs: Vec<OutputError>,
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
        let room = Room::within(limit, subject.sites).map_err(|needed| {
            anyhow!("that needs {} MB of memory, and has {}", needed / 1_000_000 + 1, limit / 1_000_000)
        })?;
        let rig = guard(|| Rig::new((subject.graph)()?, &options.settings, &[], room));
        let mut rig = rig.context("it cannot be run")?;
        rig.interface.pin(&options.dims).map_err(Setback::Options)?;
        let given = match &options.calibration {
            Calibration::Samples(all) => Some(
                all.iter()
                    .enumerate()
                    .map(|(index, inputs)| Sample::new(format!("sample {index}"), inputs, &rig.interface)),
            ),
            _ => None,
        };
        let given = given.map(Iterator::collect::<TractResult<Vec<_>>>).transpose()?;
        let quick = || plain.replacements(&plain.all(choices));
        let Drawn { origin, likeness, fit, check, second_opinion } =
            guard(|| draw(&rig, &options.source(), given.as_deref(), &quick, progress))?;
        let second_opinion = rig.reference(second_opinion).ok().filter(|reference| !reference.samples.is_empty());
        let reference = rig.reference(check)?;
        if let Some(problem) = rig.obstacle(&reference)? {
            return Err(Setback::Unmeasurable(anyhow!(problem)));
        }
        Ok(Refiner { subject, options, progress, plain, rig, origin, likeness, fit, reference, second_opinion })
    }

    pub fn refine(self, mut choices: Vec<Choice>) -> TractResult<Plan> {
        let (options, size) = (self.options, (self.subject.size)(&choices)?);
        let work = self.rig.work_shares(&self.fit[0], choices.len());
        let ladder = &self.ladder(&choices, &work, size)?;
        let coarse = self.coarse_costs(&choices, &work)?;
        match (options.max_size, options.max_error) {
            (Some(budget), _) => self.fill(ladder, &mut choices, size, budget)?,
            (None, None) => ladder.raise_outsized(&mut choices),
            _ => {}
        }
        let mut attempt = self.attempt(&choices, ladder, &coarse)?;
        for round in 1..=ROUNDS {
            let excess = self.excess(&attempt.outputs);
            if excess <= 1.0 || options.max_size.is_some() {
                break;
            }
            // Only a budget of the user's is worth leaving much of a model in float for.
            let highest = if options.max_error.is_some() { Format::Float } else { Format::Q8_0 };
            if !ladder.reduce(
                &mut choices,
                if round == ROUNDS { 0.0 } else { 0.8f64.powi(round as i32) / excess },
                highest,
            ) {
                break;
            }
            attempt = self.attempt(&choices, ladder, &coarse)?;
        }

        let (Attempt { encoded, outputs, calibrated }, mut notes) = (attempt, vec![]);
        if self.excess(&outputs) > 1.0 {
            let error = worst_error(&outputs);
            notes.push(format!(
                "The error of {error:.3} is high. Check the model on your own task before you rely on it."
            ));
        }
        if !calibrated {
            notes.push(
                "Calibration did no better than scale search on held-out inputs, so the blocks are from scale search."
                    .into(),
            );
        }
        if self.rig.room != Room::AMPLE {
            notes.push(format!(
                "To fit in memory, calibration kept {:.0}% of its usual inputs{}.",
                100.0 * self.rig.room.share,
                if self.rig.room.frugal { ", and read each weight as it was needed" } else { "" }
            ));
        }
        if self.second_opinion.is_some() {
            notes.push("There are few distinct samples, so the error on them says little about other inputs.".into());
        }
        let checked = Checked { rig: self.rig, reference: self.reference, origin: self.origin, outputs };
        Ok(Plan { choices, encoded, checked: Some(checked), notes })
    }

    fn ladder(&self, choices: &[Choice], work: &[f64], size: usize) -> TractResult<Ladder> {
        let mut encoded: Vec<Option<Encoded>> = choices
            .iter()
            .enumerate()
            .map(|(site, c)| is_fitted(c).then(|| self.plain.get(site, Format::Q4_0))?.cloned())
            .collect();
        // The activations are judged apart, when each site is fitted.
        encoded.iter_mut().flatten().for_each(|encoded| encoded.matrix.activations = Precision::Float);
        let damages = damages(&self.rig, &self.fit, &self.plain.replacements(&encoded), true, self.progress)?;
        Ok(Ladder::new(self.subject.sites, choices, &damages, work, size))
    }

    /// Each site's damage from coarse activations, over its share of the work.
    fn coarse_costs(&self, choices: &[Choice], work: &[f64]) -> TractResult<Vec<Option<f64>>> {
        if !choices.iter().any(is_fitted) {
            return Ok(vec![None; choices.len()]);
        }
        let damages = coarse_damages(&self.rig, &self.fit, choices.len(), self.progress)?;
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

    /// How many times the allowed damage the worst output has.
    fn excess(&self, outputs: &[OutputError]) -> f64 {
        let excess = |output: &OutputError| match output.kl {
            Some(kl) => {
                kl / self.options.max_error.unwrap_or(if self.likeness == Likeness::Distant {
                    CEILING_KL_DISTANT
                } else {
                    CEILING_KL
                })
            }
            None => (output.relative_error / self.options.max_error.unwrap_or(CEILING_RELATIVE)).powi(2),
        };
        outputs.iter().map(excess).fold(0.0, f64::max)
    }

    /// Calibrates, and keeps the result if it beats scale search wherever it is checked.
    fn attempt(&self, choices: &[Choice], ladder: &Ladder, coarse: &[Option<f64>]) -> TractResult<Attempt> {
        let total = ladder.total(choices);
        let target = |(site, choice): (usize, &Choice)| {
            Some(Target {
                plain: self.plain.get(site, choice.format)?,
                damage_share: ladder.damage(site, choice.format) / total,
                coarse: coarse[site].is_some_and(|cost| cost < COARSE_COST * total),
                shared: self.subject.sites[site].users.len() > 1,
            })
        };
        let targets: Vec<Option<Target>> = choices.iter().enumerate().map(target).collect();
        let candidates = [walk(&self.rig, &self.fit, self.likeness, &targets, self.progress)?, self.plain.all(choices)];
        let check = |reference: &Reference| -> TractResult<_> {
            let check = |encoded: &[Option<Encoded>]| {
                self.rig.check(reference, &self.plain.replacements(encoded), self.progress)
            };
            let outputs = [check(&candidates[0])?, check(&candidates[1])?];
            Ok((worst_damage(&outputs[0]) <= worst_damage(&outputs[1]), outputs))
        };
        let (mut calibrated, outputs) = check(&self.reference)?;
        if let Some(reference) = self.second_opinion.as_ref().filter(|_| calibrated) {
            calibrated = check(reference)?.0;
        }
        let (encoded, outputs) =
            candidates.into_iter().zip(outputs).nth(usize::from(!calibrated)).context("there are two")?;
        Ok(Attempt { encoded, outputs, calibrated })
    }
}

/// An integer scheme says for itself how to round.
fn is_fitted(choice: &Choice) -> bool {
    matches!(choice.format, Format::Q4_0 | Format::Q8_0)
}
