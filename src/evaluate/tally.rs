//! Summing up the differences between two models' outputs, sample by sample.

use super::error::{Measures, OutputError, OutputKind};
use super::outputs::{Form, Output};
use super::pairing::pair;
use crate::decoder::arg_max;
use crate::ops::floats;
use tract_core::internal::*;
use tract_quant_kernels::Kernel;
use tract_quant_kernels::rows::divergence;

/// The temperature at which a classifier's damage is measured. A few confident predictions show changes
/// along a few directions only, and would rank sites, or two roundings of a model, by luck.
const SOFT: f32 = 3.0;
/// Channels are judged apart from those that are this many times as large, as a detector's scores are from its boxes.
const CHANNEL_GAP: f64 = 8.0;
const MOST_CHANNELS: usize = 4096;
/// Logits have a long tail of high values, which an embedding lacks. A head with this skew, and with at least
/// `FEWEST_CLASSES` values to show it, holds logits.
const LOGIT_SKEW: f64 = 0.3;
const FEWEST_CLASSES: usize = 10;
/// Logits stay closer than this to their row's mean, in the root mean square.
const LOGIT_SPREAD: f64 = 15.0;
/// A row of an embedding has at least this many values.
const SHORTEST_EMBEDDING: usize = 64;

#[derive(Clone, Debug)]
pub struct Tally {
    outputs: Vec<(Output, Sums)>,
}

#[derive(Clone, Debug, Default)]
struct Sums {
    /// The rank and the length of a row in the last sample. Zero before the first.
    rank: usize,
    width: usize,
    /// Of reference², other², their product, and their difference².
    moments: [f64; 4],
    largest: f64,
    /// The values of the reference that are finite, and all of them.
    finite: usize,
    values: usize,
    /// By axis from the last, and by channel along it: of reference² and difference². `None` once its length has varied.
    channels: Vec<Option<Vec<[f64; 2]>>>,
    /// Of the reference's squares about each row's mean, and of each row's skew.
    centred: f64,
    skew: f64,
    /// Of rows, or of labels: how many there were, and how many had the same top choice.
    rows: f64,
    agreed: f64,
    kl: f64,
    soft_kl: f64,
    /// Of the divergence between sigmoids, and of the reference's sigmoids, at least 1 for each row.
    sigmoid_kl: f64,
    positives: f64,
    /// Whether the reference's rows sum to 1, as they are or as exponents.
    normalized: Option<Normalized>,
    /// Of the rows of the longer output, and of those that the shorter lacks.
    listed: f64,
    unpaired: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Normalized {
    Probabilities,
    Logarithms,
    No,
}

impl Tally {
    pub fn new(outputs: &[Output]) -> Tally {
        Tally { outputs: outputs.iter().map(|output| (output.clone(), Sums::default())).collect() }
    }

    pub fn add(&mut self, reference: &[TValue], other: &[TValue]) -> TractResult<()> {
        for (((output, sums), reference), other) in self.outputs.iter_mut().zip(reference).zip(other) {
            let (a, b) = (reference.shape(), other.shape());
            let differing: TVec<usize> = (0..a.len().min(b.len())).filter(|&axis| a[axis] != b[axis]).collect();
            if reference.datum_type() == DatumType::String {
                continue;
            } else if a.len() != b.len() || differing.len() > 1 {
                (sums.listed, sums.unpaired) = (sums.listed + 1.0, f64::INFINITY);
            } else if let Some(axis) = differing.first().copied().or(output.picked_axis.filter(|&axis| axis < a.len()))
            {
                let pairs = pair(reference, other, axis)?;
                (sums.listed, sums.unpaired) = (sums.listed + pairs.rows as f64, sums.unpaired + pairs.unpaired as f64);
                // A row that spans other axes is no longer one of logits.
                let whole = a.last() == Some(&pairs.width) || output.form == Form::Labels;
                let shape = [pairs.reference.len() / pairs.width.max(1), pairs.width];
                // The faint bands of a spectrum are not channels to be judged apart.
                let shape = if pairs.spectral { &[pairs.reference.len()][..] } else { &shape };
                sums.add(if whole { output.form } else { Form::Values }, &pairs.reference, &pairs.other, shape);
            } else {
                // An image of logits has its classes before its pixels.
                let by_pixel = a.len() == 4 && matches!(output.form, Form::Logits | Form::SoftmaxLogits) && a[1] < a[3];
                let [a, b] = [reference, other].map(|tensor| match (tensor.cast_to::<f32>()?, by_pixel) {
                    (tensor, true) => tensor.into_owned().move_axis(1, 3).map(Cow::Owned),
                    (tensor, false) => Ok(tensor),
                });
                let (a, b) = (a?, b?);
                sums.add(output.form, floats(&a)?, floats(&b)?, a.shape());
            }
        }
        Ok(())
    }

