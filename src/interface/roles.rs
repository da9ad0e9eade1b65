//! What each input is for, going by what the graph does with it and never by its name.

use super::flow::{constant, has_weight, is_any, is_elementwise, joins, origin, readers, rearranges, sources};
use crate::graph::{pasts, tested_value};
use crate::ops::{Attention, Linear, Lookup};
use serde::{Deserialize, Serialize};
use std::str::FromStr;
use tract_core::internal::*;
use tract_core::ops::array::Gather;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Indices into a table with this many rows.
    Tokens(usize),
    /// Counts along the tokens, into a table with this many rows.
    Positions(usize),
    /// Ones, one for each token so far.
    Mask,
    /// The length of each sequence in the batch.
    Lengths,
    /// The same value throughout: token types, a flag, a sampling rate or a gain.
    Constant(i64),
    /// A KV cache, which grows along this axis.
    Past(usize),
    /// What a stream's step before gave at this output. It starts as zeros.
    State(usize),
    /// With its channels on this axis.
    Image(usize),
    /// Audio samples along the last axis.
    Waveform,
    /// Bands of a sound, with time on this axis.
    Spectrogram(usize),
    Numbers,
}

impl Role {
    /// Whether its values are real numbers that tell one run from another.
    pub fn is_data(self) -> bool {
        matches!(self, Role::Image(_) | Role::Waveform | Role::Spectrogram(_) | Role::Numbers)
    }
}

/// What an input is for, as a user states it where the graph does not show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InputRole {
    Tokens,
    Positions,
    Mask,
    Lengths,
    Zeros,
    Image,
    /// A waveform.
    Audio,
    Spectrogram,
    Numbers,
}

impl FromStr for InputRole {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<InputRole, Self::Err> {
        InputRole::deserialize(serde::de::value::StrDeserializer::new(&name.to_ascii_lowercase()))
    }
}

/// BERT has two token types. A table that is longer than this may be one of positions, and one that is longer than
/// `MOST_TYPES` is.
const USUAL_TYPES: usize = 3;
const MOST_TYPES: usize = 16;
/// An image has up to this many channels.
const MOST_CHANNELS: usize = 4;
/// A row of audio samples is at least this long.
const SHORTEST_WAVEFORM: usize = 128;
/// A list of floats up to this long, beside another input, holds settings such as a voice's speed.
const MOST_SETTINGS: usize = 8;

/// A table that an input indexes.
#[derive(Clone, Copy)]
struct Table {
    rows: usize,
    /// Whether its rows turn queries and keys, as rotary embeddings do.
    rotates: bool,
}

