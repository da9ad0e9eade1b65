//! Wiring this crate's ops into a graph whose axes lie elsewhere.

use crate::ops::Linear;
use crate::ops::overlap::{OverlapAdd, Spread};
use crate::weight::Weight;
use tract_core::internal::*;
use tract_core::ops::cnn::{PaddingSpec, PoolSpec};
use tract_core::ops::math;

/// Wires an op with one output, under a name made from `name` that the model does not have yet.
pub fn wire(
    model: &mut TypedModel,
    name: &str,
    op: impl Into<Box<dyn TypedOp>>,
    inputs: &[OutletId],
) -> TractResult<OutletId> {
    let name = model.unique_name(name).into_owned();
    Ok(model.wire_node(name, op, inputs)?[0])
}

/// Output axis `i` is input axis `order[i]`.
pub fn permute(model: &mut TypedModel, name: &str, x: OutletId, order: &[usize]) -> TractResult<OutletId> {
    perm_to_ops(order).into_iter().try_fold(x, |x, op| wire(model, &format!("{name}.move"), op, &[x]))
}

/// Runs `inner` on `x` with its channels moved last, and moves them back.
pub fn channels_last(
    model: &mut TypedModel,
    name: &str,
    spec: &PoolSpec,
    x: OutletId,
    inner: impl FnOnce(&mut TypedModel, OutletId) -> TractResult<OutletId>,
) -> TractResult<OutletId> {
    let (rank, expected) = (model.outlet_fact(x)?.rank(), spec.rank() + 1 + usize::from(spec.data_format.has_n()));
    ensure!(rank == expected, "a window over {} dimensions needs an input of rank {expected}, not {rank}", spec.rank());
    if spec.data_format.c_is_last() {
        return inner(model, x);
    }
    let channels = rank - 1 - spec.rank();
    let x = wire(model, &format!("{name}.channels_last"), AxisOp::Move(channels, rank - 1), &[x])?;
    let y = inner(model, x)?;
    wire(model, &format!("{name}.channels_first"), AxisOp::Move(rank - 1, channels), &[y])
}

/// A float convolution of `x`, in the layout that `spec` gives. `bias` is a vector or a scalar.
pub fn wire_conv(
    model: &mut TypedModel,
    name: &str,
    spec: &PoolSpec,
    weight: &Arc<Weight>,
    x: OutletId,
    bias: Option<OutletId>,
) -> TractResult<OutletId> {
    channels_last(model, name, spec, x, |model, x| {
        let y = wire(model, name, Linear::new(weight.clone(), Some(spec.clone())), &[x])?;
        let Some(bias) = bias else { return Ok(y) };
        Ok(wire_with_rank_broadcast(format!("{name}.bias"), model, math::add(), &[y, bias])?[0])
    })
}

/// A float transposed convolution of `x`, in the layout that `spec` gives, with `extra` pixels at the end of each axis.
/// The weight's rows are the taps times the output channels.
pub fn wire_transposed_conv(
    model: &mut TypedModel,
    name: &str,
    spec: &PoolSpec,
    extra: &[usize],
    weight: &Arc<Weight>,
    x: OutletId,
    bias: Option<OutletId>,
) -> TractResult<OutletId> {
    let axis = |(axis, &taps): (usize, &usize)| {
        let [before, after] = match &spec.padding {
            PaddingSpec::Explicit(before, after) => [before[axis], after[axis]],
            PaddingSpec::Valid => [0, 0],
            other => bail!("a transposed convolution has the padding {other:?}"),
        };
        let crop = [before as i64, after as i64 - extra[axis] as i64];
        Ok(Spread { taps, stride: spec.stride(axis), dilation: spec.dilation(axis), crop })
    };
    let axes = spec.kernel_shape.iter().enumerate().map(axis).collect::<TractResult<_>>()?;
    let op = OverlapAdd { axes, channels: weight.rows() / spec.kernel_shape.iter().product::<usize>().max(1) };
    channels_last(model, name, spec, x, |model, x| {
        let patches = wire(model, name, Linear::new(weight.clone(), None), &[x])?;
        wire(model, &format!("{name}.overlap"), op, &[patches].into_iter().chain(bias).collect::<TVec<_>>())
    })
}
