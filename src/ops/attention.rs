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
    pub softcap: Option<f32>,
    pub zero_nan: bool,
    /// The number of keys, where their tensors are caches with room to spare.
    pub keys: Option<TDim>,
    /// The output's shape: the heads' axes, with the queries' among them and the depth last.
    pub shape: TVec<TDim>,
    pub query_axis: usize,
}

impl Attention {
    /// An error if inputs of these shapes do not fit each other and the output's.
    pub fn keys_and_depth(
        &self,
        shapes: &[&[usize]],
        output: &[usize],
        symbols: &SymbolValues,
    ) -> TractResult<(usize, usize)> {
        let rows = |input: usize| self.views[input].row_axis(shapes[input]).0;
        let cols = |input: usize| self.views[input].cols(shapes[input]);
        let queries = output[self.query_axis];
        let keys = match &self.keys {
            Some(keys) => keys.eval_to_i64(symbols)?.try_into()?,
            None => rows(1),
        };
        let fits = |input: usize, len: usize| rows(input) == len || rows(input) == 1 || self.keys.is_some();
        ensure!(
            fits(0, queries)
                && fits(2, keys)
                && cols(0) == cols(1)
                && (shapes.len() < 4 || (fits(3, queries) && (cols(3) == keys || cols(3) == 1))),
            "attention's queries, keys, values and mask have shapes that do not fit: {shapes:?}"
        );
        Ok((keys, cols(0)))
    }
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
        let shapes: TVec<&[usize]> = inputs.iter().map(|input| input.shape()).collect();
        let (keys, depth) = self.keys_and_depth(&shapes, &shape, ctx.symbols)?;
        // A mask's free length may turn out to be 1, and then it broadcasts.
        if shapes.len() > 3 && self.views[3].cols(shapes[3]) != keys {
            let mut wide: TVec<usize> = shapes[3].into();
            *wide.get_mut(self.views[3].col).context("the mask has too few keys")? = keys;
            let mask = inputs[3].broadcast_to_shape(&wide)?.into();
            return self.eval(ctx, inputs[..3].iter().cloned().chain([mask]).collect());
        }
        let starts = self.views.iter().zip(&inputs).map(|(view, input)| view.starts(input.shape(), ctx.symbols));
        let (mut starts, mut heads): (TVec<_>, _) = (starts.collect::<TractResult<_>>()?, HEADS.take());
        heads.clear();
        while let Some(q) = starts[0].next() {
            let [k, v, mask] = [1, 2, 3].map(|input| starts.get_mut(input).and_then(Iterator::next).unwrap_or(0));
            heads.push(Head { q, k, v, mask });
        }
        let operand = |input: usize| {
            floats(&inputs[input]).map(|values| Operand { values, stride: self.views[input].row_axis(shapes[input]).1 })
        };
        let attention = attention::Attention {
            q: operand(0)?,
            k: operand(1)?,
            v: operand(2)?,
            mask: (inputs.len() > 3).then(|| operand(3)).transpose()?,
            heads: &heads,
            interleaved: shape[self.query_axis + 1..shape.len() - 1].iter().product(),
            queries,
            keys,
            depth,
            value_depth,
            scale: self.scale,
            softcap: self.softcap,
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
