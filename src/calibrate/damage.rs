//! How much each site harms the output when it alone is quantized, or has its activations rounded coarsely.

use super::algebra::{Matrix, dot};
use super::draw::probes;
use super::pass::Pass;
use super::rig::Rig;
use crate::encode::scales::round_activations;
use crate::evaluate::{Tally, worst_damage};
use crate::ops::{Linear, floats_mut};
use crate::passes::{Replacement, swap_op, weights};
use crate::progress::Progress;
use crate::samples::Sample;
use rayon::prelude::*;
use tract_core::internal::*;
use tract_quant_kernels::GROUP;

/// The multiply-adds that measuring all the weights may take: about ten seconds on two cores.
const BUDGET: f64 = 0.8e12;

/// For each site with a replacement, the KL divergence or squared relative error that it causes.
/// Both add up over sites. With `correct_bias`, a product's mean error is first taken out, as
/// calibration will.
pub fn damages(
    rig: &Rig,
    samples: &[Sample],
    replacements: &[Option<Replacement>],
    correct_bias: bool,
    progress: &dyn Progress,
) -> TractResult<Vec<f64>> {
    let firsts = rig.first_uses(replacements.len());
    let mut sites: Vec<(usize, usize)> = (0..firsts.len())
        .filter_map(|site| Some((firsts[site]?, replacements[site].as_ref().map(|_| site)?)))
        .collect();
    sites.sort_unstable();
    let measure = |group: &[(usize, usize)], passes: &[Pass]| {
        let mut chosen = vec![None; replacements.len()];
        for &(step, site) in group {
            let replacement = replacements[site].as_ref().context("it was listed")?;
            // A weight of its own lets go of its panels when this measurement ends.
            let weight = replacement.weight.with(replacement.weight.values.clone());
            let bias =
                if correct_bias { mean_error(rig, step, passes, replacement)? } else { replacement.bias.clone() };
            chosen[site] = Some(Replacement { weight, bias });
        }
        rerun(rig, group[0].0, passes, &|pass, node, done| {
            rule_if!(weights(&*node.op).any(|weight| chosen[weight.site].is_some()));
            let mut op = node.op.clone();
            swap_op(&mut *op, &chosen, false);
            pass.step(&rig.model, node, &*op, done).map(Some)
        })
    };
    let mut damages = vec![0.0; replacements.len()];
    let measured = measure_each(rig, samples, &sites, BUDGET, ("ranking weights", progress), &measure)?;
    sites.iter().zip(measured).for_each(|(&(_, site), damage)| damages[site] = damage);
    Ok(damages)
}

/// For each of `count` sites, the damage of rounding its activations with a scale for each 128, if it can have that.
///
/// The size of the rounding error is no guide. On a token that always comes with the same outliers, such as BERT's
/// `[SEP]`, it is always the same error, and at a few sites that does more harm than all the others together.
pub fn coarse_damages(
    rig: &Rig,
    samples: &[Sample],
    count: usize,
    progress: &dyn Progress,
) -> TractResult<Vec<Option<f64>>> {
    let product = |step: usize| rig.model.node(rig.steps[step].0).op_as::<Linear>();
    // A convolution rounds each pixel once, so with several taps its channels must be whole groups.
    let foldable = |op: &Linear| {
        let (channels, cols) = (op.channels(), op.branches[0].main.weight.cols());
        op.groups() == 1 && channels >= GROUP && (channels == cols || channels.is_multiple_of(GROUP))
    };
    let steps: Vec<usize> = (0..rig.steps.len()).filter(|&step| product(step).is_some_and(foldable)).collect();
    let measure = |group: &[usize], passes: &[Pass]| {
        rerun(rig, group[0], passes, &|pass, node, done| {
            rule_if!(group.iter().any(|&step| rig.steps[step].0 == node.id));
            let mut inputs = pass.inputs(&rig.model, node)?;
            let mut x = inputs[0].clone().into_tensor();
            let channels = x.shape()[x.rank() - 1];
            floats_mut(&mut x).chunks_mut(channels).flat_map(|row| row.chunks_mut(GROUP)).for_each(round_activations);
            inputs[0] = x.into();
            pass.step_on(inputs, node, &*node.op, done).map(Some)
        })
    };
    let mut damages = vec![None; count];
    let measured = measure_each(rig, samples, &steps, BUDGET / 2.0, ("ranking activations", progress), &measure)?;
    for (op, damage) in steps.into_iter().filter_map(product).zip(measured) {
        let rows: usize = op.projections().map(|projection| projection.weight.rows()).sum();
        for weight in op.projections().map(|projection| &projection.weight) {
            *damages[weight.site].get_or_insert(0.0) += damage * weight.rows() as f64 / rows as f64;
        }
    }
    Ok(damages)
}

