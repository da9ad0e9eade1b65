//! A float graph, ready to be run a node at a time with any of its weights replaced.

use super::memory::MemoryBudget;
use super::pass::Pass;
use crate::evaluate::{Form, Output, describe, rounded_durations, scores_behind};
use crate::graph::{accepts, guard, is_deferred, set_output_names};
use crate::interface::{Interface, Role};
use crate::ops::If;
use crate::ops::standard::fix_seed;
use crate::passes;
use crate::runtime::Settings;
use crate::samples::{Generator, Sample, Source};
use crate::weight::Arithmetic;
use rayon::prelude::*;
use std::sync::Mutex;
use tract_core::internal::*;
use tract_core::model::order::build_flush_list;
use tract_core::ops::array::Slice;
use tract_core::ops::konst::Const;

/// Makes the portable float graph: for any inputs, or typed for these.
pub type Import<'a> = &'a (dyn Fn(Option<&[TValue]>) -> TractResult<TypedModel> + Sync);

pub struct CalibrationGraph {
    pub settings: Settings,
    pub memory: MemoryBudget,
    pub interface: Interface,
    /// That of the graph for any inputs, which this one may have been typed from.
    pub declared: Interface,
    /// Fused, with all its outputs.
    pub lowered: TypedModel,
    /// The positions of those that are judged.
    pub judged: Vec<usize>,
    /// Fused and optimized. Of a merged decoder, it is the first step.
    pub model: TypedModel,
    /// Its outputs: those that are judged, the scores behind any labels, and any durations before and after rounding.
    pub(super) outputs: Vec<Output>,
    /// The positions of the rounded durations. One that differs moves all that follows it, so a quantized run takes
    /// them from the float one, and they are judged apart.
    pub(super) timing: Vec<usize>,
    /// The one position of a sequence that the outputs are read from, as a class token is.
    pub(super) focus: Option<usize>,
    /// The nodes to compute, each with those whose values it is the last to need.
    pub(super) steps: Vec<(usize, TVec<usize>)>,
    pub(super) lengths: Lengths,
}

/// The lengths that only a run can tell, as the first run with each set of input shapes told them.
pub struct Lengths(pub Option<Mutex<HashMap<Vec<TVec<usize>>, SymbolValues>>>);

impl Lengths {
    pub fn new(model: &TypedModel) -> Lengths {
        let symbols = |node: &TypedNode| {
            node.outputs.iter().flat_map(|output| output.fact.shape.iter().flat_map(TDim::symbols)).collect::<Vec<_>>()
        };
        let given: Vec<Symbol> = model.inputs.iter().flat_map(|input| symbols(model.node(input.node))).collect();
        Lengths(model.nodes().iter().flat_map(symbols).any(|symbol| !given.contains(&symbol)).then(Mutex::default))
    }
}

fn focus(model: &TypedModel) -> Option<usize> {
    let pooled = model.outputs.iter().all(|&output| model.outlet_fact(output).is_ok_and(|fact| fact.rank() < 3));
    model.nodes().iter().rev().filter(|_| pooled).find_map(|node| {
        let (slice, fact) = (node.op_as::<Slice>()?, &node.outputs[0].fact);
        let single = slice.axis == 1 && fact.rank() == 3 && fact.datum_type.is_float() && fact.shape[1].is_one();
        slice.start.to_usize().ok().filter(|_| single)
    })
}