/// The role of each input. `stated` is by input too.
pub fn roles(model: &TypedModel, stated: &[Option<InputRole>]) -> TractResult<Vec<Role>> {
    let facts: Vec<&TypedFact> =
        model.inputs.iter().map(|&input| model.outlet_fact(input)).collect::<TractResult<_>>()?;
    let tables: Vec<Option<Table>> = model.inputs.iter().map(|&input| table(model, input)).collect();
    let (pasts, tokens) = (pasts(model), token_input(model, &facts, &tables, stated));
    let is_past = |input: usize| pasts.iter().any(|past| past.input == input);
    // With no tokens, the input with the most axes is the one that the others go with.
    let size = |&input: &usize| {
        (
            facts[input].rank() - facts[input].shape.iter().filter(|dim| dim.is_one()).count().min(1),
            volume(facts[input]),
        )
    };
    let data = (0..facts.len()).rev().filter(|&input| is_numeric(facts[input]) && !is_past(input));
    let main = tokens.or_else(|| data.filter(|&input| !is_state_like(model, input)).max_by_key(size));

    let guess = |input: usize| {
        let (outlet, fact, shape) = (model.inputs[input], facts[input], &facts[input].shape);
        let like_tokens = tokens.filter(|&tokens| tokens != input).map(|tokens| &facts[tokens].shape);
        let beside_tokens =
            like_tokens.is_some_and(|tokens| tokens.rank() == 2 && (tokens == shape || shape[..] == tokens[1..]));
        let per_sequence =
            main.is_some_and(|main| main != input && facts[main].rank() > 1 && shape[..] == facts[main].shape[..1]);
        let (float, past) = (fact.datum_type.is_float(), pasts.iter().find(|past| past.input == input));
        match (past, tables[input]) {
            (Some(past), _) => Role::Past(past.axis),
            _ if float && (model.outlet_successors(outlet).is_empty() || is_added_to_scores(model, outlet)) => {
                Role::Constant(0)
            }
            (_, Some(table)) if beside_tokens => match is_of_positions(model, outlet, table) {
                true => Role::Positions(table.rows),
                false => Role::Constant(0),
            },
            (_, Some(table)) => Role::Tokens(table.rows),
            _ if beside_tokens && (shape.rank() == 1 || is_an_angle(model, outlet)) => Role::Positions(usize::MAX),
            _ if fact.datum_type == DatumType::Bool && shape.volume().is_one() => Role::Constant(0),
            _ if is_numeric(fact)
                && let Some(axis) = channel_axis(fact) =>
            {
                Role::Image(axis)
            }
            _ if fact.datum_type.is_integer()
                && shape.volume().is_one()
                && let Some(value) = tested_value(model, &model.node(outlet.node).name) =>
            {
                Role::Constant(value)
            }
            _ if fact.datum_type.is_integer() && per_sequence => Role::Lengths,
            _ if beside_tokens || !float => Role::Mask,
            _ if Some(input) == main => signal(fact)
                .filter(|&role| role != Role::Waveform || !is_features(model, outlet))
                .unwrap_or(Role::Numbers),
            _ if main.is_some() && shape.rank() < 2 && (per_sequence || volume(fact) <= MOST_SETTINGS) => {
                Role::Constant(1)
            }
            _ => Role::Numbers,
        }
    };
    let role = |input: usize| {
        let (fact, rows) = (facts[input], tables[input].map(|table| table.rows));
        let role = match stated[input] {
            None => Some(guess(input)),
            Some(InputRole::Tokens) => rows.map(Role::Tokens),
            Some(InputRole::Positions) => (fact.rank() > 0).then_some(Role::Positions(rows.unwrap_or(usize::MAX))),
            Some(InputRole::Mask) => Some(Role::Mask),
            Some(InputRole::Lengths) => Some(Role::Lengths),
            Some(InputRole::Zeros) => Some(Role::Constant(0)),
            Some(InputRole::Image) => channel_axis(fact).map(Role::Image),
            Some(InputRole::Audio) => (fact.rank() > 0).then_some(Role::Waveform),
            Some(InputRole::Spectrogram) => (fact.rank() > 1).then(|| Role::Spectrogram(time_axis(fact))),
            Some(InputRole::Numbers) => Some(Role::Numbers),
        };
        let name = &model.node(model.inputs[input].node).name;
        role.with_context(|| match stated[input] {
            Some(InputRole::Tokens) => format!("input {name:?} indexes no table, so it cannot hold tokens"),
            _ => format!(
                "input {name:?} has the shape [{:?}], which does not fit the role that it was given",
                fact.shape
            ),
        })
    };
    (0..facts.len()).map(role).collect()
}

fn is_numeric(fact: &TypedFact) -> bool {
    fact.datum_type.is_float() || fact.datum_type == DatumType::U8
}

/// A free length counts as a long one.
fn length(dim: &TDim) -> usize {
    dim.to_usize().unwrap_or(1 << 12)
}

fn volume(fact: &TypedFact) -> usize {
    fact.shape.iter().map(length).fold(1, usize::saturating_mul)
}

/// Whether an input comes after the first and has the rank of a recurrent layer's state, with a short first axis.
fn is_state_like(model: &TypedModel, input: usize) -> bool {
    let short = |fact: &TypedFact| fact.rank() == 3 && fact.shape[0].to_usize().is_ok_and(|len| len <= MOST_CHANNELS);
    input > 0 && model.input_fact(0).is_ok_and(is_numeric) && model.input_fact(input).is_ok_and(short)
}

