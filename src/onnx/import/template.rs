//! A graph that is ready to be typed: for any sizes if that can be done, and else for those that arrive.

#![allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]

use super::inputs::{self, Facts};
use super::scope::Scope;
use super::sizes::Sizes;
use super::walk::{Failure, Importer};
use super::wiring::NotKnown;
use super::{deciders, sites, table};
use crate::graph::{set_output_names, set_overridable_inputs, set_tested_value};
use crate::onnx::Document;
use crate::onnx::proto::{Graph, Model, ValueInfo};
use crate::onnx::rewrite::rewrite;
use crate::onnx::tensor::{Unsupported, datum_type};
use crate::ops::conditions::pin;
use crate::ops::standard::fix_seed;
use crate::ops::{Dispatch, Linear, Typing};
use crate::panic::{Panic, guard};
use crate::passes::{Growing, Value, each_op, graphs};
use crate::site::Site;
use tract_core::internal::*;

pub struct Template {
    /// With placeholders for the uses of sites.
    graph: Graph,
    /// Only its opsets.
    model: Model,
    sites: Vec<Site>,
    inputs: Vec<ValueInfo>,
    fixed_seeds: bool,
}

/// What one attempt to type the graph starts from.
struct Start {
    symbols: SymbolScope,
    facts: Facts,
    /// The inputs that are taken for constants.
    pinned: Vec<(usize, Arc<Tensor>)>,
    hints: Option<SymbolValues>,
    guesses: bool,
}

struct Failed {
    error: TractError,
    failure: Failure,
    could_guess: bool,
}

impl Template {
    pub fn new(document: &Document) -> Template {
        Template {
            graph: rewrite(document, &mut sites::Placeholders),
            model: Model { opset_import: document.file.model.opset_import.clone(), ..Model::default() },
            sites: document.sites.clone(),
            fixed_seeds: document.file.fixed_seeds,
            inputs: document.file.inputs_declared().into_iter().cloned().collect(),
        }
    }

    /// Every op, attribute and type that keeps the model from running.
    pub fn missing(&self) -> Vec<String> {
        table::missing(&self.graph, &self.model)
    }

    fn start(&self) -> TractResult<Start> {
        let symbols = SymbolScope::default();
        Ok(Start {
            facts: inputs::facts(&self.inputs, &symbols)?,
            symbols,
            pinned: vec![],
            hints: None,
            guesses: false,
        })
    }

    fn check(&self) -> TractResult<()> {
        let missing = self.missing();
        if missing.is_empty() { Ok(()) } else { Err(Unsupported(missing.join("; ")).into()) }
    }

    /// The graph for any sizes that meet its conditions. Failing that, one that types itself when it runs.
    pub fn import(self: &Arc<Self>) -> TractResult<TypedModel> {
        self.check()?;
        let mut start = self.start()?;
        let failed = match self.attempt(&mut start) {
            Ok(model) => return Ok(model),
            Err(failed) => failed,
        };
        let varies = failed.failure.symbolic && !inputs::given(&start.facts).is_empty();
        if failed.is_final()
            || (!varies && self.deciders(&start, &failed.failure.reads, failed.error.is::<NotKnown>()).is_empty())
        {
            return Err(failed.error);
        }
        let guessed = failed.could_guess.then(|| self.attempt(&mut Start { guesses: true, ..start }).ok());
        guessed.flatten().map_or_else(|| self.dispatch(Err(failed.error)), Ok)
    }

    /// The graph for inputs such as these, with the branches that they settle inlined.
    pub fn import_for(&self, inputs: &[TValue], typing: Typing) -> TractResult<TypedModel> {
        self.check()?;
        let mut start = self.start()?;
        inputs::check(&start.facts, inputs)?;
        let is_open = |start: &Start, &at: &usize| {
            deciders::is_small(&TypedFact::shape_and_dt_of(&inputs[at]), true)
                && start.pinned.iter().all(|pin| pin.0 != at)
        };
        match typing {
            Typing::Similar => start.hints = Some(inputs::split_names(&mut start.facts, inputs, &start.symbols)),
            Typing::Fixed => {
                inputs::replace(&mut start.facts, |input, axis, _| Some(inputs[input].shape()[axis].into()))
            }
        }
        let (mut deciding, mut error) = (self.deciders(&start, &deciders::conditions(&self.graph), false), None);
        loop {
            deciding.retain(|at| is_open(&start, at));
            if let Some(error) = error.filter(|_| deciding.is_empty()) {
                return Err(error);
            }
            start.pinned.extend(deciding.iter().map(|&at| (at, inputs[at].clone().into_arc_tensor())));
            let failed = match self.attempt(&mut start) {
                Ok(model) => return Ok(model),
                Err(failed) => failed,
            };
            deciding = self.deciders(&start, &failed.failure.reads, failed.error.is::<NotKnown>());
            error = Some(failed.error);
        }
    }

    /// The positions of the small inputs that these values are computed from.
    fn deciders(&self, start: &Start, values: &[String], floats: bool) -> Vec<usize> {
        let sources = deciders::sources(&self.graph, values);
        let decides =
            |(name, fact): &(String, TypedFact)| sources.contains(&**name) && deciders::is_small(fact, floats);
        (0..start.facts.len()).filter(|&at| decides(&start.facts[at])).collect()
    }