    pub fn finish(&self) -> Vec<OutputError> {
        self.outputs.iter().map(|(output, sums)| sums.finish(output)).collect()
    }
}

impl Sums {
    fn add(&mut self, form: Form, reference: &[f32], other: &[f32], shape: &[usize]) {
        if reference.is_empty() {
            return;
        }
        (self.rank, self.width, self.values) =
            (shape.len(), shape.last().copied().unwrap_or(1), self.values + reference.len());
        for (&a, &b) in reference.iter().zip(other) {
            // Infinities and NaNs that both models give are no error.
            if a.is_finite() || (a != b && !(a.is_nan() && b.is_nan())) {
                let (a, b) = (f64::from(a), f64::from(b));
                let [aa, bb, ab, dd] = self.moments;
                self.moments = [aa + a * a, bb + b * b, ab + a * b, dd + (a - b) * (a - b)];
                self.largest = if (a - b).abs() > self.largest { (a - b).abs() } else { self.largest };
                self.finite += 1;
            }
        }
        let rows = reference.chunks(self.width).zip(other.chunks(self.width));
        if form == Form::Labels {
            self.agreed += reference.iter().zip(other).filter(|(a, b)| a == b).count() as f64;
            self.rows += reference.len() as f64;
            return;
        }
        let normalized = normalized(reference, self.width);
        self.normalized =
            Some(if self.normalized.is_none_or(|before| before == normalized) { normalized } else { Normalized::No });
        match (normalized, form) {
            (Normalized::Probabilities, _) => {
                let logarithms = |row: &[f32]| row.iter().map(|p| p.max(1e-30).ln()).collect::<Vec<_>>();
                rows.for_each(|(a, b)| self.add_logits(&logarithms(a), &logarithms(b), false));
            }
            (Normalized::Logarithms, _) | (_, Form::SoftmaxLogits) => {
                rows.for_each(|(a, b)| self.add_logits(a, b, false))
            }
            (_, Form::Logits) => rows.for_each(|(a, b)| self.add_logits(a, b, true)),
            (_, Form::Head) if shape.len() < 4 => rows.for_each(|(a, b)| {
                self.add_logits(a, b, true);
                self.add_spread(a);
            }),
            _ => {}
        }
        if normalized == Normalized::No && matches!(form, Form::Head | Form::Values) {
            self.add_channels(reference, other, shape);
        }
    }

    fn add_logits(&mut self, reference: &[f32], other: &[f32], sigmoids: bool) {
        if reference.iter().any(|logit| logit.is_nan()) {
            return;
        }
        let (kernel, soften) = (Kernel::best(), |row: &[f32]| row.iter().map(|logit| logit / SOFT).collect::<Vec<_>>());
        let kl = divergence(kernel, reference, other);
        self.kl += kl;
        self.soft_kl += if self.rank < 3 {
            divergence(kernel, &soften(reference), &soften(other)) * f64::from(SOFT * SOFT)
        } else {
            kl
        };
        self.agreed += f64::from(arg_max(reference) == arg_max(other));
        self.rows += 1.0;
        if sigmoids {
            let (softplus, mut positives) = (|x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p(), 0.0);
            for (&a, &b) in reference.iter().zip(other).filter(|(a, _)| a.is_finite()) {
                let (a, b) = (f64::from(a), f64::from(b));
                let probability = (a - softplus(a)).exp();
                self.sigmoid_kl += softplus(b) - softplus(a) - probability * (b - a);
                positives += probability;
            }
            self.positives += positives.max(1.0);
        }
    }

    fn add_spread(&mut self, row: &[f32]) {
        let len = row.len() as f64;
        let mean = row.iter().copied().map(f64::from).sum::<f64>() / len;
        let [squares, cubes] = [2, 3].map(|power| row.iter().map(|&x| (f64::from(x) - mean).powi(power)).sum::<f64>());
        if squares.is_normal() {
            (self.centred, self.skew) = (self.centred + squares, self.skew + cubes / len / (squares / len).powf(1.5));
        }
    }

    /// Channels are on the last axis, or on the one after the batch.
    fn add_channels(&mut self, reference: &[f32], other: &[f32], shape: &[usize]) {
        let axes = [shape.len().checked_sub(1).filter(|&last| last > 0), Some(1).filter(|_| shape.len() > 2)];
        if self.channels.is_empty() {
            self.channels =
                axes.map(|axis| Some(vec![[0.0; 2]; Some(shape[axis?]).filter(|&len| len <= MOST_CHANNELS)?])).into();
        }
        for (axis, slot) in axes.into_iter().zip(&mut self.channels) {
            slot.take_if(|channels| axis.is_none_or(|axis| shape[axis] != channels.len()));
            let Some((axis, channels)) = axis.zip(slot.as_mut()) else { continue };
            let run: usize = shape[axis + 1..].iter().product();
            for (a, b) in reference.chunks(run * channels.len()).zip(other.chunks(run * channels.len())) {
                for ((a, b), [energy, noise]) in a.chunks(run).zip(b.chunks(run)).zip(channels.iter_mut()) {
                    for (&a, &b) in a.iter().zip(b).filter(|(a, _)| a.is_finite()) {
                        (*energy, *noise) = (*energy + f64::from(a).powi(2), *noise + f64::from(a - b).powi(2));
                    }
                }
            }
        }
    }

