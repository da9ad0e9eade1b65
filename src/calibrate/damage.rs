//! How much each site harms the output when it alone is quantized, or has its activations rounded coarsely.

use super::algebra::{Matrix, dot};
use super::graph::CalibrationGraph;
use super::pass::Pass;
use super::select::probes;
use crate::encode::scales::round_activations;
use crate::evaluate::{Tally, worst_damage};
use crate::ops::{Linear, floats_mut};
use crate::passes::{Replacement, swap_op, weights};
use crate::progress::Progress;
use crate::samples::Sample;
use rayon::prelude::*;
use tract_core::internal::*;
use tract_quant_kernels::GROUP;

/// The work that measuring all the weights may take with full effort: about ten seconds on two cores.
const BUDGET: f64 = 0.85e12;

/// For each site with a replacement, the KL divergence or squared relative error that it causes. Both add up over
/// sites. A product's mean error is first taken out, as calibration will.
pub fn damages(
    graph: &CalibrationGraph,
    samples: &[Sample],
    effort: f64,
    replacements: &[Option<Replacement>],
    progress: &dyn Progress,
) -> TractResult<Vec<f64>> {
    let firsts = graph.first_uses(replacements.len());
    let mut sites: Vec<(usize, usize)> = (0..firsts.len())
        .filter_map(|site| Some((firsts[site]?, replacements[site].as_ref().map(|_| site)?)))
        .collect();
    sites.sort_unstable();
    let prepare = |site: usize, step: usize, passes: &[Pass]| {
        let replacement = replacements[site].as_ref().context("it was listed")?;
        // A weight of its own lets go of its panels when its measurement ends.
        let weight = replacement.weight.with(replacement.weight.values.clone());
        Ok(Replacement { weight, bias: mean_error(graph, step, passes, replacement)? })
    };
    let change = |prepared: &[Replacement], pass: &mut Pass, node: &TypedNode, done: &[usize]| {
        rule_if!(weights(&*node.op).any(|weight| prepared.iter().any(|one| one.weight.site == weight.site)));
        let (mut chosen, mut op) = (vec![None; replacements.len()], node.op.clone());
        prepared.iter().for_each(|one| chosen[one.weight.site] = Some(one.clone()));
        swap_op(&mut *op, &chosen, false);
        pass.step(&graph.model, node, &*op, done).map(Some)
    };
    let mut damages = vec![0.0; replacements.len()];
    let measured =
        measure_each(graph, samples, &sites, BUDGET * effort, ("ranking weights", progress), &prepare, &change)?;
    sites.iter().zip(measured).for_each(|(&(_, site), damage)| damages[site] = damage);
    Ok(damages)
}

/// For each of `count` sites, the damage of rounding its activations with a scale for each 128, if it can have that.
///
/// The size of the rounding error is no guide. On a token that always comes with the same outliers, such as BERT's
/// `[SEP]`, it is always the same error, and at a few sites that does more harm than all the others together.
pub fn coarse_damages(
    graph: &CalibrationGraph,
    samples: &[Sample],
    effort: f64,
    count: usize,
    progress: &dyn Progress,
) -> TractResult<Vec<Option<f64>>> {
    let product = |step: usize| graph.model.node(graph.steps[step].0).op_as::<Linear>();
    // A convolution rounds each pixel once, so with several taps its channels must be whole groups.
    let foldable = |op: &Linear| {
        let (channels, cols) = (op.channels(), op.branches[0].main.weight.cols());
        op.groups() == 1 && channels >= GROUP && (channels == cols || channels.is_multiple_of(GROUP))
    };
    let nodes: Vec<(usize, usize)> = (0..graph.steps.len())
        .filter(|&step| product(step).is_some_and(foldable))
        .map(|step| (step, graph.steps[step].0))
        .collect();
    let change = |ids: &[usize], pass: &mut Pass, node: &TypedNode, done: &[usize]| {
        rule_if!(ids.contains(&node.id));
        let mut inputs = pass.inputs(&graph.model, node)?;
        let mut x = inputs[0].clone().into_tensor();
        let channels = x.shape()[x.rank() - 1];
        floats_mut(&mut x).chunks_mut(channels).flat_map(|row| row.chunks_mut(GROUP)).for_each(round_activations);
        inputs[0] = x.into();
        pass.step_on(inputs, node, &*node.op, done).map(Some)
    };
    let mut damages = vec![None; count];
    let stage = ("ranking activations", progress);
    let measured = measure_each(graph, samples, &nodes, BUDGET * effort / 2.0, stage, &|id, _, _| Ok(id), &change)?;
    for (op, damage) in nodes.into_iter().filter_map(|(step, _)| product(step)).zip(measured) {
        let rows: usize = op.projections().map(|projection| projection.weight.rows()).sum();
        for weight in op.projections().map(|projection| &projection.weight) {
            *damages[weight.site].get_or_insert(0.0) += damage * weight.rows() as f64 / rows as f64;
        }
    }
    Ok(damages)
}

