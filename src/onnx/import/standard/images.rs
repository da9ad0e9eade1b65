//! Ops that resize, sample and rearrange images, and that pick boxes.

use super::build::*;
use super::products::weight_sizes;
use super::window::{list, windows};
use crate::onnx::import::wiring::{Wiring, axis};
use crate::onnx::proto::Attribute;
use crate::ops::standard::*;
use tract_core::internal::*;
use tract_core::ops::nn::resize::NearestUpsample;

/// The attributes of `Resize`, or of `Upsample` and the first `Resize`, which have fixed ways to place pixels.
fn resize_op(w: &Wiring, target: Target, rank: usize) -> TractResult<Resize> {
    let (node, old) = (w.node, w.opset < 11 || w.node.op_type == "Upsample");
    let rounding = match node.text("nearest_mode", "") {
        _ if old => Rounding::ByDirection,
        "floor" => Rounding::Floor,
        "ceil" => Rounding::Ceil,
        "round_prefer_ceil" => Rounding::PreferCeil,
        _ => Rounding::PreferFloor,
    };
    let interpolation = match node.text("mode", "nearest") {
        "nearest" => Interpolation::Nearest(rounding),
        "cubic" => Interpolation::Cubic(node.float("cubic_coeff_a", -0.75)),
        _ => Interpolation::Linear,
    };
    let coordinates = match node.text("coordinate_transformation_mode", if old { "asymmetric" } else { "" }) {
        "half_pixel_symmetric" => Coordinates::HalfPixelSymmetric,
        "pytorch_half_pixel" => Coordinates::PytorchHalfPixel,
        "tf_half_pixel_for_nn" => Coordinates::TfHalfPixel,
        "align_corners" => Coordinates::AlignCorners,
        "asymmetric" => Coordinates::Asymmetric,
        "tf_crop_and_resize" => Coordinates::Crop,
        _ => Coordinates::HalfPixel,
    };
    let (axes, antialias, exclude_outside) =
        (listed_axes(w, rank)?, flag(node, "antialias"), flag(node, "exclude_outside"));
    Ok(Resize { axes, target, interpolation, coordinates, antialias, exclude_outside })
}

