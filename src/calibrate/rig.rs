//! A float graph, ready to be run with any of its weights replaced.

use super::pass::Pass;
use super::room::Room;
use crate::evaluate::{OutputError, Tally, judged_outputs};
use crate::graph::{macs, select_outputs};
use crate::interface::Interface;
use crate::ops::floats;
use crate::passes::{self, Replacement};
use crate::progress::Progress;
use crate::runtime::Settings;
use crate::samples::Sample;
use crate::weight::Arithmetic;
use rayon::prelude::*;
use tract_core::internal::*;
use tract_core::model::order::build_flush_list;
use tract_core::ops::array::Slice;
use tract_core::ops::konst::Const;

pub struct Rig {
    pub settings: Settings,
    pub room: Room,
    pub interface: Interface,
    /// Fused, with all its outputs.
    pub lowered: TypedModel,
    /// Fused and optimized, with the outputs that are judged. Of a merged decoder, it is the first step.
    pub model: TypedModel,
    /// The one position of a sequence that the outputs are read from, as a class token is.
    pub(super) focus: Option<usize>,
    /// The nodes to compute, each with those whose values it is the last to need.
    pub(super) steps: Vec<(usize, TVec<usize>)>,
}

/// Samples, and what the float graph makes of them.
pub struct Reference {
    pub samples: Vec<Sample>,
    outputs: Vec<TVec<TValue>>,
}

/// What one sample takes to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub macs: f64,
    /// The most that its values hold at once.
    pub live_bytes: f64,
    pub output_bytes: f64,
}

fn focus(model: &TypedModel) -> Option<usize> {
    let pooled = model.outputs.iter().all(|&output| model.outlet_fact(output).is_ok_and(|fact| fact.rank() < 3));
    model.nodes().iter().rev().filter(|_| pooled).find_map(|node| {
        let (slice, fact) = (node.op_as::<Slice>()?, &node.outputs[0].fact);
        let single = slice.axis == 1 && fact.rank() == 3 && fact.datum_type.is_float() && fact.shape[1].is_one();
        slice.start.to_usize().ok().filter(|_| single)
    })
}

impl Rig {
    pub fn new(mut lowered: TypedModel, settings: &Settings, dims: &[(String, usize)], room: Room) -> TractResult<Rig> {
        passes::lower(&mut lowered, Arithmetic { frugal: room.frugal, ..settings.arithmetic() })?;
        let mut model = passes::take_branch(&lowered, false)?.unwrap_or_else(|| lowered.clone());
        select_outputs(&mut model, &judged_outputs(&lowered))?;
        model.optimize()?;
        let plan = TypedSimplePlan::build(model.clone(), &RunOptions::default())?;
        let order: Vec<usize> =
            plan.order_without_consts().iter().copied().filter(|&id| !model.inputs.contains(&id.into())).collect();
        let done = build_flush_list(&model, &order, &model.outputs, |node| !node.op_is::<Const>());
        Ok(Rig {
            settings: settings.on_cpu(),
            room,
            focus: focus(&model),
            interface: Interface::new(&lowered, dims)?,
            lowered,
            steps: order.into_iter().zip(done).collect(),
            model,
        })
    }

    pub(super) fn start(&self, sample: &Sample) -> Pass {
        Pass::new(&self.model, sample, sample.symbols(&self.interface))
    }

    /// `model` is this rig's, or a copy with other weights.
    fn run(&self, model: &TypedModel, sample: &Sample) -> TractResult<TVec<TValue>> {
        let mut pass = self.start(sample);
        let mut steps = self.steps.iter().map(|(id, done)| (model.node(*id), done));
        let result = crate::graph::guard(|| steps.try_for_each(|(node, done)| pass.step(model, node, &*node.op, done)));
        result.and_then(|()| pass.outputs(model)).with_context(|| format!("cannot run the model on {}", sample.name))
    }

    pub fn reference(&self, mut samples: Vec<Sample>) -> TractResult<Reference> {
        if let Some((input, _)) = passes::switch(&self.lowered) {
            // So that the whole graph takes the branch that this rig has.
            for Sample { inputs, .. } in &mut samples {
                inputs[input] = Tensor::zero_dt(DatumType::Bool, inputs[input].shape())?.into();
            }
        }
        let outputs = samples
            .par_iter()
            .map(|sample| self.run(&self.model, sample))
            .collect::<Vec<_>>()
            .into_iter()
            .collect::<TractResult<_>>()?;
        Ok(Reference { samples, outputs })
    }

