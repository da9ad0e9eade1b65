//! The standard ONNX forms in which blocks are written. `docs/format.md` describes them.

use super::builder::Builder;
use super::proto::{Attribute, Function, Graph, Node, Opset};
use super::rewrite::Core;
use super::tensor::{FLOAT, FLOAT16, UINT8};
use super::{DOMAIN, MICROSOFT};
use crate::format::{parse_precision, precision_name};
use crate::site::Site;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, Bits, Precision};

/// How a site is to be written.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub bits: Bits,
    pub activations: Precision,
    /// Whether its encoding comes with a bias.
    pub biased: bool,
}

/// What follows a site's name in the names of its initializers.
pub const CODES: &str = ":codes";
pub const SCALES: &str = ":scales";
pub const BIAS: &str = ":bias";

pub fn site_name(codes: &str) -> &str {
    codes.strip_suffix(CODES).unwrap_or(codes)
}

pub fn decoder_name(bits: Bits) -> &'static str {
    if bits == Bits::Four { "DecodeQ4_0" } else { "DecodeQ8_0" }
}

pub fn parse_activations(json: &str) -> TractResult<HashMap<String, Precision>> {
    let words: HashMap<String, String> =
        serde_json::from_str(json).context("the model's activation choices are damaged")?;
    words.into_iter().map(|(name, word)| Ok((name, parse_precision(&word)?))).collect()
}

pub struct Forms<'a> {
    sites: &'a [Site],
    stored: &'a [Option<Stored>],
    /// The stem of each site's initializers.
    pub names: Vec<String>,
    pub decoders: BTreeSet<Bits>,
}

impl<'a> Forms<'a> {
    pub fn new(graph: &Graph, sites: &'a [Site], stored: &'a [Option<Stored>]) -> Forms<'a> {
        let values =
            graph.initializer.iter().map(|tensor| &tensor.name).chain(graph.node.iter().flat_map(|node| &node.output));
        let mut taken: HashSet<String> = HashSet::new();
        for value in values {
            taken.extend(
                [CODES, SCALES, BIAS].into_iter().find_map(|suffix| value.strip_suffix(suffix)).map(str::to_owned),
            );
        }
        // Two sites may be views of one tensor, or come from sibling subgraphs that share a name.
        let unique = |site: &Site| {
            let mut names =
                std::iter::once(site.name.clone()).chain((2..).map(|count| format!("{}#{count}", site.name)));
            names.find(|name| taken.insert(name.clone())).expect("names are finite")
        };
        Forms { sites, stored, names: sites.iter().map(unique).collect(), decoders: BTreeSet::new() }
    }

    /// The activation choices that are not the default, by site.
    pub fn activations(&self) -> BTreeMap<String, String> {
        let chosen =
            self.names.iter().zip(self.stored).filter_map(|(name, stored)| Some((name, stored.as_ref()?.activations)));
        chosen
            .filter(|choice| choice.1 != Precision::default())
            .map(|(name, p)| (name.clone(), precision_name(p).into()))
            .collect()
    }

    fn parts(&self, builder: &mut Builder, site: usize) -> Parts {
        let (name, stored) = (&self.names[site], self.stored[site].expect("only stored sites are replaced"));
        let weight = self.sites[site].weight.as_ref().expect("a stored site has a weight");
        Parts {
            bits: stored.bits,
            rows: weight.rows(),
            cols: weight.cols(),
            codes: format!("{name}{CODES}"),
            scales: builder.cast(&format!("{name}{SCALES}"), FLOAT16, FLOAT),
            bias: stored.biased.then(|| builder.cast(&format!("{name}{BIAS}"), FLOAT16, FLOAT)),
        }
    }
}

struct Parts {
    bits: Bits,
    rows: usize,
    cols: usize,
    codes: String,
    scales: String,
    bias: Option<String>,
}