/// Those of the attribute `axes`, in its order, or else all.
fn listed_axes(w: &Wiring, rank: usize) -> TractResult<Vec<usize>> {
    let Some(list) = w.node.ints("axes") else { return Ok((0..rank).collect()) };
    let axes = list.iter().map(|&one| axis(one, rank)).collect::<TractResult<Vec<_>>>()?;
    ensure!((0..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "its axes {list:?} name one twice");
    Ok(axes)
}

/// Which input says how large the result is, and how.
fn resize_target(w: &mut Wiring) -> TractResult<(Target, OutletId)> {
    let given = |index| w.optional(index).filter(|&x| w.fact(x).shape.volume().as_i64() != Some(0));
    if let Some(scales) = w.node.floats("scales") {
        return Ok((Target::Scales, w.constant(tensor1(scales))?));
    }
    let scales = given(if w.opset < 11 || w.node.op_type == "Upsample" { 1 } else { 2 });
    Ok(match (scales, given(3), w.node.text("keep_aspect_ratio_policy", "stretch")) {
        (Some(scales), None, _) => (Target::Scales, scales),
        (None, Some(sizes), "not_larger") => (Target::NotLarger, sizes),
        (None, Some(sizes), "not_smaller") => (Target::NotSmaller, sizes),
        (None, Some(sizes), _) => (Target::Sizes, sizes),
        _ => bail!("it needs either scales or sizes"),
    })
}

/// `floor(len * scale)`. A symbolic length stays exact where the scale is a small integer over a power of two.
fn scaled(len: &TDim, scale: f32) -> Option<TDim> {
    let mut fractions = (0..=10).map(|power| (scale * (1 << power) as f32, 1u64 << power));
    let (numerator, denominator) = fractions.find(|(numerator, _)| numerator.fract() == 0.0 && *numerator <= 1024.0)?;
    Some(len.clone() * numerator as i64 / denominator)
}

/// The new length of each of the op's axes. Often the batch's and the channels' are known, where the run computes the rest.
fn resized_lengths(w: &Wiring, op: &Resize, lens: &[TDim], target: OutletId) -> TractResult<Vec<TDim>> {
    let known = w.counts(target)?;
    ensure!(known.len() == lens.len(), "it has {} scales or sizes for {} axes", known.len(), lens.len());
    let fixed: Vec<usize> = lens.iter().map(|len| len.to_usize().unwrap_or(0)).collect();
    let lengths: Vec<Option<TDim>> = match (op.target, &w.fact(target).konst) {
        (Target::Sizes, _) => known,
        (Target::Scales, Some(scales)) => {
            let length = |(len, (outputs, scale)): (&TDim, (usize, f32))| {
                len.as_i64().map(|_| outputs.into()).or_else(|| scaled(len, scale))
            };
            lens.iter().zip(op.lengths(&fixed, scales)?).map(length).collect()
        }
        (Target::Scales, None) => {
            lens.iter().zip(known).map(|(len, scale)| scaled(len, scale?.as_i64()? as f32)).collect()
        }
        (_, Some(sizes)) if !sizes.datum_type().is_tdim() && lens.iter().all(|len| len.as_i64().is_some()) => {
            op.lengths(&fixed, sizes)?.into_iter().map(|(len, _)| Some(len.into())).collect()
        }
        _ => vec![None; lens.len()],
    };
    Ok(lengths.into_iter().map(|len| len.unwrap_or_else(|| w.fresh())).collect())
}

/// How often each pixel is repeated along each axis, if that is all that the op does.
fn repeats(op: &Resize, scales: &[f32], rank: usize) -> Option<TVec<usize>> {
    let Interpolation::Nearest(rounding) = op.interpolation else { return None };
    let repeats = match op.coordinates {
        Coordinates::Asymmetric | Coordinates::TfHalfPixel => {
            matches!(rounding, Rounding::Floor | Rounding::ByDirection)
        }
        Coordinates::HalfPixel => matches!(rounding, Rounding::PreferFloor | Rounding::PreferCeil),
        _ => false,
    };
    let mut counts = tvec![1; rank];
    op.axes.iter().zip(scales).for_each(|(&axis, &scale)| counts[axis] = scale as usize);
    (repeats && scales.iter().all(|scale| scale.fract() == 0.0 && *scale <= 1024.0)).then_some(counts)
}

/// `Resize` and `Upsample`.
pub fn resize(w: &mut Wiring) -> Outputs {
    let ((how, mut target), x) = (resize_target(w)?, numbers(w, 0)?);
    let mut resized = shape(w, x);
    let mut op = resize_op(w, how, resized.len())?;
    let lens: Vec<TDim> = op.axes.iter().map(|&axis| resized[axis].clone()).collect();
    let new = resized_lengths(w, &op, &lens, target)?;
    op.axes.iter().zip(&new).for_each(|(&axis, len)| resized[axis] = len.clone());
    let known = w.fact(target).konst.clone().filter(|_| op.coordinates != Coordinates::Crop);
    // Leaving out the axes that do not change frees tract to move or drop them.
    if let Some(known) = known.filter(|_| matches!(how, Target::Scales | Target::Sizes)) {
        let scales = known.try_as_plain_ram()?.as_slice::<f32>().ok();
        let changes = |&at: &usize| new[at] != lens[at] || scales.is_some_and(|scales| scales[at] != 1.0);
        let changed: Vec<usize> = (0..lens.len()).filter(changes).collect();
        if changed.is_empty() {
            return Ok(tvec!(x));
        } else if let Some(scales) = scales.and_then(|scales| repeats(&op, scales, resized.len())) {
            return Ok(tvec!(w.op(NearestUpsample { scales }, &[x])?));
        }
        op.axes = changed.iter().map(|&at| op.axes[at]).collect();
        target = match scales {
            Some(scales) => w.constant(tensor1(&changed.iter().map(|&at| scales[at]).collect::<Vec<_>>()))?,
            None => dims(w, &changed.iter().map(|&at| new[at].clone()).collect::<Vec<_>>())?,
        };
    }
    let mut inputs = vec![x, w.cast(target, if how == Target::Scales { DatumType::F32 } else { DatumType::I64 })?];
    if op.coordinates == Coordinates::Crop {
        inputs.extend([w.input(1)?, w.constant(tensor0(w.node.float("extrapolation_value", 0.0)))?]);
    }
    function_of_shape(w, Function::Resize(op), &inputs, resized)
}

pub fn grid_sample(w: &mut Wiring) -> Outputs {
    let sampling = match w.node.text("mode", "linear") {
        "nearest" => Sampling::Nearest,
        "cubic" | "bicubic" => Sampling::Cubic,
        _ => Sampling::Linear,
    };
    let border = match w.node.text("padding_mode", "zeros") {
        "border" => Border::Edge,
        "reflection" => Border::Reflection,
        _ => Border::Zeros,
    };
    let (op, inputs) = (GridSample { sampling, border, align_corners: flag(w.node, "align_corners") }, all_numbers(w)?);
    let (image, grid) = (shape(w, inputs[0]), shape(w, inputs[1]));
    ensure!(image.len() > 2 && grid.len() == image.len(), "a grid of {grid:?} does not fit an image of {image:?}");
    function_of_shape(w, Function::GridSample(op), &inputs, [&image[..2], &grid[1..grid.len() - 1]].concat().into())
}

/// Each row of `theta` weighs the coordinates of a point, the innermost axis first, and then adds its last value.
pub fn affine_grid(w: &mut Wiring) -> Outputs {
    let (theta, size) = (w.input(0)?, w.input(1)?);
    let ([batch, ..], axes) = (fixed_rank::<3>(w, theta)?, w.fact(size).shape.volume().to_usize()?.saturating_sub(2));
    ensure!(matches!(axes, 2 | 3), "its size must have four or five values");
    let y = in_f32(w, theta, |w, theta| {
        let spread: Vec<TDim> = [batch].into_iter().chain(vec![1.into(); axes]).chain([axes.into()]).collect();
        let column = |w: &mut Wiring, at: usize| {
            let column = slice(w, theta, 2, at.into(), (at + 1).into())?;
            reshape(w, column, &spread)
        };
        let mut y = column(w, axes)?;
        for axis in 0..axes {
            let index = dim(w, 2 + axis)?;
            let len = apply(w, "Gather", &[size, index])?;
            let points = grid_line(w, len, kind(w, theta))?;
            let inputs = [along(w, points, 1 + axis, axes + 2)?, column(w, axes - 1 - axis)?];
            let term = apply(w, "Mul", &inputs)?;
            y = apply(w, "Add", &[y, term])?;
        }
        Ok(y)
    })?;
    Ok(tvec!(y))
}

/// The centres of `len` pixels, between -1 and 1.
fn grid_line(w: &mut Wiring, len: OutletId, kind: DatumType) -> TractResult<OutletId> {
    let (steps, len) = (iota(w, len)?, w.cast(len, kind)?);
    let (steps, corners) = (w.cast(steps, kind)?, flag(w.node, "align_corners"));
    let (steps, gaps) =
        (with(w, "Add", steps, if corners { 0.0 } else { 0.5 })?, with(w, "Sub", len, u8::from(corners))?);
    let inputs = [with(w, "Mul", steps, 2)?, with(w, "Max", gaps, 1)?];
    let points = apply(w, "Div", &inputs)?;
    with(w, "Sub", points, 1)
}

pub fn deform_conv(w: &mut Wiring) -> Outputs {
    let (x, weights, offsets, groups) = (w.input(0)?, w.input(1)?, w.input(2)?, count(w.node, "group", 1, 1)?);
    let (image, grid) = (shape(w, x), shape(w, offsets));
    let sizes = weight_sizes(w, 1)?;
    ensure!(grid.len() == image.len(), "its input and its offsets differ in rank");
    let (depth, points) = (sizes[1..].iter().product::<usize>(), grid[2..].iter().product::<TDim>());
    let op = Function::DeformedColumns { windows: windows(w.node, &sizes[2..])? };
    let inputs: Vec<OutletId> = [x, offsets].into_iter().chain(w.optional(4)).collect();
    let rows = image[1].clone() * sizes[2..].iter().product::<usize>();
    let columns = function_of_shape(w, op, &inputs, tvec!(image[0].clone(), rows, points.clone()))?[0];
    let inputs = [
        reshape(w, weights, &[groups, sizes[0] / groups, depth].map(TDim::from))?,
        reshape(w, columns, &[image[0].clone(), groups.into(), depth.into(), points])?,
    ];
    let y = apply(w, "MatMul", &inputs)?;
    let y = reshape(w, y, &[&[image[0].clone(), sizes[0].into()], &grid[2..]].concat())?;
    let Some(bias) = w.optional(3) else { return Ok(tvec!(y)) };
    let bias = along(w, bias, 1, sizes.len())?;
    Ok(tvec!(apply(w, "Add", &[y, bias])?))
}

pub fn roi_align(w: &mut Wiring) -> Outputs {
    let (node, inputs) = (w.node, all_numbers(w)?);
    let op = RoiAlign {
        bins: [count(node, "output_height", 1, 1)?, count(node, "output_width", 1, 1)?],
        samples: count(node, "sampling_ratio", 0, 0)?,
        scale: node.float("spatial_scale", 1.0),
        half_pixel: w.opset >= 16 && node.text("coordinate_transformation_mode", "half_pixel") == "half_pixel",
        max: node.text("mode", "avg") == "max",
    };
    let ([_, channels, _, _], [regions, _]) = (fixed_rank(w, inputs[0])?, fixed_rank(w, inputs[1])?);
    let shape = tvec!(regions, channels, op.bins[0].into(), op.bins[1].into());
    function_of_shape(w, Function::RoiAlign(op), &inputs, shape)
}

pub fn max_roi_pool(w: &mut Wiring) -> Outputs {
    let (inputs, bins) = (all_numbers(w)?, list(w.node, "pooled_shape", 2, 1)?.context("it has no pooled_shape")?);
    let ([_, channels, _, _], [regions, _]) = (fixed_rank(w, inputs[0])?, fixed_rank(w, inputs[1])?);
    let op = Function::MaxRoiPool { bins: [bins[0], bins[1]], scale: w.node.float("spatial_scale", 1.0) };
    function_of_shape(w, op, &inputs, tvec!(regions, channels, bins[0].into(), bins[1].into()))
}

/// `ImageScaler`, which ONNX dropped and converters from Core ML still write.
pub fn scale_pixels(w: &mut Wiring) -> Outputs {
    let y = with(w, "Mul", w.input(0)?, w.node.float("scale", 1.0))?;
    let bias = w.constant(tensor1(w.node.floats("bias").unwrap_or(&[0.0])).cast_to_dt(kind(w, y))?.into_owned())?;
    let bias = along(w, bias, 1, w.fact(y).rank())?;
    Ok(tvec!(apply(w, "Add", &[y, bias])?))
}

pub fn non_max_suppression(w: &mut Wiring) -> Outputs {
    w.inputs.resize(5, None);
    for index in [2, 3] {
        w.inputs[index] = Some(w.optional(index).map_or_else(|| dim(w, 0), Ok)?);
    }
    let (inputs, op) = (all_numbers(w)?, Function::NonMaxSuppression { centred: flag(w.node, "center_point_box") });
    function(w, op, &inputs, vec![(DatumType::I64, tvec!(w.fresh(), 3.into()))])
}

/// `DepthToSpace` and `SpaceToDepth`.
pub fn move_blocks(w: &mut Wiring) -> Outputs {
    let (x, size, crd) = (numbers(w, 0)?, count(w.node, "blocksize", 0, 1)?, w.node.text("mode", "DCR") == "CRD");
    let ([n, channels, height, width], block) = (fixed_rank(w, x)?, size.to_dim());
    let (split, order, joined) = if w.node.op_type == "DepthToSpace" {
        let depth = channels / (size * size);
        let joined = [n.clone(), depth.clone(), height.clone() * size, width.clone() * size];
        match crd {
            true => ([n, depth, block.clone(), block, height, width], [0, 1, 4, 2, 5, 3], joined),
            false => ([n, block.clone(), block, depth, height, width], [0, 3, 4, 1, 5, 2], joined),
        }
    } else {
        let (height, width) = (height / size, width / size);
        let joined = [n.clone(), channels.clone() * (size * size), height.clone(), width.clone()];
        let order = if crd { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
        ([n, channels, height, block.clone(), width, block], order, joined)
    };
    let y = reshape(w, x, &split)?;
    let y = w.onnx("Transpose", &[y], vec![Attribute::ints("perm", &order)])?;
    Ok(tvec!(reshape(w, y, &joined)?))
}

/// A negative amount of padding crops. Halving rounds towards zero either way, which leaves the odd one at the end.
pub fn center_crop_pad(w: &mut Wiring) -> Outputs {
    w.counts(w.input(1)?)?;
    let (x, wanted) = (w.input(0)?, numbers(w, 1)?);
    let (own, axes) = (shape(w, x), listed_axes(w, w.fact(x).rank())?);
    let lens = dims(w, &axes.iter().map(|&axis| own[axis].clone()).collect::<Vec<_>>())?;
    let inputs = [w.cast(wanted, DatumType::I64)?, w.cast(lens, DatumType::I64)?];
    let total = apply(w, "Sub", &inputs)?;
    let before = with(w, "Div", total, 2)?;
    let after = apply(w, "Sub", &[total, before])?;
    let pads = w.onnx("Concat", &[before, after], vec![Attribute::int("axis", 0)])?;
    let axes = dims(w, &axes.into_iter().map(TDim::from).collect::<Vec<_>>())?;
    let inputs = [x, pads, scalar(w, kind(w, x), 0.0)?, axes];
    Ok(tvec!(apply(w, "Pad", &inputs)?))
}
