//! What a graph shows about its inputs: what each is for, and which sizes it accepts.

pub mod flow;
mod roles;

pub use roles::{InputRole, Role};

use crate::graph::{Conditions, inner_graph, input_names, overridable_inputs};
use crate::ops::Linear;
use crate::passes::take_branch;
use std::collections::HashSet;
use tract_core::internal::*;
use tract_core::ops::array::Slice;

#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub fact: TypedFact,
    pub role: Role,
    /// The lowest and highest value, if the user has stated them.
    pub range: Option<[f32; 2]>,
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
    /// The length that a trial run has shown to work.
    tried_length: Option<usize>,
}

impl Interface {
    /// `pinned` fixes symbolic dimensions by name.
    pub fn new(model: &TypedModel, pinned: &[(String, usize)]) -> TractResult<Interface> {
        let mut interface = Interface::with_roles(model, &[])?;
        interface.pin(pinned)?;
        Ok(interface)
    }

    /// `stated` gives some inputs their roles, by name.
    pub fn with_roles(model: &TypedModel, stated: &[(String, InputRole)]) -> TractResult<Interface> {
        let model = inner_graph(model);
        if let Some(first_step) = take_branch(model, false)? {
            return Interface::with_roles(&first_step, stated);
        }
        let names = input_names(model);
        let mut by_input = vec![None; names.len()];
        for (name, role) in stated {
            by_input[position(&names, name)?] = Some(*role);
        }
        let mut inputs = Vec::new();
        for ((name, &outlet), role) in names.into_iter().zip(&model.inputs).zip(roles::roles(model, &by_input)?) {
            inputs.push(Input { name, fact: model.outlet_fact(outlet)?.clone(), role, range: None });
        }
        Ok(Interface {
            inputs,
            overridable: overridable_inputs(model),
            feeds_past: true,
            limits: limits(model),
            conditions: Conditions::of(model),
            pinned: vec![],
            tried_length: None,
        })
    }