    /// A graph of one op, which runs `general` where that fits, and types the model again for other inputs.
    pub fn dispatch(self: &Arc<Self>, general: TractResult<Arc<TypedRunnableModel>>) -> TractResult<TypedModel> {
        let (symbols, facts, outputs) = match general.as_ref().map(|plan| plan.model()) {
            Ok(model) => {
                let names = self.inputs.iter().map(|input| input.name.clone());
                let facts = names.enumerate().map(|(at, name)| Ok((name, model.input_fact(at)?.clone())));
                let outputs = (0..model.outputs.len()).map(|at| model.output_fact(at).cloned());
                (model.symbols.clone(), facts.collect::<TractResult<_>>()?, outputs.collect::<TractResult<_>>()?)
            }
            Err(_) => {
                let Start { symbols, facts, .. } = self.start()?;
                let declared = |output: &ValueInfo| {
                    let tensor = output.tensor_type().unwrap_or_default();
                    let dims =
                        tensor.shape.unwrap_or_default().dim.into_iter().map(|_| symbols.new_with_prefix("output"));
                    datum_type(tensor.elem_type)
                        .unwrap_or(DatumType::F32)
                        .fact(dims.map(TDim::from).collect::<TVec<_>>())
                };
                let outputs = self.graph.output.iter().map(declared).collect();
                (symbols, facts, outputs)
            }
        };
        let template = self.clone();
        let retype = Arc::new(move |inputs: &[TValue], typing| template.import_for(inputs, typing));
        let mut model =
            Dispatch::graph(&symbols, &facts, outputs, general.map_err(|error| format!("{error:#}")), retype)?;
        self.describe(&mut model, &facts);
        Ok(model)
    }

    fn describe(&self, model: &mut TypedModel, facts: &Facts) {
        set_output_names(model, self.graph.output.iter().map(|output| output.name.clone()).collect());
        let declared = self.graph.input.iter().map(|input| input.name.clone());
        set_overridable_inputs(model, declared.filter(|name| facts.iter().all(|given| given.0 != *name)).collect());
        for (name, _) in facts.iter().filter(|(_, fact)| deciders::is_small(fact, false)) {
            deciders::tested_value(&self.graph, name)
                .into_iter()
                .for_each(|value| set_tested_value(model, name, value));
        }
    }

    fn attempt(&self, start: &mut Start) -> Result<TypedModel, Failed> {
        let (mut model, mut required) = self.walk(start)?;
        required.extend(channels(&model, &inputs::given(&start.facts)));
        // The inputs then say which size they must have, so that samples can be made for them.
        if start.hints.is_none() && !start.guesses && !required.is_empty() {
            inputs::replace(&mut start.facts, |_, _, dim| dim.substitute_all(&required).ok());
            model = self.walk(start)?.0;
        }
        start.pinned.iter().for_each(|(at, value)| pin(&mut model, *at, value.clone()));
        if self.fixed_seeds {
            each_op(&mut model, &mut fix_seed);
        }
        self.describe(&mut model, &start.facts);
        Ok(model)
    }

    /// Also returns the symbols that can have only one value.
    fn walk(&self, start: &Start) -> Result<(TypedModel, HashMap<Symbol, TDim>), Failed> {
        let sizes = Sizes::new(inputs::given(&start.facts), start.hints.clone(), start.guesses);
        let mut importer = Importer::new(&self.model, &self.sites, &start.symbols, sizes);
        let model = guard(|| {
            let (mut target, mut scope) = (Growing::new(&start.symbols), Scope::default());
            for (name, fact) in &start.facts {
                scope.set(name, target.model.add_source(name, fact.clone())?);
            }
            start.pinned.iter().for_each(|(at, value)| scope.set(&start.facts[*at].0, Value::Constant(value.clone())));
            let outputs = importer.graph(&self.graph, &mut target, scope)?;
            let mut model = importer.finish(target, outputs)?;
            let assumed = importer.sizes.swap(Default::default());
            assumed.conditions.add_to(&mut model);
            Ok((model, assumed.required))
        });
        model.map_err(|error| {
            importer.failure.symbolic |= error.is::<Panic>();
            Failed { error, failure: importer.failure, could_guess: importer.sizes.could_guess.get() }
        })
    }
}

impl Failed {
    /// Whether no inputs could change it.
    fn is_final(&self) -> bool {
        self.error.is::<Unsupported>() || self.error.downcast_ref::<Panic>().is_some_and(|panic| !panic.in_tract)
    }
}

/// Exports may leave a number of channels symbolic that a weight fixes.
fn channels(model: &TypedModel, given: &[Symbol]) -> HashMap<Symbol, TDim> {
    let mut bound = HashMap::new();
    for model in graphs(model) {
        for (node, linear) in model.nodes().iter().filter_map(|node| Some((node, node.op_as::<Linear>()?))) {
            if let Some(TDim::Sym(symbol)) = model.outlet_fact(node.inputs[0]).ok().and_then(|fact| fact.shape.last())
                && given.contains(symbol)
            {
                bound.insert(symbol.clone(), linear.channels().to_dim());
            }
        }
    }
    bound
}
