//! Max pooling and depthwise convolution over channels-last images.

use super::{floats, floats_mut, op, output, pixels, window, with_team};
use tract_core::internal::*;
use tract_core::ops::cnn::PoolSpec;
use tract_quant_kernels::{self as kernels, Activation, Kernel};

/// A window that keeps channels apart. Without `depthwise`, it takes the maximum.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub kernel: Kernel,
    pub geometry: PoolSpec,
    pub depthwise: Option<Depthwise>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Depthwise {
    /// `[tap][channel]`
    pub weights: Arc<[f32]>,
    pub bias: Arc<[f32]>,
    pub activation: Activation,
}

impl Filter {
    fn shape<D: DimLike>(&self, input: &[D]) -> TractResult<TVec<D>> {
        Ok(pixels(&self.geometry, input)?.into_iter().chain(input.last().cloned()).collect())
    }
}

op!(Filter, |op| if op.depthwise.is_some() { "QuantDepthwise" } else { "QuantMaxPool" });

impl EvalOp for Filter {
    op_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (x, shape) = (floats(&inputs[0])?, inputs[0].shape());
        let (mut out, window) = (output(&self.shape(shape)?)?, window(&self.geometry, shape)?);
        let filter = match &self.depthwise {
            Some(Depthwise { weights, bias, activation }) => {
                kernels::Filter::Depthwise { weights, bias, activation: *activation }
            }
            None => kernels::Filter::Max,
        };
        with_team(|team| filter.run(self.kernel, team, &window, shape[shape.len() - 1], x, floats_mut(&mut out)));
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Filter {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(self.shape(&inputs[0].shape)?)))
    }

    fn cost(&self, inputs: &[&TypedFact]) -> TractResult<TVec<(Cost, TDim)>> {
        let weights = self.depthwise.as_ref().map_or(0, |depthwise| depthwise.weights.len());
        Ok(tvec!((
            Cost::FMA(f32::datum_type()),
            pixels(&self.geometry, &inputs[0].shape)?.iter().product::<TDim>() * weights
        )))
    }
}
