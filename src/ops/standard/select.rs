//! The ops that sort: `TopK` and `Unique`.

use super::indexing::gather_elements;
use super::tensors::{Number, around, scalar, slice_mut, take, values, widened, with_len, zeros};
use std::cmp::Ordering;
use tract_core::internal::*;

/// Among equal values, the earlier one comes first.
pub fn top(x: &Tensor, count: &Tensor, axis: usize, largest: bool) -> TractResult<TVec<Tensor>> {
    fn positions<T: Number>(x: &Tensor, count: usize, axis: usize, largest: bool) -> TractResult<Tensor> {
        let ([_, len, inner], shape) = (around(x.shape(), axis)?, with_len(x.shape(), axis, count));
        let (x, mut y, mut line) = (values::<T>(x)?, zeros(DatumType::I64, &shape)?, Vec::with_capacity(len));
        let order =
            |a: &(T, i64), b: &(T, i64)| (if largest { b.0.order(a.0) } else { a.0.order(b.0) }).then(a.1.cmp(&b.1));
        for (block, out) in slice_mut::<i64>(&mut y).chunks_exact_mut((count * inner).max(1)).enumerate() {
            for lane in 0..inner {
                line.clear();
                line.extend(x[block * len * inner + lane..].iter().step_by(inner).copied().zip(0..len as i64));
                line.select_nth_unstable_by(count - 1, order);
                line[..count].sort_unstable_by(order);
                out[lane..].iter_mut().step_by(inner).zip(&line).for_each(|(out, chosen)| *out = chosen.1);
            }
        }
        Ok(y)
    }
    let (count, len) = (scalar::<i64>(count)?, around(x.shape(), axis)?[1]);
    ensure!((0..=len as i64).contains(&count), "it cannot pick {count} of {len} values");
    let positions = widened!(x.datum_type(), positions(x, count as usize, axis, largest))?;
    Ok(tvec!(gather_elements(x, &positions, axis)?, positions))
}

/// The distinct slices along an axis, where each first occurs, which of them each slice is, and how many there are.
pub fn unique(x: &Tensor, axis: usize, sorted: bool) -> TractResult<TVec<Tensor>> {
    type Order<'a> = Box<dyn Fn(&usize, &usize) -> Ordering + 'a>;
    fn slice_order<T: Number>(x: &Tensor, axis: usize) -> TractResult<Order<'_>> {
        let ([outer, len, inner], x) = (around(x.shape(), axis)?, values::<T>(x)?);
        Ok(Box::new(move |a, b| {
            let x = &*x;
            let slice =
                |at: usize| (0..outer).flat_map(move |block| &x[(block * len + at) * inner..][..inner]).copied();
            slice(*a).zip(slice(*b)).map(|(a, b)| a.order(b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        }))
    }
    let order = widened!(x.datum_type(), slice_order(x, axis))?;
    let mut slices: Vec<usize> = (0..x.shape()[axis]).collect();
    slices.sort_by(&order);
    let mut groups: Vec<&[usize]> = slices.chunk_by(|a, b| order(a, b).is_eq()).collect();
    if !sorted {
        groups.sort_by_key(|group| group[0]);
    }
    let (firsts, mut inverse) = (groups.iter().map(|group| group[0]).collect::<Vec<_>>(), vec![0; slices.len()]);
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&at| inverse[at] = index);
    }
    let integers = |list: &[usize]| tensor1(&list.iter().map(|&value| value as i64).collect::<Vec<_>>());
    let counts: Vec<usize> = groups.iter().map(|group| group.len()).collect();
    Ok(tvec!(take(x, axis, &firsts)?, integers(&firsts), integers(&inverse), integers(&counts)))
}