impl CalibrationGraph {
    /// The graph for any inputs. [`settle`](super::settle) makes it ready for samples.
    pub fn new(mut lowered: TypedModel, settings: &Settings, memory: MemoryBudget) -> TractResult<CalibrationGraph> {
        passes::each_op(&mut lowered, &mut fix_seed);
        passes::lower(&mut lowered, Arithmetic { frugal: memory.frugal, ..settings.arithmetic() })?;
        let mut model = passes::take_branch(&lowered, false)?.unwrap_or_else(|| lowered.clone());
        let described = describe(&model)?;
        let judged: Vec<usize> = (0..described.len()).filter(|&at| described[at].judged).collect();
        let (mut outlets, mut outputs): (Vec<_>, Vec<_>) =
            judged.iter().map(|&at| (model.outputs[at], described[at].clone())).unzip();
        for at in 0..judged.len() {
            let Some(scores) = scores_behind(&model, outlets[at]) else { continue };
            outputs.push(Output { form: Form::Values, judged: false, ..outputs[at].clone() });
            outputs[at].ranked = false;
            outlets.push(scores);
        }
        let mut timing = Vec::new();
        for at in 0..judged.len() {
            let timed = outputs[at].picked_axis.is_some();
            for node in if timed { rounded_durations(&model, outlets[at]) } else { vec![] } {
                if !outlets.contains(&node.id.into()) {
                    let name = format!("the timing of {}", outputs[at].name);
                    let durations = Output { name, form: Form::Values, judged: true, ranked: true, picked_axis: None };
                    outputs.extend([durations.clone(), Output { judged: false, ranked: false, ..durations }]);
                    outlets.extend([node.inputs[0], node.id.into()]);
                    timing.push(outlets.len() - 1);
                }
            }
        }
        model.outputs = outlets;
        set_output_names(&mut model, outputs.iter().map(|output| output.name.clone()).collect());
        model.compact()?;
        model.optimize()?;
        let plan = TypedSimplePlan::build(model.clone(), &RunOptions::default())?;
        let order: Vec<usize> =
            plan.order_without_consts().iter().copied().filter(|&id| !model.inputs.contains(&id.into())).collect();
        let done = build_flush_list(&model, &order, &model.outputs, |node| !node.op_is::<Const>());
        let interface = Interface::new(&lowered, &[])?;
        Ok(CalibrationGraph {
            settings: settings.on_cpu(),
            memory,
            focus: focus(&model),
            declared: interface.clone(),
            interface,
            lengths: Lengths::new(&model),
            steps: order.into_iter().zip(done).collect(),
            lowered,
            judged,
            outputs,
            timing,
            model,
        })
    }

    /// Takes in what `source` states of the inputs.
    pub fn state(&mut self, source: &Source) -> TractResult<()> {
        source.interface(&self.lowered).map(|interface| self.interface = interface)
    }

    /// Whether the graph is typed for this sample. A merged decoder's first step ignores the caches, whatever their sizes.
    pub(super) fn takes(&self, sample: &Sample) -> bool {
        passes::switch(&self.lowered).is_some() || accepts(&self.lowered, &sample.inputs)
    }

    /// Whether some of its weights are in branches, which a walk cannot enter.
    fn hides_weights(&self) -> bool {
        let branches = self.model.nodes().iter().filter_map(|node| node.op_as::<If>()).flat_map(|op| &op.bodies);
        let mut nodes = branches.flat_map(|body| passes::graphs(body.model())).flat_map(TypedModel::nodes);
        is_deferred(&self.lowered) || nodes.any(|node| passes::weights(&*node.op).next().is_some())
    }

    /// The graph for inputs such as the sample's, without the branches that they do not take.
    fn typed_for(&self, sample: &Sample, import: Import, source: &Source) -> TractResult<CalibrationGraph> {
        let mut typed = guard(|| CalibrationGraph::new(import(Some(&sample.inputs))?, &self.settings, self.memory))?;
        // A dimension that the user has set may now be fixed, and gone.
        typed.interface = Source { dims: vec![], ..source.clone() }.interface(&typed.lowered)?;
        source.dims.chunks(1).for_each(|dim| _ = typed.interface.pin(dim));
        Ok(CalibrationGraph { declared: self.declared.clone(), ..typed })
    }

    /// Finds by trial the layout and length of generated inputs that the graph takes, and which inputs are a stream's
    /// state. If none runs, the graph stays as it is, for real samples may.
    pub(super) fn settle(&mut self, import: Import, source: &Source) {
        let (stated, hides_weights) = (self.interface.clone(), self.hides_weights());
        let usual = |graph: &CalibrationGraph| Generator::new(&graph.interface, source).usual();
        let try_out = |graph: &mut CalibrationGraph| {
            let sample = usual(graph)?;
            ensure!(graph.takes(&sample) && graph.memory.runs_at_once(graph.known_cost(&sample).live_bytes) > 0);
            graph.run(&sample).map(|outputs| graph.find_states(&sample, &outputs, source))
        };
        for interface in stated.alternatives() {
            self.interface = interface;
            if hides_weights
                && let Ok(mut typed) = usual(self).and_then(|sample| self.typed_for(&sample, import, source))
                && try_out(&mut typed).is_ok()
            {
                return *self = typed;
            } else if try_out(self).is_ok() {
                return;
            }
        }
        self.interface = stated;
    }

