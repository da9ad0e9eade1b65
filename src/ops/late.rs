//! Ops that learn or check their numbers only in a run.

use super::op;
use tract_core::internal::*;
use tract_core::ops::array::Gather;

/// Another op, hidden from tract's optimizer. It is given numbers for its symbolic inputs, and is the origin of no symbol.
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
        let opaque: TVec<_> = inputs.iter().map(|&fact| TypedFact { uniform_tdim: None, ..fact.clone() }).collect();
        self.0.output_facts(&opaque.iter().collect::<TVec<_>>())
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

/// An op that finds lengths, with facts in which every length that a run finds has a symbol of the op's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub op: Late,
    pub facts: TVec<TypedFact>,
}

op!(Origin, |_| "Origin", mints: |_| true);

impl EvalOp for Origin {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.op.eval(ctx, inputs)
    }
}

impl TypedOp for Origin {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.facts.clone())
    }
}

/// Gives a tensor the lengths that the algebra cannot show it to have. The run checks them, and copies nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Fit {
    pub shape: ShapeFact,
    /// Whether a length of 1 fits any other, by being repeated.
    pub broadcasts: bool,
}

op!(Fit, |_| "Fit");

impl EvalOp for Fit {
    op_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (wanted, found) = (self.shape.eval_to_usize(ctx.symbols)?, inputs[0].shape());
        if **wanted == *found {
            return Ok(inputs);
        }
        let repeats =
            self.broadcasts && found.iter().zip(&*wanted).all(|(found, wanted)| found == wanted || *found == 1);
        ensure!(repeats, "a tensor has shape {found:?} where {wanted:?} is needed");
        Ok(tvec!(inputs[0].broadcast_to_shape(&wanted)?.into()))
    }
}

impl TypedOp for Fit {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(inputs[0].datum_type.fact(self.shape.clone())))
    }

    fn change_axes(
        &self,
        model: &TypedModel,
        node: &TypedNode,
        _: InOut,
        change: &AxisOp,
    ) -> TractResult<Option<AxisChangeConsequence>> {
        let (mut input, mut op) = (model.outlet_fact(node.inputs[0])?.shape.clone(), self.clone());
        rule_if!(change.change_shape(&mut input, false).is_ok() && change.change_shape(&mut op.shape, false).is_ok());
        Ok(Some(AxisChangeConsequence::new(model, node, Some(Box::new(op)), change)))
    }
}

/// tract's own, given an index that is out of range, panics or reads from the next row.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckedGather(pub Gather);

op!(CheckedGather, |_| "Gather");

impl EvalOp for CheckedGather {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let len = inputs[0].shape()[self.0.axis] as i64;
        if let Some(index) =
            inputs[1].try_as_plain_ram()?.as_slice::<i64>()?.iter().find(|index| !(-len..len).contains(index))
        {
            bail!("index {index} is out of range for a length of {len}");
        }
        self.0.eval(ctx, inputs)
    }
}

impl TypedOp for CheckedGather {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        self.0.output_facts(inputs)
    }
}