/// Makes a change ready, given its subject, its first step, and the float runs as they are before that step.
type Prepare<'a, T> = &'a (dyn Fn(usize, usize, &[Pass]) -> TractResult<T> + Sync);
/// Computes a node with some changes, or gives `None` if they leave it as it is.
type Change<'a, T> = &'a (dyn Fn(&[T], &mut Pass, &TypedNode, &[usize]) -> TractResult<Option<()>> + Sync);

/// The damage of each of `changes`, which are first steps and subjects, in the order of the steps.
///
/// A float run of each probe goes ahead, and each measurement runs a copy of it from its change on. Where that would
/// pass the budget, runs of neighbouring changes are measured together, so time stays linear in the size of the model.
fn measure_each<T: Send>(
    graph: &CalibrationGraph,
    samples: &[Sample],
    changes: &[(usize, usize)],
    budget: f64,
    (stage, progress): (&'static str, &dyn Progress),
    prepare: Prepare<T>,
    change: Change<T>,
) -> TractResult<Vec<f64>> {
    if changes.is_empty() {
        return Ok(vec![]);
    }
    // A measurement runs somewhat over half the graph.
    let share = 0.6 * changes.len() as f64;
    let probes = probes(graph, samples, budget / share)?;
    let (work, live) = probes
        .iter()
        .map(|probe| graph.cost(probe))
        .fold((0.0, 0.0), |sum, cost| (sum.0 + cost.work, sum.1 + cost.live_bytes));
    let groups: Vec<_> = changes.chunks(((work * share / budget).round() as usize).max(1)).collect();
    progress.stage(stage, groups.len() as u64);

    let expected = graph.map(&probes, |_, probe| graph.run(probe))?;
    let measure = |(first, passes, prepared): (usize, Vec<Pass>, Vec<T>)| {
        let mut tally = Tally::new(&graph.outputs);
        for (mut pass, expected) in passes.into_iter().zip(&expected) {
            graph.keep_timing(&mut pass, expected);
            for (node, done) in graph.steps[first..].iter().map(|(id, done)| (graph.model.node(*id), done)) {
                change(&prepared, &mut pass, node, done)?
                    .map_or_else(|| pass.step(&graph.model, node, &*node.op, done), Ok)?;
            }
            tally.add(expected, &pass.outputs(&graph.model)?)?;
        }
        progress.advance(1);
        Ok(vec![worst_damage(&tally.finish()).min(1e3) / prepared.len() as f64; prepared.len()])
    };
    let (mut passes, mut reached): (Vec<Pass>, _) = (probes.iter().map(|probe| graph.start(probe)).collect(), 0);
    let mut start = |group: &&[(usize, usize)]| {
        let (mut copies, mut prepared) = (None, vec![]);
        for &(step, subject) in *group {
            passes.par_iter_mut().try_for_each(|pass| graph.advance(&graph.model, pass, reached..step))?;
            copies.get_or_insert_with(|| passes.clone());
            prepared.push(prepare(subject, step, &passes)?);
            reached = step;
        }
        Ok((group[0].0, copies.unwrap_or_default(), prepared))
    };
    let mut damages = Vec::new();
    for wave in groups.chunks(graph.memory.runs_at_once(live).clamp(1, 2 * rayon::current_num_threads())) {
        let starts: Vec<_> = wave.iter().map(&mut start).collect::<TractResult<_>>()?;
        damages.extend(starts.into_par_iter().with_max_len(1).map(measure).collect::<TractResult<Vec<_>>>()?.concat());
    }
    Ok(damages)
}

/// The bias that undoes the replacement's error on the mean input, if its product has a bias and
/// rows enough for a mean.
fn mean_error(
    graph: &CalibrationGraph,
    step: usize,
    passes: &[Pass],
    replacement: &Replacement,
) -> TractResult<Option<Vec<f32>>> {
    let node = graph.model.node(graph.steps[step].0);
    rule_if_some!(op = node.op_as::<Linear>().filter(|op| op.groups() == 1));
    rule_if_some!(projection = op.projections().find(|p| p.weight.site == replacement.weight.site && p.bias.is_some()));
    let mut rows = Matrix::zeros(0, projection.weight.cols());
    for pass in passes {
        let x = pass.value(&graph.model, node.inputs[0])?;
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
