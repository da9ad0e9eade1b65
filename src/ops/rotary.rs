//! Rotary position embedding.

use super::{View, floats, floats_mut, op, output, with_team};
use tract_core::internal::*;
use tract_quant_kernels::Kernel;
use tract_quant_kernels::rows::rotate;

/// Its inputs are the values, the cosines and the sines.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    pub kernel: Kernel,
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
        let operand =
            |input: usize| Ok((floats(&inputs[input])?, self.views[input].starts(inputs[input].shape(), ctx.symbols)?));
        let operands: TVec<_> = (0..3).map(operand).collect::<TractResult<_>>()?;
        let some_rows = |first: usize, out: &mut [f32]| {
            let [x, cos, sin] = [0, 1, 2].map(|input| {
                let (values, starts) = &operands[input];
                starts.after(first).map(|start| &values[start..][..depth])
            });
            rotate(self.kernel, x.zip(cos).zip(sin).map(|((x, cos), sin)| [x, cos, sin]), depth, out);
        };
        with_team(|team| team.rows(floats_mut(&mut out), depth, 48, &some_rows));
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Rotary {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(self.shape.clone())))
    }
}
