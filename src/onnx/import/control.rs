//! `If`, `Loop` and `Scan`. A body takes what it reads of the outer graph as further inputs.

use super::entry::{Entry, MANY, structural};
use super::scope::{Item, Scope};
use super::sequences::join;
use super::walk::Importer;
use super::wiring::axis;
use crate::onnx::MAX_NODES;
use crate::onnx::order::captured;
use crate::onnx::proto::{Graph, Node};
use crate::ops::{Body, If, Loop};
use crate::passes::{Growing, Value, wire};
use tract_core::internal::*;
use tract_core::ops::array::Gather;
use tract_core::ops::cast::cast;
use tract_core::ops::math::sub;

pub const OPS: &[Entry] = &[
    structural("If", |importer, node, target, scope| importer.branch(node, target, scope))
        .outputs(MANY)
        .attributes(&["then_branch", "else_branch"]),
    structural("Loop", |importer, node, target, scope| importer.repeat(node, target, scope))
        .inputs(0, MANY)
        .outputs(MANY)
        .attributes(&["body"]),
    structural("Scan", |importer, node, target, scope| importer.scan(node, target, scope))
        .since(9)
        .inputs(1, MANY)
        .outputs(MANY)
        .attributes(&[
            "body",
            "num_scan_inputs",
            "scan_input_axes",
            "scan_input_directions",
            "scan_output_axes",
            "scan_output_directions",
        ]),
];

fn subgraph<'a>(node: &'a Node, name: &str) -> TractResult<&'a Graph> {
    node.attribute(name).and_then(|attribute| attribute.g.as_deref()).with_context(|| format!("it has no {name}"))
}

/// Gives `inner` a source for each of `names` that is not constant. Returns their scope, and what feeds them.
fn capture(names: &[&str], outer: &Growing, scope: &Scope, inner: &mut Growing) -> TractResult<(Scope, Vec<OutletId>)> {
    let (mut scope, mut outlets) = (scope.part(names)?, vec![]);
    for name in names {
        let item = scope.get(name)?.rewired(&mut |outlet| {
            outlets.push(outlet);
            let fact = outer.model.outlet_fact(outlet)?.without_value();
            inner.model.add_source(format!("{name} (outer {})", outlets.len()), fact)
        })?;
        scope.set(name, item);
    }
    Ok((scope, outlets))
}

/// What goes into a loop.
struct Looping<'a> {
    node: &'a Node,
    /// The trip count, the condition, and then the values that are carried from trip to trip.
    state: Vec<Value>,
    /// For a `Scan`: each tensor that it goes along, the axis, and whether it goes backwards.
    scanned: Vec<(&'a str, i64, bool)>,
    /// The number of trips, if nothing can cut them short.
    trips: Option<TDim>,
}