    pub fn set_ranges(&mut self, ranges: &[(String, [f32; 2])]) -> TractResult<()> {
        let names: Vec<String> = self.inputs.iter().map(|input| input.name.clone()).collect();
        for (name, [low, high]) in ranges {
            ensure!(
                low.is_finite() && high.is_finite() && low <= high,
                "input {name:?} cannot range from {low} to {high}"
            );
            let input = &mut self.inputs[position(&names, name)?];
            input.range = Some([*low, *high]);
            input.role = if input.role.is_data() && low < high { input.role } else { Role::Numbers };
        }
        Ok(())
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

    /// The input that a run is about: the tokens, or else the image, the sound or the first of the numbers.
    pub fn main_input(&self) -> Option<&Input> {
        let order = |input: &&Input| match input.role {
            Role::Tokens(_) if input.fact.rank() > 1 => 0,
            Role::Image(_) | Role::Waveform | Role::Spectrogram(_) => 1,
            Role::Numbers if input.fact.datum_type.is_float() => 2,
            _ => 3,
        };
        self.inputs.iter().min_by_key(order)
    }

    pub fn symbols(&self, extent: Extent) -> SymbolValues {
        let mut values = SymbolValues::default();
        self.pinned.iter().for_each(|(symbol, size)| values.set(symbol, *size as i64));
        let main = self.main_input();
        let batched = main.is_some_and(|main| main.fact.rank() > 1 && main.fact.shape[0].to_usize().is_err());
        let masks_last =
            [false, true].map(|masks| self.inputs.iter().filter(move |input| (input.role == Role::Mask) == masks));
        for Input { fact, role, .. } in main.into_iter().chain(masks_last.into_iter().flatten()) {
            let is_main = main.is_some_and(|main| std::ptr::eq(&main.fact, fact));
            // A recurrent layer's state has its layers before its batch.
            let layered = batched && !is_main && fact.rank() == 3 && fact.shape[0].to_usize().is_ok();
            for (axis, dim) in fact.shape.iter().enumerate() {
                let size = match role {
                    Role::Past(along) if *along == axis => extent.past,
                    Role::Image(channels) if *channels == axis => 3,
                    Role::Lengths => extent.batch,
                    _ if axis == usize::from(layered) && fact.rank() > 1 => extent.batch,
                    Role::Image(_) if self.vocabulary().is_some() => 224,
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
        let usual = [224, 256, 384, 512, 518, 640, 3000]
            .into_iter()
            .filter(|_| !self.main_input().is_some_and(|input| matches!(input.role, Role::Tokens(_) | Role::Waveform)));
        let mut lengths = [wanted].into_iter().chain(usual).chain((1..wanted).rev()).chain(wanted..=4096);
        lengths.find(|&length| self.accepts(Extent { batch: 1, length, past: 0 })).unwrap_or(wanted)
    }

    /// The lengths that inputs of this kind have, the commonest first.
    fn usual_lengths(&self) -> &'static [usize] {
        match self.main_input().map(|input| input.role) {
            Some(Role::Image(_)) => &[224, 256, 384, 512, 640, 128, 32],
            Some(Role::Waveform) => &[32_000, 16_384, 4096, 1024, 512, 256],
            Some(Role::Spectrogram(_)) => &[400, 512, 3000, 128],
            _ => &[128, 32, 8, 1],
        }
    }

    /// One input of the usual size for its kind.
    pub fn usual_extent(&self) -> Extent {
        let length = self.tried_length.unwrap_or_else(|| self.length_near(self.usual_lengths()[0]));
        Extent { batch: 1, length, past: 0 }
    }

    /// The ways to fill in what the inputs' shapes leave open, the likeliest first: where an image has its channels
    /// and how many, and the length. Only a run can tell which of them the graph takes.
    pub fn alternatives(&self) -> Vec<Interface> {
        let mut layouts = vec![self.clone()];
        if let Some(Input { role: Role::Image(first), fact, .. }) = self.main_input()
            && fact.shape[*first].to_usize().is_err()
        {
            for (axis, channels) in [(fact.rank() - 1, 3), (*first, 1), (fact.rank() - 1, 1), (*first, 4)] {
                let TDim::Sym(symbol) = &fact.shape[axis] else { continue };
                let mut layout = self.clone();
                layout.pinned.insert(0, (symbol.clone(), channels));
                let images = layout.inputs.iter_mut().filter(|input| input.role == Role::Image(*first));
                images.for_each(|input| input.role = Role::Image(axis));
                layouts.push(layout);
            }
        }
        let free = self.inputs.iter().any(|input| input.fact.shape.iter().skip(1).any(|dim| dim.to_usize().is_err()));
        let others = self.usual_lengths()[1..].iter().filter(|_| free).map(|&length| Some(length));
        let lengths = [self.tried_length].into_iter().chain(others);
        let all = lengths
            .flat_map(|tried_length| layouts.iter().map(move |layout| Interface { tried_length, ..layout.clone() }));
        // An image whose channels are on the wrong axis may still be taken, if it is three pixels wide.
        let (mut all, shortest): (Vec<Interface>, _) =
            (all.collect(), self.usual_lengths()[self.usual_lengths().len() - 1]);
        all.sort_by_cached_key(|one| {
            let extent = one.usual_extent();
            (!one.accepts(extent), extent.length < shortest)
        });
        all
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
            let filled = |value: i64| tensor0(value).broadcast_scalar_to_shape(&shape);
            let tensor = match input.role {
                Role::Past(_) | Role::State(_) => Tensor::zero_dt(input.fact.datum_type, &shape)?,
                Role::Constant(value) => filled(value)?,
                Role::Mask => filled(1)?,
                Role::Lengths => filled(self.sequence_length(&symbols).unwrap_or(extent.length as i64))?,
                Role::Positions(_) => Tensor::from_shape(
                    &shape,
                    &(0..len).map(|at| (extent.past + at % shape[shape.len() - 1]) as i64).collect::<Vec<_>>(),
                )?,
                _ => content(input, &shape)?,
            };
            Ok(tensor.cast_to_dt(input.fact.datum_type)?.into_owned().into())
        };
        self.inputs.iter().filter(|input| self.feeds_past || !matches!(input.role, Role::Past(_))).map(feed).collect()
    }

    /// The length of the main input's axis of time.
    fn sequence_length(&self, symbols: &SymbolValues) -> Option<i64> {
        let Input { fact, role, .. } = self.main_input()?;
        let axis = match role {
            Role::Waveform => fact.rank() - 1,
            Role::Spectrogram(axis) => *axis,
            _ => 1,
        };
        fact.shape.get(axis)?.maybe_eval_to_i64(symbols)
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

fn position(inputs: &[String], name: &str) -> TractResult<usize> {
    inputs.iter().position(|input| input == name).with_context(|| format!("the model has no input named {name:?}"))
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
