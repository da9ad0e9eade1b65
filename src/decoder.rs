//! Running a language model token by token.

use crate::graph::{self, Conditions, Past, guard};
use crate::interface::{Extent, Interface};
use crate::ops::transformer::Append;
use crate::ops::{Attention, Cache, Linear, Norm, floats};
use crate::passes::{self, wire};
use crate::runtime::Settings;
use crate::stored::Stored;
use std::path::Path;
use tract_core::internal::*;
use tract_core::ops::array::Slice;
use tract_quant_kernels::Kernel;
use tract_quant_kernels::rows::softmax_weights;

/// A language model and what it has read so far.
///
/// The KV cache stays in place between steps, and only the last position's logits are computed.
///
/// ```no_run
/// use tract_quant::{Decoder, Sampler, Settings};
///
/// let mut decoder = Decoder::load("model.q4.onnx", &Settings::default())?;
/// let (mut sampler, mut tokens) = (Sampler::greedy(), vec![504, 2365, 282]);
/// for _ in 0..20 {
///     tokens = vec![sampler.pick(decoder.step(&tokens)?)];
/// }
/// # Ok::<(), tract_quant::prelude::TractError>(())
/// ```
#[derive(Debug)]
pub struct Decoder {
    state: TypedSimpleState,
    interface: Interface,
    memory: Memory,
    /// Set if the graph had to be loaded whole, and so gives logits for every position.
    whole: Option<Whole>,
    seen: usize,
    logits: TValue,
}

/// Where things are in a model that is typed again as its sizes change.
#[derive(Debug)]
struct Whole {
    /// The logits, and then the caches.
    outputs: Vec<usize>,
    /// The input that picks a merged decoder's branch for a cache.
    switch: Option<usize>,
}

const NO_LANGUAGE_MODEL: &str =
    "it is not a language model: it must take one sequence of token ids and give logits over the same vocabulary";

/// How a step learns of the tokens before it.
#[derive(Debug)]
enum Memory {
    /// Ops in the graph hold the caches, with room for as many tokens as this symbol says.
    InPlace(Symbol),
    /// Each step's caches are copied out, to be these inputs of the next.
    Copied(Vec<usize>, TVec<TValue>),
    /// The export has no cache, and reads every token again.
    Tokens(Vec<u32>),
}

impl Decoder {
    pub fn load(path: impl AsRef<Path>, settings: &Settings) -> TractResult<Decoder> {
        let stored = Stored::open(path.as_ref())?;
        let decoder = guard(|| match settings.lower_stored(&stored)? {
            #[cfg(feature = "onnx")]
            model if graph::is_deferred(&model) => {
                let first = settings.lower(stored.import_for(&first_step(&model)?)?)?;
                let mut decoder = Decoder::load_whole(&stored, first, settings)?;
                // If even that graph has fixed sizes, its caches stay empty, and each step reads every token again.
                for (at, input) in decoder.interface.inputs.iter_mut().enumerate() {
                    if input.fact.shape.as_concrete().is_some_and(|shape| !shape.contains(&0)) {
                        input.fact = model.input_fact(at)?.clone();
                    }
                }
                Ok(decoder)
            }
            model if !takes_any_step(&model)? => Decoder::load_whole(&stored, model, settings),
            model => Decoder::new(model, settings),
        });
        decoder.with_context(|| format!("cannot generate with {}", path.as_ref().display()))
    }

    /// For a model that no one plan can run at every step. `model` is one of its lowered graphs.
    fn load_whole(stored: &Stored, model: TypedModel, settings: &Settings) -> TractResult<Decoder> {
        let switch = passes::switch(&model).map(|(input, _)| input);
        let model = passes::take_branch(&model, true)?.unwrap_or(model);
        let (interface, pasts) = (Interface::new(&model, &[])?, graph::pasts(&model));
        let logits = logits_position(&model, &interface).context(NO_LANGUAGE_MODEL)?;
        let memory = match pasts.is_empty() {
            true => Memory::Tokens(vec![]),
            false => Memory::Copied(pasts.iter().map(|past| past.input).collect(), tvec!()),
        };
        let outputs = [logits].into_iter().chain(pasts.iter().map(|past| past.output)).collect();
        let (state, whole) = (settings.load_stored(stored)?.spawn()?, Some(Whole { outputs, switch }));
        Ok(Decoder { state, interface, memory, whole, seen: 0, logits: tensor0(0f32).into() })
    }

    /// `model` is lowered.
    pub(crate) fn new(mut model: TypedModel, settings: &Settings) -> TractResult<Decoder> {
        // A merged decoder's branch for a cache takes an empty one too.
        if let Some(cached) = passes::take_branch(&model, true)? {
            model = cached;
        }
        let mut interface = Interface::new(&model, &[])?;
        let logits = logits_position(&model, &interface).context(NO_LANGUAGE_MODEL)?;
        last_row_only(&mut model, logits)?;
        let pasts = graph::pasts(&model);
        let (memory, outputs) = if pasts.is_empty() {
            (Memory::Tokens(vec![]), vec![logits])
        } else if pasts.iter().all(|past| only_attention_reads(&model, past)) {
            interface.feeds_past = false;
            (Memory::InPlace(keep_in_place(&mut model, &pasts)?), vec![logits])
        } else {
            let outputs = [logits].into_iter().chain(pasts.iter().map(|past| past.output)).collect();
            (Memory::Copied(pasts.iter().map(|past| past.input).collect(), tvec!()), outputs)
        };
        graph::select_outputs(&mut model, &outputs)?;
        let state = settings.plan(model, &RunOptions::default())?.spawn()?;
        Ok(Decoder { state, interface, memory, whole: None, seen: 0, logits: tensor0(0f32).into() })
    }