/// Each change's damage, as `measure` finds it from a float run of each probe.
///
/// A measurement runs the graph from its change on. Where that would pass the budget, runs of neighbouring changes
/// are measured together, so time stays linear in the size of the model.
fn measure_each<T: Sync>(
    rig: &Rig,
    samples: &[Sample],
    changes: &[T],
    budget: f64,
    (stage, progress): (&'static str, &dyn Progress),
    measure: &(impl Fn(&[T], &[Pass]) -> TractResult<f64> + Sync),
) -> TractResult<Vec<f64>> {
    if changes.is_empty() {
        return Ok(vec![]);
    }
    // A measurement runs somewhat over half the graph.
    let share = 0.6 * changes.len() as f64;
    let probes = probes(rig, samples, budget / share)?;
    let cost: f64 = probes.iter().map(|probe| rig.cost(probe, rig.steps.len()).macs).sum();
    let groups: Vec<_> = changes.chunks(((cost * share / budget).round() as usize).max(1)).collect();
    progress.stage(stage, groups.len() as u64);

    let record = |probe: &Sample| {
        let mut pass = rig.start(probe);
        rig.steps
            .iter()
            .map(|step| rig.model.node(step.0))
            .try_for_each(|node| pass.step(&rig.model, node, &*node.op, &[]))?;
        Ok(pass)
    };
    let passes: Vec<Pass> = probes.par_iter().map(record).collect::<TractResult<_>>()?;
    let shares = |group: &&[T]| {
        let damage = measure(group, &passes)?;
        progress.advance(1);
        Ok(vec![damage / group.len() as f64; group.len()])
    };
    Ok(groups.par_iter().with_max_len(1).map(shares).collect::<TractResult<Vec<_>>>()?.concat())
}

/// Computes a node in another way, or gives `None` to leave it as it is.
type Change<'a> = &'a dyn Fn(&mut Pass, &TypedNode, &[usize]) -> TractResult<Option<()>>;

/// Computes again whatever the change affects, from step `first` on.
fn rerun(rig: &Rig, first: usize, passes: &[Pass], change: Change) -> TractResult<f64> {
    let (model, mut changed, mut tally) = (&rig.model, vec![false; rig.model.nodes().len()], Tally::new(&rig.model));
    for before in passes {
        let mut pass = before.clone();
        for (node, done) in rig.steps[first..].iter().map(|(id, done)| (model.node(*id), done)) {
            if change(&mut pass, node, done)?.is_none() {
                if !node.inputs.iter().any(|input| changed[input.node]) {
                    continue;
                }
                pass.step(model, node, &*node.op, done)?;
            }
            changed[node.id] = true;
        }
        tally.add(&before.outputs(model)?, &pass.outputs(model)?)?;
    }
    Ok(worst_damage(&tally.finish()).min(1e3))
}

/// The bias that undoes the replacement's error on the mean input, if its product has a bias and
/// rows enough for a mean.
fn mean_error(rig: &Rig, step: usize, passes: &[Pass], replacement: &Replacement) -> TractResult<Option<Vec<f32>>> {
    let node = rig.model.node(rig.steps[step].0);
    rule_if_some!(op = node.op_as::<Linear>().filter(|op| op.groups() == 1));
    rule_if_some!(projection = op.projections().find(|p| p.weight.site == replacement.weight.site && p.bias.is_some()));
    let mut rows = Matrix::zeros(0, projection.weight.cols());
    for pass in passes {
        let x = pass.value(&rig.model, node.inputs[0])?;
        let input = op.input(&x, 0)?;
        let (picked, start) = ((0..input.rows()).step_by((input.rows() / 512) | 1), rows.values.len());
        rows.values.resize(start + picked.len() * rows.cols, 0.0);
        input.read_rows(picked, &mut rows.values[start..]);
    }
    rule_if!(rows.rows() >= 32);
    let mean = rows.column_sums(&vec![1.0 / rows.rows() as f32; rows.rows()], |x| x);
    let mut values = vec![0.0; rows.cols];
    let shift = |row: usize| {
        let [float, quantized] = [&projection.weight, &replacement.weight].map(|weight| {
            weight.read_row(row, &mut values);
            dot(&values, &mean)
        });
        float - quantized
    };
    Ok(Some((0..projection.weight.rows()).map(shift).collect()))
}
