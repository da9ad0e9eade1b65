//! The pools, and the ops that undo a window.

use super::build::*;
use super::reductions::reduce;
use super::window::{list, spec, windows};
use crate::onnx::import::wiring::Wiring;
use crate::ops::standard::{Divisor, Function, Padding, Window};
use tract_core::internal::*;
use tract_core::ops::cnn::{MaxPool, PoolSpec};
use tract_core::ops::nn::Reducer;

fn pool_windows(w: &Wiring) -> TractResult<Vec<Window>> {
    let rank = w.fact(w.input(0)?).rank().saturating_sub(2);
    windows(w.node, &list(w.node, "kernel_shape", rank, 1)?.context("it has no kernel_shape")?)
}

/// The same, once each window is seen to fit its axis, where that has a fixed length.
fn sliding(w: &Wiring) -> TractResult<Vec<Window>> {
    let (windows, shape) = (pool_windows(w)?, shape(w, w.input(0)?));
    for window in &windows {
        shape[window.axis].to_usize().ok().map(|len| window.over(len)).transpose()?;
    }
    Ok(windows)
}

fn pooled_shape(w: &Wiring, x: OutletId, windows: &[Window]) -> TVec<TDim> {
    let mut shape = shape(w, x);
    windows.iter().for_each(|window| shape[window.axis] = window.outputs(&shape[window.axis]));
    shape
}

fn sums(w: &mut Wiring, x: OutletId, windows: Vec<Window>, divisor: Divisor) -> TractResult<OutletId> {
    let shape = pooled_shape(w, x, &windows);
    Ok(function_of_shape(w, Function::AveragePool { windows, divisor }, &[x], shape)?[0])
}

pub fn average(w: &mut Wiring) -> Outputs {
    let (x, windows) = (w.input(0)?, sliding(w)?);
    if kind(w, x) == DatumType::F64 {
        return by_tract(w);
    }
    let divisor = if flag(w.node, "count_include_pad") { Divisor::ValuesAndPadding } else { Divisor::Values };
    Ok(tvec!(sums(w, x, windows, divisor)?))
}

pub fn max(w: &mut Wiring) -> Outputs {
    let (x, windows) = (w.input(0)?, sliding(w)?);
    if let Some(channels) = w.fact(x).shape[1].as_i64().filter(|_| !w.wants(1)) {
        let pool_spec =
            PoolSpec { input_channels: channels as usize, output_channels: channels as usize, ..spec(&windows) };
        return Ok(tvec!(w.op(MaxPool { pool_spec, with_index_outputs: None }, &[x])?));
    }
    let (shape, column_major) = (pooled_shape(w, x, &windows), flag(w.node, "storage_order"));
    let facts = vec![(kind(w, x), shape.clone()), (DatumType::I64, shape)];
    let outputs = function(w, Function::MaxPool { windows, column_major }, &[x], facts)?;
    wanted(w, outputs)
}

/// The p-th root of what `sum` makes of the p-th powers.
fn norm(w: &mut Wiring, sum: impl FnOnce(&mut Wiring, OutletId) -> TractResult<OutletId>) -> Outputs {
    let p = if w.opset < 2 { w.node.float("p", 2.0).into() } else { count(w.node, "p", 2, 1)? as f64 };
    let y = in_f32(w, w.input(0)?, |w, x| {
        let x = apply(w, "Abs", &[x])?;
        let powers = with(w, "Pow", x, p)?;
        let sums = sum(w, powers)?;
        with(w, "Pow", sums, p.recip())
    })?;
    Ok(tvec!(y))
}

pub fn lp(w: &mut Wiring) -> Outputs {
    let windows = sliding(w)?;
    norm(w, |w, x| sums(w, x, windows, Divisor::One))
}

fn over_image(w: &mut Wiring, x: OutletId, reducer: Reducer) -> TractResult<OutletId> {
    let axes: Vec<usize> = (2..w.fact(x).rank()).collect();
    reduce(w, x, &axes, reducer)
}

pub fn global_average(w: &mut Wiring) -> Outputs {
    Ok(tvec!(over_image(w, w.input(0)?, Reducer::Mean)?))
}

pub fn global_max(w: &mut Wiring) -> Outputs {
    Ok(tvec!(over_image(w, w.input(0)?, Reducer::Max)?))
}

pub fn global_lp(w: &mut Wiring) -> Outputs {
    norm(w, |w, x| over_image(w, x, Reducer::Sum))
}

/// `LRN`, whose window slides along the channels.
pub fn local_response(w: &mut Wiring) -> Outputs {
    let (node, x, size) = (w.node, w.input(0)?, count(w.node, "size", 0, 1)?);
    ensure!(w.fact(x).rank() > 1, "its input has no channels");
    if kind(w, x) == DatumType::F64 {
        return by_tract(w);
    }
    let padding = Padding::Explicit((size - 1) / 2, size / 2);
    let y = in_f32(w, x, |w, x| {
        let squares = apply(w, "Mul", &[x, x])?;
        let window = Window { axis: 1, size, stride: 1, dilation: 1, padding, ceil: false };
        let means = sums(w, squares, vec![window], Divisor::ValuesAndPadding)?;
        let scaled = with(w, "Mul", means, node.float("alpha", 1e-4))?;
        let base = with(w, "Add", scaled, node.float("bias", 1.0))?;
        let factors = with(w, "Pow", base, -node.float("beta", 0.75))?;
        apply(w, "Mul", &[x, factors])
    })?;
    Ok(tvec!(y))
}

pub fn max_unpool(w: &mut Wiring) -> Outputs {
    let (x, indices, windows) = (w.input(0)?, numbers(w, 1)?, pool_windows(w)?);
    let mut unpooled = shape(w, x);
    for window in windows {
        let Padding::Explicit(before, after) = window.padding else { bail!("it has no automatic padding") };
        unpooled[window.axis] = (unpooled[window.axis].clone() - 1) * window.stride + window.size - before - after;
    }
    let inputs = [scalar(w, kind(w, x), 0.0)?, w.optional(2).map_or_else(|| dims(w, &unpooled), Ok)?];
    let zeros = apply(w, "Expand", &inputs)?;
    let inputs = [flatten(w, zeros)?, flatten(w, indices)?, flatten(w, x)?];
    let y = apply(w, "ScatterElements", &inputs)?;
    Ok(tvec!(reshape(w, y, &shape(w, zeros))?))
}

pub fn col2im(w: &mut Wiring) -> Outputs {
    let sizes = w.known_ints(2)?.unwrap_or_default().into_iter().map(usize::try_from).collect::<Result<Vec<_>, _>>()?;
    let (windows, inputs) = (windows(w.node, &sizes)?, [w.input(0)?, numbers(w, 1)?]);
    let [batch, rows, _] = fixed_rank(w, inputs[0])?;
    let taps =
        sizes.iter().try_fold(1u32, |taps, &size| taps.checked_mul(size as u32)).context("its block is too large")?;
    let shape = [batch, rows / taps].into_iter().chain(lengths(w, 1, sizes.len())?).collect();
    function_of_shape(w, Function::Col2Im { windows }, &inputs, shape)
}
