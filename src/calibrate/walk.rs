//! One walk through the graph, with the float graph and the quantized one side by side.
//!
//! All samples move a node at a time, so each site is fitted to the inputs that it will really get,
//! and memory holds only the values that are live at one node. Where those shrink with depth, as an image's do, more
//! samples join on the way: the early layers get rows enough from a few, and the late ones need many.

use super::graph::CalibrationGraph;
use super::layer::{LayerFitter, Target};
use super::pass::Pass;
use super::select::{Likeness, Selection};
use crate::encode::Encoded;
use crate::ops::{Linear, Lookup};
use crate::passes::{Replacement, swap_op, weights};
use crate::progress::Progress;
use rayon::prelude::*;
use tract_core::internal::*;

/// The bytes that the samples' values may take in each of the two graphs: made-up samples, and those that are like real ones.
const MAX_BYTES: [f64; 2] = [0.3e9, 0.75e9];

/// `targets` is by site, and so is the result. A `wary` walk believes much less of what the samples show.
pub fn walk(
    graph: &CalibrationGraph,
    selection: &Selection,
    targets: &[Option<Target>],
    wary: bool,
    progress: &dyn Progress,
) -> TractResult<Vec<Option<Encoded>>> {
    let (model, samples) = (&graph.model, &selection.fit);
    let (fitter, mut passes) = (LayerFitter::new(graph, selection, targets, wary), Vec::<[Pass; 2]>::new());
    let mut encoded: Vec<Option<Encoded>> = targets.iter().map(|target| Some(target.as_ref()?.plain.clone())).collect();
    let size = |node: &TypedNode| {
        weights(&*node.op)
            .filter(|_| !node.op_is::<Lookup>())
            .map(|weight| (weight.rows() + weight.cols()) as u64)
            .sum::<u64>()
    };
    let steps = &graph.steps[..graph.steps.len().min(graph.last_new_site() + 1)];
    progress.stage("calibrating", steps.iter().map(|step| size(model.node(step.0))).sum());
    let (at_once, bytes) =
        (graph.runs_at_once(samples), MAX_BYTES[usize::from(selection.likeness == Likeness::Close)] * selection.space);
    let needs: Vec<Vec<f32>> = samples.iter().map(|sample| graph.cost(sample).later_bytes).collect();
    let (mut replacements, mut quantized_ops) = (vec![None; targets.len()], Vec::<Box<dyn TypedOp>>::new());
    let advance = |[float, quantized]: &mut [Pass; 2], step: usize, op: &dyn TypedOp| {
        let (node, done) = (model.node(steps[step].0), &steps[step].1);
        float.step(model, node, &*node.op, done)?;
        if graph.timing.iter().any(|&at| model.outputs[at].node == node.id) {
            quantized.held = vec![(node.id, float.value(model, node.id.into())?)];
        }
        quantized.step(model, node, op, done)?;
        // Lengths can depend on values. Where the two graphs part on one, the quantized one starts anew from the other.
        if !float.has_shapes_of(quantized, node.id) {
            *quantized = float.clone();
        }
        TractResult::Ok(())
    };
    for (index, (id, _)) in steps.iter().enumerate() {
        let (node, mut op) = (model.node(*id), model.node(*id).op.clone());
        let fresh: Vec<_> = weights(&*node.op)
            .filter(|weight| targets[weight.site].is_some() && replacements[weight.site].is_none())
            .collect();
        if size(node) > 0 {
            let totals = needs.iter().scan(0.0, |total, needs| {
                *total += f64::from(needs[index]);
                Some(*total)
            });
            let fitting = totals.take_while(|&total| total <= bytes).count().max(1).max(passes.len());
            passes.extend(graph.map(&samples[passes.len()..fitting], |_, sample| {
                let mut passes = [(); 2].map(|()| graph.start(sample));
                let caught_up =
                    quantized_ops.iter().enumerate().try_for_each(|(step, op)| advance(&mut passes, step, &**op));
                caught_up.map(|()| passes).with_context(|| format!("cannot run the model on {}", sample.name))
            })?);
            fitter.fit(node, &fresh, &passes)?.into_iter().for_each(|(site, fitted)| encoded[site] = Some(fitted));
            progress.advance(size(node));
        }
        for weight in fresh {
            replacements[weight.site] = encoded[weight.site].as_ref().map(|encoded| Replacement::new(weight, encoded));
        }
        if index + 1 == steps.len() {
            break;
        }
        swap_op(&mut *op, &replacements, !graph.settings.float_activations);
        // Where float panels are not kept, all the samples still share them.
        let _panels: Vec<_> = node
            .op_as::<Linear>()
            .into_iter()
            .flat_map(|op| op.projections().map(|p| p.weight.packed(op.arithmetic)))
            .collect();
        for (passes, samples) in passes.chunks_mut(at_once).zip(samples.chunks(at_once)) {
            passes.par_iter_mut().zip(samples).try_for_each(|(passes, sample)| {
                advance(passes, index, &*op).with_context(|| format!("cannot run the model on {}", sample.name))
            })?;
        }
        quantized_ops.push(op);
    }
    Ok(encoded)
}
