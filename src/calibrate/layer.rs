//! Fitting the weights of one node to the inputs that it gets in the float graph and in the quantized one.

use super::algebra::Matrix;
use super::fit::{Fitted, Fitter, Noise};
use super::graph::CalibrationGraph;
use super::moments::Moments;
use super::pass::Pass;
use super::select::{Likeness, Selection};
use crate::encode::scales::{code, inverse, level};
use crate::encode::{Encoded, encode, is_ggml};
use crate::ops::recurrent::Recurrent;
use crate::ops::{Linear, floats};
use crate::weight::Weight;
use rayon::prelude::*;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, FloatMatrix, Input, Precision};

/// A site to quantize.
pub struct Target<'a> {
    /// By scale search, in the format that it is to have. It stands wherever fitting does no better.
    pub plain: &'a Encoded,
    /// The site's share of the damage that the finished model is expected to have.
    pub damage_share: f64,
    /// Whether its activations may have a scale for each 128.
    pub coarse: bool,
    /// A site with several users takes no bias or drift correction from one of them.
    pub shared: bool,
}

/// The damping that real inputs get.
pub(super) const DAMPING: f32 = 0.08;

/// How far to believe what the samples show.
#[derive(Clone, Copy)]
struct Caution {
    /// How hard `xᵀx` is pulled towards its diagonal.
    damping: f32,
    /// The part of each drift correction that is made.
    trust: f32,
}

impl Caution {
    /// With a damping of 0.01, SmolLM2's KL divergence is 0.13, and with 0.1 it is 0.09. On made-up images, ResNet-50's
    /// is 0.08 with 0.7 and 0.06 with 0.2, while ViT's is 0.010 with 1.1 and 0.014 with 0.35.
    fn towards(likeness: Likeness, focused: bool, wary: bool) -> Caution {
        let (damping, trust) = match likeness {
            // A focus rests on one row of each sample, however many others there are.
            Likeness::Close if focused => (0.35, 0.4),
            Likeness::Close => (DAMPING, 1.0),
            Likeness::Partial => (0.2, 0.8),
            Likeness::Distant if focused => (1.1, 0.25),
            Likeness::Distant => (0.2, 0.6),
        };
        let (damping, trust) = if wary { (4.0 * damping, trust / 4.0) } else { (damping, trust) };
        Caution { damping, trust }
    }
}

/// The weight of the one position that a model's outputs are read from, beside all the others'.
const FOCUS: f32 = 0.3;

/// The most rows, and values, that one site is fitted on.
const MAX_ROWS: usize = 32_768;
const MAX_VALUES: f64 = (48 << 20) as f64;
/// A site keeps its scale search if it has more columns than the second of these. From the first on, it does if its `xᵀx`
/// would be several times the size of the whole model.
const MAX_COLS: [f64; 2] = [4608.0, 16_384.0];
/// A site with its fitted blocks.
type Fit = (usize, Encoded);

/// What every node of a walk is fitted with.
pub struct LayerFitter<'a> {
    graph: &'a CalibrationGraph,
    selection: &'a Selection,
    targets: &'a [Option<Target<'a>>],
    /// The most columns that a site may have to be fitted. The moments of all its groups are held at once, so it is less with several.
    widest: f64,
    caution: Caution,
}

