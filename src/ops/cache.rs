//! A KV cache that stays in place from one run to the next.

use super::op;
use tract_core::internal::*;

/// Writes its input at position `past` along `axis` of a buffer that it keeps, and gives the whole
/// buffer, whose length there is `capacity`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub axis: usize,
    pub past: TDim,
    pub capacity: Symbol,
}

op!(Cache, |_| "QuantCache");

impl EvalOp for Cache {
    not_out_of_plan!();

    fn state(&self, _: &EvalContext) -> TractResult<Option<Box<dyn OpState>>> {
        Ok(Some(Box::new(Buffer(None))))
    }
}

impl TypedOp for Cache {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        let mut shape = inputs[0].shape.to_tvec();
        shape[self.axis] = self.capacity.clone().into();
        Ok(tvec!(f32::fact(shape)))
    }
}

#[derive(Clone, Debug)]
struct Buffer(Option<TValue>);

impl OpState for Buffer {
    fn eval(&mut self, ctx: &EvalContext, op: &dyn Op, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let Cache { axis, past, capacity } = op.downcast_ref().context("a cache's state belongs to a cache")?;
        let (new, past) = (&inputs[0], usize::try_from(past.eval_to_i64(ctx.symbols)?)?);
        let mut shape: TVec<usize> = new.shape().into();
        shape[*axis] = ctx.symbols.get(capacity).context("the cache has no capacity")?.try_into()?;
        // The last run's handle is gone by now, so this takes the buffer back without a copy.
        let mut buffer = match self.0.take() {
            Some(buffer) if buffer.shape() == &*shape => buffer.into_tensor(),
            old => {
                let mut grown = Tensor::zero::<f32>(&shape)?;
                old.filter(|_| past > 0).map_or(Ok(()), |old| grown.assign_slice(..past, &old, ..past, *axis))?;
                grown
            }
        };
        buffer.assign_slice(past..past + new.shape()[*axis], new, .., *axis)?;
        Ok(tvec!(self.0.insert(buffer.into()).clone()))
    }

    fn reset_lanes(&mut self, _: &[LaneId]) -> TractResult<()> {
        bail!("a cache has no lanes")
    }
}
