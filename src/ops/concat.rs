//! Joining two float tensors on all threads, as when a KV cache grows by being copied.

use super::{floats, floats_mut, op, output, with_team};
use tract_core::internal::*;
use tract_core::ops::array::TypedConcat;
use tract_quant_kernels::rows::concatenate;

#[derive(Clone, Debug, PartialEq)]
pub struct Concat {
    pub axis: usize,
}

op!(Concat, |_| "QuantConcat");

impl EvalOp for Concat {
    op_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (first, second, mut shape) = (floats(&inputs[0])?, floats(&inputs[1])?, TVec::from(inputs[0].shape()));
        shape[self.axis] = inputs[1].shape()[self.axis];
        ensure!(*shape == *inputs[1].shape(), "cannot join shapes {:?} and {:?}", inputs[0].shape(), inputs[1].shape());
        if first.is_empty() && inputs[0].shape()[self.axis] == 0 {
            return Ok(tvec!(inputs[1].clone()));
        }
        shape[self.axis] += inputs[0].shape()[self.axis];
        let (rows, mut out) = (shape[..self.axis].iter().product(), output(&shape)?);
        with_team(|team| concatenate(team, rows, first, second, floats_mut(&mut out)));
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Concat {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        TypedConcat { axis: self.axis }.output_facts(inputs)
    }
}
