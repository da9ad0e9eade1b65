//! The nodes that stand for the uses of sites, and the ops that they become.

use super::wiring::Wiring;
use crate::onnx::builder::Builder;
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::rewrite::Core;
use crate::ops::{Linear, Lookup};
use crate::passes::wire_conv;
use crate::site::Site;
use crate::weight::Weight;
use tract_core::internal::*;
use tract_core::ops::cnn::{PaddingSpec, PoolSpec};
use tract_core::ops::nn::DataFormat;

const PRODUCT: &str = "tract_quant.Product";
const LOOKUP: &str = "tract_quant.Lookup";
const CONV: &str = "tract_quant.Conv";

pub struct Placeholders;

impl Core for Placeholders {
    fn replaces(&self, _: usize) -> bool {
        true
    }

    fn product(&mut self, builder: &mut Builder, site: usize, x: &str) -> String {
        builder.node("", PRODUCT, &[x], vec![Attribute::int("site", site as i64)])
    }

    fn lookup(&mut self, builder: &mut Builder, site: usize, indices: &str, width: usize) -> String {
        let attributes = vec![Attribute::int("site", site as i64), Attribute::int("width", width as i64)];
        builder.node("", LOOKUP, &[indices], attributes)
    }

    fn conv(
        &mut self,
        builder: &mut Builder,
        site: usize,
        x: &str,
        bias: &str,
        node: &Node,
        window: &[usize],
    ) -> String {
        let window: Vec<i64> = window.iter().map(|&taps| taps as i64).collect();
        let mut attributes = vec![Attribute::int("site", site as i64), Attribute::ints("window", &window)];
        attributes.extend(node.attribute.iter().cloned());
        builder.node("", CONV, &[x, bias], attributes)
    }
}

/// The node's output, if it is a placeholder.
pub fn wire(wiring: &mut Wiring, sites: &[Site]) -> TractResult<Option<OutletId>> {
    let node = wiring.node;
    rule_if!([PRODUCT, LOOKUP, CONV].contains(&node.op_type.as_str()));
    let weight =
        sites.get(node.int("site", -1) as usize).and_then(|site| site.weight.clone()).context("no such site")?;
    let x = wiring.input(0)?;
    Ok(Some(match node.op_type.as_str() {
        PRODUCT => wiring.op(Linear::new(weight, None), &[x])?,
        LOOKUP => wiring.op(Lookup { weight, width: node.int("width", 0).try_into()? }, &[x])?,
        _ => {
            let bias = wiring.optional(1);
            wire_conv(&mut wiring.model, &wiring.name, &geometry(node, &weight)?, &weight, x, bias)?
        }
    }))
}

fn geometry(node: &Node, weight: &Weight) -> TractResult<PoolSpec> {
    let rank = node.attribute("window").map_or(0, |window| window.ints.len());
    let list = |name: &str, len: usize, least: i64| -> TractResult<Option<TVec<usize>>> {
        rule_if_some!(Attribute { ints, .. } = node.attribute(name));
        let valid = ints.len() == len && ints.iter().all(|value| (least..1 << 24).contains(value));
        ensure!(valid, "{name} {ints:?} do not fit a convolution in {rank} dimensions");
        Ok(Some(ints.iter().map(|&value| value as usize).collect()))
    };
    let padding = match (node.attribute("auto_pad").and_then(|mode| mode.s.as_deref()), list("pads", 2 * rank, 0)?) {
        (Some(b"SAME_UPPER"), _) => PaddingSpec::SameUpper,
        (Some(b"SAME_LOWER"), _) => PaddingSpec::SameLower,
        (_, Some(pads)) => PaddingSpec::Explicit(pads[..rank].into(), pads[rank..].into()),
        (_, None) => PaddingSpec::Valid,
    };
    let kernel_shape = list("window", rank, 1)?.context("it has no window")?;
    Ok(PoolSpec {
        data_format: DataFormat::NCHW,
        padding,
        dilations: list("dilations", rank, 1)?,
        strides: list("strides", rank, 1)?,
        input_channels: weight.cols() / kernel_shape.iter().product::<usize>() * weight.groups,
        output_channels: weight.rows(),
        kernel_shape,
    })
}

/// The node's outputs, if it is a placeholder.
pub fn wire_placeholder(wiring: &mut Wiring, sites: &[Site]) -> TractResult<Option<TVec<OutletId>>> {
    Ok(wire(wiring, sites)?.map(|y| tvec!(y)))
}
