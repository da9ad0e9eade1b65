//! Sums and products of two float tensors, on the kernels where one repeats along the other's first axes.

use super::{floats, floats_mut, op, with_team};
use tract_core::internal::*;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::math::{add, mul};
use tract_quant_kernels::Kernel;
use tract_quant_kernels::rows::combine;

/// Shorter repeats, but for a lone value, are left to tract.
const SHORTEST: usize = 16;

/// tract picks its own fast paths by the shapes that it knows beforehand, which symbolic dimensions hide.
#[derive(Clone, Debug, PartialEq)]
pub struct Combine {
    pub kernel: Kernel,
    pub multiply: bool,
}

impl Combine {
    fn stock(&self) -> TypedBinOp {
        if self.multiply { mul() } else { add() }
    }
}

op!(Combine, |op| if op.multiply { "QuantMul" } else { "QuantAdd" });

impl EvalOp for Combine {
    op_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, mut inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        if inputs[0].len() < inputs[1].len() {
            inputs.swap(0, 1);
        }
        let (whole, part) = (inputs[0].shape(), inputs[1].shape());
        let repeated = &part[part.iter().take_while(|&&len| len == 1).count()..];
        if whole.len() != part.len()
            || !whole.ends_with(repeated)
            || (inputs[1].len() != 1 && inputs[1].len() < SHORTEST)
        {
            return self.stock().eval(ctx, inputs);
        }
        let mut out = inputs.remove(0).into_tensor();
        let other = floats(&inputs[0])?;
        with_team(|team| combine(self.kernel, team, self.multiply, other, floats_mut(&mut out)));
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Combine {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        self.stock().output_facts(inputs)
    }
}
