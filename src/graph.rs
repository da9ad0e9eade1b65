//! Questions about a tract graph's inputs and outputs.

use crate::ops::conditions::fits;
use crate::ops::transformer::Append;
use crate::ops::{Concat, Dispatch};
use crate::passes::{graphs, weights};
use tract_core::internal::*;
use tract_core::ops::array::TypedConcat;

pub use crate::ops::conditions::Conditions;
pub use crate::panic::guard;

/// The declared name, type and shape of an input or output.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Signature {
    pub name: String,
    #[serde(rename = "type")]
    pub element_type: String,
    /// Numbers, or the names of symbolic dimensions.
    pub shape: Vec<serde_json::Value>,
}

impl Signature {
    pub(crate) fn of(name: String, fact: &TypedFact) -> Signature {
        let shape =
            fact.shape.iter().map(|dim| dim.as_i64().map_or_else(|| dim.to_string().into(), Into::into)).collect();
        Signature { name, element_type: format!("{:?}", fact.datum_type).to_lowercase(), shape }
    }
}

/// Outlet labels cannot serve: one outlet may be two outputs, and tract's passes drop labels.
const OUTPUT_NAMES: &str = "tract_quant.output_names";

const OVERRIDABLE: &str = "tract_quant.overridable_inputs";

fn names_property<'a>(model: &'a TypedModel, key: &str) -> Option<&'a [String]> {
    model.properties.get(key)?.as_plain_ram()?.as_slice().ok()
}

pub fn set_overridable_inputs(model: &mut TypedModel, names: Vec<String>) {
    model.properties.insert(OVERRIDABLE.into(), rctensor1(&names));
}

pub fn overridable_inputs(model: &TypedModel) -> Vec<String> {
    names_property(model, OVERRIDABLE).unwrap_or_default().into()
}

pub fn set_output_names(model: &mut TypedModel, names: Vec<String>) {
    model.properties.insert(OUTPUT_NAMES.into(), rctensor1(&names));
}

/// The names of a model's inputs, in the order in which it takes them.
pub fn input_names(model: &TypedModel) -> Vec<String> {
    model.inputs.iter().map(|input| model.node(input.node).name.clone()).collect()
}

/// The names of a model's outputs, in the order in which it gives them.
pub fn output_names(model: &TypedModel) -> Vec<String> {
    let stored = names_property(model, OUTPUT_NAMES);
    let label = |&output: &OutletId| model.outlet_label(output).unwrap_or(&model.node(output.node).name).to_owned();
    stored
        .filter(|names| names.len() == model.outputs.len())
        .map_or_else(|| model.outputs.iter().map(label).collect(), Vec::from)
}

/// Keeps only the outputs at these positions.
pub fn select_outputs(model: &mut TypedModel, positions: &[usize]) -> TractResult<()> {
    let names = output_names(model);
    model.outputs = positions.iter().map(|&position| model.outputs[position]).collect();
    set_output_names(model, positions.iter().map(|&position| names[position].clone()).collect());
    model.compact()
}

/// A float input that the graph lengthens and gives back.
#[derive(Clone, Copy, Debug)]
pub struct Past {
    pub input: usize,
    pub output: usize,
    pub axis: usize,
}

pub fn pasts(model: &TypedModel) -> Vec<Past> {
    let past = |(output, outlet): (usize, &OutletId)| {
        let node = model.node(outlet.node);
        let axis = node.op_as::<TypedConcat>().map(|op| op.axis).or(node.op_as::<Concat>().map(|op| op.axis));
        let axis = axis.or(node.op_is::<Append>().then_some(Append::AXIS))?;
        let first = *node.inputs.first()?;
        let (input, fact) = (model.inputs.iter().position(|&input| input == first)?, model.outlet_fact(first).ok()?);
        (fact.datum_type.is_float() && matches!(fact.shape[axis], TDim::Sym(_))).then_some(Past { input, output, axis })
    };
    model.outputs.iter().enumerate().filter_map(past).collect()
}

