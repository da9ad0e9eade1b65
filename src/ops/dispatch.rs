//! Running a model whose graph is not right for every size: each run gets a plan that fits its inputs.

use super::conditions::{Conditions, Unmet, fits};
use super::op;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tract_core::internal::*;
use tract_core::plan::LaneId;

/// The plans kept beside the general one. They share its packed weights, so each costs little more than its nodes.
const KEPT_PLANS: usize = 8;

/// How closely a graph is typed to the inputs of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typing {
    /// Lengths stay symbolic, and the inputs only settle what the algebra cannot.
    Similar,
    /// Every input has the size that it came with.
    Fixed,
}

type Plan = Arc<TypedRunnableModel>;
pub type Retype = dyn Fn(&[TValue], Typing) -> TractResult<TypedModel> + Send + Sync;
pub type Optimize = dyn Fn(TypedModel) -> TractResult<TypedModel> + Send + Sync;

/// A whole model as one op. Its plans have no executor, and so use that of the plan that it is in.
#[derive(Clone)]
pub struct Dispatch {
    /// The plan for most sizes, or why the graph could not be typed without them.
    pub general: Result<Plan, String>,
    retype: Arc<Retype>,
    optimize: Arc<Optimize>,
    /// The most recently used comes first.
    kept: Arc<Mutex<Vec<Plan>>>,
    facts: TVec<TypedFact>,
}

impl Dispatch {
    /// A graph of this op alone. It takes any size where `inputs` have a symbol, even one that two of them share.
    pub fn graph(
        symbols: &SymbolScope,
        inputs: &[(String, TypedFact)],
        outputs: TVec<TypedFact>,
        general: Result<Plan, String>,
        retype: Arc<Retype>,
    ) -> TractResult<TypedModel> {
        let (mut model, mut named) = (TypedModel { symbols: symbols.clone(), ..TypedModel::default() }, vec![]);
        for (input, (name, fact)) in inputs.iter().enumerate() {
            let free = |(axis, dim): (usize, &TDim)| match dim {
                TDim::Val(_) => dim.clone(),
                TDim::Sym(symbol) if !named.contains(symbol) => {
                    named.push(symbol.clone());
                    dim.clone()
                }
                _ => symbols.new_with_prefix(&format!("input{input}_axis{axis}")).into(),
            };
            let shape: TVec<TDim> = fact.shape.iter().enumerate().map(free).collect();
            model.add_source(name, fact.datum_type.fact(shape))?;
        }
        // Until every symbol has a value, tract compares each output with its fact, which another plan need not meet.
        let derived =
            outputs.iter().flat_map(|fact| fact.shape.iter()).flat_map(TDim::symbols).all(|s| named.contains(&s));
        let dim = |dim: &TDim| if derived { dim.clone() } else { symbols.new_with_prefix("output").into() };
        let facts = outputs.iter().map(|fact| fact.datum_type.fact(fact.shape.iter().map(dim).collect::<TVec<_>>()));
        let optimize = Arc::new(TypedModel::into_optimized);
        let op = Dispatch { general, retype, optimize, kept: Arc::default(), facts: facts.collect() };
        let (name, sources) = (model.unique_name("model").into_owned(), model.inputs.clone());
        model.outputs = model.wire_node(name, op, &sources)?.into_vec();
        Ok(model)
    }

    /// The op, if the graph is one that [`Dispatch::graph`] made.
    pub fn of(model: &TypedModel) -> Option<&Dispatch> {
        model.nodes().iter().find_map(|node| node.op_as())
    }

    pub fn optimize_with(&mut self, optimize: Arc<Optimize>) {
        (self.optimize, self.kept) = (optimize, Arc::default());
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Plan>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A plan that was made earlier, and that fits these inputs.
    pub fn known_plan(&self, inputs: &[TValue]) -> Option<Plan> {
        let mut kept = self.kept();
        match kept.iter().position(|plan| fits(plan.model(), inputs)) {
            Some(at) => {
                kept[..=at].rotate_right(1);
                Some(kept[0].clone())
            }
            None => self.general.clone().ok().filter(|plan| fits(plan.model(), inputs)),
        }
    }

    fn run_new_plan(&self, session: &mut Session, inputs: &[TValue], typing: Typing) -> TractResult<TVec<TValue>> {
        let plan = Conditions::plan((self.optimize)((self.retype)(inputs, typing)?)?, &RunOptions::default())?;
        let (outputs, mut kept) = (session.run(&plan, inputs)?, self.kept());
        kept.insert(0, plan);
        kept.truncate(KEPT_PLANS);
        Ok(outputs)
    }
}

/// The state of the plan that ran last.
#[derive(Clone, Debug, Default)]
struct Session(Option<TypedSimpleState>);

impl Session {
    fn run(&mut self, plan: &Plan, inputs: &[TValue]) -> TractResult<TVec<TValue>> {
        let mut state =
            self.0.take().filter(|state| Arc::ptr_eq(state.plan(), plan)).map_or_else(|| plan.spawn(), Ok)?;
        let outputs = state.run(inputs.iter().cloned().collect())?;
        self.0 = Some(state);
        Ok(outputs)
    }
}

impl OpState for Session {
    /// The fixed plan has the last word. If the inputs are at fault, its error is the one that has their numbers.
    fn eval(&mut self, _: &EvalContext, op: &dyn Op, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let op = op.downcast_ref::<Dispatch>().context("it is the state of another op")?;
        let unforeseen = match op.known_plan(&inputs).map(|plan| self.run(&plan, &inputs)) {
            Some(Ok(outputs)) => return Ok(outputs),
            Some(Err(error)) => error.is::<Unmet>(),
            None => true,
        };
        if unforeseen && let Ok(outputs) = op.run_new_plan(self, &inputs, Typing::Similar) {
            return Ok(outputs);
        }
        op.run_new_plan(self, &inputs, Typing::Fixed)
    }

    fn reset_lanes(&mut self, lanes: &[LaneId]) -> TractResult<()> {
        self.0.iter_mut().try_for_each(|state| state.reset_lanes(lanes))
    }
}

impl fmt::Debug for Dispatch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Dispatch").field("general", &self.general).finish_non_exhaustive()
    }
}

impl PartialEq for Dispatch {
    fn eq(&self, other: &Dispatch) -> bool {
        Arc::ptr_eq(&self.kept, &other.kept)
    }
}

op!(Dispatch, |_| "Dispatch", mints: |_| true);

impl EvalOp for Dispatch {
    not_out_of_plan!();

    fn state(&self, _: &EvalContext) -> TractResult<Option<Box<dyn OpState>>> {
        Ok(Some(Box::<Session>::default()))
    }
}

impl TypedOp for Dispatch {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.facts.clone())
    }
}
