//! The nodes that stand for the uses of sites, and the ops that they become.

use super::recurrent;
use super::standard::window::{spec, transposed, windows};
use super::wiring::Wiring;
use crate::onnx::builder::Builder;
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::rewrite::Core;
use crate::onnx::uses::{Form, Use};
use crate::ops::{Linear, Lookup};
use crate::passes::{wire_conv, wire_transposed_conv};
use crate::site::Site;
use crate::weight::Weight;
use tract_core::internal::*;
use tract_core::ops::cnn::PoolSpec;

const PRODUCT: &str = "tract_quant.Product";
const LOOKUP: &str = "tract_quant.Lookup";
const CONV: &str = "tract_quant.Conv";

/// Goes before the type of a node that stays whole.
const WHOLE: &str = "tract_quant.Whole";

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

    fn whole(&mut self, _: &mut Builder, mut node: Node, uses: &[&Use]) -> Node {
        // For each of inputs 1 and 2, its site or -1.
        let mut sites = [-1; 2];
        for usage in uses {
            node.input[usage.input].clear();
            sites[usage.input - 1] = usage.site as i64;
        }
        let Form::Operand { shape, .. } = &uses[0].form else { return node };
        let shape: Vec<i64> = shape.iter().map(|&len| len as i64).collect();
        node.attribute.splice(0..0, [Attribute::ints("sites", &sites), Attribute::ints("shape", &shape)]);
        Node { op_type: format!("{WHOLE}{}", node.op_type), ..node }
    }
}

/// The node that a placeholder was made from, as far as the table of ops needs to see it.
pub fn original(node: &Node) -> Option<Node> {
    let op_type = if node.op_type == CONV { "Conv" } else { node.op_type.strip_prefix(WHOLE)? };
    // Ours are the first two attributes.
    let mut original = Node { op_type: op_type.into(), attribute: node.attribute.get(2..)?.into(), ..node.clone() };
    let sites = node.ints("sites").unwrap_or(&[0]);
    for (name, _) in original.input.iter_mut().skip(1).zip(sites).filter(|(_, site)| **site >= 0) {
        *name = "site".into();
    }
    Some(original)
}

/// The node's outputs, if it is a placeholder.
pub fn wire_placeholder(wiring: &mut Wiring, sites: &[Site]) -> TractResult<Option<TVec<OutletId>>> {
    let node = wiring.node;
    let weight_of = |site: i64| sites.get(site as usize).and_then(|site| site.weight.clone());
    if let Some(op_type) = node.op_type.strip_prefix(WHOLE) {
        let (Some(&[first, second]), Some(original)) = (node.ints("sites"), original(node)) else {
            bail!("no such site")
        };
        return match weight_of(first).filter(|_| op_type == "ConvTranspose") {
            Some(weight) => Ok(Some(tvec!(transposed_conv(wiring, &weight)?))),
            None => recurrent::wire(wiring, &original, [first, second].map(weight_of)).map(Some),
        };
    }
    rule_if!([PRODUCT, LOOKUP, CONV].contains(&node.op_type.as_str()));
    let (weight, x) = (weight_of(node.int("site", -1)).context("no such site")?, wiring.input(0)?);
    Ok(Some(tvec!(match node.op_type.as_str() {
        PRODUCT => wiring.op(Linear::new(weight, None), &[x])?,
        LOOKUP => wiring.op(Lookup { weight, width: node.int("width", 0).try_into()? }, &[x])?,
        _ => {
            let bias = wiring.optional(1);
            wire_conv(&mut wiring.model, &wiring.name, &geometry(node, &weight)?, &weight, x, bias)?
        }
    })))
}

fn transposed_conv(wiring: &mut Wiring, weight: &Arc<Weight>) -> TractResult<OutletId> {
    let (x, shape) = (wiring.input(0)?, wiring.node.ints("shape").unwrap_or_default());
    let (fact, kernel) = (wiring.fact(x).clone(), shape.iter().skip(2).map(|&taps| taps as usize).collect::<Vec<_>>());
    ensure!(
        fact.rank() == shape.len() && fact.rank() > 2,
        "its input has {} axes, and its weight has {}",
        fact.rank(),
        shape.len()
    );
    let (spec, extra) = transposed(wiring.node, &kernel, &fact.shape[2..])?;
    let x = wiring.cast(x, DatumType::F32)?;
    let bias = wiring.optional(2).map(|bias| wiring.cast(bias, DatumType::F32)).transpose()?;
    let y = wire_transposed_conv(&mut wiring.model, &wiring.name, &spec, &extra, weight, x, bias)?;
    wiring.cast(y, fact.datum_type)
}

fn geometry(node: &Node, weight: &Weight) -> TractResult<PoolSpec> {
    let sizes: Vec<usize> = node.ints("window").unwrap_or_default().iter().map(|&taps| taps as usize).collect();
    let spec = spec(&windows(node, &sizes)?);
    let input_channels = weight.cols() / sizes.iter().product::<usize>() * weight.groups;
    Ok(PoolSpec { input_channels, output_channels: weight.rows(), ..spec })
}
