//! Putting encoded weights in the place of float ones.

use crate::encode::Encoded;
use crate::ops::{Attention, Linear, Lookup};
use crate::weight::{Values, Weight};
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
    products.map(|projection| &projection.weight).chain(op.downcast_ref::<Lookup>().map(|lookup| &lookup.weight))
}

/// Visits the ops of a graph and of the graphs within it.
pub fn each_op(model: &mut TypedModel, visit: &mut dyn FnMut(&mut dyn TypedOp)) {
    for node in model.nodes_mut() {
        bodies(&mut *node.op).into_iter().for_each(|body| each_op(body, visit));
        visit(&mut *node.op);
    }
}

pub fn bodies(op: &mut dyn TypedOp) -> Vec<&mut TypedModel> {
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
            bias.iter().for_each(|bias| projection.add_bias(bias.iter().copied()));
        }
    } else if let Some(lookup) = op.downcast_mut::<Lookup>() {
        if let Some(replacement) = replacement(&lookup.weight) {
            lookup.weight = replacement.weight.clone();
        }
    } else if let Some(attention) = op.downcast_mut::<Attention>() {
        attention.int8 = int8;
    }
}
