//! Ops that take pieces of a tensor, join them, or pad them.

use super::arithmetic::is_large;
use super::broadcasting::list;
use super::entry::{Entry, MANY, op};
use super::sizes::Sizes;
use super::wiring::{Wiring, axis};
use crate::ops::dynamic::{Movement, Padding, clamp_slice};
use tract_core::internal::*;
use tract_core::ops::Downsample;
use tract_core::ops::array::{Gather, Pad, PadMode, Slice, TypedConcat};

/// Exporters write the open end of a slice as some number of at least this size.
const OPEN_END: u64 = 999_999;

const MODES: &str = "mode=constant|reflect|edge|wrap";

pub const OPS: &[Entry] = &[
    op("Slice", slice).until(9).attributes(&["starts", "ends", "axes"]),
    op("Slice", slice).since(10).inputs(3, 5),
    op("Split", split).since(2).inputs(1, 2).outputs(MANY).attributes(&["axis", "split", "num_outputs"]),
    op("Concat", concat).inputs(1, MANY).attributes(&["axis"]),
    op("Gather", gather).inputs(2, 2).attributes(&["axis"]),
    op("Pad", pad).since(2).until(10).attributes(&[MODES, "pads", "value"]),
    op("Pad", pad).since(11).inputs(2, 4).attributes(&[MODES]),
];

/// A list that older opsets have as an attribute, and newer ones as an input.
fn list_input(wiring: &mut Wiring, index: usize, name: &str) -> TractResult<Option<OutletId>> {
    match wiring.node.ints(name) {
        Some(values) => wiring.constant(tensor1(values)).map(Some),
        None => Ok(wiring.optional(index)),
    }
}

