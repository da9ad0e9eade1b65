//! What a graph shows about its inputs: what each is for, and which sizes it accepts.

use crate::graph::{Conditions, inner_graph, input_names, overridable_inputs, pasts};
use crate::ops::{Attention, Linear, Lookup};
use crate::passes::take_branch;
use std::collections::HashSet;
use tract_core::internal::*;
use tract_core::ops::array::{Gather, Slice};
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::cast::Cast;
use tract_core::ops::element_wise::ElementWiseOp;
use tract_core::ops::math::Cos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Indices into a table with this many rows.
    Tokens(usize),
    /// Counts along the tokens, into a table with this many rows.
    Positions(usize),
    /// Zeros, such as token types, or values that nothing reads.
    Zeros,
    /// Ones.
    Mask,
    /// A KV cache, which grows along this axis.
    Past(usize),
    /// With its channels on this axis.
    Image(usize),
    /// Floats that run on along the last axis, such as audio or a spectrogram.
    Signal,
    Numbers,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub fact: TypedFact,
    pub role: Role,
}

/// The size of a run. Every symbolic dimension is one of these.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub batch: usize,
    /// Tokens, or pixels along a side.
    pub length: usize,
    pub past: usize,
}

#[derive(Clone, Debug)]
pub struct Interface {
    pub inputs: Vec<Input>,
    /// Inputs of the ONNX file that have a default value, which the graph takes as a constant.
    pub overridable: Vec<String>,
    /// Whether a run's inputs include the caches.
    pub feeds_past: bool,
    /// Pairs of lengths, the first of which may not exceed the second.
    limits: HashSet<(TDim, TDim)>,
    conditions: Conditions,
    pinned: Vec<(Symbol, usize)>,
}

impl Interface {
    /// `pinned` fixes symbolic dimensions by name.
    pub fn new(model: &TypedModel, pinned: &[(String, usize)]) -> TractResult<Interface> {
        let model = inner_graph(model);
        if let Some(first_step) = take_branch(model, false)? {
            return Interface::new(&first_step, pinned);
        }
        let mut inputs = Vec::new();
        for (name, &outlet) in input_names(model).into_iter().zip(&model.inputs) {
            inputs.push(Input { name, fact: model.outlet_fact(outlet)?.clone(), role: Role::Numbers });
        }
        let tables: Vec<Option<usize>> = model.inputs.iter().map(|&outlet| table_rows(model, outlet)).collect();
        let main = (0..inputs.len()).rev().filter(|&input| tables[input].is_some()).max_by_key(|&input| tables[input]);
        let tokens = main.map(|main| inputs[main].fact.shape.clone()).filter(|shape| shape.rank() == 2);
        let pasts = pasts(model);
        for (index, input) in inputs.iter_mut().enumerate() {
            let (shape, float) = (&input.fact.shape, input.fact.datum_type.is_float());
            let beside_tokens = Some(index) != main && tokens.as_ref() == Some(shape);
            let few = |axis: &usize| shape[*axis].to_usize().is_ok_and(|len| len <= 4);
            input.role = match (pasts.iter().find(|past| past.input == index), tables[index]) {
                (Some(past), _) => Role::Past(past.axis),
                _ if float && model.outlet_successors(model.inputs[index]).is_empty() => Role::Zeros,
                (_, Some(..=16)) if beside_tokens => Role::Zeros,
                (_, Some(rows)) if beside_tokens => Role::Positions(rows),
                (_, Some(rows)) => Role::Tokens(rows),
                _ if beside_tokens && reaches_cosine(model, model.inputs[index]) => Role::Positions(usize::MAX),
                _ if input.fact.datum_type == DatumType::Bool && shape.volume().is_one() => Role::Zeros,
                _ if shape.rank() == 4 && (float || input.fact.datum_type == DatumType::U8) && (few(&1) || few(&3)) => {
                    Role::Image(if few(&1) { 1 } else { 3 })
                }
                _ if beside_tokens || !float => Role::Mask,
                _ if main.is_none()
                    && shape.rank() > 1
                    && shape[shape.rank() - 1].to_usize().ok().is_none_or(|len| len > 1024) =>
                {
                    Role::Signal
                }
                _ => Role::Numbers,
            };
        }
        let mut interface = Interface {
            inputs,
            overridable: overridable_inputs(model),
            feeds_past: true,
            limits: limits(model),
            conditions: Conditions::of(model),
            pinned: vec![],
        };
        interface.pin(pinned)?;
        Ok(interface)
    }

