//! The lengths that an op is told by its inputs, and the ops that check or find lengths during the run.

use super::broadcasting::list;
use super::wiring::Wiring;
use crate::onnx::MAX_NODES;
use crate::ops::Fit;
use crate::ops::dynamic::{Dynamic, Movement};
use tract_core::internal::*;
use tract_core::ops::array::{Gather, Slice, TypedConcat};
use tract_core::ops::cast::Cast;

/// How many ops a list is followed back through, and how long it may be on the way.
const DEPTH: usize = 6;
const LONGEST: usize = 64;

type Elements = Vec<Option<TDim>>;

/// The whole numbers in a constant.
fn whole_numbers(tensor: &Tensor) -> Option<Elements> {
    let kind = tensor.datum_type();
    if kind.is_float() {
        let whole = |&value: &f64| (value.fract() == 0.0 && value.abs() < 1e7).then_some(TDim::Val(value as i64));
        return Some(tensor.cast_to::<f64>().ok()?.as_plain_ram()?.as_slice().ok()?.iter().map(whole).collect());
    }
    let integers = if kind.is_tdim() { Cow::Borrowed(tensor) } else { tensor.cast_to::<i64>().ok()? };
    Some(integers.cast_to::<TDim>().ok()?.as_plain_ram()?.as_slice().ok()?.iter().cloned().map(Some).collect())
}

impl Wiring<'_> {
    /// Each element of a small tensor, if it is a number or a length that is known before the run.
    /// A shape often joins several of those with one that the run computes.
    pub fn elements(&self, x: OutletId) -> TractResult<Elements> {
        let len = self.fact(x).shape.volume().as_i64().context("the length of a list must be known before the run")?;
        ensure!(len <= MAX_NODES as i64, "a list of {len} sizes is too long");
        Ok(self.trace(false, x, DEPTH).unwrap_or_else(|| vec![None; len as usize]))
    }

    fn trace(&self, outside: bool, x: OutletId, depth: usize) -> Option<Elements> {
        if !outside && let Some(&outlet) = self.outer.1.get(&x) {
            return self.trace(true, outlet, depth);
        }
        let node = if outside { self.outer.0 } else { &self.model }.node(x.node);
        let fact = &node.outputs[x.slot].fact;
        let len = fact.shape.as_concrete()?.iter().product::<usize>();
        if let Some(value) = fact.konst.as_ref().filter(|_| depth == DEPTH || len <= LONGEST) {
            return whole_numbers(value);
        }
        (fact.rank() <= 1 && len <= LONGEST).then_some(())?;
        let input = |at: usize| self.trace(outside, *node.inputs.get(at).filter(|_| depth > 0)?, depth - 1);
        let found = if let Some(Slice { start, end, .. }) = node.op_as() {
            input(0).and_then(|all| Some(all.get(start.as_i64()? as usize..end.as_i64()? as usize)?.to_vec()))
        } else if node.op_is::<Gather>() {
            let pick =
                |all: &Elements, at: i64| all.get(if at < 0 { at + all.len() as i64 } else { at } as usize)?.clone();
            input(0).zip(input(1)).map(|(all, at)| at.iter().map(|at| pick(&all, at.as_ref()?.as_i64()?)).collect())
        } else if node.op_is::<TypedConcat>() {
            (0..node.inputs.len()).map(input).collect::<Option<Vec<_>>>().map(|parts| parts.concat())
        } else if node.op_is::<AxisOp>() || node.op_as::<Cast>().is_some_and(|cast| cast.to.size_of() >= 4) {
            input(0)
        } else {
            None
        };
        Some(found.filter(|found| found.len() == len).unwrap_or_else(|| vec![None; len]))
    }

    /// The same for a list that may hold nothing negative.
    pub fn counts(&self, x: OutletId) -> TractResult<Elements> {
        let count = |dim: Option<TDim>| match dim {
            Some(TDim::Val(count @ ..0)) => bail!("it is given the negative size {count}"),
            _ => Ok(dim.filter(|dim| self.sizes.assume_at_least(dim, &TDim::Val(0)))),
        };
        self.elements(x)?.into_iter().map(count).collect()
    }

    /// An input that is a constant list of integers or lengths.
    pub fn dims(&self, index: usize) -> Option<Vec<TDim>> {
        self.elements(self.optional(index)?).ok()?.into_iter().collect()
    }

    /// `x`, which must turn out to have this shape.
    pub fn fit(&mut self, x: OutletId, shape: &[TDim]) -> TractResult<OutletId> {
        self.fact(x).shape.iter().zip(shape).for_each(|(own, wanted)| self.sizes.require(own, wanted));
        self.fit_or_repeat(x, shape, false)
    }

    pub fn fit_or_repeat(&mut self, x: OutletId, shape: &[TDim], broadcasts: bool) -> TractResult<OutletId> {
        let (own, sizes) = (&self.fact(x).shape, self.sizes);
        if **own == *shape {
            return Ok(x);
        }
        let possible = |(a, b)| broadcasts || sizes.assume_equal(a, b) || !sizes.is_given(a) || !sizes.is_given(b);
        ensure!(
            own.rank() == shape.len() && own.iter().zip(shape).all(possible),
            "a tensor has shape {} where {} is needed",
            list(&[own.to_tvec()]),
            list(&[shape.into()])
        );
        let x = self.runtime(x)?;
        self.op(Fit { shape: shape.into(), broadcasts }, &[x])
    }

    /// An op that takes its sizes from the run. `shape` has those of its result that are known.
    pub fn dynamic(&mut self, movement: Movement, inputs: &[OutletId], shape: Elements) -> TractResult<OutletId> {
        let inputs: TVec<OutletId> = inputs.iter().map(|&x| self.runtime(x)).collect::<TractResult<_>>()?;
        let constants = inputs.iter().map(|&x| Some(self.fact(x).konst.clone()?.into_tvalue()));
        if let Some(constants) = constants.collect::<Option<TVec<_>>>() {
            return self.constant(movement.apply(&constants)?.into_arc_tensor());
        }
        let finds_lengths = shape.contains(&None);
        let shape: TVec<TDim> = shape.into_iter().map(|dim| dim.unwrap_or_else(|| self.fresh())).collect();
        let kind = if movement == Movement::NonZero { DatumType::I64 } else { self.fact(inputs[0]).datum_type };
        self.op(Dynamic { movement, fact: kind.fact(shape), finds_lengths }, &inputs)
    }
}
