//! Reductions and running totals, for every type and for empty sets.

use super::tensors::{Number, around, position, scalar, slice_mut, values, widened, with_len, zeros};
use crate::ops::with_team;
use serde::{Deserialize, Serialize};
use tract_core::internal::*;
use tract_core::ops::nn::Reducer;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    /// Of floats.
    Mean,
    Product,
    Max,
    Min,
    /// The position of the largest or the smallest value. Among equals it is the first, unless `last`.
    Position {
        largest: bool,
        last: bool,
    },
}

impl Reduction {
    pub fn of(reducer: Reducer) -> Option<Reduction> {
        Some(match reducer {
            Reducer::Sum => Reduction::Sum,
            Reducer::Mean => Reduction::Mean,
            Reducer::Prod => Reduction::Product,
            Reducer::Max => Reduction::Max,
            Reducer::Min => Reduction::Min,
            Reducer::ArgMax(last) => Reduction::Position { largest: true, last },
            Reducer::ArgMin(last) => Reduction::Position { largest: false, last },
            _ => return None,
        })
    }

    /// What it makes of no values.
    fn identity(self, kind: DatumType) -> TractResult<Tensor> {
        Ok(match (self, kind) {
            (Reduction::Sum, _) | (Reduction::Max, DatumType::Bool) => tensor0(0i64),
            (Reduction::Product, _) | (Reduction::Min, DatumType::Bool) => tensor0(1i64),
            (Reduction::Mean, _) => tensor0(f32::NAN),
            (Reduction::Max, _) if kind.is_float() => tensor0(f32::NEG_INFINITY),
            (Reduction::Min, _) if kind.is_float() => tensor0(f32::INFINITY),
            (Reduction::Max, _) => kind.min_value(),
            (Reduction::Min, _) => kind.max_value(),
            (Reduction::Position { .. }, _) => bail!("an empty axis has no largest or smallest value"),
        })
    }
}

/// The reduced axes stay, with a length of 1.
pub fn reduce(x: &Tensor, axes: &[usize], reduction: Reduction) -> TractResult<Tensor> {
    let (kind, mut shape, mut axes) = (x.datum_type(), TVec::from(x.shape()), TVec::from(axes));
    axes.sort_unstable();
    for &axis in &axes {
        around(&shape, axis)?;
        shape[axis] = 1;
    }
    match reduction {
        _ if shape.contains(&0) => zeros(kind, &shape),
        _ if x.len() == 0 => reduction.identity(kind)?.broadcast_scalar_to_shape(&shape),
        Reduction::Sum | Reduction::Mean if kind.is_float() => {
            let reducer = if reduction == Reduction::Sum { Reducer::Sum } else { Reducer::Mean };
            reducer.reduce(&axes, x)
        }
        Reduction::Position { largest, last } => {
            let &[axis] = &*axes else { bail!("it needs exactly one axis") };
            widened!(kind, positions(x, axis, largest, last))
        }
        _ => widened!(kind, fold_axes(x, &axes, reduction)),
    }
}

/// Neighbouring axes are folded in one pass.
fn fold_axes<T: Number>(x: &Tensor, axes: &[usize], reduction: Reduction) -> TractResult<Tensor> {
    let (mut shape, mut x) = (TVec::from(x.shape()), values::<T>(x)?);
    for run in axes.chunk_by(|a, b| a + 1 == *b).rev() {
        let (first, end) = (run[0], run[0] + run.len());
        let (len, inner) = (shape[first..end].iter().product(), shape[end..].iter().product());
        x = Cow::Owned(match reduction {
            Reduction::Product => fold(&x, len, inner, T::times),
            Reduction::Max => fold(&x, len, inner, T::greater),
            Reduction::Min => fold(&x, len, inner, T::lesser),
            _ => fold(&x, len, inner, T::plus),
        });
        shape[first..end].fill(1);
    }
    Tensor::from_shape(&shape, &x)
}

