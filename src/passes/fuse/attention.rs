//! A softmax between two products, with any scaling and soft cap, one additive mask, and a guard against NaN.
//!
//! Every axis of the scores but the queries' and the keys' counts heads. That covers batches and
//! grouped heads alike, in whatever order declutter has left them.

use super::pattern::{fact, is_f32, is_unary, next, operands, readers, scalar, scaled, trace};
use crate::ops::{Attention, View};
use crate::passes::wire::{permute, wire};
use tract_core::internal::*;
use tract_core::ops::einsum::EinSum;
use tract_core::ops::logic::Iff;
use tract_core::ops::math::{Add, Tanh};
use tract_core::ops::nn::{Softmax, SoftmaxKind};
use tract_quant_kernels::Kernel;

pub fn detect(kernel: Kernel, model: &TypedModel, softmax: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if_some!(Softmax { axes, kind: SoftmaxKind::Softmax, .. } = softmax.op_as::<Softmax>());
    rule_if!(axes.len() == 1 && is_f32(softmax));
    rule_if_some!(scores = Scores::find(model, softmax.inputs[0], axes[0]));
    let guard = nan_guard(model, softmax);
    rule_if_some!(mix = Mix::find(model, guard.unwrap_or(softmax), &scores));

    let mut scale = scores.scale;
    let operands = [Some(scores.q), Some(scores.k), Some(mix.v), scores.mask].into_iter().flatten().enumerate();
    let (mut patch, mut inputs, mut views) = (TypedModelPatch::default(), vec![], vec![]);
    for (index, (outlet, view)) in operands {
        let (outlet, view) = trace(model, outlet, view, (index < 2).then_some(&mut scale));
        let (x, last) = (patch.tap_model(model, outlet)?, fact(model, outlet).rank() - 1);
        if view.col >= last {
            inputs.push(x);
            views.push(view);
        } else {
            let moved = AxisOp::Move(view.col, last);
            let forward = |axis: usize| moved.transform_axis(axis);
            let outer = view.outer.into_iter().map(|(len, axis)| (len, axis.and_then(forward))).collect();
            views.push(View { outer, row: view.row.and_then(forward), col: last, split: None });
            inputs.push(wire(&mut patch, &format!("{}.depth_last", softmax.name), moved, &[x])?);
        }
    }
    let y_shape = &mix.node.outputs[0].fact.shape;
    let shape = mix.places.iter().map(|&place| y_shape[place].clone()).collect();
    let query_axis = mix.places.len() - 2;
    let (softcap, zero_nan) = (scores.softcap, guard.is_some());
    let op = Attention { kernel, int8: false, views, scale, softcap, zero_nan, keys: None, shape, query_axis };
    let y = wire(&mut patch, &softmax.name, op, &inputs)?;
    let mut order: Vec<usize> = (0..mix.places.len()).collect();
    order.sort_unstable_by_key(|&axis| mix.places[axis]);
    let mut y = permute(&mut patch, &softmax.name, y, &order)?;
    for axis in (0..y_shape.rank()).filter(|axis| !mix.places.contains(axis)) {
        y = wire(&mut patch, &softmax.name, AxisOp::Add(axis), &[y])?;
    }
    patch.shunt_outside(model, mix.node.id.into(), y)?;
    Ok(Some(patch))
}

/// A plain product of two float tensors, none of whose axes is repeated.
fn product<'a>(model: &TypedModel, node: &'a TypedNode) -> Option<&'a AxesMapping> {
    let axes = &node.op_as::<EinSum>()?.axes;
    let floats = node
        .inputs
        .iter()
        .all(|&input| fact(model, input).datum_type == DatumType::F32 && fact(model, input).is_plain());
    let simple = axes.iter_all_axes().all(|axis| axis.inputs.iter().all(|places| places.len() <= 1));
    (node.inputs.len() == 2 && is_f32(node) && floats && simple).then_some(axes)
}

/// The one axis that a product sums over. Declutter also has it sum over axes of length 1, to be rid of them.
fn reduced(model: &TypedModel, node: &TypedNode, axes: &AxesMapping) -> Option<[usize; 2]> {
    let long = |axis: &Axis| {
        (0..2).any(|slot| axis.inputs[slot].iter().any(|&at| !fact(model, node.inputs[slot]).shape[at].is_one()))
    };
    let mut summed = axes.iter_all_axes().filter(|axis| axis.outputs[0].is_empty() && long(axis));
    let (axis, None) = (summed.next()?, summed.next()) else { return None };
    Some([*axis.inputs[0].first()?, *axis.inputs[1].first()?])
}

/// What comes before the softmax.
struct Scores {
    q: (OutletId, View),
    k: (OutletId, View),
    mask: Option<(OutletId, View)>,
    scale: f32,
    softcap: Option<f32>,
    /// Axes of the scores.
    query: usize,
    key: usize,
}