/// The axes in `listed`, or else the first `count`.
fn distinct_axes(listed: Option<Vec<i64>>, count: usize, rank: usize) -> TractResult<Vec<usize>> {
    let listed = listed.unwrap_or_else(|| (0..count as i64).collect());
    let axes: Vec<usize> = listed.into_iter().map(|at| axis(at, rank)).collect::<TractResult<_>>()?;
    ensure!((0..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "it names an axis twice");
    Ok(axes)
}

fn slice(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (starts, ends) =
        list_input(wiring, 1, "starts")?.zip(list_input(wiring, 2, "ends")?).context("it has no bounds")?;
    let (mut x, count) = (wiring.input(0)?, wiring.elements(starts)?.len());
    let listed = wiring.known_ints(3)?.or_else(|| wiring.node.ints("axes").map(Vec::from));
    let axes = distinct_axes(listed, count, wiring.fact(x).rank())?;
    let steps = wiring.optional(4).map_or_else(|| wiring.constant(tensor1(&vec![1i64; count])), Ok)?;
    ensure!(axes.len() == count, "it has {count} starts for {} axes", axes.len());
    for (at, axis) in axes.into_iter().enumerate() {
        x = slice_axis(wiring, x, axis, [starts, ends, steps], at)?;
    }
    Ok(tvec!(x))
}

/// Slices by the elements `at` of the starts, the ends and the steps.
fn slice_axis(wiring: &mut Wiring, x: OutletId, axis: usize, lists: [OutletId; 3], at: usize) -> TractResult<OutletId> {
    let element = |list| wiring.elements(list)?.get(at).cloned().context("its lists differ in length");
    let (start, end, step) =
        (element(lists[0])?, element(lists[1])?, element(lists[2])?.and_then(|step| step.as_i64()));
    let mut shape: Vec<Option<TDim>> = wiring.fact(x).shape.iter().cloned().map(Some).collect();
    ensure!(step != Some(0), "its step is 0");
    if let (Some(len), Some(start), Some(end), Some(step)) = (shape[axis].take(), start, end, step)
        && let Some([start, end]) = span(wiring.sizes, &len, [&start, &end], step)
    {
        let y = wiring.op(Slice { axis, start, end }, &[x])?;
        let stride = step.clamp(-i64::from(i32::MAX), i32::MAX.into()) as isize;
        return if step == 1 { Ok(y) } else { wiring.op(Downsample::new(axis, stride, 0), &[y]) };
    }
    wiring.dynamic(Movement::Slice { axis, at }, &[x, lists[0], lists[1], lists[2]], shape)
}

/// The range of an axis that a slice steps through, if that can be told before the run.
fn span(sizes: &Sizes, len: &TDim, [start, end]: [&TDim; 2], step: i64) -> Option<[TDim; 2]> {
    let (zero, one) = (TDim::Val(0), TDim::Val(1));
    if let [Some(len), Some(start), Some(end)] = [len, start, end].map(TDim::as_i64) {
        let (first, count) = clamp_slice(len, start, end, step).ok()?;
        let last = first + (count - 1).max(0) * step;
        return Some(if count == 0 {
            [zero.clone(), zero]
        } else {
            [first.min(last).into(), (first.max(last) + 1).into()]
        });
    }
    sizes.note_lengths(std::slice::from_ref(len));
    // Going backwards, the range ends after `start` and begins after `end`.
    let shift = TDim::Val((step < 0).into());
    let clamped = |bound: &TDim| {
        if let Some(number) = bound.as_i64().filter(|number| number.unsigned_abs() >= OPEN_END)
            && (is_large(bound) || sizes.assume_at_least(&(number.abs() - 1).into(), len))
        {
            return Some(if number < 0 { zero.clone() } else { len.clone() });
        }
        (!is_large(bound)).then_some(())?;
        let from_start = sizes.decide_at_least(bound, &zero)?;
        let place = sizes.sum(&if from_start { bound.clone() } else { sizes.sum(bound, len)? }, &shift)?;
        let (limit, [small, large]) = if from_start { (len, [&place, len]) } else { (&zero, [&zero, &place]) };
        match sizes.assume_at_least(large, small) {
            true => Some(place.clone()),
            false => sizes.assume_at_least(small, large).then(|| limit.clone()),
        }
    };
    let [low, high] = if step > 0 { [clamped(start)?, clamped(end)?] } else { [clamped(end)?, clamped(start)?] };
    // A start before the beginning still takes the first element when it goes backwards.
    (step > 0 || high == *len || sizes.assume_at_least(&high, &one)).then_some(())?;
    if !sizes.assume_at_least(&high, &low) {
        return sizes.assume_at_least(&low, &high).then(|| [zero.clone(), zero]);
    }
    // tract works the length out for itself, and this makes sure that it gets it right.
    let (width, stride) = (sizes.difference(&high, &low)?, step.unsigned_abs().min(i32::MAX as u64));
    if stride > 1 {
        sizes.simplified(TDim::Div(TDim::Add(vec![width, (stride - 1).into()]).into(), stride))?;
    }
    Some([low, high])
}

fn split(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (node, x) = (wiring.node, wiring.input(0)?);
    let (axis, parts) = (axis(node.int("axis", 0), wiring.fact(x).rank())?, node.output.len());
    let (len, listed) = (wiring.fact(x).shape[axis].clone(), list_input(wiring, 1, "split")?);
    let listed = listed.filter(|&list| wiring.fact(list).shape.volume() != TDim::Val(0));
    let whole = wiring.constant(tensor1(std::slice::from_ref(&len)))?;
    let (one, mut start) = (wiring.constant(tensor1(&[1i64]))?, wiring.constant(tensor1(&[0i64]))?);
    let widths: Vec<OutletId> = if let Some(listed) = listed {
        let widths = wiring.elements(listed)?;
        ensure!(widths.len() == parts, "it has {} sizes for {parts} outputs", widths.len());
        ensure!(!widths.iter().any(|width| matches!(width, Some(TDim::Val(..0)))), "one of its sizes is negative");
        if let Some(total) = widths.into_iter().sum::<Option<TDim>>().filter(|total| wiring.sizes.is_given(total)) {
            let adds_up = wiring.sizes.assume_equal(&total, &len) || !wiring.sizes.is_given(&len);
            ensure!(adds_up, "its sizes add up to {total}, and the axis has a length of {len}");
        }
        (0..parts).map(|at| wiring.op(Slice::new(0, at, at + 1), &[listed])).collect::<TractResult<_>>()?
    } else {
        ensure!(parts > 0 && node.int("num_outputs", parts as i64) == parts as i64, "it has {parts} outputs");
        let (count, extra) =
            (wiring.constant(tensor1(&[parts as i64]))?, wiring.constant(tensor1(&[parts as i64 - 1]))?);
        let padded = wiring.onnx("Add", &[whole, extra], vec![])?;
        vec![wiring.onnx("Div", &[padded, count], vec![])?; parts]
    };
    let mut outputs = tvec!();
    for (at, width) in widths.into_iter().enumerate() {
        let end =
            if at + 1 == parts && listed.is_none() { whole } else { wiring.onnx("Add", &[start, width], vec![])? };
        if wiring.wants(at) {
            outputs.push(slice_axis(wiring, x, axis, [start, end, one], 0)?);
        }
        start = end;
    }
    Ok(outputs)
}

fn concat(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let mut parts: TVec<OutletId> = wiring.inputs.iter().flatten().copied().collect();
    let integers = |&x: &OutletId| wiring.fact(x).konst.is_some() && !wiring.fact(x).datum_type.is_float();
    parts = match parts.iter().any(|&x| wiring.is_symbolic(x)) && parts.iter().all(integers) {
        true => parts.iter().map(|&x| wiring.cast(x, DatumType::TDim)).collect::<TractResult<_>>()?,
        false => wiring.operands(0)?,
    };
    let rank = parts.iter().map(|&x| wiring.fact(x).rank()).max().unwrap_or(0);
    let axis = axis(wiring.node.int("axis", 1), rank)?;
    // A part that adds nothing may have any other lengths, or be an empty vector, as PyTorch and ONNX Runtime allow.
    let adds = |&x: &OutletId| match &*wiring.fact(x).shape {
        [len] => *len != TDim::Val(0),
        shape => shape.get(axis) != Some(&TDim::Val(0)),
    };
    let Some(first) = parts.iter().position(adds) else {
        return Ok(parts.into_iter().filter(|&x| wiring.fact(x).rank() == rank).take(1).collect());
    };
    parts = parts[first..].iter().copied().filter(adds).collect();
    let shapes: Vec<_> = parts.iter().map(|&x| wiring.fact(x).shape.to_tvec()).collect();
    let mismatch = || format!("cannot join shapes {} along axis {axis}", list(&shapes));
    ensure!(shapes.iter().all(|shape| shape.len() == rank), mismatch());
    let fixed = |at: usize| shapes.iter().map(|shape| &shape[at]).find(|dim| dim.as_i64().is_some());
    let mut common: TVec<TDim> = (0..rank).map(|at| fixed(at).unwrap_or(&shapes[0][at]).clone()).collect();
    for (part, shape) in parts.iter_mut().zip(&shapes) {
        common[axis] = shape[axis].clone();
        *part = wiring.fit_or_repeat(*part, &common, false).ok().with_context(mismatch)?;
    }
    Ok(tvec!(if let [only] = parts[..] { only } else { wiring.op(TypedConcat { axis }, &parts)? }))
}

fn gather(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, indices) = (wiring.input(0)?, wiring.input(1)?);
    let axis = axis(wiring.node.int("axis", 0), wiring.fact(x).rank())?;
    if let Ok(Some(known)) = wiring.known_ints(1)
        && let Some(farthest) = known.into_iter().max_by_key(|&index| index.max(!index))
    {
        let len = &wiring.fact(x).shape[axis];
        let needed = farthest.max(!farthest).saturating_add(1).into();
        let within = wiring.sizes.assume_at_least(len, &needed) || !wiring.sizes.is_given(len);
        ensure!(within, "index {farthest} is out of range for a length of {len}");
    }
    let indices = wiring.cast(indices, DatumType::I64)?;
    Ok(tvec!(wiring.op(Gather::new(axis), &[x, indices])?))
}