    pub fn pin(&mut self, dims: &[(String, usize)]) -> TractResult<()> {
        for (name, size) in dims {
            let mut symbols = self.inputs.iter().flat_map(|input| input.fact.shape.iter().flat_map(TDim::symbols));
            let symbol = symbols.find(|symbol| symbol.to_string() == *name);
            self.pinned
                .push((symbol.with_context(|| format!("the model's inputs have no dimension named {name:?}"))?, *size));
        }
        Ok(())
    }

    /// The rows of the table that the model's one sequence of tokens indexes.
    pub fn vocabulary(&self) -> Option<usize> {
        let mut tokens = self.inputs.iter().filter(|input| matches!(input.role, Role::Tokens(_)));
        match (tokens.next()?, tokens.next()) {
            (Input { role: Role::Tokens(rows), fact, .. }, None) if fact.rank() == 2 => Some(*rows),
            _ => None,
        }
    }

    pub fn symbols(&self, extent: Extent) -> SymbolValues {
        let mut values = SymbolValues::default();
        self.pinned.iter().for_each(|(symbol, size)| values.set(symbol, *size as i64));
        let masks_last =
            [false, true].map(|masks| self.inputs.iter().filter(move |input| (input.role == Role::Mask) == masks));
        for Input { fact, role, .. } in masks_last.into_iter().flatten() {
            for (axis, dim) in fact.shape.iter().enumerate() {
                let size = match role {
                    Role::Past(along) if *along == axis => extent.past,
                    _ if axis == 0 && fact.rank() > 1 => extent.batch,
                    Role::Mask => extent.past + extent.length,
                    _ => extent.length,
                };
                for symbol in dim.symbols() {
                    values.set(&symbol, values.get(&symbol).unwrap_or(size as i64));
                }
            }
        }
        values
    }

    /// Whether the graph's shapes agree with each other at this size.
    pub fn accepts(&self, extent: Extent) -> bool {
        let symbols = self.symbols(extent);
        let holds = |(small, large): &(TDim, TDim)| {
            small.maybe_eval_to_i64(&symbols).zip(large.maybe_eval_to_i64(&symbols)).is_none_or(|(a, b)| a <= b)
        };
        let in_table =
            |input: &Input| !matches!(input.role, Role::Positions(rows) if extent.past + extent.length > rows);
        self.limits.iter().all(holds) && self.conditions.hold(&symbols) && self.inputs.iter().all(in_table)
    }

    /// The accepted length nearest to `wanted`, shorter ones first.
    pub fn length_near(&self, wanted: usize) -> usize {
        // Where a side is fixed only as a number of patches, the usual sizes come before odd ones.
        let usual = [224, 256, 384, 512, 518, 640, 3000].into_iter().filter(|_| self.vocabulary().is_none());
        let mut lengths = [wanted].into_iter().chain(usual).chain((1..wanted).rev()).chain(wanted..=4096);
        lengths.find(|&length| self.accepts(Extent { batch: 1, length, past: 0 })).unwrap_or(wanted)
    }

    /// One input of the usual size for its kind.
    pub fn usual_extent(&self) -> Extent {
        let wanted = |input: &Input| match input.role {
            Role::Image(_) => Some(224),
            Role::Signal => Some(if input.fact.rank() == 2 { 32_000 } else { 400 }),
            _ => None,
        };
        Extent { batch: 1, length: self.length_near(self.inputs.iter().find_map(wanted).unwrap_or(128)), past: 0 }
    }