    /// Reads `tokens` after those read so far, and returns the logits of the token to come.
    pub fn step(&mut self, tokens: &[u32]) -> TractResult<&[f32]> {
        self.step_batch(tokens, 1)
    }

    /// Whether the model has positions for `more` tokens.
    pub fn has_room_for(&self, more: usize) -> bool {
        self.whole.is_some() || self.interface.accepts(Extent { batch: 1, length: self.seen + more, past: 0 })
    }

    /// Forgets what has been read.
    pub fn reset(&mut self) {
        self.seen = 0;
    }

    /// `tokens` holds `batch` sequences, one after the other, and so do the logits.
    pub(crate) fn step_batch(&mut self, tokens: &[u32], batch: usize) -> TractResult<&[f32]> {
        let (length, seen) = (tokens.len() / batch, self.seen);
        ensure!(length > 0, "a step needs at least one token");
        ensure!(self.has_room_for(length), "{} tokens are more than the model has positions for", seen + length);
        self.state.reset_turn()?;
        let mut inputs = match &mut self.memory {
            Memory::InPlace(capacity) => {
                let mut symbols = self.interface.symbols(Extent { batch, length, past: seen });
                symbols.set(capacity, (seen + length).next_power_of_two().max(256) as i64);
                self.state.turn_state.resolved_symbols = symbols;
                self.interface.feed_tokens(tokens, batch, seen)?
            }
            Memory::Copied(positions, caches) => {
                let mut inputs = self.interface.feed_tokens(tokens, batch, seen)?;
                positions
                    .iter()
                    .zip(caches.iter().filter(|_| seen > 0))
                    .for_each(|(&at, cache)| inputs[at] = cache.clone());
                inputs
            }
            Memory::Tokens(all) => {
                all.truncate(seen);
                all.extend(tokens);
                self.interface.feed_tokens(all, 1, 0)?
            }
        };
        if let Some(Whole { switch: Some(at), .. }) = self.whole {
            inputs[at] = tensor0(true).broadcast_into_rank(inputs[at].rank())?.into();
        }
        let mut outputs = guard(|| self.state.run(inputs))?;
        if let Some(whole) = &self.whole {
            outputs = whole.outputs.iter().map(|&at| outputs[at].clone()).collect();
            let positions = *outputs[0].shape().get(1).filter(|&&len| len > 0).context(NO_LANGUAGE_MODEL)?;
            outputs[0] = outputs[0].slice(1, positions - 1, positions)?.cast_to::<f32>()?.into_owned().into();
        }
        self.logits = outputs.remove(0);
        if let Memory::Copied(_, caches) = &mut self.memory {
            *caches = outputs;
        }
        self.seen += length;
        floats(&self.logits)
    }
}

/// Whether the graph's conditions allow a short prompt and the steps after it. Those of a sliding window do not.
fn takes_any_step(model: &TypedModel) -> TractResult<bool> {
    let cached = passes::take_branch(model, true)?;
    let model = cached.as_ref().unwrap_or(model);
    let (interface, conditions) = (Interface::new(model, &[])?, Conditions::of(model));
    let holds = |&(length, past)| conditions.hold(&interface.symbols(Extent { batch: 1, length, past }));
    Ok([(1, 0), (3, 0), (1, 3)].iter().all(holds))
}

/// Zeros in the shapes of a short prompt with empty caches, which are the inputs that hold floats.
fn first_step(model: &TypedModel) -> TractResult<TVec<TValue>> {
    let zeros = |input: usize| {
        let fact = model.input_fact(input)?;
        let length = if fact.datum_type.is_float() && fact.rank() > 2 { 0 } else { 3 };
        let size = |(axis, dim): (usize, &TDim)| dim.to_usize().unwrap_or(if axis == 0 { 1 } else { length });
        Ok(Tensor::zero_dt(fact.datum_type, &fact.shape.iter().enumerate().map(size).collect::<TVec<_>>())?.into())
    };
    (0..model.inputs.len()).map(zeros).collect()
}

/// The output that scores each position's next token.
pub(crate) fn logits_position(model: &TypedModel, interface: &Interface) -> Option<usize> {
    let vocabulary = interface.vocabulary()?.to_dim();
    (0..model.outputs.len())
        .find(|&at| model.output_fact(at).is_ok_and(|fact| fact.rank() == 3 && fact.shape[2] == vocabulary))
}