fn pad(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (x, amounts) = (wiring.runtime(wiring.input(0)?)?, list_input(wiring, 1, "pads")?.context("it has no pads")?);
    let (kind, shape, sizes) = (wiring.fact(x).datum_type, wiring.fact(x).shape.to_tvec(), wiring.sizes);
    let (axes, each) = (distinct_axes(wiring.known_ints(3)?, shape.len(), shape.len())?, wiring.elements(amounts)?);
    ensure!(each.len() == 2 * axes.len(), "it has {} amounts for {} axes", each.len(), axes.len());
    let value = match wiring.optional(2).filter(|&value| wiring.fact(value).shape.volume() != TDim::Val(0)) {
        Some(value) => wiring.cast(value, kind)?,
        None => wiring.constant(tensor0(wiring.node.float("value", 0.0)).cast_to_dt(kind)?.into_owned())?,
    };
    let known = wiring.fact(value).konst.as_deref().map(|value| value.clone().into_shape(&[])).transpose()?;
    let (mode, fixed_mode) = match wiring.node.text("mode", "constant") {
        "edge" => (Padding::Edge, Some(PadMode::Edge)),
        "reflect" => (Padding::Reflect, Some(PadMode::Reflect)),
        "wrap" => (Padding::Wrap, None),
        _ => (Padding::Constant, known.map(|value| PadMode::Constant(value.into()))),
    };
    let (mut to, mut fixed): (Vec<_>, _) = (shape.iter().cloned().map(Some).collect(), Some(vec![(0, 0); shape.len()]));
    for ((&axis, before), after) in axes.iter().zip(&each).zip(&each[axes.len()..]) {
        let both = before.as_ref().zip(after.as_ref()).filter(|(before, after)| !is_large(before) && !is_large(after));
        to[axis] = both.and_then(|(before, after)| match (before.as_i64(), after.as_i64()) {
            (Some(0..), Some(0..)) => Some(shape[axis].clone() + before + after),
            _ => sizes.sum(&sizes.sum(&shape[axis], before)?, after),
        });
        // tract's own op neither crops nor reflects more than once.
        fixed = fixed.zip(both).and_then(|(mut pads, (before, after))| {
            let [before, after] = [before, after].map(|amount| usize::try_from(amount.as_i64()?).ok());
            pads[axis] = before.zip(after)?;
            let widest = before.max(after)?;
            let needed = if mode == Padding::Reflect { widest + 1 } else { 1 };
            (widest == 0 || mode == Padding::Constant || sizes.assume_at_least(&shape[axis], &needed.into()))
                .then_some(pads)
        });
    }
    Ok(tvec!(match fixed.zip(fixed_mode) {
        Some((pads, mode)) => wiring.op(Pad::new(pads, mode), &[x])?,
        None => wiring.dynamic(Movement::Pad { axes, mode }, &[x, amounts, value], to)?,
    }))
}