/// The input that holds the tokens. A learned table of positions is used just as theirs is, so the table that is as
/// long as a row of the output counts first, and then the order of the inputs.
fn token_input(
    model: &TypedModel,
    facts: &[&TypedFact],
    tables: &[Option<Table>],
    stated: &[Option<InputRole>],
) -> Option<usize> {
    let scored = |rows: usize| {
        let last = |&output: &OutletId| model.outlet_fact(output).ok()?.shape.last()?.to_usize().ok();
        model.outputs.iter().any(|output| last(output) == Some(rows))
    };
    let merit = |input: usize| {
        let table = tables[input].filter(|_| matches!(stated[input], None | Some(InputRole::Tokens)))?;
        let long = table.rows > MOST_TYPES;
        Some((stated[input].is_some(), !table.rotates, facts[input].rank() == 2, long && scored(table.rows), long))
    };
    (0..facts.len())
        .rev()
        .filter(|&input| tables[input].is_some() && merit(input).is_some())
        .max_by_key(|&input| merit(input))
}

/// The rows of the table that `node` looks up at its input `slot`.
fn looked_up(model: &TypedModel, node: &TypedNode, slot: usize) -> Option<usize> {
    match (node.op_as::<Lookup>(), node.op_as::<Gather>()) {
        (Some(lookup), _) => Some(lookup.weight.rows()),
        (_, Some(gather)) if slot == 1 => Some(constant(model, node.inputs[0])?.shape()[gather.axis]),
        _ => None,
    }
}

/// The largest table that these integers index, as they are or moved by a constant.
fn table(model: &TypedModel, outlet: OutletId) -> Option<Table> {
    let shifts =
        |node: &TypedNode| is_elementwise(node) && node.inputs.iter().any(|&input| constant(model, input).is_some());
    let keeps = |node: &TypedNode, slot: usize| {
        let integers = node
            .outputs
            .first()
            .is_some_and(|output| output.fact.datum_type.is_integer() || output.fact.datum_type.is_tdim());
        integers && ((rearranges(node) && slot == 0) || shifts(node))
    };
    let table = |(node, slot): (&TypedNode, usize)| {
        let rows = looked_up(model, node, slot)?;
        let after = readers(model, node.id.into(), &|node, slot| (rearranges(node) && slot == 0) || joins(node));
        let turns = |&(node, slot): &(&TypedNode, usize)| match is_any(node, &["Mul", "QuantMul"]) {
            true => sources(model, node.inputs[1 - slot], &|node| !has_weight(node))
                .iter()
                .any(|node| node.op_is::<Linear>()),
            false => is_any(node, &["QuantRotary"]) && slot > 0,
        };
        Some(Table { rows, rotates: after.iter().any(turns) })
    };
    readers(model, outlet, &keeps).into_iter().filter_map(table).max_by_key(|table| table.rows)
}

/// Whether a second table holds positions rather than token types. A short one does if nothing else tells the graph
/// where a token is.
fn is_of_positions(model: &TypedModel, outlet: OutletId, table: Table) -> bool {
    let own = readers(model, outlet, &|node, _| !has_weight(node));
    let counts = |node: &TypedNode| {
        let from_constant = |slot: usize| constant(model, origin(model, node.inputs[slot]));
        let by_input = |input: OutletId| model.inputs.contains(&origin(model, input));
        match node.inputs.len().checked_sub(1).and_then(|slot| looked_up(model, node, slot)) {
            Some(rows) => {
                !by_input(node.inputs[node.inputs.len() - 1]) || (rows > table.rows && is_second_table(model, node))
            }
            None if is_any(node, &["DynamicSlice", "Slice"]) => {
                from_constant(0).is_some_and(|rows| rows.datum_type().is_float())
            }
            // A fixed length folds the positions into a constant with a row for each.
            None if is_any(node, &["Add", "QuantAdd"]) => (0..2)
                .filter_map(from_constant)
                .any(|rows| rows.rank() > 1 && rows.len() > rows.shape()[rows.rank() - 1]),
            None => is_any(node, &["Cos", "QuantRotary"]),
        }
    };
    let others = model.nodes().iter().filter(|node| own.iter().all(|(own, _)| own.id != node.id));
    table.rotates || table.rows > MOST_TYPES || (table.rows > USUAL_TYPES && !{ others }.any(counts))
}

