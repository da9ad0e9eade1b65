//! `If` and `Loop`. Unlike tract's own `If`, they keep their bodies optimized and planned, and their
//! results may have lengths that only a run can tell.

use super::conditions::Conditions;
use std::sync::OnceLock;
use tract_core::internal::*;

/// The symbols in the shapes and values that a node gives, and those that its bodies use.
pub fn symbols_of(node: &TypedNode) -> Vec<Symbol> {
    let facts = node.outputs.iter().map(|output| &output.fact);
    let values = facts.clone().filter_map(|fact| fact.konst.as_ref().filter(|value| value.datum_type().is_tdim()));
    let values = values.filter_map(|value| value.as_plain_ram()?.as_slice::<TDim>().ok()).flatten();
    let dims = facts.flat_map(|fact| fact.shape.iter()).chain(values).filter(|dim| dim.as_i64().is_none());
    let inner = (node.op_is::<If>() || node.op_is::<Loop>()).then(|| node.op.required_bound_symbols(&[]));
    dims.flat_map(TDim::symbols).chain(inner.into_iter().flatten()).collect()
}

/// A graph within an op.
#[derive(Clone, Debug)]
pub struct Body {
    model: Arc<TypedModel>,
    /// Every symbol in it. The outer graph must find those that are its own before the body runs.
    symbols: Arc<[Symbol]>,
    optimized: bool,
    plan: OnceLock<Arc<TypedRunnableModel>>,
}

impl Body {
    pub fn new(model: TypedModel) -> Body {
        let mut symbols: Vec<Symbol> = model.nodes().iter().flat_map(symbols_of).collect();
        symbols.sort_unstable();
        symbols.dedup();
        Body { model: model.into(), symbols: symbols.into(), optimized: false, plan: OnceLock::new() }
    }

    pub fn model(&self) -> &TypedModel {
        &self.model
    }

    pub fn model_mut(&mut self) -> &mut TypedModel {
        self.plan.take();
        Arc::make_mut(&mut self.model)
    }

    fn optimized(&self) -> TractResult<Body> {
        let mut model = self.model().clone();
        model.optimize()?;
        Ok(Body { optimized: true, ..Body::new(model) })
    }

    fn spawn(&self) -> TractResult<TypedSimpleState> {
        if let Some(plan) = self.plan.get() {
            return plan.spawn();
        }
        let plan = Conditions::plan(self.model.clone(), &RunOptions::default())?;
        self.plan.get_or_init(|| plan).spawn()
    }
}

/// Comparing two would cost more than merging them saves.
impl PartialEq for Body {
    fn eq(&self, other: &Body) -> bool {
        Arc::ptr_eq(&self.model, &other.model)
    }
}

fn run(state: &mut TypedSimpleState, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
    state.turn_state.resolved_symbols = ctx.symbols.clone();
    state.run(inputs)
}

macro_rules! control_op {
    ($type:ty, $name:literal, $bodies:expr) => {
        impl Eq for $type {}

        impl Op for $type {
            fn name(&self) -> StaticName {
                $name.into()
            }

            fn mints_runtime_symbols(&self) -> bool {
                true
            }

            fn required_bound_symbols(&self, _: &[&TypedFact]) -> TVec<Symbol> {
                let bodies: fn(&$type) -> &[Body] = $bodies;
                bodies(self).iter().flat_map(|body| body.symbols.iter().cloned()).collect()
            }

            op_as_typed_op!();
        }
    };
}

/// Its first input picks the body, which takes the others.
#[derive(Clone, Debug, PartialEq)]
pub struct If {
    /// For false, and for true.
    pub bodies: [Body; 2],
    pub facts: TVec<TypedFact>,
}

control_op!(If, "If", |op| &op.bodies);

impl EvalOp for If {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let taken = inputs.remove(0).cast_to_scalar::<bool>()?;
        run(&mut self.bodies[usize::from(taken)].spawn()?, ctx, inputs)
    }
}

impl TypedOp for If {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.facts.clone())
    }

    fn codegen(&self, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
        rule_if!(!self.bodies[0].optimized);
        let op = If { bodies: [self.bodies[0].optimized()?, self.bodies[1].optimized()?], facts: self.facts.clone() };
        TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
    }
}

/// Its inputs are the most trips to make, a condition, the carried values, and then those that the body
/// only reads. The body takes the same, with the trip's number first. It gives the condition, the carried
/// values, and values to stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    pub body: Body,
    pub carried: usize,
    /// By stacked value, whether the last trip's comes first.
    pub reversed: Vec<bool>,
    pub facts: TVec<TypedFact>,
}

control_op!(Loop, "Loop", |op| std::slice::from_ref(&op.body));

impl EvalOp for Loop {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (mut state, mut stacks) = (self.body.spawn()?, vec![vec![]; self.facts.len() - self.carried]);
        for trip in 0..inputs[0].cast_to_scalar::<i64>()? {
            if !inputs[1].cast_to_scalar::<bool>()? {
                break;
            }
            (inputs[0], inputs[1]) = (tensor0(trip).into(), tensor0(true).into());
            let mut outputs = run(&mut state, ctx, inputs.clone())?.into_iter();
            inputs[1..2 + self.carried].iter_mut().zip(&mut outputs).for_each(|(input, output)| *input = output);
            for (stack, output) in stacks.iter_mut().zip(outputs) {
                let mut slice = output.into_tensor();
                slice.insert_axis(0)?;
                stack.push(slice);
            }
        }
        let mut outputs: TVec<TValue> = inputs[2..2 + self.carried].into();
        for (index, (mut stack, fact)) in stacks.into_iter().zip(&self.facts[self.carried..]).enumerate() {
            if self.reversed.get(index) == Some(&true) {
                stack.reverse();
            }
            let tail = fact.shape[1..].iter().map(|dim| dim.maybe_eval_to_i64(ctx.symbols).unwrap_or(0) as usize);
            let none: TVec<usize> = [0].into_iter().chain(tail).collect();
            outputs.push(
                if stack.is_empty() {
                    Tensor::zero_dt(fact.datum_type, &none)?
                } else {
                    Tensor::stack_tensors(0, &stack)?
                }
                .into(),
            );
        }
        Ok(outputs)
    }
}

impl TypedOp for Loop {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.facts.clone())
    }

    fn codegen(&self, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
        rule_if!(!self.body.optimized);
        let op = Loop { body: self.body.optimized()?, ..self.clone() };
        TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
    }
}