    /// Why no error can be measured against `reference`, if none can.
    pub fn obstacle(&self, reference: &Reference) -> TractResult<Option<&'static str>> {
        let mut tally = Tally::new(&self.model);
        tally.add(&reference.outputs[0], &self.run(&self.model, &reference.samples[0])?)?;
        let says_something = |output: &TValue| {
            output.cast_to::<f32>().is_ok_and(|y| floats(&y).is_ok_and(|y| y.iter().any(|y| y.is_normal())))
        };
        Ok(if tally.finish().iter().any(|output| output.relative_error > 1e-4) {
            Some("it gives different outputs each time")
        } else {
            (!reference.outputs.iter().flatten().any(says_something))
                .then_some("its outputs are all empty, zero or not finite")
        })
    }

    /// The error of the graph with these weights, run as it will be once it is loaded.
    pub fn check(
        &self,
        reference: &Reference,
        replacements: &[Option<Replacement>],
        progress: &dyn Progress,
    ) -> TractResult<Vec<OutputError>> {
        let mut model = self.model.clone();
        passes::swap(
            &mut model,
            replacements,
            !self.settings.float_activations && replacements.iter().any(Option::is_some),
        );
        self.measure(reference, progress, &|sample| self.run(&model, sample))
    }

    /// The error of whatever `run` makes of the samples. It gives the judged outputs.
    pub fn measure(
        &self,
        reference: &Reference,
        progress: &dyn Progress,
        run: &(dyn Fn(&Sample) -> TractResult<TVec<TValue>> + Sync),
    ) -> TractResult<Vec<OutputError>> {
        progress.stage("checking", reference.samples.len() as u64);
        let (mut tally, wave) = (Tally::new(&self.model), 2 * rayon::current_num_threads());
        for (samples, expected) in reference.samples.chunks(wave).zip(reference.outputs.chunks(wave)) {
            for (expected, found) in expected.iter().zip(samples.par_iter().map(run).collect::<Vec<_>>()) {
                tally.add(expected, &found?)?;
                progress.advance(1);
            }
        }
        Ok(tally.finish())
    }

    /// The cost of the first `steps` steps.
    pub(super) fn cost(&self, sample: &Sample, steps: usize) -> Cost {
        let symbols = sample.symbols(&self.interface);
        let size = |fact: &TypedFact| {
            fact.shape.iter().map(|dim| dim.maybe_eval_to_i64(&symbols).unwrap_or(1) as f64).product::<f64>() * 4.0
        };
        let bytes = |id: usize| self.model.node(id).outputs.iter().map(|output| size(&output.fact)).sum::<f64>();
        let mut live: f64 = self.model.inputs.iter().map(|input| bytes(input.node)).sum();
        let mut cost = Cost {
            live_bytes: live,
            output_bytes: self.model.outputs.iter().map(|output| bytes(output.node)).sum(),
            macs: 0.0,
        };
        for (id, done) in &self.steps[..steps] {
            cost.macs += macs(&self.model, self.model.node(*id), &symbols) as f64;
            live += bytes(*id) - done.iter().map(|&id| bytes(id)).sum::<f64>();
            cost.live_bytes = cost.live_bytes.max(live);
        }
        cost
    }

    /// For each of `count` sites, the first step that uses it.
    pub(super) fn first_uses(&self, count: usize) -> Vec<Option<usize>> {
        let mut firsts = vec![None; count];
        for (step, (id, _)) in self.steps.iter().enumerate() {
            for weight in passes::weights(&*self.model.node(*id).op) {
                firsts[weight.site].get_or_insert(step);
            }
        }
        firsts
    }

    /// The step at which a walk has met every site.
    pub(super) fn last_new_site(&self) -> usize {
        let sites = self.model.nodes().iter().flat_map(|node| passes::weights(&*node.op)).map(|weight| weight.site + 1);
        self.first_uses(sites.max().unwrap_or(0)).into_iter().flatten().max().unwrap_or(0)
    }

    /// For each of `count` sites, its share of the multiply-adds of a run on `sample`.
    pub fn work_shares(&self, sample: &Sample, count: usize) -> Vec<f64> {
        let (symbols, total, mut shares) =
            (sample.symbols(&self.interface), self.cost(sample, self.steps.len()).macs, vec![0.0; count]);
        for node in self.model.nodes() {
            let size: usize = passes::weights(&*node.op).map(|weight| weight.rows()).sum();
            for weight in passes::weights(&*node.op) {
                shares[weight.site] +=
                    macs(&self.model, node, &symbols) as f64 * weight.rows() as f64 / size as f64 / total.max(1.0);
            }
        }
        shares
    }
}
