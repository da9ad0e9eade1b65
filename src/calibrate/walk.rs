//! One walk through the graph, with the float graph and the quantized one side by side.
//!
//! All samples move a node at a time, so each site is fitted to the inputs that it will really get,
//! and memory holds only the values that are live at one node.

use super::algebra::Matrix;
use super::draw::Likeness;
use super::fit::{Fitted, Fitter, Noise};
use super::moments::Moments;
use super::pass::Pass;
use super::rig::Rig;
use crate::encode::scales::{code, inverse, level};
use crate::encode::{Encoded, encode, is_ggml};
use crate::ops::{Linear, floats};
use crate::passes::{Replacement, swap_op, weights};
use crate::progress::Progress;
use crate::samples::Sample;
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
    /// With a damping of 0.01, SmolLM2's KL divergence is 0.13, and with 0.1 it is 0.09. ViT comes out
    /// worse than by scale search if generated pictures are believed as real ones are.
    fn towards(likeness: Likeness, focused: bool) -> Caution {
        let (damping, trust) = match likeness {
            // A focus rests on one row of each sample, however many others there are.
            Likeness::Close if focused => (0.35, 0.4),
            Likeness::Close => (DAMPING, 1.0),
            Likeness::Partial => (0.2, 0.8),
            Likeness::Distant => (0.7, 0.3),
        };
        Caution { damping, trust }
    }
}

/// The weight of the one position that a model's outputs are read from, beside all the others'.
const FOCUS: f32 = 0.3;

/// The most rows, and values, that one site is fitted on.
const MAX_ROWS: usize = 32_768;
const MAX_VALUES: f64 = (48 << 20) as f64;
/// A wider site keeps its scale search: its `xᵀx` alone would take over a gigabyte.
const MAX_COLS: f64 = 16_384.0;

/// `targets` is by site, and so is the result.
pub fn walk(
    rig: &Rig,
    samples: &[Sample],
    likeness: Likeness,
    targets: &[Option<Target>],
    progress: &dyn Progress,
) -> TractResult<Vec<Option<Encoded>>> {
    let model = &rig.model;
    let passes = samples.iter().map(|sample| [(); 2].map(|()| rig.start(sample))).collect();
    let mut walk = Walk {
        rig,
        targets,
        passes,
        caution: Caution::towards(likeness, rig.focus.is_some()),
        encoded: targets.iter().map(|t| t.as_ref().map(|t| t.plain.clone())).collect(),
    };

    let size =
        |id: usize| weights(&*model.node(id).op).map(|weight| (weight.rows() + weight.cols()) as u64).sum::<u64>();
    let steps = &rig.steps[..rig.steps.len().min(rig.last_new_site() + 1)];
    progress.stage(
        "calibrating",
        steps.iter().filter(|step| model.node(step.0).op_is::<Linear>()).map(|step| size(step.0)).sum(),
    );
    let mut replacements: Vec<Option<Replacement>> = vec![None; targets.len()];
    for (index, (id, done)) in steps.iter().enumerate() {
        let (node, mut op) = (model.node(*id), model.node(*id).op.clone());
        let fresh: Vec<usize> = weights(&*op)
            .map(|weight| weight.site)
            .filter(|&site| targets[site].is_some() && replacements[site].is_none())
            .collect();
        if let Some(linear) = node.op_as::<Linear>() {
            walk.calibrate(node, linear, &fresh)?;
            progress.advance(size(*id));
        }
        for weight in weights(&*op).filter(|weight| fresh.contains(&weight.site)) {
            replacements[weight.site] =
                walk.encoded[weight.site].as_ref().map(|encoded| Replacement::new(weight, encoded));
        }
        if index + 1 == steps.len() {
            break;
        }
        swap_op(&mut *op, &replacements, !rig.settings.float_activations);
        // Where float panels are not kept, all the samples still share them.
        let _panels: Vec<_> = node
            .op_as::<Linear>()
            .into_iter()
            .flat_map(|op| op.projections().map(|p| p.weight.packed(op.arithmetic)))
            .collect();
        walk.passes.par_iter_mut().zip(samples).try_for_each(|([float, quantized], sample)| {
            let both = float.step(model, node, &*node.op, done).and_then(|()| quantized.step(model, node, &*op, done));
            both.with_context(|| format!("cannot run the model on {}", sample.name))
        })?;
    }
    Ok(walk.encoded)
}

