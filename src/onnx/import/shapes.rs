//! Ops that read a shape, or give a tensor another.

use super::broadcasting::list;
use super::entry::{Entry, op};
use super::wiring::{Wiring, axis};
use crate::onnx::constant::is_permutation;
use crate::ops::dynamic::{Movement, check_size, clamp_slice};
use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, Tile};
use tract_core::ops::change_axes::to_axis_ops_with_onnx_rules;

pub const OPS: &[Entry] = &[
    op("Shape", shape).attributes(&["start", "end"]),
    op("Size", size),
    op("Reshape", reshape).since(5).inputs(2, 2).attributes(&["allowzero=0|1"]),
    op("Flatten", flatten).attributes(&["axis"]),
    op("Squeeze", squeeze).inputs(1, 2).attributes(&["axes"]),
    op("Unsqueeze", unsqueeze).inputs(1, 2).attributes(&["axes"]),
    op("Transpose", transpose).attributes(&["perm"]),
    op("Expand", |wiring| Ok(tvec!(expand(wiring, wiring.input(0)?, wiring.input(1)?)?))).inputs(2, 2),
    op("Tile", tile).since(6).inputs(2, 2),
];

fn shape(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (node, shape) = (wiring.node, &wiring.fact(wiring.input(0)?).shape);
    wiring.sizes.note_lengths(shape);
    let (start, count) = clamp_slice(shape.rank() as i64, node.int("start", 0), node.int("end", i64::MAX), 1)?;
    Ok(tvec!(wiring.constant(tensor1(&shape[start as usize..][..count as usize]))?))
}

fn size(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    Ok(tvec!(wiring.constant(tensor0(wiring.fact(wiring.input(0)?).shape.volume()))?))
}

fn apply(wiring: &mut Wiring, x: OutletId, ops: impl IntoIterator<Item = AxisOp>) -> TractResult<TVec<OutletId>> {
    Ok(tvec!(ops.into_iter().try_fold(x, |x, op| wiring.op(op, &[x]))?))
}

fn reshape(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, target, sizes) = (wiring.input(0)?, wiring.input(1)?, wiring.sizes);
    let (from, allow_zero) = (wiring.fact(x).shape.to_tvec(), wiring.node.int("allowzero", 0) != 0);
    let asked = wiring.elements(target)?;
    let open: Vec<usize> = (0..asked.len()).filter(|&at| asked[at] == Some(TDim::Val(-1))).collect();
    ensure!(open.len() <= 1, "its shape has more than one -1");
    // A symbol might turn out to be 0 or -1, which are not lengths here.
    let length = |(at, dim): (usize, &Option<TDim>)| match dim.as_ref()? {
        TDim::Val(0) if !allow_zero => from.get(at).cloned(),
        TDim::Val(-1) => None,
        dim if dim.as_i64().is_some() || from.get(at) == Some(dim) => Some(dim.clone()),
        dim => sizes.assume_at_least(dim, &i64::from(!allow_zero && sizes.is_given(dim)).into()).then(|| dim.clone()),
    };
    let mut to: Vec<Option<TDim>> = asked.iter().enumerate().map(length).collect();
    check_size(to.iter().flatten().filter_map(TDim::as_i64))?;
    if let [open] = open[..]
        && to.iter().flatten().count() + 1 == to.len()
    {
        let (mut whole, mut rest) = (from.to_vec(), vec![]);
        for dim in to.iter().flatten() {
            match whole.iter().position(|other| other == dim && !matches!(dim, TDim::Val(0))) {
                Some(shared) => _ = whole.remove(shared),
                None => rest.push(dim),
            }
        }
        let (whole, rest) = (whole.iter().product::<TDim>(), rest.into_iter().product::<TDim>());
        let exact = whole.maybe_div(&rest).ok().filter(|(part, by)| *by == 1 && part.clone() * &rest == whole);
        to[open] = exact.map(|(part, _)| part).or_else(|| sizes.quotient(&whole, &rest));
    }
    // A length that the run finds may be 0, which here stands for the input's.
    for (at, dim) in to.iter_mut().enumerate().filter(|(at, _)| !allow_zero && !open.contains(at)) {
        dim.take_if(|dim| {
            !sizes.is_given(dim) && from.get(at) != Some(dim) && !sizes.assume_at_least(dim, &TDim::Val(1))
        });
    }
    if let Some(to) = to.iter().cloned().collect::<Option<TVec<TDim>>>() {
        if let Ok(ops) = to_axis_ops_with_onnx_rules(&from, &to, true) {
            return apply(wiring, x, ops);
        }
        let volumes: [TDim; 2] = [from.iter().product(), to.iter().product()];
        let possible = sizes.assume_equal(&volumes[0], &volumes[1]) || !volumes.iter().all(|len| sizes.is_given(len));
        let asked = asked.into_iter().flatten().collect();
        ensure!(possible, "cannot reshape {} to {}", list(&[from]), list(&[asked]));
    }
    Ok(tvec!(wiring.dynamic(Movement::Reshape { allow_zero }, &[x, target], to)?))
}