    /// The squared relative error of the channels under the first wide gap in size, if there are enough to matter.
    fn small_channels(&self) -> f64 {
        let error = |channels: &Vec<[f64; 2]>| {
            let mut sorted = channels.clone();
            sorted.sort_by(|a, b| b[0].total_cmp(&a[0]));
            let gap = sorted.windows(2).position(|pair| pair[0][0] > CHANNEL_GAP * CHANNEL_GAP * pair[1][0])?;
            let small = &sorted[gap + 1..];
            let [energy, noise] = [0, 1].map(|part| small.iter().map(|channel| channel[part]).sum::<f64>());
            let live = small.iter().filter(|channel| channel[0] > 0.0).count();
            (8 * live >= sorted.len()).then_some(noise / energy)
        };
        self.channels.iter().flatten().filter_map(error).fold(0.0, f64::max)
    }

    fn kind(&self, form: Form) -> OutputKind {
        let skewed = self.width >= FEWEST_CLASSES
            && self.skew > LOGIT_SKEW * self.rows
            && self.centred < LOGIT_SPREAD.powi(2) * self.values as f64;
        match (form, self.normalized) {
            (Form::Labels, _) => OutputKind::Labels,
            // One logit has no softmax to diverge.
            _ if self.width < 2 || self.rows == 0.0 && self.finite > 0 && form != Form::Values => OutputKind::Values,
            (_, Some(Normalized::Probabilities)) => OutputKind::Probabilities,
            (_, Some(Normalized::Logarithms)) | (Form::Logits | Form::SoftmaxLogits, _) => OutputKind::Logits,
            (Form::Head, _) if skewed => OutputKind::Logits,
            _ if (SHORTEST_EMBEDDING..=MOST_CHANNELS).contains(&self.width)
                && (2..=3).contains(&self.rank)
                && self.listed == 0.0 =>
            {
                OutputKind::Embedding
            }
            _ => OutputKind::Values,
        }
    }

    fn finish(&self, output: &Output) -> OutputError {
        let ([aa, bb, ab, dd], kind) = (self.moments, self.kind(output.form));
        // A NaN on one side, or nothing but NaNs and infinities on both, can show no likeness.
        let broken = !dd.is_finite() || (self.finite == 0 && self.values > 0);
        let ratio = |part: f64, whole: f64| match part / whole {
            _ if broken => f64::INFINITY,
            _ if part == 0.0 => 0.0,
            ratio if ratio.is_nan() => f64::INFINITY,
            ratio => ratio.max(0.0),
        };
        let (kl, sigmoid_kl, squared) =
            (ratio(self.kl, self.rows), ratio(self.sigmoid_kl, self.positives), ratio(dd, aa));
        let (divergence, squared_distance, soft) = match kind {
            OutputKind::Labels => (0.0, 0.0, 0.0),
            OutputKind::Logits => (kl.max(sigmoid_kl), 0.0, ratio(self.soft_kl, self.rows).max(sigmoid_kl)),
            OutputKind::Probabilities if self.rank < 3 => (kl, 0.0, ratio(self.soft_kl, self.rows)),
            OutputKind::Probabilities => (kl, squared, kl),
            _ if output.form == Form::Logits => (sigmoid_kl, squared, sigmoid_kl),
            _ => (
                0.0,
                squared.max(self.small_channels()).max(if self.centred > 0.0 { dd / self.centred } else { 0.0 }),
                0.0,
            ),
        };
        let relabelled = if kind == OutputKind::Labels { ratio(self.rows - self.agreed, self.rows) } else { 0.0 };
        let unpaired = ratio(self.unpaired, self.listed);
        let changed = if unpaired < 1.0 { unpaired + (1.0 - unpaired) * relabelled } else { unpaired };
        let has_rows = matches!(kind, OutputKind::Logits | OutputKind::Probabilities);
        OutputError {
            name: output.name.clone(),
            kind,
            relative_error: squared.sqrt(),
            cosine: if dd == 0.0 && !broken { 1.0 } else { ab / (aa * bb).sqrt() },
            max_abs_error: if broken { f64::INFINITY } else { self.largest },
            top1: if kind == OutputKind::Labels {
                Some((1.0 - changed).max(0.0))
            } else {
                has_rows.then(|| self.agreed / self.rows.max(1.0))
            },
            kl: has_rows.then_some(kl),
            judged: output.judged,
            measures: Measures { divergence, distance: squared_distance.sqrt(), changed },
            damage: if output.ranked { soft.max(squared_distance).max(changed * changed) } else { 0.0 },
        }
    }
}

fn normalized(values: &[f32], width: usize) -> Normalized {
    let all_sum_to_one = |share: fn(f32) -> f32| {
        let sums_to_one = |row: &[f32]| {
            row.iter().all(|&x| (0.0..=1.0).contains(&share(x)))
                && (row.iter().map(|&x| f64::from(share(x))).sum::<f64>() - 1.0).abs() < 4e-3
        };
        width > 1 && values.chunks(width).all(sums_to_one)
    };
    match () {
        () if all_sum_to_one(|x| x) => Normalized::Probabilities,
        () if all_sum_to_one(f32::exp) => Normalized::Logarithms,
        () => Normalized::No,
    }
}
