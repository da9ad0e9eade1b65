//! LayerNorm and RMSNorm over the last axis, with their scale and bias.

use super::{floats, floats_mut, op, output, with_team};
use tract_core::internal::*;
use tract_quant_kernels::{Kernel, rows};

#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kernel: Kernel,
    pub centred: bool,
    pub epsilon: f32,
    pub scale: Arc<[f32]>,
    pub bias: Arc<[f32]>,
}

impl Norm {
    pub fn on_slices(&self) -> rows::Norm<'_> {
        rows::Norm { centred: self.centred, epsilon: self.epsilon, scale: &self.scale, bias: &self.bias }
    }
}

op!(Norm, |op| if op.centred { "QuantLayerNorm" } else { "QuantRmsNorm" });

impl EvalOp for Norm {
    op_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (x, mut out) = (floats(&inputs[0])?, output(inputs[0].shape())?);
        with_team(|team| self.on_slices().run(self.kernel, team, x, floats_mut(&mut out)));
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Norm {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(inputs[0].shape.clone())))
    }
}
