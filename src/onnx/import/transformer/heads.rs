//! Attention between tensors of `[batch, heads, length, depth]`, and the way to that layout and back.

use super::{dims, number_like, widened};
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, Slice};
use tract_core::ops::einsum::EinSum;
use tract_core::ops::nn::{Softmax, SoftmaxKind};

/// `[batch, length, heads * depth]` as `[batch, heads, length, depth]`.
pub fn split(wiring: &mut Wiring, x: OutletId, heads: usize, what: &str) -> TractResult<OutletId> {
    let [_, _, width] = dims(wiring, x, what)?;
    let depth = width.to_usize()? / heads;
    ensure!(
        depth > 0 && width == (heads * depth).into(),
        "the width {width} of its {what} does not hold {heads} heads"
    );
    let x = wiring.op(AxisOp::Reshape(2, tvec!(width), tvec!(heads.into(), depth.into())), &[x])?;
    wiring.op(AxisOp::Move(2, 1), &[x])
}

/// The reverse of [`split`].
pub fn join(wiring: &mut Wiring, x: OutletId) -> TractResult<OutletId> {
    let ([_, heads, _, depth], x) = (dims(wiring, x, "result")?, wiring.op(AxisOp::Move(1, 2), &[x])?);
    wiring.op(AxisOp::Reshape(2, tvec!(heads.clone(), depth.clone()), tvec!(heads * depth)), &[x])
}

/// Cuts the last axis into queries, keys and values of these widths.
pub fn unpack(wiring: &mut Wiring, x: OutletId, widths: [usize; 3]) -> TractResult<[OutletId; 3]> {
    let (shape, total) = (&wiring.fact(x).shape, widths.iter().sum::<usize>());
    let width = shape.last().map_or(Ok(0), TDim::to_usize)?;
    ensure!(width == total && width > 0, "a width of {width} does not hold queries, keys and values of {widths:?}");
    let (axis, [q, k, _]) = (shape.rank() - 1, widths);
    let mut part = |start: usize, end: usize| wiring.op(Slice::new(axis, start, end), &[x]);
    Ok([part(0, q)?, part(q, q + k)?, part(q + k, total)?])
}

/// `softmax(cap(scale * q kᵀ) + bias) v`.
#[derive(Default)]
pub struct Attention {
    /// By default, one over the root of the depth.
    pub scale: Option<f32>,
    /// Only a positive one counts.
    pub softcap: f32,
    pub bias: Option<OutletId>,
    /// Whether a query may see no key at all. It then gives zeros.
    pub may_hide_all: bool,
    /// For each head, the score of one more key whose value is zero.
    pub sinks: Option<OutletId>,
}

pub struct Attended {
    pub output: OutletId,
    /// The scores when scaled, capped and biased, and the weights.
    pub stages: [OutletId; 4],
}

impl Attention {
    pub fn wire(&self, wiring: &mut Wiring, [q, k, v]: [OutletId; 3]) -> TractResult<Attended> {
        let ([batch, heads, queries, depth], kind) = (dims(wiring, q, "queries")?, wiring.fact(q).datum_type);
        let ([_, shared, keys, _], [.., value_depth]) = (dims(wiring, k, "keys")?, dims::<4>(wiring, v, "values")?);
        let (many, few) = (heads.to_usize()?, shared.to_usize()?);
        ensure!(few > 0 && many % few == 0, "{many} heads of queries cannot share {few} of keys");
        let mut repeated = |x: OutletId, depth: &TDim| {
            let x = wiring
                .fit(x, &[batch.clone(), shared.clone(), keys.clone(), depth.clone()])
                .context("its keys and values do not fit its queries")?;
            let x = widened(wiring, x)?;
            if many == few {
                return Ok(x);
            }
            let (x, group) = (wiring.op(AxisOp::Add(2), &[x])?, (many / few).to_dim());
            let x = wiring.op(
                MultiBroadcastTo::new([&batch, &shared, &group, &keys, depth].into_iter().cloned().collect()),
                &[x],
            )?;
            wiring.op(AxisOp::Reshape(1, tvec!(shared.clone(), group), tvec!(heads.clone())), &[x])
        };
        let (k, v) = (repeated(k, &depth)?, repeated(v, &value_depth)?);
        let q = widened(wiring, q)?;
        let scale = self.scale.map_or_else(|| depth.to_usize().map(|depth| (depth as f32).sqrt().recip()), Ok)?;
        let scores = product(wiring, "bhqd,bhkd->bhqk", [q, k])?;
        let scaled = times(wiring, scores, scale)?;
        let mut capped = scaled;
        if self.softcap > 0.0 {
            let units = times(wiring, scaled, self.softcap.recip())?;
            let curved = wiring.op(tract_core::ops::math::tanh(), &[units])?;
            capped = times(wiring, curved, self.softcap)?;
        }
        let mut biased = capped;
        if let Some(bias) = self.bias {
            let bias = wiring.cast(bias, wiring.fact(capped).datum_type)?;
            biased = wiring.onnx("Add", &[capped, bias], vec![])?;
            biased = wiring.fit(biased, &[batch, heads, queries, keys]).context("its mask does not fit its scores")?;
        }
        let weights = self.weights(wiring, biased)?;
        let output = product(wiring, "bhqk,bhkd->bhqd", [weights, v])?;
        let mut stages = [scaled, capped, biased, weights];
        for stage in &mut stages {
            *stage = wiring.cast(*stage, kind)?;
        }
        Ok(Attended { output: wiring.cast(output, kind)?, stages })
    }

    fn weights(&self, wiring: &mut Wiring, scores: OutletId) -> TractResult<OutletId> {
        let softmax = Softmax::new(tvec!(3), None, SoftmaxKind::Softmax);
        if let Some(sinks) = self.sinks {
            let [batch, heads, queries, keys] = dims(wiring, scores, "scores")?;
            let sinks = wiring.cast(sinks, wiring.fact(scores).datum_type)?;
            let mut sinks =
                wiring.fit(sinks, std::slice::from_ref(&heads)).context("it must have one sink for each head")?;
            for axis in [0, 2, 3] {
                sinks = wiring.op(AxisOp::Add(axis), &[sinks])?;
            }
            let column = wiring.op(MultiBroadcastTo::new([batch, heads, queries, 1.into()].into()), &[sinks])?;
            let all = wiring.onnx("Concat", &[scores, column], vec![Attribute::int("axis", 3)])?;
            let weights = wiring.op(softmax, &[all])?;
            return wiring.op(Slice::new(3, 0, keys), &[weights]);
        }
        let weights = wiring.op(softmax, &[scores])?;
        if !self.may_hide_all {
            return Ok(weights);
        }
        let (undefined, zero) = (wiring.onnx("IsNaN", &[weights], vec![])?, number_like(wiring, weights, 0.0)?);
        wiring.onnx("Where", &[undefined, zero, weights], vec![])
    }
}

fn product(wiring: &mut Wiring, axes: &str, operands: [OutletId; 2]) -> TractResult<OutletId> {
    let [kind, other] = operands.map(|x| wiring.fact(x).datum_type);
    ensure!(kind == other, "its operands have the different types {kind:?} and {other:?}");
    wiring.op(EinSum::with_default_compute(axes.parse()?, kind), &operands)
}

fn times(wiring: &mut Wiring, x: OutletId, factor: f32) -> TractResult<OutletId> {
    let factor = number_like(wiring, x, factor)?;
    wiring.onnx("Mul", &[x, factor], vec![])
}
