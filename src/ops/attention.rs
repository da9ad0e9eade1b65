//! Scaled dot-product attention over operands that stay where they are.

use super::{View, floats, floats_mut, op, output, with_team};
use tract_core::internal::*;
use tract_quant_kernels::Kernel;
use tract_quant_kernels::attention::{self, Head, Operand};

/// Its inputs are the queries, the keys, the values and, optionally, an additive mask.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub kernel: Kernel,
    pub int8: bool,
    /// One for each input. Each has a matrix for each head.
    pub views: Vec<View>,
    pub scale: f32,
    pub zero_nan: bool,
    /// The number of keys, where their tensors are caches with room to spare.
    pub keys: Option<TDim>,
    /// The output's shape: the heads' axes, with the queries' among them and the depth last.
    pub shape: TVec<TDim>,
    pub query_axis: usize,
}

op!(Attention, |_| "QuantAttention");

thread_local! {
    static HEADS: std::cell::Cell<Vec<Head>> = Default::default();
}

impl EvalOp for Attention {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let size = |dim: &TDim| -> TractResult<usize> { Ok(dim.eval_to_i64(ctx.symbols)?.try_into()?) };
        let shape: TVec<usize> = self.shape.iter().map(size).collect::<TractResult<_>>()?;
        let (queries, value_depth) = (shape[self.query_axis], shape[shape.len() - 1]);
        let rows = |input: usize| self.views[input].row_axis(&inputs[input]);
        let cols = |input: usize| self.views[input].cols(&inputs[input]);
        let keys = self.keys.as_ref().map_or(Ok(rows(1).0), size)?;
        let fits = |input: usize, len: usize| rows(input).0 == len || rows(input).0 == 1 || self.keys.is_some();
        ensure!(
            fits(0, queries)
                && fits(2, keys)
                && cols(0) == cols(1)
                && (inputs.len() < 4 || (fits(3, queries) && cols(3) == keys)),
            "attention's queries, keys, values and mask have shapes that do not fit: {:?}",
            inputs.iter().map(|input| input.shape()).collect::<Vec<_>>()
        );

        let starts = self.views.iter().zip(&inputs).map(|(view, input)| view.starts(input, ctx.symbols));
        let (mut starts, mut heads): (TVec<_>, _) = (starts.collect::<TractResult<_>>()?, HEADS.take());
        heads.clear();
        while let Some(q) = starts[0].next() {
            let [k, v, mask] = [1, 2, 3].map(|input| starts.get_mut(input).and_then(Iterator::next).unwrap_or(0));
            heads.push(Head { q, k, v, mask });
        }
        let operand = |input: usize| floats(&inputs[input]).map(|values| Operand { values, stride: rows(input).1 });
        let attention = attention::Attention {
            q: operand(0)?,
            k: operand(1)?,
            v: operand(2)?,
            mask: (inputs.len() > 3).then(|| operand(3)).transpose()?,
            heads: &heads,
            interleaved: shape[self.query_axis + 1..shape.len() - 1].iter().product(),
            queries,
            keys,
            depth: cols(0),
            value_depth,
            scale: self.scale,
            zero_nan: self.zero_nan,
            int8: self.int8,
        };
        let mut out = output(&shape)?;
        with_team(|team| attention.run(self.kernel, team, floats_mut(&mut out)));
        HEADS.set(heads);
        Ok(tvec!(out.into()))
    }
}

impl TypedOp for Attention {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(f32::fact(self.shape.clone())))
    }

    fn cost(&self, inputs: &[&TypedFact]) -> TractResult<TVec<(Cost, TDim)>> {
        let keys = self.views[1].row.map_or(1.to_dim(), |axis| inputs[1].shape[axis].clone());
        let (value_depth, rows) = self.shape.split_last().context("attention has a depth")?;
        let depths = value_depth.clone()
            + self.views[0].split.map_or_else(|| inputs[0].shape[self.views[0].col].clone(), TDim::from);
        Ok(tvec!((Cost::FMA(f32::datum_type()), rows.iter().product::<TDim>() * keys * depths)))
    }
}