impl<'a> LayerFitter<'a> {
    pub fn new(
        graph: &'a CalibrationGraph,
        selection: &'a Selection,
        targets: &'a [Option<Target<'a>>],
        wary: bool,
    ) -> Self {
        let widest = (2.0 * graph.weight_count().sqrt()).clamp(MAX_COLS[0], MAX_COLS[1]).min(graph.memory.widest());
        let caution = Caution::towards(selection.likeness, graph.focus.is_some(), wary);
        LayerFitter { graph, selection, targets, widest, caution }
    }

    /// Fits those of the node's sites that are `fresh`, and that fitting suits. `passes` has, for each sample, the float
    /// graph and the quantized one as they are before the node.
    pub fn fit(&self, node: &TypedNode, fresh: &[&Arc<Weight>], passes: &[[Pass; 2]]) -> TractResult<Vec<Fit>> {
        // An integer scheme says for itself how to round.
        let suits = |weight: &&&Arc<Weight>| {
            weight.cols() as f64 * (weight.groups as f64).sqrt() <= self.widest
                && self.targets[weight.site].as_ref().is_some_and(|target| is_ggml(&target.plain.matrix))
        };
        let sites: Vec<usize> = fresh.iter().filter(suits).map(|weight| weight.site).collect();
        match (node.op_as::<Linear>(), node.op_as::<Recurrent>()) {
            (Some(op), _) if !sites.is_empty() => self.fit_products(node, op, &sites, passes),
            (_, Some(op)) if !sites.is_empty() => self.fit_recurrent(node, op, fresh[0], passes),
            _ => Ok(vec![]),
        }
    }

    fn row_limit(&self, cols: usize, groups: usize) -> usize {
        let least = if self.selection.likeness == Likeness::Distant { 6144.0 } else { 8192.0 };
        let wanted = (self.selection.effort * (32 * cols).min(MAX_ROWS) as f64).max(least);
        wanted.min(MAX_VALUES * self.selection.space / (cols * groups) as f64) as usize
    }

    fn is_alone(&self, site: usize) -> bool {
        self.targets[site].as_ref().is_some_and(|target| !target.shared)
    }

    /// By sample, the values in the float graph and in the quantized one.
    fn values(&self, passes: &[[Pass; 2]], outlet: OutletId) -> TractResult<[Vec<TValue>; 2]> {
        let side = |side: usize| {
            passes.iter().map(|passes| passes[side].value(&self.graph.model, outlet)).collect::<TractResult<_>>()
        };
        Ok([side(0)?, side(1)?])
    }

    fn fit_products(
        &self,
        node: &TypedNode,
        op: &Linear,
        fresh: &[usize],
        passes: &[[Pass; 2]],
    ) -> TractResult<Vec<Fit>> {
        let (cols, inputs) = (op.branches[0].main.weight.cols(), self.values(passes, node.inputs[0])?);
        let counts = inputs[0].iter().map(|x| Ok(op.input(x, 0)?.rows())).collect::<TractResult<Vec<_>>>()?;
        let focus = |sample: usize, row: usize| match (self.graph.focus, inputs[0][sample].shape()) {
            (Some(position), &[_, length, _]) if op.geometry.is_none() && row % length == position => {
                (FOCUS * length as f32).sqrt().max(1.0)
            }
            _ => 1.0,
        };
        let picks = pick_rows(&counts, self.row_limit(cols, op.groups()), &focus);
        let emphasis: Vec<f32> = picks
            .iter()
            .enumerate()
            .flat_map(|(sample, rows)| rows.iter().map(move |&row| focus(sample, row)))
            .collect();
        let centred = op.projections().any(|p| p.bias.is_some()) && fresh.iter().all(|&site| self.is_alone(site));
        let (mut fitters, mut fits) = (Vec::new(), Vec::new());
        for group in 0..op.groups() {
            let [float, x] = inputs.each_ref().map(|values| gather(values, &picks, cols, &|x| op.input(x, group)));
            let Some(moments) = Moments::new(x?, float?, &emphasis, centred, self.caution.damping) else {
                return Ok(fits);
            };
            fitters.push(Fitter::new(moments));
        }

        let mut residuals = node.inputs[1..].iter();
        for branch in &op.branches {
            let residual = if branch.residual { residuals.next() } else { None };
            let residual = residual.filter(|_| {
                branch.gate.is_none()
                    && branch.main.factors.is_none()
                    && branch.main.activation == Default::default()
                    && op.groups() == 1
            });
            for weight in branch.projections().map(|p| &p.weight).filter(|weight| fresh.contains(&weight.site)) {
                let drift = |&outlet: &OutletId| {
                    let rows = |values: &Vec<TValue>| {
                        gather(values, &picks, weight.rows(), &|x| Ok(Input::matrix(floats(x)?, weight.rows())))
                    };
                    let [float, quantized] = self.values(passes, outlet)?.each_ref().map(rows);
                    let mut drift = float?;
                    drift.add(-1.0, &quantized?);
                    TractResult::Ok(drift)
                };
                let drift = residual.filter(|_| self.is_alone(weight.site)).map(drift).transpose()?;
                fits.extend(self.fit_site(weight, &fitters, centred, drift));
            }
        }
        Ok(fits)
    }

    /// The weight of a recurrent layer's state. The states that it meets are those from before it is rounded.
    fn fit_recurrent(
        &self,
        node: &TypedNode,
        op: &Recurrent,
        weight: &Weight,
        passes: &[[Pass; 2]],
    ) -> TractResult<Vec<Fit>> {
        let states = |side: usize| {
            let of_sample = |passes: &[Pass; 2]| op.multiplied_rows(&passes[side].inputs(&self.graph.model, node)?);
            passes.par_iter().map(of_sample).collect::<TractResult<Vec<_>>>()
        };
        let (states, cols, mut fitters) = ([states(0)?, states(1)?], weight.cols(), Vec::new());
        for group in 0..weight.groups {
            let values = states
                .each_ref()
                .map(|side| side.iter().map(|groups| groups[group].clone().into()).collect::<Vec<TValue>>());
            let counts: Vec<usize> = values[0].iter().map(|rows| rows.shape()[0]).collect();
            let picks = pick_rows(&counts, self.row_limit(cols, weight.groups), &|_, _| 1.0);
            let [float, x] =
                values.each_ref().map(|values| gather(values, &picks, cols, &|x| Ok(Input::matrix(floats(x)?, cols))));
            let emphasis = vec![1.0; picks.iter().map(Vec::len).sum()];
            let Some(moments) = Moments::new(x?, float?, &emphasis, false, self.caution.damping) else {
                return Ok(vec![]);
            };
            fitters.push(Fitter::new(moments));
        }
        Ok(self.fit_site(weight, &fitters, false, None).into_iter().collect())
    }

    /// `fitters` are by group. `residual` is the drift of what is added to the product's output.
    fn fit_site(&self, weight: &Weight, fitters: &[Fitter], biased: bool, mut residual: Option<Matrix>) -> Option<Fit> {
        let (matrix, target) = (weight.as_float()?, self.targets[weight.site].as_ref()?);
        let activations = match fitters {
            [only] => choose_activations(&only.noise(matrix, target.plain), target),
            _ => Precision::Per32,
        };
        let (len, trust) = (weight.rows() / fitters.len(), if target.shared { 0.0 } else { self.caution.trust });
        let fit = |(group, fitter): (usize, &Fitter)| {
            fitter.fit(matrix, group * len..(group + 1) * len, target.plain, activations, trust, residual.take())
        };
        let groups: Vec<Fitted> = fitters.iter().enumerate().map(fit).collect();
        Some((weight.site, assemble(matrix, target.plain, &groups, biased)))
    }
}

