//! What each output of a graph is, as far as the graph shows. That decides how its error is measured.

use crate::graph::{output_names, pasts};
use crate::interface::flow::{has_weight, is_any, is_elementwise, joins, origin, readers, rearranges, sources};
use crate::ops::{Attention, Linear, Lookup};
use crate::passes::take_branch;
use tract_core::internal::*;
use tract_core::ops::nn::{Reduce, Reducer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Logits that are known to go through a softmax.
    SoftmaxLogits,
    /// Logits that may go through a softmax, or each through a sigmoid.
    Logits,
    /// The plain result of a last product. Its values tell whether they are logits.
    Head,
    /// Integers and booleans.
    Labels,
    Values,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub name: String,
    pub form: Form,
    /// Whether its error counts as the model's.
    pub judged: bool,
    /// Whether its error counts when weights and roundings are ranked.
    pub ranked: bool,
    /// The axis along which the graph picks or times its rows, so that two runs may give them in another order.
    pub picked_axis: Option<usize>,
}

/// Describes each output of a lowered graph. All but KV caches and text are judged.
pub fn describe(model: &TypedModel) -> TractResult<Vec<Output>> {
    if let Some(first_step) = take_branch(model, false)? {
        return describe(&first_step);
    }
    let grown: Vec<usize> = pasts(model).iter().map(|past| past.output).collect();
    let mut outputs = Vec::new();
    for (at, (name, &outlet)) in output_names(model).into_iter().zip(&model.outputs).enumerate() {
        let fact = model.outlet_fact(outlet)?;
        let cache =
            fact.datum_type.is_float() && (fact.rank() > 3 || grown.contains(&at)) && is_attended(model, outlet);
        let judged = !cache && fact.datum_type != DatumType::String;
        let (form, picked_axis) = (form(model, &name, outlet, fact), picked_axis(model, outlet, fact));
        outputs.push(Output { name, form, judged, ranked: judged, picked_axis });
    }
    // A graph that only fills a cache is judged on that.
    if !outputs.iter().any(|output| output.judged) {
        outputs.iter_mut().for_each(|output| (output.judged, output.ranked) = (true, true));
    }
    Ok(outputs)
}

/// The scores that these labels are the arg-max of. Few labels change with any one weight, so the scores rank in their place.
pub fn scores_behind(model: &TypedModel, labels: OutletId) -> Option<OutletId> {
    let node = model.node(origin(model, labels).node);
    picks_best(node).then(|| node.inputs[0])
}

fn picks_best(node: &TypedNode) -> bool {
    node.op_as::<Reduce>().is_some_and(|op| matches!(op.reducer, Reducer::ArgMax(_))) || is_any(node, &["ArgMax"])
}

fn form(model: &TypedModel, name: &str, outlet: OutletId, fact: &TypedFact) -> Form {
    let (source, width) = (origin(model, outlet), fact.shape.last().and_then(|dim| dim.to_usize().ok()));
    let is_vocabulary = |op: &Lookup| fact.rank() == 3 && Some(op.weight.rows()) == width;
    let plain = |op: &Linear| {
        let branch = &op.branches[source.slot];
        branch.main.activation == Default::default() && branch.gate.is_none() && !branch.residual && !branch.rectify
    };
    let head = model.node(source.node).op_as::<Linear>().is_some_and(plain);
    let named = name.to_ascii_lowercase().contains("logits");
    let after = readers(model, source, &|node, slot| rearranges(node) && slot == 0);
    match () {
        () if !fact.datum_type.is_float() => Form::Labels,
        () if after.iter().any(|(node, _)| is_any(node, &["Softmax", "LogSoftmax"]) || picks_best(node)) => {
            Form::SoftmaxLogits
        }
        () if (named || head) && model.nodes().iter().filter_map(TypedNode::op_as).any(is_vocabulary) => {
            Form::SoftmaxLogits
        }
        () if named => Form::Logits,
        () if head => Form::Head,
        () => Form::Values,
    }
}

/// Whether attention takes these values as its keys or its values, fused or not.
fn is_attended(model: &TypedModel, outlet: OutletId) -> bool {
    let is_softmax = |node: &TypedNode| is_any(node, &["Softmax"]);
    let between = |node: &TypedNode| rearranges(node) || is_elementwise(node) || is_any(node, &["Tanh"]);
    let attends = |(node, slot): (&TypedNode, usize)| {
        let keys = || readers(model, node.id.into(), &|node, _| between(node)).iter().any(|(node, _)| is_softmax(node));
        let values = || sources(model, node.inputs[1 - slot], &between).into_iter().any(is_softmax);
        match node.op_is::<Attention>() {
            true => matches!(slot, 1 | 2),
            false => is_any(node, &["EinSum"]) && node.inputs.len() == 2 && (keys() || values()),
        }
    };
    let carries = |node: &TypedNode, _: usize| {
        rearranges(node) || joins(node) || is_any(node, &["Mul", "QuantMul", "QuantRotary"])
    };
    readers(model, origin(model, outlet), &carries).into_iter().any(attends)
}

fn picked_axis(model: &TypedModel, outlet: OutletId, fact: &TypedFact) -> Option<usize> {
    let given: Vec<Symbol> = model
        .inputs
        .iter()
        .filter_map(|&input| model.outlet_fact(input).ok())
        .flat_map(|fact| fact.shape.iter().flat_map(TDim::symbols))
        .collect();
    let found_in_a_run = fact.shape.iter().rposition(|dim| dim.symbols().iter().any(|symbol| !given.contains(symbol)));
    let selects =
        |node: &TypedNode| is_any(node, &["Compress", "NonMaxSuppression", "NonZero", "Topk", "TopK", "Unique"]);
    if sources(model, outlet, &|node| !has_weight(node)).into_iter().any(selects) {
        return found_in_a_run.or((fact.rank() > 0).then(|| usize::from(fact.rank() > 1)));
    }
    found_in_a_run.filter(|_| !rounded_durations(model, outlet).is_empty())
}

/// The nodes before `outlet` that round what the model has predicted, as a voice does the durations of its sounds.
pub fn rounded_durations(model: &TypedModel, outlet: OutletId) -> Vec<&TypedNode> {
    let is_float = |node: &TypedNode| node.outputs[0].fact.datum_type.is_float();
    let rounds = |node: &&TypedNode| {
        is_any(node, &["Ceil", "Floor", "Round", "RoundHalfToEven"])
            && sources(model, node.id.into(), &is_float).into_iter().any(has_weight)
    };
    sources(model, outlet, &|_| true).into_iter().filter(rounds).collect()
}
