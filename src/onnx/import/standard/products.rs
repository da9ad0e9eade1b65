//! Products and convolutions whose weights are not sites, and the ops that are built on them.

use super::build::*;
use super::window::{spec, transposed, windows};
use crate::onnx::import::broadcasting::list;
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use crate::ops::standard::Function;
use tract_core::internal::*;
use tract_core::ops::cnn::{Conv, Deconv, KernelFormat, PoolSpec};
use tract_core::ops::einsum::EinSum;

/// Holds the operands of a product that tract has wired to ONNX's broadcasting. tract takes two symbolic lengths of
/// one axis to be the same, though either may turn out to be 1.
fn checked(w: &mut Wiring, y: OutletId) -> TractResult<OutletId> {
    let node = w.model.node(y.node);
    let Some(op) = node.op_as::<EinSum>().filter(|_| w.fact(y).konst.is_none()).cloned() else { return Ok(y) };
    let (mut inputs, mut repeats) = (node.inputs.clone(), false);
    let mut shapes: Vec<_> = inputs.iter().map(|&x| shape(w, x)).collect();
    for axis in op.axes.iter_all_axes() {
        let places: Vec<_> =
            (0..).zip(&axis.inputs).flat_map(|(input, all)| all.iter().map(move |&at| (input, at))).collect();
        let (mut common, mut open) = (TDim::Val(1), false);
        for &(input, at) in &places {
            let both = w.broadcast_lengths(&common, &shapes[input][at]);
            let (length, in_run) = both.with_context(|| format!("cannot multiply shapes {}", list(&shapes)))?;
            (common, open) = (length, open || in_run);
        }
        for (input, at) in places {
            let own = &mut shapes[input][at];
            let single = own.is_one() || (!open && !w.sizes.assume_equal(own, &common));
            // tract repeats a single value along an axis of the result, but not along one that it sums.
            if (open && !single) || (single && !common.is_one() && axis.outputs[0].is_empty() && !op.quantized) {
                (*own, repeats) = (common.clone(), true);
            } else if single {
                *own = TDim::Val(1);
            }
        }
    }
    for (x, shape) in inputs.iter_mut().zip(&shapes) {
        *x = w.fit_or_repeat(*x, shape, repeats)?;
    }
    let y = if inputs == w.model.node(y.node).inputs { y } else { w.op(op.clone(), &inputs)? };
    // tract's kernels lack most types of integer, and it loses track of a diagonal that meets another operand.
    let diagonal = inputs.len() > 1 && op.axes.iter_all_axes().flat_map(|axis| &axis.inputs).any(|all| all.len() > 1);
    if op.quantized || (!diagonal && (kind(w, y).is_float() || kind(w, y) == DatumType::I32)) {
        return Ok(y);
    }
    Ok(function_of_shape(w, Function::Einsum(op.axes.to_string()), &inputs, shape(w, y))?[0])
}

fn contract(w: &mut Wiring, axes: &str) -> TractResult<OutletId> {
    let inputs = [numbers(w, 0)?, numbers(w, 1)?];
    let y = w.op(EinSum::with_default_compute(axes.parse()?, kind(w, inputs[0])), &inputs)?;
    checked(w, y)
}

/// The axes that a matrix product sums do not broadcast.
fn check_depths(w: &Wiring, left: usize, right: usize) -> TractResult<()> {
    let shapes = [shape(w, w.input(0)?), shape(w, w.input(1)?)];
    let depths = shapes[0].get(left).zip(shapes[1].get(right));
    let possible = depths.is_some_and(|(left, right)| w.sizes.proves_equal(left, right) != Some(false));
    ensure!(possible, "cannot multiply shapes {}", list(&shapes));
    Ok(())
}

pub fn matmul(w: &mut Wiring) -> Outputs {
    let ranks = [w.input(0)?, w.input(1)?].map(|x| w.fact(x).rank());
    check_depths(w, ranks[0].saturating_sub(1), ranks[1].saturating_sub(2))?;
    if ranks == [1, 1] { Ok(tvec!(contract(w, "k,k->")?)) } else { einsum(w) }
}

