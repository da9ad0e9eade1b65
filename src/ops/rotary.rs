//! Rotary position embedding.

use super::{View, floats, floats_mut, op, output};
use tract_core::internal::*;
use tract_quant_kernels::rows::rotate;

/// Its inputs are the values, the cosines and the sines.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// One for each input. Each has a matrix of one row for each row of the output.
    pub views: [View; 3],
    pub shape: TVec<TDim>,
}

op!(Rotary, |_| "QuantRotary");

impl EvalOp for Rotary {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let shape = self.shape.iter().map(|dim| Ok(dim.eval_to_i64(ctx.symbols)?.try_into()?));
        let shape: TVec<usize> = shape.collect::<TractResult<_>>()?;
        let (mut out, depth) = (output(&shape)?, shape[shape.len() - 1]);
        let operand = |input: usize| -> TractResult<_> {
            let (values, starts) = (floats(&inputs[input])?, self.views[input].starts(&inputs[input], ctx.symbols)?);
            Ok(starts.map(move |start| &values[start..][..depth]))
        };
        for (((out, x), cos), sin) in
            floats_mut(&mut out).chunks_mut(depth).zip(operand(0)?).zip(operand(1)?).zip(operand(2)?)
        {
            rotate(x, cos, sin, out);
        }
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Rotary {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(self.shape.clone())))
    }
}