/// From `[outer][len][inner]` to `[outer][inner]`.
fn fold<T: Number>(x: &[T], len: usize, inner: usize, join: impl Fn(T, T) -> T + Sync) -> Vec<T> {
    /// Partial results that do not wait for each other, so that the loop is vectorized.
    const LANES: usize = 16;
    let join_rows = |out: &mut [T], row: &[T]| out.iter_mut().zip(row).for_each(|(y, &x)| *y = join(*y, x));
    let fold_block = |x: &[T], out: &mut [T]| match x.as_chunks::<LANES>() {
        ([first, chunks @ ..], rest) if inner == 1 => {
            let mut lanes = *first;
            chunks.iter().for_each(|chunk| join_rows(&mut lanes, chunk));
            out[0] = lanes[1..].iter().chain(rest).copied().fold(lanes[0], &join);
        }
        _ if inner == 1 => out[0] = x[1..].iter().copied().fold(x[0], &join),
        _ => {
            out.copy_from_slice(&x[..inner]);
            x[inner..].chunks_exact(inner).for_each(|row| join_rows(out, row));
        }
    };
    let mut out = vec![T::ZERO; x.len() / len];
    with_team(|team| {
        team.rows(&mut out, inner, 8 * len, &|first, out| {
            let blocks = x[first * len * inner..].chunks_exact(len * inner);
            blocks.zip(out.chunks_exact_mut(inner)).for_each(|(x, out)| fold_block(x, out));
        });
    });
    out
}

fn positions<T: Number>(x: &Tensor, axis: usize, largest: bool, last: bool) -> TractResult<Tensor> {
    let ([_, len, inner], mut y) = (around(x.shape(), axis)?, zeros(DatumType::I64, &with_len(x.shape(), axis, 1))?);
    let beats = |x: T, best: T| (if largest { x > best } else { x < best }) || (last && x == best);
    let (x, mut best) = (values::<T>(x)?, vec![T::ZERO; inner]);
    for (x, out) in x.chunks_exact(len * inner).zip(slice_mut::<i64>(&mut y).chunks_exact_mut(inner)) {
        if inner == 1 {
            let better = |best: (i64, T), next: (i64, T)| if beats(next.1, best.1) { next } else { best };
            out[0] = (0..).zip(x.iter().copied()).fold((0, x[0]), better).0;
            continue;
        }
        best.copy_from_slice(&x[..inner]);
        for (at, row) in (0..).zip(x.chunks_exact(inner)) {
            for ((best, out), &x) in best.iter_mut().zip(&mut *out).zip(row) {
                (*best, *out) = if beats(x, *best) { (x, at) } else { (*best, *out) };
            }
        }
    }
    Ok(y)
}

/// `CumSum` and `CumProd`.
pub fn cumulative(x: &Tensor, axis: &Tensor, product: bool, exclusive: bool, reverse: bool) -> TractResult<Tensor> {
    fn scan<T: Number>(x: &Tensor, axis: usize, product: bool, exclusive: bool, reverse: bool) -> TractResult<Tensor> {
        let ([_, len, inner], mut y) = (around(x.shape(), axis)?, Tensor::from_shape(x.shape(), &values::<T>(x)?)?);
        for block in slice_mut::<T>(&mut y).chunks_exact_mut((len * inner).max(1)) {
            let mut totals = vec![if product { T::ONE } else { T::ZERO }; inner];
            for at in (0..len).map(|at| if reverse { len - 1 - at } else { at }) {
                for (value, total) in block[at * inner..].iter_mut().zip(&mut totals) {
                    let next = if product { total.times(*value) } else { total.plus(*value) };
                    (*value, *total) = (if exclusive { *total } else { next }, next);
                }
            }
        }
        Ok(y)
    }
    let axis = position(scalar(axis)?, x.rank()).context("its axis")?;
    widened!(x.datum_type(), scan(x, axis, product, exclusive, reverse))
}