struct Walk<'a> {
    rig: &'a Rig,
    targets: &'a [Option<Target<'a>>],
    /// For each sample, the float graph and the quantized one.
    passes: Vec<[Pass; 2]>,
    caution: Caution,
    encoded: Vec<Option<Encoded>>,
}

impl Walk<'_> {
    fn values(&self, side: usize, outlet: OutletId) -> TractResult<Vec<TValue>> {
        self.passes.iter().map(|passes| passes[side].value(&self.rig.model, outlet)).collect()
    }

    /// Fits those of the node's sites that are `fresh`.
    fn calibrate(&mut self, node: &TypedNode, op: &Linear, fresh: &[usize]) -> TractResult<()> {
        let cols = op.branches[0].main.weight.cols();
        let [float, quantized] = [self.values(0, node.inputs[0])?, self.values(1, node.inputs[0])?];
        // An integer scheme says for itself how to round.
        let fresh: Vec<usize> = fresh
            .iter()
            .copied()
            .filter(|&site| self.targets[site].as_ref().is_some_and(|target| is_ggml(&target.plain.matrix)))
            .collect();
        // Shapes can depend on values, and then the two graphs may disagree on them.
        if fresh.is_empty()
            || cols as f64 > MAX_COLS * self.rig.room.share.sqrt()
            || float.iter().zip(&quantized).any(|(a, b)| a.shape() != b.shape())
        {
            return Ok(());
        }
        let counts = float.iter().map(|x| Ok(op.input(x, 0)?.rows())).collect::<TractResult<Vec<_>>>()?;
        let focus = |sample: usize, row: usize| match (self.rig.focus, float[sample].shape()) {
            (Some(position), &[_, length, _]) if op.geometry.is_none() && row % length == position => {
                (FOCUS * length as f32).sqrt().max(1.0)
            }
            _ => 1.0,
        };
        let picks = pick_rows(
            &counts,
            (32 * cols).clamp(8192, MAX_ROWS).min((MAX_VALUES * self.rig.room.share) as usize / cols),
            &focus,
        );
        let emphasis: Vec<f32> = picks
            .iter()
            .enumerate()
            .flat_map(|(sample, rows)| rows.iter().map(move |&row| focus(sample, row)))
            .collect();
        let alone = |site: usize| self.targets[site].as_ref().is_some_and(|target| !target.shared);
        let centred = op.projections().any(|p| p.bias.is_some()) && fresh.iter().all(|&site| alone(site));
        let mut fitters = Vec::new();
        for group in 0..op.groups() {
            let [x, float] = [&quantized, &float].map(|values| gather(values, &picks, cols, &|x| op.input(x, group)));
            let Some(moments) = Moments::new(x?, float?, &emphasis, centred, self.caution.damping) else {
                return Ok(());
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
            for projection in branch.projections().filter(|p| fresh.contains(&p.weight.site)) {
                let (site, rows) = (projection.weight.site, projection.weight.rows());
                let (Some(matrix), Some(target)) = (projection.weight.as_float(), &self.targets[site]) else {
                    continue;
                };
                let mut residual =
                    residual.filter(|_| alone(site)).map(|&outlet| self.drift(outlet, &picks, rows)).transpose()?;
                let activations = match op.groups() {
                    1 => choose_activations(&fitters[0].noise(matrix, target.plain), target),
                    _ => Precision::Per32,
                };
                let len = rows / op.groups();
                let fit = |(group, fitter): (usize, &Fitter)| {
                    fitter.fit(
                        matrix,
                        group * len..(group + 1) * len,
                        target.plain,
                        activations,
                        if alone(site) { self.caution.trust } else { 0.0 },
                        residual.take(),
                    )
                };
                let groups: Vec<Fitted> = fitters.iter().enumerate().map(fit).collect();
                self.encoded[site] = Some(assemble(matrix, target.plain, &groups, centred));
            }
        }
        Ok(())
    }

    /// The float graph's rows of `outlet`, less the quantized graph's.
    fn drift(&self, outlet: OutletId, picks: &[Vec<usize>], cols: usize) -> TractResult<Matrix> {
        let rows =
            |side: usize| gather(&self.values(side, outlet)?, picks, cols, &|x| Ok(Input::matrix(floats(x)?, cols)));
        let mut drift = rows(0)?;
        drift.add(-1.0, &rows(1)?);
        Ok(drift)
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
