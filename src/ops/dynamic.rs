//! Ops whose sizes are values that only a run computes. They follow ONNX's rules on plain integers.

use super::op;
use tract_core::broadcast::multi_broadcast;
use tract_core::internal::*;
use tract_core::ops::array::{Gather, Pad, PadMode, Slice, Tile};
use tract_core::ops::change_axes::compute_shape_with_onnx_rules;

/// The most elements that a value may have.
const MAX_ELEMENTS: i64 = 1 << 32;

/// Refuses a shape that is negative or too large, before anything is allocated for it.
pub fn check_size(dims: impl Iterator<Item = i64> + Clone) -> TractResult<()> {
    let len = dims.clone().try_fold(1i64, |len, dim| len.checked_mul(dim.max(1)).filter(|_| dim >= 0));
    ensure!(
        len.is_some_and(|len| len <= MAX_ELEMENTS),
        "it makes a tensor of the impossible shape {:?}",
        dims.collect::<Vec<_>>()
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Padding {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

/// The first input of each is the data.
#[derive(Clone, Debug, PartialEq)]
pub enum Movement {
    /// Then the shape.
    Reshape {
        allow_zero: bool,
    },
    /// Then the shape.
    Expand,
    /// Then the repeats.
    Tile,
    /// Then the starts, the ends and the steps, of which it reads the elements `at`.
    Slice {
        axis: usize,
        at: usize,
    },
    /// Then the amounts before and after these axes, and the value.
    Pad {
        axes: Vec<usize>,
        mode: Padding,
    },
    /// Of every length that is 1.
    Squeeze,
    NonZero,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dynamic {
    pub movement: Movement,
    pub fact: TypedFact,
    /// Whether the fact has symbols that stand for lengths which this op finds.
    pub finds_lengths: bool,
}

fn integers(tensor: &Tensor) -> TractResult<Vec<i64>> {
    Ok(tensor.cast_to::<i64>()?.try_as_plain_ram()?.as_slice()?.to_vec())
}

fn sizes(dims: &[i64]) -> TractResult<TVec<usize>> {
    check_size(dims.iter().copied())?;
    Ok(dims.iter().map(|&dim| dim as usize).collect())
}

fn run(op: impl EvalOp, inputs: TVec<TValue>) -> TractResult<TValue> {
    Ok(op.eval(&EvalContext::out_of_plan(), inputs)?.remove(0))
}

fn gather(x: TValue, axis: usize, indices: impl Iterator<Item = i64>) -> TractResult<TValue> {
    run(Gather::new(axis), tvec!(x, tensor1(&indices.collect::<Vec<_>>()).into()))
}

/// The first index and the number of elements of a slice.
pub fn clamp_slice(len: i64, start: i64, end: i64, step: i64) -> TractResult<(i64, i64)> {
    ensure!(step != 0, "its step is 0");
    let [start, end] = [start, end].map(|bound| if bound < 0 { bound + len } else { bound });
    let (start, span) = match step > 0 {
        true => (start.clamp(0, len), end.clamp(0, len) - start.clamp(0, len)),
        false => (start.max(0).min(len - 1), start.max(0).min(len - 1) - end.clamp(-1, len - 1)),
    };
    Ok((start, (span.max(0) as u64).div_ceil(step.unsigned_abs()) as i64))
}

impl Movement {
    pub fn apply(&self, inputs: &[TValue]) -> TractResult<TValue> {
        let (x, shape) = (inputs[0].clone(), inputs[0].shape());
        match self {
            Movement::Reshape { allow_zero } => {
                let wanted = integers(&inputs[1])?;
                check_size(wanted.iter().map(|&dim| if dim == -1 { 1 } else { dim }))?;
                let from: TVec<TDim> = shape.iter().map(TDim::from).collect();
                let to = wanted.iter().map(TDim::from).collect::<TVec<_>>();
                let to = compute_shape_with_onnx_rules(&from, &to, *allow_zero).ok();
                let to = to.with_context(|| format!("cannot reshape {shape:?} to {wanted:?}"))?;
                Ok(x.into_tensor().into_shape(&to.iter().map(TDim::to_usize).collect::<Result<TVec<_>, _>>()?)?.into())
            }
            Movement::Expand => {
                let wanted = sizes(&integers(&inputs[1])?)?;
                let to = multi_broadcast(&[shape, &wanted]).ok();
                let to = to.with_context(|| format!("cannot broadcast {shape:?} with {wanted:?}"))?;
                check_size(to.iter().map(|&dim| dim as i64))?;
                Ok(if *to == *shape { x } else { x.broadcast_to_shape(&to)?.into() })
            }
            Movement::Tile => {
                let multipliers = sizes(&integers(&inputs[1])?)?;
                check_size(shape.iter().zip(&multipliers).map(|(&len, &times)| len.saturating_mul(times) as i64))?;
                run(Tile { multipliers: multipliers.iter().map(TDim::from).collect() }, tvec!(x))
            }
            &Movement::Slice { axis, at } => {
                let [start, end, step] = [1, 2, 3].map(|input| integers(&inputs[input]).map(|list| list[at]));
                let step = step?;
                match clamp_slice(shape[axis] as i64, start?, end?, step)? {
                    (start, count) if step == 1 => run(Slice::new(axis, start, start + count), tvec!(x)),
                    (start, count) => gather(x, axis, (0..count).map(|index| start + index * step)),
                }
            }
            Movement::Pad { axes, mode } => pad(x, axes, &integers(&inputs[1])?, *mode, &inputs[2]),
            Movement::Squeeze => Ok(x
                .into_tensor()
                .into_shape(&shape.iter().copied().filter(|&len| len != 1).collect::<TVec<_>>())?
                .into()),
            Movement::NonZero => {
                let flags = x.cast_to::<f64>()?;
                let flags = flags.try_as_plain_ram()?.as_slice::<f64>()?;
                let found: Vec<usize> = (0..flags.len()).filter(|&at| flags[at] != 0.0).collect();
                let (shape, strides) = if shape.is_empty() { (&[1][..], &[1][..]) } else { (shape, x.strides()) };
                let along =
                    |(&len, &stride): (&usize, &isize)| found.iter().map(move |at| (at / stride as usize % len) as i64);
                let indices: Vec<i64> = shape.iter().zip(strides).flat_map(along).collect();
                Ok(Tensor::from_shape(&[shape.len(), found.len()], &indices)?.into())
            }
        }
    }
}

/// Negative amounts crop, and do so first.
fn pad(mut x: TValue, axes: &[usize], amounts: &[i64], mode: Padding, value: &TValue) -> TractResult<TValue> {
    let (mut pads, mut shape) = (vec![(0, 0); x.rank()], x.shape().iter().map(|&len| len as i64).collect::<Vec<_>>());
    for ((&axis, &before), &after) in axes.iter().zip(amounts).zip(&amounts[axes.len()..]) {
        let len = shape[axis];
        shape[axis] = len.saturating_add(before).saturating_add(after);
        check_size(shape.iter().copied())?;
        let (start, end) = (before.saturating_neg().clamp(0, len), (len + after.min(0)).max(0));
        if (start, end) != (0, len) {
            x = run(Slice::new(axis, start, end.max(start)), tvec!(x))?;
        }
        let (kept, first) = (x.shape()[axis] as i64, before.clamp(0, shape[axis]));
        let source = |at: i64| match mode {
            Padding::Wrap => at.rem_euclid(kept),
            Padding::Reflect if kept > 1 => kept - 1 - (at.rem_euclid(2 * kept - 2) - (kept - 1)).abs(),
            _ => at.clamp(0, kept - 1),
        };
        if mode == Padding::Constant {
            pads[axis] = (first as usize, (shape[axis] - kept - first) as usize);
        } else if shape[axis] > kept {
            ensure!(kept > 0, "axis {axis} is empty, and has nothing to pad with");
            x = gather(x, axis, (-first..shape[axis] - first).map(source))?;
        }
    }
    if pads.iter().all(|&pad| pad == (0, 0)) {
        return Ok(x);
    }
    run(Pad::new(pads, PadMode::Constant(value.clone().into_tensor().into_shape(&[])?.into())), tvec!(x))
}

op!(
    Dynamic,
    |op| match op.movement {
        Movement::Reshape { .. } => "DynamicReshape",
        Movement::Expand => "DynamicExpand",
        Movement::Tile => "DynamicTile",
        Movement::Slice { .. } => "DynamicSlice",
        Movement::Pad { .. } => "DynamicPad",
        Movement::Squeeze => "DynamicSqueeze",
        Movement::NonZero => "NonZero",
    },
    mints: |op| op.finds_lengths
);

impl EvalOp for Dynamic {
    not_out_of_plan!();

    fn eval(&self, ctx: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let y = self.movement.apply(&inputs)?;
        ensure!(
            y.rank() == self.fact.rank(),
            "shape {:?} loses an axis, and a rank cannot depend on the data",
            inputs[0].shape()
        );
        for (dim, &size) in self.fact.shape.iter().zip(y.shape()) {
            let wanted = dim.maybe_eval_to_i64(ctx.symbols).unwrap_or(size as i64);
            ensure!(wanted == size as i64, "shape {:?} has a length of {size} where {wanted} is needed", y.shape());
        }
        Ok(tvec!(y))
    }
}

impl TypedOp for Dynamic {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(tvec!(self.fact.clone()))
    }
}