/// The left side may have any rank.
pub fn gemm(w: &mut Wiring) -> Outputs {
    let (node, rank) = (w.node, w.fact(w.input(0)?).rank());
    let rows: String = ('A'..='Z').take(rank.saturating_sub(1)).collect();
    let (left, right) = (rank.saturating_sub(1 + usize::from(flag(node, "transA"))), usize::from(flag(node, "transB")));
    check_depths(w, left, right)?;
    let mut left = rows.clone();
    left.insert(rows.len().saturating_sub(usize::from(flag(node, "transA"))), 'k');
    let y = contract(w, &format!("{left},{}->{rows}n", if flag(node, "transB") { "nk" } else { "kn" }))?;
    let scaled = |w: &mut Wiring, x: OutletId, name: &str| match node.float(name, 1.0) {
        1.0 => Ok(x),
        factor => with(w, "Mul", x, factor),
    };
    let y = scaled(w, y, "alpha")?;
    let Some(bias) = w.optional(2).filter(|_| node.float("beta", 1.0) != 0.0) else { return Ok(tvec!(y)) };
    let bias = scaled(w, bias, "beta")?;
    Ok(tvec!(apply(w, "Add", &[y, bias])?))
}

pub fn einsum(w: &mut Wiring) -> Outputs {
    let y = by_tract(w)?[0];
    Ok(tvec!(checked(w, y)?))
}

/// The shape of a convolution's weights, which are the input at this position.
pub fn weight_sizes(w: &Wiring, index: usize) -> TractResult<Vec<usize>> {
    let (image, groups) = (&w.fact(w.input(0)?).shape, count(w.node, "group", 1, 1)?);
    let sizes = w.fact(w.input(index)?).shape.as_concrete().context("its weights have no fixed shape")?;
    let fits = sizes.len() > 2 && sizes.len() == image.rank() && sizes[0].is_multiple_of(groups);
    ensure!(fits, "weights of shape {sizes:?} in {groups} groups do not fit an input of [{image:?}]");
    Ok(sizes.into())
}

/// The input, the weights and the bias of a convolution, with the weights' shape and the number of groups.
fn conv_operands(w: &mut Wiring) -> TractResult<([OutletId; 3], Vec<usize>, usize)> {
    let x = w.input(0)?;
    let bias = w.optional(2).map_or_else(|| scalar(w, kind(w, x), 0.0), Ok)?;
    Ok(([x, w.input(1)?, bias], weight_sizes(w, 1)?, count(w.node, "group", 1, 1)?))
}

/// Exports may leave a number of channels free that the weights fix.
pub fn with_channels(w: &mut Wiring, x: OutletId, channels: impl Into<TDim>) -> TractResult<OutletId> {
    let mut wanted = shape(w, x);
    *wanted.get_mut(1).context("its input has no channels")? = channels.into();
    w.fit(x, &wanted)
}

pub fn conv(w: &mut Wiring) -> Outputs {
    let (mut inputs, sizes, group) = conv_operands(w)?;
    inputs[0] = with_channels(w, inputs[0], sizes[1] * group)?;
    let spec = spec(&windows(w.node, &sizes[2..])?);
    let spec = PoolSpec { input_channels: sizes[1] * group, output_channels: sizes[0], ..spec };
    Ok(tvec!(w.op(Conv::with_default_compute(spec, KernelFormat::OIHW, group, kind(w, inputs[0])), &inputs)?))
}

pub fn conv_transpose(w: &mut Wiring) -> Outputs {
    let ([x, weights, bias], sizes, groups) = conv_operands(w)?;
    let x = with_channels(w, x, sizes[0])?;
    let (spec, extra) = transposed(w.node, &sizes[2..], &shape(w, x)[2..])?;
    let spec = PoolSpec { input_channels: sizes[0], output_channels: sizes[1] * groups, ..spec };
    let with_taps = |front: &[usize]| front.iter().chain(&sizes[2..]).map(TDim::from).collect::<Vec<_>>();
    let weights = reshape(w, weights, &with_taps(&[groups, sizes[0] / groups, sizes[1]]))?;
    let weights = w.op(AxisOp::Move(1, 2), &[weights])?;
    let weights = reshape(w, weights, &with_taps(&[groups * sizes[1], sizes[0] / groups]))?;
    let op = Deconv::with_default_compute(spec, KernelFormat::OIHW, extra, groups, kind(w, x));
    Ok(tvec!(w.op(op, &[x, weights, bias])?))
}

