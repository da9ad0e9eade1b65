//! Picking rows from a table.

use super::{floats_mut, op};
use crate::weight::{Values, Weight};
use tract_core::internal::*;

/// The rows of `weight` at its input's indices, padded with zeros to `width`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    pub weight: Arc<Weight>,
    pub width: usize,
}

/// A negative index counts from the end.
pub fn row_of(index: i64, rows: usize) -> TractResult<usize> {
    ensure!((-(rows as i64)..rows as i64).contains(&index), "index {index} is out of range for a table of {rows} rows");
    Ok(index.rem_euclid(rows as i64) as usize)
}

op!(Lookup, |_| "QuantGather");

impl EvalOp for Lookup {
    // Folding it into a constant would hide the site from calibration.
    not_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (indices, rows, cols) = (inputs[0].cast_to::<i64>()?, self.weight.rows(), self.weight.cols());
        let shape: TVec<usize> = indices.shape().iter().copied().chain([self.width]).collect();
        let mut out = Tensor::zero::<f32>(&shape)?;
        for (&index, out) in
            indices.try_as_plain_ram()?.as_slice::<i64>()?.iter().zip(floats_mut(&mut out).chunks_mut(self.width))
        {
            self.weight.read_row(row_of(index, rows)?, &mut out[..cols]);
        }
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Lookup {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(inputs[0].shape.iter().cloned().chain([self.width.to_dim()]).collect::<TVec<_>>())))
    }

    /// A table that is tied to a product reads that product's panels, so that it is held once.
    fn codegen(&self, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
        rule_if!(matches!(self.weight.values, Values::Blocks(_)));
        rule_if_some!(packed = self.weight.already_packed());
        let op = Lookup { weight: self.weight.with(Values::Packed(packed)), width: self.width };
        TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
    }
}
