//! The attributes of a sliding window, which pools and convolutions share.

use super::build::flag;
use crate::onnx::proto::Node;
use crate::ops::standard::{Padding, Window};
use tract_core::internal::*;
use tract_core::ops::cnn::{PaddingSpec, PoolSpec};
use tract_core::ops::nn::DataFormat;

/// An attribute with `len` values that are `least` or more.
pub fn list(node: &Node, name: &str, len: usize, least: usize) -> TractResult<Option<TVec<usize>>> {
    rule_if_some!(values = node.ints(name));
    let valid = values.len() == len && values.iter().all(|value| (least as i64..1 << 24).contains(value));
    ensure!(valid, "its {name} are {values:?}, where it needs {len} values of {least} or more");
    Ok(Some(values.iter().map(|&value| value as usize).collect()))
}

/// A window of these sizes along each axis of a channels-first image.
pub fn windows(node: &Node, sizes: &[usize]) -> TractResult<Vec<Window>> {
    let rank = sizes.len();
    ensure!(rank > 0 && sizes.iter().all(|size| (1..1 << 24).contains(size)), "{sizes:?} is not a window's size");
    let values = |name, len, least| TractResult::Ok(list(node, name, len, least)?.unwrap_or(tvec![least; len]));
    let (strides, dilations, pads) =
        (values("strides", rank, 1)?, values("dilations", rank, 1)?, values("pads", 2 * rank, 0)?);
    let mode = node.text("auto_pad", "NOTSET");
    let window = |at: usize| Window {
        axis: 2 + at,
        size: sizes[at],
        stride: strides[at],
        dilation: dilations[at],
        padding: match mode {
            "SAME_UPPER" => Padding::SameUpper,
            "SAME_LOWER" => Padding::SameLower,
            "VALID" => Padding::Explicit(0, 0),
            _ => Padding::Explicit(pads[at], pads[rank + at]),
        },
        ceil: flag(node, "ceil_mode"),
    };
    Ok((0..rank).map(window).collect())
}

/// The same in tract's terms, with no channels yet. Rounding up becomes more padding, for which tract's lengths
/// are exact.
pub fn spec(windows: &[Window]) -> PoolSpec {
    let pads = windows.iter().map(|window| match window.padding {
        Padding::Explicit(before, after) => (before, window.padding_rounded_down(after)),
        _ => (0, 0),
    });
    let padding = match (windows[0].padding, pads.unzip()) {
        (Padding::SameUpper, _) => PaddingSpec::SameUpper,
        (Padding::SameLower, _) => PaddingSpec::SameLower,
        (_, (before, after)) => PaddingSpec::Explicit(before, after),
    };
    let each = |field: fn(&Window) -> usize| windows.iter().map(field).collect();
    let (dilations, strides) = (Some(each(|window| window.dilation)), Some(each(|window| window.stride)));
    PoolSpec::new(DataFormat::NCHW, each(|window| window.size), padding, dilations, strides, 0, 0)
}

/// The geometry of a `ConvTranspose`, with explicit padding, and how much each axis is extended at its end.
pub fn transposed(node: &Node, sizes: &[usize], image: &[TDim]) -> TractResult<(PoolSpec, TVec<usize>)> {
    let (mut windows, rank) = (windows(node, sizes)?, sizes.len());
    ensure!(image.len() == rank, "a window of {sizes:?} does not fit an image of {image:?}");
    let mut extra = list(node, "output_padding", rank, 0)?.unwrap_or(tvec![0; rank]);
    // Some exporters put the batch and the channels in front.
    let given = node.ints("output_shape").map_or(rank, <[i64]>::len);
    let wanted = list(node, "output_shape", if given == rank + 2 { given } else { rank }, 0)?;
    for (at, window) in windows.iter_mut().enumerate() {
        let (span, stride) = ((window.span() + extra[at]) as i64, window.stride as i64);
        let surplus = match (&wanted, window.padding) {
            (Some(wanted), _) => {
                let len = image[at].to_i64().context("its output_shape needs an input of a known size")?;
                (len - 1) * stride + span - wanted[given - rank + at] as i64
            }
            (_, Padding::Explicit(..)) => continue,
            _ => span - stride,
        };
        let total = surplus.max(0) as usize;
        let before = if window.padding == Padding::SameUpper { total / 2 } else { total.div_ceil(2) };
        window.padding = Padding::Explicit(before, total - before);
        extra[at] += (-surplus).max(0) as usize;
    }
    Ok((spec(&windows), extra))
}