/// The multiply-adds of a node.
pub fn macs(model: &TypedModel, node: &TypedNode, symbols: &SymbolValues) -> u64 {
    let costs = model.node_input_facts(node.id).and_then(|facts| node.op.cost(&facts)).unwrap_or_default();
    let counts =
        costs.iter().filter(|cost| matches!(cost.0, Cost::FMA(_))).filter_map(|cost| cost.1.maybe_eval_to_i64(symbols));
    counts.map(|count| count.max(0) as u64).sum()
}

/// Of the multiply-adds that involve a weight, the share whose weight is quantized.
pub fn quantized_share(model: &TypedModel, symbols: &SymbolValues) -> Option<f64> {
    use tract_core::ops::{cnn::Conv, cnn::Deconv, einsum::EinSum};
    let (mut quantized, mut total) = (0.0, 0.0);
    for (model, node) in graphs(model).into_iter().flat_map(|model| model.nodes().iter().map(move |node| (model, node)))
    {
        let constant = node.inputs.iter().any(|&input| model.outlet_fact(input).is_ok_and(|fact| fact.konst.is_some()));
        let size = |only_quantized: bool| -> usize {
            weights(&*node.op).filter(|w| !only_quantized || w.as_float().is_none()).map(|w| w.rows() * w.cols()).sum()
        };
        if size(false) > 0 || (constant && (node.op_is::<EinSum>() || node.op_is::<Conv>() || node.op_is::<Deconv>())) {
            let macs = macs(model, node, symbols) as f64;
            total += macs;
            quantized += macs * size(true) as f64 / size(false).max(1) as f64;
        }
    }
    (total > 0.0).then(|| quantized / total)
}

/// Whether the graph is right for these inputs. If not, it must be imported again for them.
pub fn accepts(model: &TypedModel, inputs: &[TValue]) -> bool {
    !is_deferred(model) && fits(inner_graph(model), inputs)
}

/// Whether it has no conditions, and no two dimensions of its inputs depend on each other.
pub fn fits_any_size(model: &TypedModel) -> bool {
    let facts = model.inputs.iter().filter_map(|&input| model.outlet_fact(input).ok());
    let free: Vec<&TDim> = facts.flat_map(|fact| fact.shape.iter()).filter(|dim| dim.as_i64().is_none()).collect();
    (0..free.len()).all(|at| matches!(free[at], TDim::Sym(_)) && !free[..at].contains(&free[at]))
        && graphs(model).into_iter().all(|graph| Conditions::of(graph).0.is_empty())
}

/// Whether the graph could not be typed without its inputs, and is one op that types it when they arrive.
pub fn is_deferred(model: &TypedModel) -> bool {
    Dispatch::of(model).is_some_and(|op| op.general.is_err())
}

/// The graph with a loaded model's ops. A model whose plan depends on the sizes of its inputs holds that graph
/// inside one op, which picks the plan.
pub fn inner_graph(model: &TypedModel) -> &TypedModel {
    Dispatch::of(model).and_then(|op| op.general.as_ref().ok()).map_or(model, |plan| plan.model())
}

/// The plan that has run inputs such as these. If it is not `model` itself, it has no executor.
pub fn plan_for(model: &Arc<TypedRunnableModel>, inputs: &[TValue]) -> Arc<TypedRunnableModel> {
    Dispatch::of(model.model()).and_then(|op| op.known_plan(inputs)).unwrap_or_else(|| model.clone())
}

fn tested_key(input: &str) -> String {
    format!("tract_quant.tested_value.{input}")
}

pub fn set_tested_value(model: &mut TypedModel, input: &str, value: i64) {
    model.properties.insert(tested_key(input), rctensor0(value));
}

/// The constant that the graph compares a small integer input with.
pub fn tested_value(model: &TypedModel, input: &str) -> Option<i64> {
    model.properties.get(&tested_key(input))?.cast_to_scalar().ok()
}
