//! Putting encoded weights in the place of float ones.

use crate::encode::Encoded;
use crate::ops::recurrent::Recurrent;
use crate::ops::{Attention, Body, If, Linear, Lookup, Loop};
use crate::weight::{Arithmetic, Values, Weight};
use tract_core::internal::*;
use tract_core::ops::logic::IfThenElse;
use tract_core::ops::scan::Scan;

/// What stands in for a site.
#[derive(Clone)]
pub struct Replacement {
    pub weight: Arc<Weight>,
    /// To add to the outputs of its products.
    pub bias: Option<Vec<f32>>,
}

impl Replacement {
    pub fn new(original: &Weight, encoded: &Encoded) -> Replacement {
        let bias = encoded.bias.as_ref().map(|bias| bias.iter().map(|value| value.to_f32()).collect());
        Replacement { weight: original.with(Values::Blocks(encoded.matrix.clone())), bias }
    }
}

/// The weights that an op holds.
pub fn weights(op: &dyn TypedOp) -> impl Iterator<Item = &Arc<Weight>> {
    let products = op.downcast_ref::<Linear>().into_iter().flat_map(Linear::projections);
    let table = op.downcast_ref::<Lookup>().map(|lookup| &lookup.weight);
    let state = op.downcast_ref::<Recurrent>().and_then(|layer| layer.weight.as_ref());
    products.map(|projection| &projection.weight).chain(table).chain(state)
}

pub fn weights_mut(op: &mut dyn TypedOp) -> Vec<&mut Arc<Weight>> {
    if op.is::<Lookup>() {
        return op.downcast_mut::<Lookup>().map(|lookup| &mut lookup.weight).into_iter().collect();
    }
    if op.is::<Recurrent>() {
        return op.downcast_mut::<Recurrent>().into_iter().flat_map(|layer| &mut layer.weight).collect();
    }
    op.downcast_mut::<Linear>()
        .into_iter()
        .flat_map(Linear::projections_mut)
        .map(|projection| &mut projection.weight)
        .collect()
}

/// Tells an op that multiplies by weights how to.
pub fn set_arithmetic(op: &mut dyn TypedOp, arithmetic: Arithmetic) {
    if let Some(linear) = op.downcast_mut::<Linear>() {
        linear.arithmetic = arithmetic;
    } else if let Some(layer) = op.downcast_mut::<Recurrent>() {
        layer.arithmetic = arithmetic;
    }
}

/// Visits the ops of a graph and of the graphs within it.
pub fn each_op(model: &mut TypedModel, visit: &mut dyn FnMut(&mut dyn TypedOp)) {
    for node in model.nodes_mut() {
        bodies(&mut *node.op).into_iter().for_each(|body| each_op(body, visit));
        visit(&mut *node.op);
    }
}

/// Visits a graph, and then the bodies of its `If` and `Loop` ops. tract's own ops look after theirs.
pub fn each_graph(
    model: &mut TypedModel,
    visit: &mut dyn FnMut(&mut TypedModel) -> TractResult<()>,
) -> TractResult<()> {
    visit(model)?;
    let own = model.nodes_mut().iter_mut().filter(|node| node.op_is::<If>() || node.op_is::<Loop>());
    own.flat_map(|node| bodies(&mut *node.op)).try_for_each(|body| each_graph(body, visit))
}

/// The graphs that [`each_graph`] visits.
pub fn graphs(model: &TypedModel) -> Vec<&TypedModel> {
    let branches = model.nodes().iter().filter_map(|node| node.op_as::<If>()).flat_map(|op| &op.bodies);
    let loops = model.nodes().iter().filter_map(|node| Some(&node.op_as::<Loop>()?.body));
    [model].into_iter().chain(branches.chain(loops).flat_map(|body| graphs(body.model()))).collect()
}

pub fn bodies(op: &mut dyn TypedOp) -> Vec<&mut TypedModel> {
    if op.is::<If>() {
        return op.downcast_mut::<If>().into_iter().flat_map(|op| &mut op.bodies).map(Body::model_mut).collect();
    }
    if op.is::<Loop>() {
        return op.downcast_mut::<Loop>().map(|op| op.body.model_mut()).into_iter().collect();
    }
    if op.is::<Scan>() {
        return op.downcast_mut::<Scan>().map(|scan| &mut scan.body).into_iter().collect();
    }
    op.downcast_mut::<IfThenElse>().map_or(vec![], |op| vec![&mut op.then_body, &mut op.else_body])
}

/// `replacements` is by site. `int8` says whether attention may round its operands.
pub fn swap(model: &mut TypedModel, replacements: &[Option<Replacement>], int8: bool) {
    each_op(model, &mut |op| swap_op(op, replacements, int8));
}

pub fn swap_op(op: &mut dyn TypedOp, replacements: &[Option<Replacement>], int8: bool) {
    let replacement = |weight: &Weight| replacements.get(weight.site).and_then(Option::as_ref);
    if let Some(linear) = op.downcast_mut::<Linear>() {
        for projection in linear.projections_mut() {
            let Some(Replacement { weight, bias }) = replacement(&projection.weight) else { continue };
            projection.weight = weight.clone();
            bias.iter().for_each(|bias| projection.correct(bias));
        }
    } else if let Some(attention) = op.downcast_mut::<Attention>() {
        attention.int8 = int8;
    } else {
        for weight in weights_mut(op) {
            if let Some(replacement) = replacement(weight) {
                *weight = replacement.weight.clone();
            }
        }
    }
}
