//! How much each site harms the output when it alone is quantized.

use super::algebra::{Matrix, dot};
use super::draw::probes;
use super::pass::Pass;
use super::rig::Rig;
use crate::evaluate::{Tally, worst_damage};
use crate::ops::Linear;
use crate::passes::{Replacement, swap_op, weights};
use crate::progress::Progress;
use crate::samples::Sample;
use rayon::prelude::*;
use tract_core::internal::*;

/// The multiply-adds that all the measurements may take: about ten seconds on two cores.
const BUDGET: f64 = 0.8e12;

/// For each site with a replacement, the KL divergence or squared relative error that it causes.
/// Both add up over sites. With `correct_bias`, a product's mean error is first taken out, as
/// calibration will.
///
/// Each measurement runs the graph from that site on. Where that would pass the budget, runs of
/// neighbouring sites are measured together, so time stays linear in the size of the model.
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
    let mut damages = vec![0.0; replacements.len()];
    if sites.is_empty() {
        return Ok(damages);
    }
    // A measurement runs somewhat over half the graph.
    let share = 0.6 * sites.len() as f64;
    let probes = probes(rig, samples, BUDGET / share)?;
    let cost: f64 = probes.iter().map(|probe| rig.cost(probe, rig.steps.len()).macs).sum();
    let groups: Vec<_> = sites.chunks(((cost * share / BUDGET).round() as usize).max(1)).collect();
    progress.stage("ranking weights", groups.len() as u64);

    let record = |probe: &Sample| {
        let mut pass = rig.start(probe);
        rig.steps
            .iter()
            .map(|step| rig.model.node(step.0))
            .try_for_each(|node| pass.step(&rig.model, node, &*node.op, &[]))?;
        Ok(pass)
    };
    let passes: Vec<Pass> = probes.par_iter().map(record).collect::<TractResult<_>>()?;
    let measure = |group: &&[(usize, usize)]| -> TractResult<f64> {
        let mut chosen = vec![None; replacements.len()];
        for &(step, site) in *group {
            let replacement = replacements[site].as_ref().context("it was listed")?;
            // A weight of its own lets go of its panels when this measurement ends.
            let weight = replacement.weight.with(replacement.weight.values.clone());
            let bias =
                if correct_bias { mean_error(rig, step, &passes, replacement)? } else { replacement.bias.clone() };
            chosen[site] = Some(Replacement { weight, bias });
        }
        let damage = rerun(rig, group[0].0, &passes, &chosen);
        progress.advance(1);
        damage
    };
    let measured: Vec<f64> = groups.par_iter().with_max_len(1).map(measure).collect::<TractResult<_>>()?;
    for (group, damage) in groups.iter().zip(measured) {
        group.iter().for_each(|&(_, site)| damages[site] = damage / group.len() as f64);
    }
    Ok(damages)
}

/// Computes again whatever the replacements change, from step `first` on.
fn rerun(rig: &Rig, first: usize, passes: &[Pass], replacements: &[Option<Replacement>]) -> TractResult<f64> {
    let (model, mut changed, mut tally) = (&rig.model, vec![false; rig.model.nodes().len()], Tally::new(&rig.model));
    for before in passes {
        let mut pass = before.clone();
        for (node, done) in rig.steps[first..].iter().map(|(id, done)| (model.node(*id), done)) {
            if weights(&*node.op).any(|weight| replacements[weight.site].is_some()) {
                let mut op = node.op.clone();
                swap_op(&mut *op, replacements, false);
                pass.step(model, node, &*op, done)?;
            } else if node.inputs.iter().any(|input| changed[input.node]) {
                pass.step(model, node, &*node.op, done)?;
            } else {
                continue;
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