impl Parts {
    fn attributes(&self) -> Vec<Attribute> {
        vec![Attribute::int("bits", self.bits as i64), Attribute::int("block_size", BLOCK as i64)]
    }

    fn unpad(&self, builder: &mut Builder, rows: String) -> String {
        if self.cols.is_multiple_of(BLOCK) { rows } else { builder.slice(&rows, -1, 0, self.cols as i64) }
    }
}

impl Core for Forms<'_> {
    fn replaces(&self, site: usize) -> bool {
        self.stored[site].is_some()
    }

    fn product(&mut self, builder: &mut Builder, site: usize, x: &str) -> String {
        let parts = self.parts(builder, site);
        let mut attributes = parts.attributes();
        let sizes = [("K", parts.cols), ("N", parts.rows), ("accuracy_level", 4)];
        attributes.extend(sizes.map(|(name, size)| Attribute::int(name, size as i64)));
        let mut inputs = vec![x, &parts.codes, &parts.scales];
        inputs.extend(parts.bias.iter().flat_map(|bias| ["", "", bias]));
        builder.node(MICROSOFT, "MatMulNBits", &inputs, attributes)
    }

    fn lookup(&mut self, builder: &mut Builder, site: usize, indices: &str, _: usize) -> String {
        let parts = self.parts(builder, site);
        let table = builder.reshape(&parts.codes, &[parts.rows as i64, -1]);
        let rows =
            builder.node(MICROSOFT, "GatherBlockQuantized", &[&table, indices, &parts.scales], parts.attributes());
        parts.unpad(builder, rows)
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
        let parts = self.parts(builder, site);
        self.decoders.insert(parts.bits);
        let rows = builder.node(DOMAIN, decoder_name(parts.bits), &[&parts.codes, &parts.scales], vec![]);
        let rows = parts.unpad(builder, rows);
        let shape: Vec<i64> = [parts.rows].iter().chain(window).map(|&dim| dim as i64).chain([-1]).collect();
        let channels_last = builder.reshape(&rows, &shape);
        let order: Vec<i64> = [0, window.len() as i64 + 1].into_iter().chain(1..=window.len() as i64).collect();
        let weight = builder.transpose(&channels_last, &order);
        let bias = match parts.bias {
            Some(shift) if bias.is_empty() => shift,
            Some(shift) => builder.op("Add", &[bias, &shift]),
            None => bias.to_owned(),
        };
        builder.node("", "Conv", &[x, &weight, &bias][..if bias.is_empty() { 2 } else { 3 }], node.attribute.clone())
    }
}

/// A function from `[rows, blocks, bytes]` codes and `[rows, blocks]` scales to padded float rows.
/// It uses only ops that every opset from 7 on has.
pub fn decoder(bits: Bits, opset: i64) -> Function {
    let mut builder = Builder::new(opset, "v".into());
    let mut codes = builder.cast("codes", UINT8, FLOAT);
    if bits == Bits::Four {
        let bytes = builder.reshape(&codes, &[0, 0, -1, 1]);
        let sixteenths = builder.with_scalar("Div", &bytes, 16.0);
        let high = builder.op("Floor", &[&sixteenths]);
        let shifted = builder.with_scalar("Mul", &high, 16.0);
        let low = builder.op("Sub", &[&bytes, &shifted]);
        let pairs = builder.concat(&[&low, &high], 3);
        codes = builder.reshape(&pairs, &[0, 0, -1]);
    }
    let (levels, scales) =
        (builder.with_scalar("Sub", &codes, bits.middle().into()), builder.reshape("scales", &[0, 0, 1]));
    let weights = builder.op("Mul", &[&levels, &scales]);
    Function {
        name: decoder_name(bits).into(),
        domain: DOMAIN.into(),
        input: vec!["codes".into(), "scales".into()],
        output: vec![builder.reshape(&weights, &[0, -1])],
        node: builder.nodes,
        opset_import: vec![Opset { domain: String::new(), version: opset }],
        ..Function::default()
    }
}
