//! Gathering and scattering. Each op turns its indices into a list of rows, and checks them on the way.

use super::tensors::{Number, around, convert, gather, position, slice_mut, values, widened, with_len};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;

/// How a scattered value meets the one that is there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Merge {
    Replace,
    Add,
    Multiply,
    Max,
    Min,
}

/// The element that each of `indices` stands for, in a tensor of the given shape.
pub fn element_rows(shape: &[usize], indices: &Tensor, axis: usize) -> TractResult<Vec<usize>> {
    let [_, len, inner] = around(shape, axis)?;
    let fits = indices.shape().iter().zip(shape).enumerate().all(|(at, (count, len))| at == axis || count <= len);
    ensure!(fits && indices.rank() == shape.len(), "indices of shape {:?} do not fit {shape:?}", indices.shape());
    let mut rows = vec![0];
    for (at, (&count, &len)) in indices.shape().iter().zip(shape).enumerate() {
        let (step, mut longer) = (usize::from(at != axis), Vec::with_capacity(rows.len() * count));
        rows.iter().for_each(|row| longer.extend((0..count).map(|next| row * len + next * step)));
        rows = longer;
    }
    for (row, &index) in rows.iter_mut().zip(&*values::<i64>(indices)?) {
        *row += position(index, len)? * inner;
    }
    Ok(rows)
}

pub fn gather_elements(x: &Tensor, indices: &Tensor, axis: usize) -> TractResult<Tensor> {
    gather(x, &element_rows(x.shape(), indices, axis)?, 1, indices.shape())
}

/// The row that each tuple along the last axis of `indices` stands for, and the width of a row.
pub fn tuple_rows(shape: &[usize], indices: &Tensor, batch_dims: usize) -> TractResult<(Vec<usize>, usize)> {
    let (&depth, tuples) = indices.shape().split_last().context("its indices are a scalar")?;
    ensure!(
        batch_dims + depth <= shape.len() && tuples.get(..batch_dims) == shape.get(..batch_dims),
        "indices of shape {:?} do not fit {shape:?}",
        indices.shape()
    );
    let (lens, rest) = shape[batch_dims..].split_at(depth);
    let (indices, per_batch) = (values::<i64>(indices)?, tuples[batch_dims..].iter().product::<usize>());
    let row = |tuple: usize| {
        let mut places = indices[tuple * depth..].iter().zip(lens);
        places.try_fold(tuple / per_batch, |row, (&index, &len)| Ok(row * len + position(index, len)?))
    };
    Ok(((0..tuples.iter().product()).map(row).collect::<TractResult<_>>()?, rest.iter().product()))
}

pub fn gather_nd(x: &Tensor, indices: &Tensor, batch_dims: usize) -> TractResult<Tensor> {
    let (rows, width) = tuple_rows(x.shape(), indices, batch_dims)?;
    let (tuples, depth) = indices.shape().split_at(indices.rank() - 1);
    gather(x, &rows, width, &[tuples, &x.shape()[batch_dims + depth[0]..]].concat())
}

/// The rows of a cache that `TensorScatter` writes, and the width of a row.
pub fn cache_rows(
    cache: &[usize],
    update: &[usize],
    starts: Option<&Tensor>,
    axis: usize,
    circular: bool,
) -> TractResult<(Vec<usize>, usize)> {
    let ([outer, len, width], count) = (around(cache, axis)?, around(update, axis)?[1]);
    ensure!(*with_len(cache, axis, count) == *update && count <= len, "an update of {update:?} does not fit {cache:?}");
    let starts = starts.map_or(Ok(vec![0; cache[0]].into()), values::<i64>)?;
    ensure!(starts.len() == cache[0], "it has {} write indices for a batch of {}", starts.len(), cache[0]);
    let mut rows = Vec::with_capacity(outer * count);
    for block in 0..outer {
        let start = starts[block / (outer / cache[0])];
        let fits = start >= 0 && (circular || start as u64 <= (len - count) as u64);
        ensure!(fits, "{count} positions from {start} on do not fit in a cache of {len}");
        rows.extend((0..count).map(|at| block * len + ((start as u64 + at as u64) % len as u64) as usize));
    }
    Ok((rows, width))
}

/// Merges each row of `updates` into the row of `x` that `rows` gives.
pub fn scatter(mut x: Tensor, rows: &[usize], width: usize, updates: &Tensor, merge: Merge) -> TractResult<Tensor> {
    fn merged<T: Number>(x: Tensor, rows: &[usize], updates: &Tensor, merge: Merge) -> TractResult<Tensor> {
        let (mut x, updates, width) = (convert(x, T::datum_type())?, values::<T>(updates)?, updates.len() / rows.len());
        let join: fn(T, T) -> T = match merge {
            Merge::Multiply => T::times,
            Merge::Max => T::greater,
            Merge::Min => T::lesser,
            _ => T::plus,
        };
        let all = slice_mut::<T>(&mut x);
        for (row, update) in rows.iter().zip(updates.chunks_exact(width)) {
            all[row * width..].iter_mut().zip(update).for_each(|(y, &x)| *y = join(*y, x));
        }
        Ok(x)
    }
    let kind = x.datum_type();
    ensure!(kind.is_copy() && updates.datum_type() == kind, "it cannot put {:?} in {kind:?}", updates.datum_type());
    ensure!(updates.len() == rows.len() * width, "it has {} updates for {} places", updates.len(), rows.len() * width);
    if updates.len() == 0 {
        return Ok(x);
    } else if merge != Merge::Replace {
        return widened!(kind, merged(x, rows, updates, merge));
    }
    let (width, all) = (width * kind.size_of(), x.as_bytes_mut());
    for (row, update) in rows.iter().zip(updates.as_bytes().chunks_exact(width)) {
        all[row * width..][..width].copy_from_slice(update);
    }
    Ok(x)
}

/// Time and batch are the first two axes, in either order.
pub fn reverse_sequence(x: &Tensor, lengths: &Tensor, time_first: bool) -> TractResult<Tensor> {
    let ([first, second, width], lengths) = (around(x.shape(), 1)?, values::<i64>(lengths)?);
    let (steps, batch) = if time_first { (first, second) } else { (second, first) };
    let fits = lengths.len() == batch && lengths.iter().all(|len| (0..=steps as i64).contains(len));
    ensure!(fits, "the lengths {lengths:?} do not fit {batch} sequences of {steps} steps");
    let source = |step: usize, item: usize| (lengths[item] as usize).checked_sub(step + 1).unwrap_or(step);
    let row = |at: usize| {
        let (a, b) = (at / second, at % second);
        if time_first { source(a, b) * second + b } else { a * second + source(b, a) }
    };
    gather(x, &(0..first * second).map(row).collect::<Vec<_>>(), width, x.shape())
}