/// For each sample, the rows to use, so that there are about `limit` in all. Those in focus are favoured.
fn pick_rows(counts: &[usize], limit: usize, focus: &dyn Fn(usize, usize) -> f32) -> Vec<Vec<usize>> {
    let (share, mut rng) = (limit as f32 / counts.iter().sum::<usize>() as f32, fastrand::Rng::with_seed(7));
    counts
        .iter()
        .enumerate()
        .map(|(sample, &count)| (0..count).filter(|&row| rng.f32() < share * focus(sample, row).powi(2)).collect())
        .collect()
}

fn gather<'a>(
    values: &'a [TValue],
    picks: &[Vec<usize>],
    cols: usize,
    input: &(dyn Fn(&'a Tensor) -> TractResult<Input<'a>> + Sync),
) -> TractResult<Matrix> {
    let mut matrix = Matrix::zeros(picks.iter().map(Vec::len).sum(), cols);
    let mut rest = &mut matrix.values[..];
    let parts: Vec<&mut [f32]> = picks.iter().filter_map(|rows| rest.split_off_mut(..rows.len() * cols)).collect();
    parts
        .into_par_iter()
        .zip(values)
        .zip(picks)
        .try_for_each(|((out, x), rows)| input(x).map(|x| x.read_rows(rows.iter().copied(), out)))?;
    Ok(matrix)
}

/// A site keeps float activations if rounding them would cause this share of the model's damage.
const FLOAT_SHARE: f64 = 0.05;

fn choose_activations(noise: &Noise, target: &Target) -> Precision {
    // Calibration takes out over half of the weights' noise, and none of the activations'.
    if target.damage_share * noise.activations / (0.4 * noise.weights) > FLOAT_SHARE {
        Precision::Float
    } else if target.coarse {
        Precision::Per128
    } else {
        Precision::Per32
    }
}

fn assemble(matrix: &FloatMatrix, plain: &Encoded, groups: &[Fitted], biased: bool) -> Encoded {
    let (bits, len) = (plain.matrix.bits, groups[0].values.rows());
    let encoded = encode(matrix, bits, groups[0].activations, |row, _, scales, codes| {
        let (group, row) = (&groups[row / len], row % len);
        scales.copy_from_slice(&group.scales[row * scales.len()..][..scales.len()]);
        for ((values, scale), codes) in group.values.row(row).chunks(BLOCK).zip(scales).zip(codes) {
            let inverse = inverse(scale.to_f32());
            codes.iter_mut().zip(values).for_each(|(out, value)| *out = code(bits, level(bits, value * inverse)));
        }
    });
    let bias = groups.iter().flat_map(|group| &group.bias).copied();
    Encoded { bias: biased.then(|| bias.collect()), ..encoded }
}