fn flatten(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, split) = (wiring.input(0)?, wiring.node.int("axis", 1));
    let shape = wiring.fact(x).shape.to_tvec();
    let (outer, inner) =
        shape.split_at(if split == shape.len() as i64 { shape.len() } else { axis(split, shape.len())? });
    let flat = tvec!(outer.iter().product(), inner.iter().product());
    apply(wiring, x, [AxisOp::Reshape(0, shape, flat)])
}

/// The axes of a tensor whose rank is `rank` of their number, in rising order.
fn listed_axes(wiring: &Wiring, rank: impl Fn(usize) -> usize) -> TractResult<Option<Vec<usize>>> {
    rule_if_some!(listed = wiring.known_ints(1)?.or_else(|| wiring.node.ints("axes").map(Vec::from)));
    let mut axes: Vec<usize> = listed.iter().map(|&at| axis(at, rank(listed.len()))).collect::<TractResult<_>>()?;
    axes.sort_unstable();
    Ok(Some(axes))
}

fn squeeze(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, one) = (wiring.input(0)?, TDim::Val(1));
    let mut shape = wiring.fact(x).shape.to_tvec();
    let mut axes = listed_axes(wiring, |_| shape.len())?.unwrap_or_default();
    axes.dedup();
    if axes.is_empty() {
        let lone: Vec<Option<bool>> = shape.iter().map(|dim| wiring.sizes.decide_equal(dim, &one)).collect();
        if lone.contains(&None) {
            // A length that the run finds is taken to stay, and the run checks that it does.
            let kept = shape.into_iter().zip(lone).filter(|(_, lone)| *lone != Some(true)).map(|(dim, _)| Some(dim));
            return Ok(tvec!(wiring.dynamic(Movement::Squeeze, &[x], kept.collect())?));
        }
        axes.extend((0..lone.len()).filter(|&at| lone[at] == Some(true)));
    }
    axes.iter().for_each(|&at| shape[at] = one.clone());
    let x = wiring.fit(x, &shape)?;
    apply(wiring, x, axes.into_iter().rev().map(AxisOp::Rm))
}

fn unsqueeze(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let x = wiring.input(0)?;
    let axes = listed_axes(wiring, |added| wiring.fact(x).rank() + added)?.context("it has no axes")?;
    ensure!(axes.windows(2).all(|pair| pair[0] != pair[1]), "it names an axis twice");
    apply(wiring, x, axes.into_iter().map(AxisOp::Add))
}

fn transpose(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let x = wiring.input(0)?;
    let rank = wiring.fact(x).rank();
    let order = wiring.node.ints("perm").map_or_else(|| (0..rank as i64).rev().collect(), Vec::from);
    ensure!(order.len() == rank && is_permutation(&order), "its perm is not a permutation of {rank} axes");
    apply(wiring, x, perm_to_ops(&order.iter().map(|&at| at as usize).collect::<Vec<_>>()))
}

pub fn expand(wiring: &mut Wiring, x: OutletId, target: OutletId) -> TractResult<OutletId> {
    let (from, asked) = (wiring.fact(x).shape.to_tvec(), wiring.counts(target)?);
    let rank = from.len().max(asked.len());
    let own = std::iter::repeat_n(TDim::Val(1), rank - from.len()).chain(from.iter().cloned());
    let (mut to, mut exact) = (vec![], true);
    for (own, wanted) in own.zip(std::iter::repeat_n(&Some(TDim::Val(1)), rank - asked.len()).chain(&asked)) {
        let shapes = || list(&[from.clone(), asked.iter().flatten().cloned().collect()]);
        let both = wanted.as_ref().map(|wanted| wiring.broadcast_lengths(&own, wanted));
        let both =
            both.map(|both| both.with_context(|| format!("cannot broadcast shapes {}", shapes()))).transpose()?;
        exact &= matches!(both, Some((_, false)));
        to.push(both.map(|both| both.0).or_else(|| matches!(own, TDim::Val(2..)).then_some(own)));
    }
    let Some(shape) = to.iter().cloned().collect::<Option<TVec<TDim>>>().filter(|_| exact) else {
        return wiring.dynamic(Movement::Expand, &[x, target], to);
    };
    let kept = |(own, wanted): (&TDim, &TDim)| match own.is_one() || !wiring.sizes.assume_equal(own, wanted) {
        true => TDim::Val(1),
        false => wanted.clone(),
    };
    let kept: TVec<TDim> = from.iter().zip(&shape[rank - from.len()..]).map(kept).collect();
    let x = wiring.fit_or_repeat(x, &kept, false)?;
    wiring.op(MultiBroadcastTo { shape: shape.into() }, &[x])
}

fn tile(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, repeats) = (wiring.input(0)?, wiring.input(1)?);
    let (shape, times) = (wiring.fact(x).shape.to_tvec(), wiring.counts(repeats)?);
    ensure!(times.len() == shape.len(), "it has {} repeats for {} dimensions", times.len(), shape.len());
    if let Some(multipliers) = times.iter().cloned().collect() {
        return Ok(tvec!(wiring.op(Tile { multipliers }, &[x])?));
    }
    let to = times.into_iter().zip(shape).map(|(times, len)| Some(times? * len)).collect();
    Ok(tvec!(wiring.dynamic(Movement::Tile, &[x, repeats], to)?))
}
