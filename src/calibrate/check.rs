//! Measuring a quantized graph against the float one, on each kind of input apart.

use super::graph::CalibrationGraph;
use crate::evaluate::{Measures, OutputError, Tally, verdict, worst_error, worst_excess, worst_output};
use crate::ops::floats;
use crate::passes::{self, Replacement};
use crate::progress::Progress;
use crate::samples::{Origin, Sample};
use serde::Serialize;
use tract_core::internal::*;

/// A voice is heard rather than read by a program, and may show only this part of the usual damage.
const VOICE_DAMAGE: f64 = 0.25;

type Run<'a> = &'a (dyn Fn(&Sample, &[TValue]) -> TractResult<TVec<TValue>> + Sync);

/// Held-out samples of one kind, and what the float graph makes of them.
pub struct Check {
    /// What the samples were taken to be.
    pub inputs: String,
    pub origin: Origin,
    /// The error above which a result is not close, on such samples.
    pub ceiling: Measures,
    pub samples: Vec<Sample>,
    pub(super) outputs: Vec<TVec<TValue>>,
}

/// The error on one kind of input.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckedInputs {
    /// What the samples were taken to be.
    pub inputs: String,
    pub samples: usize,
    pub error: f64,
}

/// What checks on some kinds of input found.
#[derive(Clone, Debug)]
pub struct Findings {
    pub origin: Origin,
    pub checks: Vec<CheckedInputs>,
    /// On the kind with the largest error.
    pub outputs: Vec<OutputError>,
    /// How many times its ceiling the worst kind's damage is.
    pub excess: f64,
}

impl Findings {
    /// `results` has, for each kind of input, what it was taken to be, its number of samples, its ceiling and its outputs' errors.
    pub(super) fn new(origin: Origin, results: Vec<(String, usize, Measures, Vec<OutputError>)>) -> Findings {
        let mut findings = Findings { origin, checks: vec![], outputs: vec![], excess: 0.0 };
        for (inputs, samples, ceiling, outputs) in results {
            let error = worst_error(&outputs);
            findings.excess = findings.excess.max(worst_excess(&outputs, &ceiling));
            if findings.checks.iter().all(|check| check.error < error) {
                findings.outputs = outputs;
            }
            findings.checks.push(CheckedInputs { inputs, samples, error });
        }
        findings
    }

    /// `errors` are by check. Generated inputs beside real ones are a second opinion, and not part of the findings.
    pub fn of(checks: &[Check], errors: &[Vec<OutputError>]) -> Findings {
        let origin = checks.first().map_or(Origin::Generated, |check| check.origin);
        let result = |(check, outputs): (&Check, &Vec<OutputError>)| {
            let judged = outputs.iter().filter(|output| output.judged).cloned().collect();
            (check.inputs.clone(), check.samples.len(), check.ceiling, judged)
        };
        Findings::new(
            origin,
            checks.iter().zip(errors).filter(|(check, _)| check.origin == origin).map(result).collect(),
        )
    }

    pub fn samples(&self) -> usize {
        self.checks.iter().map(|check| check.samples).sum()
    }

    /// How close the model is, in plain words, with the figures that suit its worst output and what they were measured on.
    pub fn verdict(&self) -> String {
        let figures = worst_output(&self.outputs).map_or("it has no outputs to judge".into(), OutputError::summary);
        let (count, plural) = (self.samples(), if self.samples() == 1 { "" } else { "s" });
        let measured = match (self.origin, self.checks.iter().max_by(|a, b| a.error.total_cmp(&b.error))) {
            (Origin::Generated, Some(worst)) if self.checks.len() > 1 => {
                format!("{count} generated samples of {} kinds; the worst was {}", self.checks.len(), worst.inputs)
            }
            (Origin::Generated, Some(only)) => format!("{count} generated sample{plural} of {}", only.inputs),
            _ => format!("{count} real sample{plural}"),
        };
        format!("{}: {figures}, on {measured}.", verdict(self.excess))
    }
}

impl Check {
    /// Whether any output has a value to be compared with.
    pub(super) fn shows_anything(&self) -> bool {
        let shows = |output: &TValue| {
            output.cast_to::<f32>().is_ok_and(|y| floats(&y).is_ok_and(|y| y.iter().any(|y| y.is_normal())))
        };
        self.outputs.iter().flatten().any(shows)
    }
}

impl CalibrationGraph {
    pub(super) fn reference(
        &self,
        inputs: String,
        origin: Origin,
        ceiling: Measures,
        mut samples: Vec<Sample>,
    ) -> TractResult<Check> {
        if let Some((input, _)) = passes::switch(&self.lowered) {
            // So that the whole graph takes the branch that this one has.
            for Sample { inputs, .. } in &mut samples {
                inputs[input] = Tensor::zero_dt(DatumType::Bool, inputs[input].shape())?.into();
            }
        }
        let ceiling = if self.keeps_timing() { ceiling.with_damage_times(VOICE_DAMAGE) } else { ceiling };
        let outputs = self.map(&samples, |_, sample| self.run(sample))?;
        Ok(Check { inputs, origin, ceiling, samples, outputs })
    }

    /// By check, the error of the graph with these weights, run as it will be once it is loaded.
    pub fn check(
        &self,
        checks: &[Check],
        replacements: &[Option<Replacement>],
        progress: &dyn Progress,
    ) -> TractResult<Vec<Vec<OutputError>>> {
        let mut model = self.model.clone();
        passes::swap(
            &mut model,
            replacements,
            !self.settings.float_activations && replacements.iter().any(Option::is_some),
        );
        self.measure(checks, progress, &|sample, expected| {
            let mut pass = self.start(sample);
            self.keep_timing(&mut pass, expected);
            self.finish(&model, pass, sample)
        })
    }

    /// By check, the error of whatever `run` makes of a sample, given the float graph's outputs. It gives the judged outputs.
    pub fn measure(&self, checks: &[Check], progress: &dyn Progress, run: Run) -> TractResult<Vec<Vec<OutputError>>> {
        progress.stage("checking", checks.iter().map(|check| check.samples.len() as u64).sum());
        let measure = |check: &Check| {
            let (mut tally, wave) =
                (Tally::new(&self.outputs), self.runs_at_once(&check.samples).min(4 * rayon::current_num_threads()));
            for (samples, expected) in check.samples.chunks(wave).zip(check.outputs.chunks(wave)) {
                for (expected, found) in
                    expected.iter().zip(self.map(samples, |at, sample| run(sample, &expected[at]))?)
                {
                    tally.add(expected, &found)?;
                    progress.advance(1);
                }
            }
            Ok(tally.finish())
        };
        checks.iter().map(measure).collect()
    }
}
