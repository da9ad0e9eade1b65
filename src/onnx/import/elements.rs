//! The lengths that an op is told by its inputs, and the ops that check or find lengths during the run.

use super::broadcasting::list;
use super::wiring::Wiring;
use crate::onnx::MAX_NODES;
use crate::ops::Fit;
use crate::ops::dynamic::{Dynamic, Movement};
use tract_core::internal::*;
use tract_core::ops::Downsample;
use tract_core::ops::array::{Gather, Slice, TypedConcat};
use tract_core::ops::cast::Cast;

/// How many ops a list is followed back through, and how long it may be on the way.
const MOST_STEPS: usize = 64;
const LONGEST: usize = 64;

/// Stands for an element that only the run knows. No length is an empty sum.
const UNKNOWN: TDim = TDim::Add(Vec::new());

type Elements = Vec<Option<TDim>>;

/// The whole numbers in a constant, as lengths.
fn whole_numbers(tensor: &Tensor) -> TractResult<Tensor> {
    let whole =
        |&value: &f64| if value.fract() == 0.0 && value.abs() < 1e7 { TDim::Val(value as i64) } else { UNKNOWN };
    Ok(match tensor.datum_type() {
        DatumType::TDim => tensor.clone(),
        kind if kind.is_float() => tensor.cast_to::<f64>()?.to_plain_array_view::<f64>()?.map(whole).into_tensor(),
        _ => tensor.cast_to::<i64>()?.cast_to::<TDim>()?.into_owned(),
    })
}

impl Wiring<'_> {
    /// Each element of a small tensor, if it is a number or a length that is known before the run.
    /// A shape often joins several of those with one that the run computes.
    pub fn elements(&self, x: OutletId) -> TractResult<Elements> {
        let len = self.fact(x).shape.volume().as_i64().context("the length of a list must be known before the run")?;
        ensure!(len <= MAX_NODES as i64, "a list of {len} sizes is too long");
        let traced = self.trace(false, x, &mut 0)?;
        let known = |dim: &TDim| (!matches!(dim, TDim::Add(terms) if terms.is_empty())).then(|| dim.clone());
        Ok(traced.try_as_plain_ram()?.as_slice()?.iter().map(known).collect())
    }

    /// Replays the ops that only moved the elements of `x`. It is an outlet of the outer graph if `outside` is set.
    fn trace(&self, outside: bool, x: OutletId, steps: &mut usize) -> TractResult<Tensor> {
        if !outside && let Some(&outlet) = self.outer.1.get(&x) {
            let traced = self.trace(true, outlet, steps)?;
            let dims = traced.try_as_plain_ram()?.as_slice::<TDim>()?;
            self.sizes.told.borrow_mut().extend(dims.iter().flat_map(TDim::symbols));
            return Ok(traced);
        }
        let model = if outside { self.outer.0 } else { &self.model };
        let (node, fact) = (model.node(x.node), model.outlet_fact(x)?);
        let shape = fact.shape.as_concrete().context("its shape is not fixed")?;
        ensure!(*steps == 0 || shape.iter().product::<usize>() <= LONGEST, "it is too long");
        if let Some(value) = &fact.konst {
            return whole_numbers(value);
        }
        *steps += 1;
        let moves = node.op_is::<AxisOp>()
            || node.op_is::<Slice>()
            || node.op_is::<Downsample>()
            || node.op_is::<TypedConcat>();
        let mut replay = || {
            (*steps <= MOST_STEPS).then_some(())?;
            let mut input = |&input: &OutletId| self.trace(outside, input, steps).ok().map(TValue::from);
            let inputs = match &node.inputs[..] {
                [x] if node.op_as::<Cast>().is_some_and(|cast| cast.to.size_of() >= 4) => {
                    return Some(input(x)?.into_tensor());
                }
                [x, at] if node.op_is::<Gather>() => {
                    tvec!(input(x)?, model.outlet_fact(*at).ok()?.konst.clone()?.into_tvalue())
                }
                all if moves => all.iter().map(input).collect::<Option<_>>()?,
                _ => return None,
            };
            Some(node.op.eval_out_of_plan(inputs).ok()??.remove(0).into_tensor())
        };
        Ok(replay().unwrap_or_else(|| tract_ndarray::ArrayD::from_elem(shape, UNKNOWN).into_tensor()))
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