/// Has the logits, and whatever serves them alone position by position, computed for the last position only.
fn last_row_only(model: &mut TypedModel, position: usize) -> TractResult<()> {
    let (logits, mut narrowed) = (model.outputs[position], vec![]);
    for node in model.eval_order()?.into_iter().rev().map(|id| model.node(id)) {
        let by_row = node.op_is::<Norm>() || node.op_as::<Linear>().is_some_and(|op| op.geometry.is_none());
        let Some(output) =
            node.outputs.first().filter(|output| by_row && node.outputs.len() == 1 && output.fact.rank() == 3)
        else {
            continue;
        };
        let alone = output.successors.iter().all(|inlet| narrowed.contains(&inlet.node));
        if alone && (node.id == logits.node || !output.successors.is_empty()) {
            narrowed.push(node.id);
        }
    }
    let mut last = HashMap::<OutletId, OutletId>::new();
    let last_of = |model: &mut TypedModel, last: &HashMap<_, _>, x: OutletId| {
        let end = model.outlet_fact(x)?.shape[1].clone();
        last.get(&x).map_or_else(
            || wire(model, "last_position", Slice { axis: 1, start: end.clone() - 1, end }, &[x]),
            |&known| Ok(known),
        )
    };
    for id in narrowed.into_iter().rev() {
        let node = model.node(id).clone();
        let inputs: Vec<OutletId> =
            node.inputs.iter().map(|&x| last_of(model, &last, x)).collect::<TractResult<_>>()?;
        last.insert(id.into(), wire(model, &node.name, node.op, &inputs)?);
    }
    let y = last_of(model, &last, logits)?;
    model.outputs[position] = wire(model, "logits.f32", tract_core::ops::cast::cast(DatumType::F32), &[y])?;
    Ok(())
}

fn only_attention_reads(model: &TypedModel, past: &Past) -> bool {
    let grown = model.outputs[past.output];
    let along_rows = |inlet: &InletId| {
        let attention = model.node(inlet.node).op_as::<Attention>();
        attention.is_some_and(|op| {
            matches!(inlet.slot, 1 | 2)
                && op.views[inlet.slot].row == Some(past.axis)
                && op.views[inlet.slot].split.is_none()
        })
    };
    let node = model.node(grown.node);
    let appends = node.op_as::<Append>().map_or(node.inputs.len() == 2, |op| !op.finds_length);
    appends
        && model.outlet_successors(model.inputs[past.input]).len() == 1
        && model.outlet_successors(grown).iter().all(along_rows)
}

/// Replaces each growing cache with an op that holds it, and returns the symbol of their capacity.
fn keep_in_place(model: &mut TypedModel, pasts: &[Past]) -> TractResult<Symbol> {
    let capacity = model.new_sym_with_prefix("capacity");
    for &Past { input, output, axis } in pasts {
        let concat = model.node(model.outputs[output].node).clone();
        let past = model.input_fact(input)?.shape[axis].clone();
        let cache = wire(model, &concat.name, Cache { axis, past, capacity: capacity.clone() }, &concat.inputs[1..2])?;
        for &inlet in &concat.outputs[0].successors {
            model.add_edge(cache, inlet)?;
            let attention =
                model.node_mut(inlet.node).op_as_mut::<Attention>().context("only attention reads a cache")?;
            attention.keys = Some(concat.outputs[0].fact.shape[axis].clone());
        }
    }
    let gone: Vec<OutletId> = pasts.iter().map(|past| model.inputs[past.input]).collect();
    model.inputs.retain(|input| !gone.contains(input));
    Ok(capacity)
}

/// Picks tokens from logits.
#[derive(Clone, Debug)]
pub struct Sampler {
    kernel: Kernel,
    temperature: f32,
    rng: fastrand::Rng,
    weights: Vec<f32>,
}

impl Sampler {
    /// Always the likeliest token.
    pub fn greedy() -> Sampler {
        Sampler::new(0.0, 0)
    }

    /// Draws from `softmax(logits / temperature)`. A temperature of 0 is greedy.
    pub fn new(temperature: f32, seed: u64) -> Sampler {
        Sampler { kernel: Kernel::best(), temperature, rng: fastrand::Rng::with_seed(seed), weights: vec![] }
    }

    pub fn pick(&mut self, logits: &[f32]) -> u32 {
        if self.temperature <= 0.0 {
            return arg_max(logits) as u32;
        }
        logits.clone_into(&mut self.weights);
        softmax_weights(self.kernel, &mut self.weights, self.temperature);
        let mut left = self.rng.f64() * self.weights.iter().copied().map(f64::from).sum::<f64>();
        let drawn = self.weights.iter().position(|&weight| {
            left -= f64::from(weight);
            left < 0.0
        });
        drawn.unwrap_or_else(|| arg_max(logits)) as u32
    }
}

/// The first of the largest values.
pub(crate) fn arg_max(values: &[f32]) -> usize {
    let mut best = (0, f32::NEG_INFINITY);
    for (run, values) in values.chunks(64).enumerate() {
        // This test vectorizes, and nearly always fails.
        if values.iter().fold(false, |any, &value| any | (value > best.1)) {
            best = (run * 64..)
                .zip(values)
                .fold(best, |best, (at, &value)| if value > best.1 { (at, value) } else { best });
        }
    }
    best.0
}