/// A depthwise convolution over the state and the input, joined. The end of that is the next state.
pub fn causal_conv(w: &mut Wiring) -> Outputs {
    let (x, weights, dilation) = (w.input(0)?, w.input(1)?, count(w.node, "dilation", 1, 1)?);
    let ([batch, _, len], [channels, _, taps]) = (fixed_rank(w, x)?, fixed_rank(w, weights)?);
    let (taps, mut terms) = (taps.to_usize()?, w.optional(2).map(|bias| along(w, bias, 1, 3)).transpose()?);
    ensure!((1..=1 << 10).contains(&taps), "its kernel has {taps} taps");
    let history = (taps - 1) * dilation;
    let past = w.optional(3).map_or_else(|| filled(w, kind(w, x), 0.0, &[batch, channels, history.into()]), Ok)?;
    let joined = w.onnx("Concat", &[past, x], vec![Attribute::int("axis", 2)])?;
    let y = in_f32(w, joined, |w, joined| {
        terms = terms.map(|bias| w.cast(bias, kind(w, joined))).transpose()?;
        for tap in 0..taps {
            let weights = slice(w, weights, 2, tap.into(), (tap + 1).into())?;
            let (weights, start) = (w.cast(weights, kind(w, joined))?, tap * dilation);
            let inputs = [slice(w, joined, 2, start.into(), len.clone() + start)?, along(w, weights, 1, 3)?];
            let term = apply(w, "Mul", &inputs)?;
            terms = Some(terms.map_or(Ok(term), |sum| apply(w, "Add", &[sum, term]))?);
        }
        let y = terms.context("it has a tap")?;
        if w.node.text("activation", "none") == "none" { Ok(y) } else { apply(w, "Swish", &[y]) }
    })?;
    let present = slice(w, joined, 2, len.clone(), len + history)?;
    wanted(w, [y, present])
}

pub fn linear_attention(w: &mut Wiring) -> Outputs {
    let (node, rule) = (w.node, w.node.text("update_rule", "gated_delta"));
    let (gated, delta) = (rule.starts_with("gated"), rule.ends_with("delta"));
    let given = [4, 5].map(|index| w.optional(index).is_some());
    ensure!(given == [gated, delta], "its decay and beta inputs do not fit the rule {rule}");
    let (readers, heads) = (count(node, "q_num_heads", 0, 1)?, count(node, "kv_num_heads", 0, 1)?);
    let mut inputs = vec![];
    for (index, heads) in [readers, heads, heads].into_iter().enumerate() {
        let [batch, tokens, width] = fixed_rank(w, w.input(index)?)?;
        inputs.push(reshape(w, w.input(index)?, &[batch, tokens, heads.into(), width / heads])?);
    }
    let ([batch, tokens, _, depth], [.., width]) = (fixed_rank(w, inputs[0])?, fixed_rank::<4>(w, inputs[2])?);
    let scale = match node.float("scale", 0.0) {
        0.0 => (depth.to_i64()? as f32).sqrt().recip(),
        scale => scale,
    };
    let (own, state) = (kind(w, inputs[0]), tvec!(batch.clone(), heads.into(), depth, width.clone()));
    inputs.push(w.optional(3).map_or_else(|| filled(w, own, 0.0, &state), Ok)?);
    inputs.extend([4, 5].into_iter().filter_map(|index| w.optional(index)));
    let apart = tvec!(batch.clone(), tokens.clone(), readers.into(), width.clone());
    let facts = vec![(own, apart), (kind(w, inputs[3]), state)];
    let outputs = function(w, Function::LinearAttention { scale, gated, delta }, &inputs, facts)?;
    let y = reshape(w, outputs[0], &[batch, tokens, width * readers])?;
    wanted(w, [y, outputs[1]])
}

pub fn det(w: &mut Wiring) -> Outputs {
    let (x, shape) = (w.input(0)?, shape(w, w.input(0)?));
    let [batch @ .., _, _] = &*shape else { bail!("its input holds no matrix") };
    function_of_shape(w, Function::Det, &[x], batch.into())
}
