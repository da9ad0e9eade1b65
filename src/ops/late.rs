//! Ops whose parameters are symbolic, and become numbers only in a run.

use super::op;
use tract_core::internal::*;
use tract_core::ops::array::{self, PadMode};

/// One of tract's ops, which is given numbers for its symbolic inputs, and is the origin of no symbol.
#[derive(Clone, Debug, PartialEq)]
pub struct Late(pub Box<dyn TypedOp>);

op!(Late, |_| "Late");

impl EvalOp for Late {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let resolve = |input: TValue| match input.to_plain_array_view::<TDim>() {
            Ok(dims) => dims.map(|dim| dim.eval(ctx.symbols)).into_tvalue(),
            Err(_) => input,
        };
        self.0.eval(ctx, inputs.into_iter().map(resolve).collect())
    }
}

impl TypedOp for Late {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        self.0.output_facts(inputs)
    }
}

/// Its first input, once the others have been computed for the sake of their lengths.
#[derive(Clone, Debug, PartialEq)]
pub struct After;

op!(After, |_| "After");

impl EvalOp for After {
    not_out_of_plan!();

    fn eval(&self, _: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        inputs.truncate(1);
        Ok(inputs)
    }
}

impl TypedOp for After {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(inputs[0].without_value()))
    }
}

/// Padding by amounts that may turn out negative, and then crop.
#[derive(Clone, Debug, PartialEq)]
pub struct Pad {
    /// Before and after, for each axis.
    pub pads: Vec<[TDim; 2]>,
    pub mode: PadMode,
}

op!(Pad, |_| "LatePad");

impl EvalOp for Pad {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (mut x, mut pads) = (args_1!(inputs), vec![]);
        for (axis, [before, after]) in self.pads.iter().enumerate() {
            let (before, after) = (before.eval_to_i64(ctx.symbols)?, after.eval_to_i64(ctx.symbols)?);
            if before < 0 || after < 0 {
                let end = x.shape()[axis] as i64 + after.min(0);
                x = x.slice(axis, (-before).max(0) as usize, end.try_into()?)?.into();
            }
            pads.push((before.max(0) as usize, after.max(0) as usize));
        }
        array::Pad::new(pads, self.mode.clone()).eval(ctx, tvec!(x))
    }
}

impl TypedOp for Pad {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        let dims = inputs[0].shape.iter().zip(&self.pads).map(|(len, [before, after])| len.clone() + before + after);
        Ok(tvec!(inputs[0].datum_type.fact(dims.collect::<TVec<_>>())))
    }
}