/// Whether the lookup reads another input than the first that any lookup reads.
fn is_second_table(model: &TypedModel, lookup: &TypedNode) -> bool {
    let first = model.inputs.iter().find(|&&input| table(model, input).is_some());
    lookup.inputs.last().is_some_and(|&indices| Some(&origin(model, indices)) != first)
}

/// Whether the values are scaled into the angles of a rotary or sinusoidal embedding. A mask gets there only through
/// a running sum, or a product with another input.
fn is_an_angle(model: &TypedModel, outlet: OutletId) -> bool {
    let alone = |operand: &OutletId| {
        let before = sources(model, *operand, &|node| !rearranges(node) || node.inputs.len() == 1);
        before.iter().all(|node| node.id == outlet.node || !model.inputs.contains(&node.id.into()))
    };
    let scales =
        |node: &TypedNode, slot: usize| match is_any(node, &["Add", "Div", "EinSum", "Mul", "QuantAdd", "QuantMul"]) {
            true => node.inputs.iter().all(alone),
            false => {
                (rearranges(node) && slot == 0)
                    || joins(node)
                    || node.op_as::<Linear>().is_some_and(|op| op.channels() == 1)
            }
        };
    readers(model, outlet, &scales).iter().any(|(node, _)| is_any(node, &["Cos", "Sin"]))
}

/// Whether the values are attention's additive mask, where zero hides nothing.
fn is_added_to_scores(model: &TypedModel, outlet: OutletId) -> bool {
    let after = readers(model, outlet, &|node, slot| rearranges(node) && slot == 0);
    after.iter().any(|&(node, slot)| node.op_is::<Attention>() && slot == 3)
}

/// The axis of an image's channels, if the shape can be an image's. Where no axis is fixed it is the first that can be.
fn channel_axis(fact: &TypedFact) -> Option<usize> {
    let (first, last) = (fact.rank().checked_sub(3).filter(|&first| first <= 1)?, fact.rank() - 1);
    let fixed = |axis: usize| fact.shape[axis].to_usize().ok();
    let sides = |axis: usize| (first..=last).all(|side| side == axis || length(&fact.shape[side]) > MOST_CHANNELS);
    // Without a batch, only three channels tell an image from a sequence.
    let few = |&axis: &usize| {
        fixed(axis).is_some_and(|len| if first == 0 { len == 3 && sides(axis) } else { len <= MOST_CHANNELS })
    };
    let free = |&axis: &usize| first == 1 && fixed(axis).is_none() && sides(axis);
    [first, last].into_iter().find(few).or_else(|| [first, last].into_iter().find(free))
}

/// Of the last two axes, the free one or else the longer.
fn time_axis(fact: &TypedFact) -> usize {
    let last = fact.rank() - 1;
    if length(&fact.shape[last - 1]) > length(&fact.shape[last]) { last - 1 } else { last }
}

/// Whether a product takes each row whole, as it does features. A waveform is first cut into frames.
fn is_features(model: &TypedModel, outlet: OutletId) -> bool {
    let width = model.outlet_fact(outlet).ok().and_then(|fact| fact.shape.last()?.to_usize().ok());
    let after = readers(model, outlet, &|node, _| !has_weight(node));
    after
        .iter()
        .filter_map(|(node, _)| node.op_as::<Linear>())
        .any(|op| op.geometry.is_none() && Some(op.channels()) == width)
}

/// The kind of sound that a tensor of this shape may hold.
fn signal(fact: &TypedFact) -> Option<Role> {
    let lengths: TVec<usize> = fact.shape.iter().map(length).collect();
    match lengths[..] {
        [samples] | [_, samples] | [_, 1..=2, samples] if samples >= SHORTEST_WAVEFORM => Some(Role::Waveform),
        [_, a, b] if (10..=257).contains(&a.min(b)) && a.max(b) >= 32 => Some(Role::Spectrogram(time_axis(fact))),
        _ => None,
    }
}