impl Importer<'_> {
    fn fresh(&self) -> TDim {
        self.sizes.fresh(self.symbols)
    }

    /// A body's fact as the outer graph sees it. Each length that is found in the run gets a symbol of the op's own.
    fn outside(&self, fact: &TypedFact) -> TypedFact {
        let dim = |dim: &TDim| if self.sizes.is_given(dim) { dim.clone() } else { self.fresh() };
        fact.datum_type.fact(fact.shape.iter().map(dim).collect::<TVec<_>>())
    }

    /// A fact that covers both.
    fn either(&self, a: &TypedFact, b: &TypedFact) -> TractResult<TypedFact> {
        ensure!(
            a.rank() == b.rank() && a.datum_type == b.datum_type,
            "a value is {a:?} or {b:?}, and must have one type and rank whatever the data"
        );
        let dims = a.shape.iter().zip(b.shape.iter()).map(|(a, b)| if a == b { a.clone() } else { self.fresh() });
        Ok(a.datum_type.fact(dims.collect::<TVec<_>>()))
    }

    fn body(
        &mut self,
        graph: &Graph,
        mut inner: Growing,
        scope: Scope,
        first: Option<Value>,
    ) -> TractResult<TypedModel> {
        // What a body assumes matters only if it runs.
        let outer = self.sizes.swap(Default::default());
        let outputs = self.graph(graph, &mut inner, scope)?;
        let mut model = self.finish(inner, first.map(Item::from).into_iter().chain(outputs).collect())?;
        self.sizes.swap(outer).conditions.add_to(&mut model);
        Ok(model)
    }

    fn branch(&mut self, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
        let (graphs, names) = ([subgraph(node, "else_branch")?, subgraph(node, "then_branch")?], captured(node));
        let condition = match self.value(scope.get(node.input(0))?, target)? {
            Value::Wire(outlet) => outlet,
            Value::Constant(known) => {
                return self.graph(graphs[usize::from(known.cast_to_scalar::<bool>()?)], target, scope.part(&names)?);
            }
        };
        let (name, mut inputs) = (self.name(node), vec![]);
        let [no, yes] = graphs.map(|graph| {
            let mut inner = Growing::new(self.symbols);
            let (scope, outlets) = capture(&names, target, scope, &mut inner)?;
            inputs = [vec![condition], outlets].concat();
            self.body(graph, inner, scope, None)
        });
        let (no, yes) = (no?, yes?);
        ensure!(no.outputs.len() == yes.outputs.len(), "its branches have different numbers of outputs");
        let fact = |at| Ok(self.outside(&self.either(no.output_fact(at)?, yes.output_fact(at)?)?));
        let facts = (0..no.outputs.len()).map(fact).collect::<TractResult<_>>()?;
        let outputs = target.model.wire_node(name, If { bodies: [no, yes].map(Body::new), facts }, &inputs)?;
        Ok(outputs.into_iter().map(Item::from).collect())
    }

    fn repeat(&mut self, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
        let or = |index: usize, default: Tensor| Ok(scope.optional(node.input(index))?.unwrap_or(default.into()));
        let carried = node.input.iter().skip(2).map(|name| scope.get(name));
        let state: Vec<Item> =
            [or(0, tensor0(i64::MAX)), or(1, tensor0(true))].into_iter().chain(carried).collect::<TractResult<_>>()?;
        let holds_list = |item: &Item| matches!(item, Item::Sequence(_) | Item::Optional(_));
        let reads_list = captured(node).into_iter().any(|name| scope.get(name).is_ok_and(|item| holds_list(&item)));
        if reads_list || state.iter().any(holds_list) {
            return self.unroll(node, state, target, scope);
        }
        let state = state.into_iter().map(|item| self.value(item, target)).collect::<TractResult<_>>()?;
        let outputs = self.looped(&Looping { node, state, scanned: vec![], trips: None }, target, scope, &[])?;
        Ok(outputs.into_iter().map(Item::from).collect())
    }

    /// Types each trip of a loop that works on sequences, since only the typing knows their lengths.
    fn unroll(
        &mut self,
        node: &Node,
        mut state: Vec<Item>,
        target: &mut Growing,
        scope: &Scope,
    ) -> TractResult<Vec<Item>> {
        let (body, outer) = (subgraph(node, "body")?, scope.part(&captured(node))?);
        let unknown = "it works on a sequence, so the number of its trips must be known before the run";
        ensure!(
            body.input.len() == state.len() && body.output.len() + 1 >= state.len(),
            "its body does not fit its inputs"
        );
        let mut stacks = vec![vec![]; body.output.len() + 1 - state.len()];
        for trip in 0..state[0].scalar::<i64>().context(unknown)? {
            if !node.input(1).is_empty() && !state[1].scalar::<bool>().context(unknown)? {
                break;
            }
            ensure!(trip as usize * body.node.len().max(8) <= MAX_NODES, "its trips make more than {MAX_NODES} nodes");
            let mut inner = outer.clone();
            state[0] = tensor0(trip).into();
            body.input.iter().zip(&state).for_each(|(input, item)| inner.set(&input.name, item.clone()));
            let mut outputs = self.graph(body, target, inner)?.into_iter();
            state[1..].iter_mut().zip(&mut outputs).for_each(|(item, next)| *item = next);
            stacks.iter_mut().zip(outputs).for_each(|(stack, item)| stack.push(item));
        }
        let stacked = stacks.into_iter().map(|stack| join(self, node, stack, 0, true, target));
        state.drain(2..).map(Ok).chain(stacked).collect()
    }

    fn scan(&mut self, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
        let entry =
            |name: &str, at: usize| node.attribute(name).and_then(|list| list.ints.get(at).copied()).unwrap_or(0);
        let carried =
            node.input.len().checked_sub(node.int("num_scan_inputs", 0) as usize).filter(|&at| at < node.input.len());
        let (carried, scanned) = node.input.split_at(carried.context("it has nothing to scan")?);
        let scanned = scanned.iter().enumerate();
        let scanned: Vec<_> = scanned
            .map(|(at, name)| (&**name, entry("scan_input_axes", at), entry("scan_input_directions", at) == 1))
            .collect();
        let shape = self.shape(&scope.get(scanned[0].0)?, target)?;
        let trips = shape[axis(scanned[0].1, shape.len())?].clone();
        let state = [tensor0(trips.clone()), tensor0(true)].map(|value| Ok(Value::Constant(value.into())));
        let state = state
            .into_iter()
            .chain(carried.iter().map(|name| self.value(scope.get(name)?, target)))
            .collect::<TractResult<_>>()?;
        let reversed: Vec<bool> = (0..node.output.len()).map(|at| entry("scan_output_directions", at) == 1).collect();
        let mut outputs =
            self.looped(&Looping { node, state, scanned, trips: Some(trips) }, target, scope, &reversed)?;
        for (at, y) in outputs.iter_mut().skip(carried.len()).enumerate() {
            if let to @ 1.. = axis(entry("scan_output_axes", at), target.model.outlet_fact(*y)?.rank())? {
                *y = wire(&mut target.model, &self.name(node), AxisOp::Move(0, to), &[*y])?;
            }
        }
        Ok(outputs.into_iter().map(Item::from).collect())
    }

    fn looped(
        &mut self,
        looping: &Looping,
        target: &mut Growing,
        scope: &Scope,
        reversed: &[bool],
    ) -> TractResult<TVec<OutletId>> {
        let (name, mut inputs) = (self.name(looping.node), vec![]);
        for value in &looping.state {
            let x = target.outlet(value.clone())?;
            let symbolic = target.model.outlet_fact(x)?.datum_type.is_tdim();
            inputs.push(if symbolic {
                wire(&mut target.model, &format!("{name}.input"), cast(DatumType::I64), &[x])?
            } else {
                x
            });
        }
        let initial = inputs[2..].iter().map(|&x| target.model.outlet_fact(x).map(TypedFact::without_value));
        let initial: Vec<TypedFact> = initial.collect::<TractResult<_>>()?;
        let (mut carried, count) = (initial.clone(), initial.len());
        // A length that a trip changes becomes a symbol, and the body is typed again.
        let (body, outlets) = loop {
            let (body, outlets) = self.loop_body(looping, &carried, target, scope)?;
            ensure!(body.outputs.len() > count, "its body has too few outputs");
            let before = carried.clone();
            for (at, (fact, initial)) in carried.iter_mut().zip(&initial).enumerate() {
                let covering = self.either(fact, body.output_fact(at + 1)?)?;
                for axis in (0..fact.rank()).filter(|&axis| before[at].shape[axis] == initial.shape[axis]) {
                    fact.shape.set(axis, covering.shape[axis].clone());
                }
            }
            if carried == before {
                break (body, outlets);
            }
        };
        inputs.extend(outlets);
        let mut facts: TVec<TypedFact> = carried.iter().map(|fact| self.outside(fact)).collect();
        let trips = looping.trips.clone().filter(|trips| self.sizes.is_given(trips)).unwrap_or_else(|| self.fresh());
        for at in count + 1..body.outputs.len() {
            let each = self.outside(body.output_fact(at)?);
            facts.push(
                each.datum_type.fact([&trips].into_iter().chain(each.shape.iter()).cloned().collect::<TVec<_>>()),
            );
        }
        target.model.wire_node(
            name,
            Loop { body: Body::new(body), carried: count, reversed: reversed.into(), facts },
            &inputs,
        )
    }

    fn loop_body(
        &mut self,
        looping: &Looping,
        carried: &[TypedFact],
        target: &Growing,
        scope: &Scope,
    ) -> TractResult<(TypedModel, Vec<OutletId>)> {
        let (graph, mut inner) = (subgraph(looping.node, "body")?, Growing::new(self.symbols));
        let facts = [i64::scalar_fact(), bool::scalar_fact()].into_iter().chain(carried.iter().cloned()).enumerate();
        let mut given: Vec<OutletId> =
            facts.map(|(at, fact)| inner.model.add_source(format!("state {at}"), fact)).collect::<TractResult<_>>()?;
        let names: Vec<&str> =
            captured(looping.node).into_iter().chain(looping.scanned.iter().map(|scanned| scanned.0)).collect();
        let (mut scope, outlets) = capture(&names, target, scope, &mut inner)?;
        let (trip, going) = (given[0], Value::Wire(given[1]));
        for &(name, along, backwards) in &looping.scanned {
            let x = self.value(scope.get(name)?, &mut inner)?;
            let (x, last) = (inner.outlet(x)?, inner.outlet(Value::Constant(rctensor0(-1i64)))?);
            let index = if backwards { wire(&mut inner.model, "backwards", sub(), &[last, trip])? } else { trip };
            let op = Gather::new(axis(along, inner.model.outlet_fact(x)?.rank())?);
            given.push(wire(&mut inner.model, "scanned", op, &[x, index])?);
        }
        // A `Scan`'s body has neither the trip and the condition among its inputs, nor one among its outputs.
        let scans = !looping.scanned.is_empty();
        let given = &given[if scans { 2 } else { 0 }..];
        ensure!(
            graph.input.len() == given.len(),
            "its body takes {} inputs, and is given {}",
            graph.input.len(),
            given.len()
        );
        graph.input.iter().zip(given).for_each(|(input, &outlet)| scope.set(&input.name, outlet));
        Ok((self.body(graph, inner, scope, scans.then_some(going))?, outlets))
    }
}
