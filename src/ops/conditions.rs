//! What a graph takes for granted about its inputs. For any others it must be typed again.
//!
//! The conditions travel in the graph's properties, so they survive every pass.

use std::fmt;
use tract_core::internal::*;
use tract_core::plan::{TurnState, TurnStateHandler};
use tract_data::internal::solve_for;

const TESTS: &str = "tract_quant.conditions";
const NODES: &str = "tract_quant.condition_nodes";

/// A comparison of lengths that is 1 if it holds, and the node that needs it.
#[derive(Clone, Debug)]
pub struct Condition {
    pub test: TDim,
    pub node: String,
}

#[derive(Clone, Debug, Default)]
pub struct Conditions(pub Vec<Condition>);

/// The error of a run whose sizes break a condition.
#[derive(Debug)]
pub struct Unmet(String);

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the sizes of the inputs do not fit: {}", self.0)
    }
}

impl std::error::Error for Unmet {}

fn property<'a, T: Datum>(model: &'a TypedModel, key: &str) -> &'a [T] {
    model.properties.get(key).and_then(|list| list.as_plain_ram()?.as_slice().ok()).unwrap_or_default()
}

impl Conditions {
    pub fn of(model: &TypedModel) -> Conditions {
        let pairs = property::<TDim>(model, TESTS).iter().zip(property::<String>(model, NODES));
        Conditions(pairs.map(|(test, node)| Condition { test: test.clone(), node: node.clone() }).collect())
    }

    pub fn add_to(self, model: &mut TypedModel) {
        let all = Conditions::of(model).0.into_iter().chain(self.0);
        let (tests, nodes): (Vec<_>, Vec<_>) = all.map(|condition| (condition.test, condition.node)).unzip();
        if !tests.is_empty() {
            model.properties.insert(TESTS.into(), rctensor1(&tests));
            model.properties.insert(NODES.into(), rctensor1(&nodes));
        }
    }

    /// A condition on a symbol that has no value counts as met.
    pub fn hold(&self, symbols: &SymbolValues) -> bool {
        self.0.iter().all(|condition| holds(&condition.test, symbols))
    }

    /// A plan that checks the graph's conditions before each run.
    pub fn plan(model: impl Into<Arc<TypedModel>>, options: &RunOptions) -> TractResult<Arc<TypedRunnableModel>> {
        let plan = TypedSimplePlan::build(model, options)?;
        let conditions = Conditions::of(plan.model());
        Ok(Arc::new(if conditions.0.is_empty() { plan } else { plan.with_turn_handler(conditions) }))
    }
}

fn holds(test: &TDim, symbols: &SymbolValues) -> bool {
    test.maybe_eval_to_i64(symbols) != Some(0)
}

impl TurnStateHandler for Conditions {
    fn before_plan_eval(&self, turn: &mut TurnState) -> TractResult<()> {
        let symbols = &turn.resolved_symbols;
        let Some(Condition { test, node }) = self.0.iter().find(|condition| !holds(&condition.test, symbols)) else {
            return Ok(());
        };
        let found = match test {
            TDim::Ge(a, b) => format!("has {} where it needs at least {}", a.eval(symbols), b.eval(symbols)),
            TDim::Eq(a, b) => match &**a {
                TDim::Eq(same, _) => format!("cannot take a length of {}", same.eval(symbols)),
                _ => format!("has lengths of {} and {}, which must be equal", a.eval(symbols), b.eval(symbols)),
            },
            _ => "cannot take them".into(),
        };
        Err(Unmet(format!("node {node:?} {found}")).into())
    }

    fn after_plan_eval(&self, _: &mut TurnState) -> TractResult<()> {
        Ok(())
    }
}

fn pin_key(input: usize) -> String {
    format!("tract_quant.pinned_input.{input}")
}

/// Records that the graph was typed for this value of an input.
pub fn pin(model: &mut TypedModel, input: usize, value: Arc<Tensor>) {
    model.properties.insert(pin_key(input), value);
}

/// The values that these sizes give to symbols. Where two disagree, the first counts.
pub fn bind<'a>(sizes: impl Iterator<Item = (&'a TDim, usize)> + Clone) -> SymbolValues {
    let mut symbols = SymbolValues::default();
    for (dim, size) in sizes.clone() {
        if let TDim::Sym(symbol) = dim {
            symbols.set(symbol, symbols.get(symbol).unwrap_or(size as i64));
        }
    }
    for (dim, size) in sizes {
        if dim.maybe_eval_to_i64(&symbols).is_none()
            && let rest = dim.eval(&symbols)
            && let Some(symbol) = rest.symbols().into_iter().next()
            && let Some(value @ 0..) = solve_for(&symbol, &rest, &size.to_dim()).and_then(|value| value.as_i64())
        {
            symbols.set(&symbol, value);
        }
    }
    symbols
}

/// Whether the graph was typed for inputs such as these. The bodies of its ops check their own conditions as they run.
pub fn fits(model: &TypedModel, inputs: &[TValue]) -> bool {
    let facts = model.inputs.iter().map(|input| &model.node(input.node).outputs[input.slot].fact);
    let sizes = facts.clone().zip(inputs).flat_map(|(fact, x)| fact.shape.iter().zip(x.shape().iter().copied()));
    let symbols = bind(sizes.clone());
    let as_pinned = |(at, x): (usize, &TValue)| model.properties.get(&pin_key(at)).is_none_or(|value| **value == **x);
    inputs.len() == model.inputs.len()
        && facts.zip(inputs).all(|(fact, x)| fact.rank() == x.rank())
        && sizes.into_iter().all(|(dim, size)| dim.maybe_eval_to_i64(&symbols) == Some(size as i64))
        && property::<TDim>(model, TESTS).iter().all(|test| holds(test, &symbols))
        && inputs.iter().enumerate().filter(|(_, x)| x.rank() <= 1).all(as_pinned)
}