impl Scores {
    fn find(model: &TypedModel, input: OutletId, key: usize) -> Option<Scores> {
        let shape = &fact(model, input).shape;
        let masked = operands::<Add>(model.node(input.node)).map(|(scores, mask)| (scores, Some(mask)));
        masked.chain([(input, None)]).find_map(|(mut scores, mask)| {
            // Regrouping the heads leaves them in order, and the last `intact` axes as they are.
            let (mut scale, mut softcap, mut intact) = (1.0, None, shape.rank());
            let own = &fact(model, scores).shape;
            if own.rank() != shape.rank()
                || own.iter().zip(shape.iter()).enumerate().any(|(axis, (a, b))| a != b && (axis != key || a.is_one()))
            {
                return None;
            }
            let node = loop {
                let node = model.node(scores.node);
                match (scaled(model, node), node.op_as::<AxisOp>()) {
                    (Some((x, factor)), _) => (scores, scale) = (x, scale * factor),
                    (_, Some(AxisOp::Reshape(at, _, to))) => {
                        (scores, intact) = (node.inputs[0], intact.min(node.outputs[0].fact.rank() - at - to.len()));
                    }
                    // `c * tanh(x)` is the soft cap `c` on `c * x`.
                    _ if is_unary::<Tanh>(node) && softcap.is_none() && scale > 0.0 => {
                        (scores, softcap) = (node.inputs[0], Some(scale));
                    }
                    _ => break node,
                }
            };
            let (axes, inner) = (product(model, node)?, &fact(model, scores).shape);
            let inner_key = (key + inner.rank()).checked_sub(shape.rank())?;
            let place = |slot: usize, axis: usize| axes.axis((InOut::Out(0), axis)).ok()?.inputs[slot].first().copied();
            let k = (0..2).find(|&slot| place(slot, inner_key).is_some() && place(1 - slot, inner_key).is_none())?;
            let inner_query =
                (0..inner.rank()).rfind(|&axis| place(1 - k, axis).is_some() && place(k, axis).is_none())?;
            let query = (inner_query + shape.rank())
                .checked_sub(inner.rank())
                .filter(|query| shape.rank() - query.min(&key) <= intact)?;

            let depth = reduced(model, node, axes)?;
            let len = |slot: usize| &fact(model, node.inputs[slot]).shape[depth[slot]];
            let operand = |slot: usize, row: usize| {
                let outer = heads(inner, [inner_query, inner_key]).map(|axis| (inner[axis].clone(), place(slot, axis)));
                (
                    node.inputs[slot],
                    View { outer: outer.collect(), row: place(slot, row), col: depth[slot], split: None },
                )
            };
            let outer = heads(shape, [query, key]).map(|axis| (shape[axis].clone(), Some(axis))).collect();
            let mask = mask.map(|mask| (mask, View { outer, row: Some(query), col: key, split: None }));
            let spans_keys = |(mask, _): &(OutletId, View)| {
                fact(model, *mask).rank() == shape.rank() && !fact(model, *mask).shape[key].is_one()
            };
            (len(0) == len(1) && mask.as_ref().is_none_or(spans_keys)).then(|| Scores {
                q: operand(1 - k, inner_query),
                k: operand(k, inner_key),
                mask,
                scale,
                softcap,
                query,
                key,
            })
        })
    }
}

fn heads(scores: &ShapeFact, query_and_key: [usize; 2]) -> impl Iterator<Item = usize> {
    (0..scores.rank()).filter(move |axis| !query_and_key.contains(axis))
}

/// The `Where(IsNaN(p), 0, p)` that alone reads a softmax `p`.
fn nan_guard<'a>(model: &'a TypedModel, softmax: &TypedNode) -> Option<&'a TypedNode> {
    let [a, b] = readers(model, softmax)?[..] else { return None };
    let (test, choice) = if a.op_is::<Iff>() { (b, a) } else { (a, b) };
    let wired = choice.op_is::<Iff>() && next(model, test)?.id == choice.id && choice.inputs[2].node == softmax.id;
    (wired && test.op.name() == "IsNan" && scalar(model, choice.inputs[1])? == 0.0).then_some(choice)
}

/// The product of the weights and the values.
struct Mix<'a> {
    node: &'a TypedNode,
    v: (OutletId, View),
    /// Where its output has the heads' axes, the queries' and the depth. Any others have a length of 1.
    places: Vec<usize>,
}

impl<'a> Mix<'a> {
    fn find(model: &'a TypedModel, mut weights: &'a TypedNode, scores: &Scores) -> Option<Mix<'a>> {
        let (mut query, mut key, mut node) = (scores.query, scores.key, next(model, weights)?);
        // Regrouping the heads leaves them in order.
        while let Some(AxisOp::Reshape(at, from, to)) = node.op_as::<AxisOp>() {
            if at + from.len() > query.min(key) {
                return None;
            }
            (query, key) = (query + to.len() - from.len(), key + to.len() - from.len());
            (weights, node) = (node, next(model, node)?);
        }
        let (axes, slot) = (product(model, node)?, node.inputs.iter().position(|input| input.node == weights.id)?);
        let (shape, summed, y) =
            (&weights.outputs[0].fact.shape, reduced(model, node, axes)?, &node.outputs[0].fact.shape);
        let axis = |at: usize| axes.axis((InOut::In(slot), at)).ok();
        let heads: Vec<usize> = heads(shape, [query, key]).collect();
        let is_long = |axis: &&Axis| axis.outputs[0].iter().any(|&at| !y[at].is_one());
        let depth = axes.iter_all_axes().filter(is_long).find(|axis| axis.inputs[slot].is_empty())?;
        let outer = heads.iter().map(|&at| Some((shape[at].clone(), axis(at)?.inputs[1 - slot].first().copied())));
        let view = View {
            outer: outer.collect::<Option<_>>()?,
            row: Some(summed[1 - slot]),
            col: *depth.inputs[1 - slot].first()?,
            split: None,
        };
        let kept = heads
            .iter()
            .filter(|&&at| axis(at).is_none_or(|axis| !axis.outputs[0].is_empty()))
            .chain([&query])
            .map(|&at| axis(at)?.outputs[0].first().copied().filter(|&place| y[place] == shape[at]));
        let places: Vec<usize> = kept.chain([depth.outputs[0].first().copied()]).collect::<Option<_>>()?;
        let fits = summed[slot] == key
            && axis(query)?.inputs[1 - slot].is_empty()
            && (0..y.rank()).all(|at| places.contains(&at) || y[at].is_one());
        fits.then(|| Mix { node, v: (node.inputs[1 - slot], view), places })
    }
}
