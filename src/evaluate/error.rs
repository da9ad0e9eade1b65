//! The distance between two models' outputs, summed over samples.

use crate::decoder::arg_max;
use crate::graph::{caches, output_names};
use crate::ops::floats;
use serde::Serialize;
use tract_core::internal::*;
use tract_quant_kernels::Kernel;
use tract_quant_kernels::rows::divergence;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    pub name: String,
    /// The L2 norm of the difference over that of the reference.
    pub relative_error: f64,
    pub cosine: f64,
    pub max_abs_error: f64,
    /// For logits, the share of rows whose largest value is in the same place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top1: Option<f64>,
    /// For logits, the mean KL divergence of a row, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// Whether it counts towards the model's error.
    pub judged: bool,
    /// A measure that adds up over sites, and varies little from sample to sample.
    #[serde(skip)]
    damage: f64,
}

impl OutputError {
    /// KL divergence for logits, and relative error for any other output.
    pub fn error(&self) -> f64 {
        self.kl.unwrap_or(self.relative_error)
    }
}

/// A model's error: that of its worst float output, KV caches aside.
pub fn worst_error(outputs: &[OutputError]) -> f64 {
    outputs.iter().filter(|output| output.judged).map(OutputError::error).fold(0.0, f64::max)
}

/// The damage of the worst output: a KL divergence, or a squared relative error.
pub(crate) fn worst_damage(outputs: &[OutputError]) -> f64 {
    outputs.iter().filter(|output| output.judged).map(|output| output.damage).fold(0.0, f64::max)
}

/// The temperature at which a classifier's damage is measured. A few confident predictions show changes
/// along a few directions only, and would rank sites, or two roundings of a model, by luck.
const SOFT: f32 = 3.0;

#[derive(Clone, Debug)]
pub struct Tally {
    kernel: Kernel,
    outputs: Vec<Sums>,
}

#[derive(Clone, Debug, Default)]
struct Sums {
    name: String,
    judged: bool,
    logits: bool,
    /// Of reference², other², their product, and their difference².
    moments: [f64; 4],
    largest: f64,
    rows: f64,
    kl: f64,
    soft_kl: f64,
    agreed: f64,
}

/// Float outputs other than caches are judged. A model that has none is judged on all it has.
pub fn judged_outputs(model: &TypedModel) -> Vec<usize> {
    let (caches, all) = (caches(model), 0..model.outputs.len());
    let is = |at: usize, kind: fn(&DatumType) -> bool| model.output_fact(at).is_ok_and(|fact| kind(&fact.datum_type));
    let floats: Vec<usize> = all.clone().filter(|&at| !caches[at] && is(at, DatumType::is_float)).collect();
    if floats.is_empty() { all.filter(|&at| is(at, DatumType::is_number)).collect() } else { floats }
}

impl Tally {
    pub fn new(reference: &TypedModel) -> Tally {
        let judged = judged_outputs(reference);
        let sums = |(at, name): (usize, String)| {
            // One logit has no softmax to diverge.
            let several =
                reference.output_fact(at).is_ok_and(|fact| fact.shape.last().is_some_and(|dim| !dim.is_one()));
            Sums { logits: name == "logits" && several, name, judged: judged.contains(&at), ..Sums::default() }
        };
        Tally { kernel: Kernel::best(), outputs: output_names(reference).into_iter().enumerate().map(sums).collect() }
    }

    pub fn add(&mut self, reference: &[TValue], other: &[TValue]) -> TractResult<()> {
        for ((sums, reference), other) in self.outputs.iter_mut().zip(reference).zip(other) {
            if reference.shape() != other.shape() {
                [sums.moments[3], sums.largest, sums.kl, sums.soft_kl] = [f64::INFINITY; 4];
            } else if reference.datum_type() != DatumType::String && reference.len() > 0 {
                let width = reference.shape().last().copied().unwrap_or(1);
                sums.add(
                    self.kernel,
                    floats(&*reference.cast_to::<f32>()?)?,
                    floats(&*other.cast_to::<f32>()?)?,
                    width,
                    reference.rank() < 3,
                );
            }
        }
        Ok(())
    }

    pub fn finish(&self) -> Vec<OutputError> {
        self.outputs.iter().map(Sums::finish).collect()
    }
}

impl Sums {
    fn add(&mut self, kernel: Kernel, reference: &[f32], other: &[f32], width: usize, classes: bool) {
        for (&a, &b) in reference.iter().zip(other) {
            // Infinities and NaNs that both models give are no error.
            if a.is_finite() || (a != b && !(a.is_nan() && b.is_nan())) {
                let (a, b) = (f64::from(a), f64::from(b));
                let [aa, bb, ab, dd] = self.moments;
                self.moments = [aa + a * a, bb + b * b, ab + a * b, dd + (a - b) * (a - b)];
                self.largest = if (a - b).abs() > self.largest { (a - b).abs() } else { self.largest };
            }
        }
        for (a, b) in reference.chunks(width).zip(other.chunks(width)).filter(|_| self.logits) {
            if !a.iter().any(|a| a.is_nan()) {
                let (kl, soften) =
                    (divergence(kernel, a, b), |row: &[f32]| row.iter().map(|logit| logit / SOFT).collect::<Vec<_>>());
                self.kl += kl;
                self.soft_kl +=
                    if classes { divergence(kernel, &soften(a), &soften(b)) * f64::from(SOFT * SOFT) } else { kl };
            }
            self.agreed += f64::from(arg_max(a) == arg_max(b));
            self.rows += 1.0;
        }
    }

    fn finish(&self) -> OutputError {
        let [aa, bb, ab, dd] = self.moments;
        let bounded = |error: f64| if error.is_nan() { f64::INFINITY } else { error.max(0.0) };
        OutputError {
            name: self.name.clone(),
            relative_error: if dd == 0.0 { 0.0 } else { bounded((dd / aa).sqrt()) },
            cosine: if dd == 0.0 { 1.0 } else { ab / (aa * bb).sqrt() },
            max_abs_error: if dd.is_nan() { f64::INFINITY } else { self.largest },
            top1: self.logits.then(|| self.agreed / self.rows.max(1.0)),
            kl: self.logits.then(|| bounded(self.kl / self.rows.max(1.0))),
            judged: self.judged,
            damage: if dd == 0.0 { 0.0 } else { bounded(if self.logits { self.soft_kl / self.rows } else { dd / aa }) },
        }
    }
}