    /// The inputs of a run. Masks, positions and empty caches follow from their roles, and `content`
    /// gives the values of the others, in any numeric type.
    pub fn feed(
        &self,
        extent: Extent,
        content: &mut dyn FnMut(&Input, &[usize]) -> TractResult<Tensor>,
    ) -> TractResult<TVec<TValue>> {
        let symbols = self.symbols(extent);
        let feed = |input: &Input| {
            let shape = input.fact.shape.eval_to_usize(&symbols)?;
            let len = shape.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim)).filter(|&len| len <= 1 << 28);
            let len =
                len.with_context(|| format!("input {:?} of shape {shape:?} is too large to generate", input.name))?;
            let tensor = match input.role {
                Role::Zeros | Role::Past(_) => Tensor::zero_dt(input.fact.datum_type, &shape)?,
                Role::Mask => Tensor::from_shape(&shape, &vec![1i64; len])?,
                Role::Positions(_) => Tensor::from_shape(
                    &shape,
                    &(0..len).map(|at| (extent.past + at % shape[1]) as i64).collect::<Vec<_>>(),
                )?,
                _ => content(input, &shape)?,
            };
            Ok(tensor.cast_to_dt(input.fact.datum_type)?.into_owned().into())
        };
        self.inputs.iter().filter(|input| self.feeds_past || !matches!(input.role, Role::Past(_))).map(feed).collect()
    }

    /// The inputs of a run on sequences of equal length, which follow `past` tokens.
    pub fn feed_tokens(&self, tokens: &[u32], batch: usize, past: usize) -> TractResult<TVec<TValue>> {
        self.feed(Extent { batch, length: tokens.len() / batch, past }, &mut |input, shape| {
            ensure!(matches!(input.role, Role::Tokens(_)), "input {:?} cannot be made from text", input.name);
            ensure!(
                shape.iter().product::<usize>() == tokens.len(),
                "input {:?} has the fixed shape {shape:?}",
                input.name
            );
            Tensor::from_shape(shape, tokens)
        })
    }
}

fn readers(model: &TypedModel, outlet: OutletId) -> impl Iterator<Item = &TypedNode> {
    model.outlet_successors(outlet).iter().map(|inlet| model.node(inlet.node))
}

/// The rows of the largest table that these integers index, as they are or moved by a constant.
fn table_rows(model: &TypedModel, outlet: OutletId) -> Option<usize> {
    let constant = |&input: &OutletId| model.outlet_fact(input).ok().filter(|fact| fact.konst.is_some());
    let rows = readers(model, outlet).filter_map(|node| {
        let shifts = node.op_as::<TypedBinOp>().is_some() && node.inputs.iter().any(|input| constant(input).is_some());
        let numbers = node.outputs.first()?.fact.datum_type;
        match (node.op_as::<Lookup>(), node.op_as::<Gather>()) {
            (Some(lookup), _) => Some(lookup.weight.rows()),
            (_, Some(gather)) => constant(&node.inputs[0])?.shape[gather.axis].to_usize().ok(),
            _ if numbers.is_float() || numbers == DatumType::Bool => None,
            _ if shifts || node.op_is::<AxisOp>() || node.op_is::<Cast>() || node.op_is::<Slice>() => {
                table_rows(model, node.id.into())
            }
            _ => None,
        }
    });
    rows.max()
}

/// Whether these values become the angles of a rotary or sinusoidal embedding.
fn reaches_cosine(model: &TypedModel, outlet: OutletId) -> bool {
    let (mut seen, mut todo) = (HashSet::new(), vec![outlet]);
    while let Some(outlet) = todo.pop() {
        for node in readers(model, outlet).filter(|node| !node.op_is::<Attention>() && seen.insert(node.id)) {
            if node.op_as::<ElementWiseOp>().is_some_and(|op| op.0.is::<Cos>()) {
                return true;
            }
            todo.push(node.id.into());
        }
    }
    false
}

/// What the graph needs of its symbolic lengths.
#[allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]
fn limits(model: &TypedModel) -> HashSet<(TDim, TDim)> {
    let (mut limits, mut equal) = (HashSet::new(), HashSet::new());
    for node in model.nodes() {
        let input = node.inputs.first().and_then(|&input| model.outlet_fact(input).ok());
        if let Some((slice, input)) = node.op_as::<Slice>().zip(input) {
            limits.insert((slice.end.clone(), input.shape[slice.axis].clone()));
        } else if let Some((linear, channels)) = node.op_as::<Linear>().zip(input.and_then(|input| input.shape.last()))
        {
            equal.insert((channels.clone(), linear.channels().to_dim()));
        } else if let Some(AxisOp::Reshape(_, from, to)) = node.op_as::<AxisOp>() {
            equal.insert((from.iter().product(), to.iter().product()));
        }
        for dim in node.outputs.iter().flat_map(|output| output.fact.shape.iter()) {
            if let TDim::Broadcast(lengths) = dim {
                equal.extend(lengths.windows(2).map(|pair| (pair[0].clone(), pair[1].clone())));
            }
        }
    }
    limits.extend(equal.into_iter().flat_map(|(a, b)| [(a.clone(), b.clone()), (b, a)]));
    limits.retain(|(small, large)| small != large);
    limits
}