    /// Types the graph for a real sample, if it is not right for it.
    pub(super) fn settle_on(&mut self, sample: &Sample, import: Import, source: &Source) -> TractResult<()> {
        if !self.takes(sample) {
            *self = self
                .typed_for(sample, import, source)
                .with_context(|| format!("cannot run the model on {}", sample.name))?;
        }
        Ok(())
    }

    /// A further input of numbers is a state if an output has its shape. They pair up in order.
    fn find_states(&mut self, sample: &Sample, outputs: &[TValue], source: &Source) {
        let main = self.interface.main_input().map(|input| input.name.clone());
        let mut free: Vec<usize> = (1..self.judged.len()).collect();
        for (input, value) in self.interface.inputs.iter_mut().zip(&sample.inputs) {
            let stated = input.range.is_some() || source.roles.iter().any(|(name, _)| *name == input.name);
            let alike = |&output: &usize| {
                (outputs[output].shape(), outputs[output].datum_type()) == (value.shape(), value.datum_type())
            };
            if input.role == Role::Numbers
                && !stated
                && Some(&input.name) != main.as_ref()
                && let Some(found) = free.iter().position(alike)
            {
                input.role = Role::State(free.remove(found));
            }
        }
    }

    pub(super) fn start(&self, sample: &Sample) -> Pass {
        Pass::new(&self.model, sample, sample.symbols(&self.interface))
    }

    /// Has `pass` keep to the timing of the float run that gave these outputs.
    pub(super) fn keep_timing(&self, pass: &mut Pass, float: &[TValue]) {
        pass.held = self.timing.iter().map(|&at| (self.model.outputs[at].node, float[at].clone())).collect();
    }

    /// Whether runs keep to the float run's timing, which a loaded file cannot be made to.
    pub fn keeps_timing(&self) -> bool {
        !self.timing.is_empty()
    }

    /// Takes `pass` through these steps of `model`, which is this graph's or a copy with other weights.
    pub(super) fn advance(
        &self,
        model: &TypedModel,
        pass: &mut Pass,
        steps: std::ops::Range<usize>,
    ) -> TractResult<()> {
        let mut steps = self.steps[steps].iter().map(|(id, done)| (model.node(*id), done));
        guard(|| steps.try_for_each(|(node, done)| pass.step(model, node, &*node.op, done)))
    }

    pub(super) fn run(&self, sample: &Sample) -> TractResult<TVec<TValue>> {
        self.finish(&self.model, self.start(sample), sample)
    }

    /// Takes a new pass on `sample` through all of `model`.
    pub(super) fn finish(&self, model: &TypedModel, mut pass: Pass, sample: &Sample) -> TractResult<TVec<TValue>> {
        let result = self.advance(model, &mut pass, 0..self.steps.len());
        result.and_then(|()| pass.outputs(model)).with_context(|| format!("cannot run the model on {}", sample.name))
    }

    /// How many runs on samples like these there is memory for at once.
    pub(super) fn runs_at_once(&self, samples: &[Sample]) -> usize {
        let bytes = samples.iter().map(|sample| self.cost(sample).live_bytes).fold(0.0, f64::max);
        self.memory.runs_at_once(bytes).max(1)
    }

    /// Calls `run` with each of `samples` and its position, on as many threads as there is memory for. The first error is the result.
    pub(super) fn map<T: Send>(
        &self,
        samples: &[Sample],
        run: impl Fn(usize, &Sample) -> TractResult<T> + Sync,
    ) -> TractResult<Vec<T>> {
        let placed: Vec<(usize, &Sample)> = samples.iter().enumerate().collect();
        let waves = placed.chunks(self.runs_at_once(samples));
        waves
            .flat_map(|wave| wave.par_iter().with_max_len(1).map(|&(at, sample)| run(at, sample)).collect::<Vec<_>>())
            .collect()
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

    /// For each of `count` sites, whether this graph or one within it uses it. A check says nothing of any other.
    pub fn uses(&self, count: usize) -> Vec<bool> {
        let mut used = vec![false; count];
        passes::each_op(&mut self.model.clone(), &mut |op| {
            passes::weights(op).for_each(|weight| used[weight.site] = true)
        });
        used
    }
}
