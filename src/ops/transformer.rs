//! A KV cache in which each sequence of a batch has a length of its own.

use super::op;
use tract_core::internal::*;

/// Its inputs are a cache of `[batch, heads, length, depth]`, new rows, and the position of each sequence's first
/// new row. The result has the rows before that position, then the new ones, and then zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Append {
    /// The result's length.
    pub length: TDim,
    /// Whether that is only known in a run, as the larger of the cache's and a fourth input.
    pub finds_length: bool,
}

impl Append {
    /// The axis that the cache grows along.
    pub const AXIS: usize = 2;
}

op!(Append, |_| "AppendToCache", mints: |op| op.finds_length);

impl EvalOp for Append {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (past, new, starts) = (&inputs[0], &inputs[1], inputs[2].try_as_plain_ram()?.as_slice::<i64>()?);
        let (&[batch, heads, rows, depth], held) = (new.shape(), past.shape()[Append::AXIS]) else {
            bail!("a cache has four dimensions")
        };
        ensure!(
            starts.len() == batch && (held == 0 || past.shape() == [batch, heads, held, depth]),
            "a cache of shape {:?} does not fit new rows of shape {:?}",
            past.shape(),
            new.shape()
        );
        let length = match inputs.get(3) {
            Some(total) => total.cast_to_scalar::<i64>()?.max(held as i64),
            None => self.length.eval_to_i64(ctx.symbols)?,
        } as usize;
        ensure!(
            length <= held + rows,
            "a total length of {length} is more than {held} past tokens and {rows} new ones"
        );
        let mut present = Tensor::zero_dt(new.datum_type(), &[batch, heads, length, depth])?;
        let (row, to) = (depth * new.datum_type().size_of(), present.as_bytes_mut());
        for (sequence, &start) in starts.iter().enumerate() {
            let fits = |&start: &usize| start <= held && start + rows <= length;
            let start = usize::try_from(start).ok().filter(fits).with_context(|| {
                format!(
                    "{rows} new tokens at position {start} do not fit {held} past tokens and a total length of {length}"
                )
            })?;
            for head in sequence * heads..(sequence + 1) * heads {
                let (old, added) = to[head * length * row..][..(start + rows) * row].split_at_mut(start * row);
                old.copy_from_slice(&past.as_bytes()[head * held * row..][..start * row]);
                added.copy_from_slice(&new.as_bytes()[head * rows * row..][..rows * row]);
            }
        }
        Ok(tvec!(present.into()))
    }
}

impl TypedOp for Append {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        let (past, new) = (inputs[0], inputs[1]);
        ensure!(past.rank() == 4 && new.rank() == 4, "a cache has four dimensions");
        ensure!(past.datum_type == new.datum_type, "a cache of {:?} cannot take {:?}", past.datum_type, new.datum_type);
        let mut shape = new.shape.to_tvec();
        shape[Append::AXIS] = self.length.clone();
        Ok(tvec!(new.datum_type.fact(shape)))
    }
}
