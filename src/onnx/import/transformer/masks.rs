//! The positions of queries, and the additive masks that follow from positions and lengths.
//!
//! Every layer of a model wires the same nodes for these, which declutter merges into one set.

use crate::onnx::import::wiring::Wiring;
use tract_core::internal::*;

/// A length as a run-time integer.
pub fn integer(wiring: &mut Wiring, length: TDim) -> TractResult<OutletId> {
    let length = wiring.constant(tensor0(length))?;
    wiring.cast(length, DatumType::I64)
}

/// `0..length`.
pub fn count_to(wiring: &mut Wiring, length: &TDim) -> TractResult<OutletId> {
    let (zero, one) = (wiring.constant(tensor0(0i64))?, wiring.constant(tensor0(1i64))?);
    let end = wiring.constant(tensor0(length.clone()))?;
    wiring.onnx("Range", &[zero, end, one], vec![])
}

/// The value with axes of length 1 at these places.
pub fn with_axes(wiring: &mut Wiring, x: OutletId, axes: &[usize]) -> TractResult<OutletId> {
    axes.iter().try_fold(x, |x, &axis| wiring.op(AxisOp::Add(axis), &[x]))
}

/// `[sequences, length]`, counting on from a vector of starts.
pub fn positions(wiring: &mut Wiring, starts: OutletId, length: &TDim) -> TractResult<OutletId> {
    let (starts, steps) = (with_axes(wiring, starts, &[1])?, count_to(wiring, length)?);
    wiring.onnx("Add", &[starts, steps], vec![])
}

/// The same for sequences that all follow `past` tokens.
pub fn positions_after(wiring: &mut Wiring, past: TDim, length: &TDim) -> TractResult<OutletId> {
    let start = integer(wiring, past)?;
    let starts = with_axes(wiring, start, &[0])?;
    positions(wiring, starts, length)
}

/// What is added to scores of `[batch, heads, queries, keys]`, as it is put together.
pub struct Mask {
    keys: TDim,
    pub bias: Option<OutletId>,
}

impl Mask {
    pub fn new(keys: TDim) -> Mask {
        Mask { keys, bias: None }
    }

    pub fn add(&mut self, wiring: &mut Wiring, term: OutletId) -> TractResult<()> {
        let term = wiring.cast(term, DatumType::F32)?;
        self.bias = Some(self.bias.map_or(Ok(term), |bias| wiring.onnx("Add", &[bias, term], vec![]))?);
        Ok(())
    }

    /// Adds `penalty` wherever `visible` is false.
    pub fn hide(&mut self, wiring: &mut Wiring, visible: OutletId, penalty: f32) -> TractResult<()> {
        let (zero, penalty) = (wiring.constant(tensor0(0f32))?, wiring.constant(tensor0(penalty))?);
        let term = wiring.onnx("Where", &[visible, zero, penalty], vec![])?;
        self.add(wiring, term)
    }

    /// Adds `penalty` for each key whose position does not stand in the `relation` to its bound.
    fn bound(&mut self, wiring: &mut Wiring, relation: &str, bounds: OutletId, penalty: f32) -> TractResult<()> {
        let keys = count_to(wiring, &self.keys)?;
        let visible = wiring.onnx(relation, &[keys, bounds], vec![])?;
        self.hide(wiring, visible, penalty)
    }

    /// Shows each query, at its place in `positions`, only the keys from `before` it to `after` it.
    pub fn band(
        &mut self,
        wiring: &mut Wiring,
        positions: OutletId,
        before: Option<i64>,
        after: Option<i64>,
    ) -> TractResult<()> {
        let positions = with_axes(wiring, positions, &[1, 3])?;
        for (relation, op, distance) in [("GreaterOrEqual", "Sub", before), ("LessOrEqual", "Add", after)] {
            let Some(distance) = distance else { continue };
            let distance = wiring.constant(tensor0(distance.min(i32::MAX.into())))?;
            let bounds = wiring.onnx(op, &[positions, distance], vec![])?;
            self.bound(wiring, relation, bounds, f32::NEG_INFINITY)?;
        }
        Ok(())
    }

    /// As [`Self::bound`], for a vector with a bound for each sequence.
    pub fn limit(&mut self, wiring: &mut Wiring, relation: &str, bounds: OutletId, penalty: f32) -> TractResult<()> {
        let bounds = wiring.cast(bounds, DatumType::I64)?;
        let bounds = with_axes(wiring, bounds, &[1, 2, 3])?;
        self.bound(wiring, relation, bounds, penalty)
    }

    /// A term for the first keys, with `fill` for any that it does not reach.
    pub fn padded(&self, wiring: &mut Wiring, term: OutletId, fill: f32) -> TractResult<OutletId> {
        let width = wiring.fact(term).shape.last().context("its mask must have a dimension for the keys")?.clone();
        if wiring.sizes.assume_equal(&width, &self.keys) {
            return Ok(term);
        }
        let amounts = wiring.constant(tensor1(&[0.into(), self.keys.clone() - width]))?;
        let (fill, axes) = (tensor0(fill).cast_to_dt(wiring.fact(term).datum_type)?.into_owned(), tensor1(&[-1i64]));
        let inputs = [term, amounts, wiring.constant(fill)?, wiring.constant(axes)?];
        wiring.onnx("Pad", &inputs, vec![])
    }
}
