//! The standard ONNX forms in which blocks are written. `docs/format.md` describes them.

use super::builder::Builder;
use super::proto::{Attribute, Function, Graph, Node, Opset};
use super::rewrite::Core;
use super::tensor::{FLOAT, FLOAT16, UINT8};
use super::uses::{Form, Use};
use super::{DOMAIN, MICROSOFT};
use crate::encode::Scheme;
use crate::format::{Format, parse_precision, precision_name};
use crate::site::Site;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, Bits, Precision};

/// How a site is to be written.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// Any but `Float`.
    pub format: Format,
    pub activations: Precision,
    /// Whether its encoding comes with a bias.
    pub biased: bool,
}

/// What follows a site's name in the names of its initializers.
pub const CODES: &str = ":codes";
pub const SCALES: &str = ":scales";
pub const ZEROS: &str = ":zeros";
pub const BIAS: &str = ":bias";

pub fn site_name(codes: &str) -> &str {
    codes.strip_suffix(CODES).unwrap_or(codes)
}

impl Stored {
    pub fn bits(&self) -> Bits {
        self.format.bits().expect("floats are not stored as blocks")
    }

    pub fn scheme(&self) -> Option<Scheme> {
        if let Format::Integer(scheme) = self.format { Some(scheme) } else { None }
    }

    pub fn block(&self) -> usize {
        self.scheme().map_or(BLOCK, |scheme| scheme.block())
    }

    /// The shape of the scales, before any `Expand`.
    pub fn scale_shape(&self, rows: usize, cols: usize) -> [usize; 2] {
        self.scheme().map_or([rows, cols.div_ceil(BLOCK)], |scheme| scheme.scale_shape(rows, cols))
    }

    pub fn has_zeros(&self) -> bool {
        self.scheme().is_some_and(|scheme| !scheme.symmetric)
    }
}

/// One of the functions that decode blocks for an op that has no quantized form.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Decoder {
    pub bits: Bits,
    pub zeros: bool,
}

impl Decoder {
    pub const ALL: [Decoder; 4] = [
        Decoder { bits: Bits::Four, zeros: false },
        Decoder { bits: Bits::Eight, zeros: false },
        Decoder { bits: Bits::Four, zeros: true },
        Decoder { bits: Bits::Eight, zeros: true },
    ];

    pub fn name(self) -> String {
        format!("DecodeQ{}_{}", self.bits as u8, if self.zeros { "Zeros" } else { "0" })
    }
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
    pub decoders: BTreeSet<Decoder>,
}

impl<'a> Forms<'a> {
    pub fn new(graph: &Graph, sites: &'a [Site], stored: &'a [Option<Stored>]) -> Forms<'a> {
        let values =
            graph.initializer.iter().map(|tensor| &tensor.name).chain(graph.node.iter().flat_map(|node| &node.output));
        let mut taken: HashSet<String> = HashSet::new();
        for value in values {
            taken.extend(
                [CODES, SCALES, ZEROS, BIAS]
                    .into_iter()
                    .find_map(|suffix| value.strip_suffix(suffix))
                    .map(str::to_owned),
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

    /// The weight as a matrix of floats.
    fn decode(&mut self, builder: &mut Builder, parts: &Parts) -> String {
        let decoder = Decoder { bits: parts.bits, zeros: !parts.zeros.is_empty() };
        self.decoders.insert(decoder);
        let rows = builder.node(DOMAIN, &decoder.name(), &parts.after(&[&parts.codes]), vec![]);
        parts.unpad(builder, rows)
    }

    fn parts(&self, builder: &mut Builder, site: usize) -> Parts {
        let (name, stored) = (&self.names[site], self.stored[site].expect("only stored sites are replaced"));
        let weight = self.sites[site].weight.as_ref().expect("a stored site has a weight");
        let (rows, cols, bits, block) = (weight.rows(), weight.cols(), stored.bits(), stored.block());
        let (blocks, whole) = (cols.div_ceil(block), stored.scale_shape(rows, cols) == [rows, cols.div_ceil(block)]);
        let scales =
            builder.cast(&format!("{name}{SCALES}"), if stored.scheme().is_some() { FLOAT } else { FLOAT16 }, FLOAT);
        let mut spread = |values: String, width: usize| {
            if whole {
                return values;
            }
            let shape = builder.ints(&[rows as i64, width as i64]);
            builder.op("Expand", &[&values, &shape])
        };
        Parts {
            bits,
            block,
            rows,
            cols,
            codes: format!("{name}{CODES}"),
            scales: spread(scales, blocks),
            zeros: if stored.has_zeros() {
                spread(format!("{name}{ZEROS}"), bits.bytes(blocks))
            } else {
                String::new()
            },
            bias: stored.biased.then(|| builder.cast(&format!("{name}{BIAS}"), FLOAT16, FLOAT)),
        }
    }
}

struct Parts {
    bits: Bits,
    block: usize,
    rows: usize,
    cols: usize,
    codes: String,
    scales: String,
    /// Empty if there are none.
    zeros: String,
    bias: Option<String>,
}

impl Parts {
    fn attributes(&self) -> Vec<Attribute> {
        vec![Attribute::int("bits", self.bits as i64), Attribute::int("block_size", self.block as i64)]
    }

    /// `first`, the scales, and the zero points if there are any.
    fn after<'a>(&'a self, first: &[&'a str]) -> Vec<&'a str> {
        first.iter().copied().chain([&*self.scales, &self.zeros]).filter(|name| !name.is_empty()).collect()
    }

    fn unpad(&self, builder: &mut Builder, rows: String) -> String {
        if self.cols.is_multiple_of(self.block) { rows } else { builder.slice(&rows, -1, 0, self.cols as i64) }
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
        // ONNX Runtime packs constant codes at load, and takes scales that are not yet constant to be zero.
        // Behind this node, the codes become constant at the same optimization level as the scales do.
        let codes = builder.op("Identity", &[&parts.codes]);
        let mut inputs = parts.after(&[x, &codes]);
        inputs.extend(parts.bias.iter().flat_map(|bias| ["", "", bias]));
        builder.node(MICROSOFT, "MatMulNBits", &inputs, attributes)
    }

    fn lookup(&mut self, builder: &mut Builder, site: usize, indices: &str, _: usize) -> String {
        let parts = self.parts(builder, site);
        let table = builder.reshape(&parts.codes, &[parts.rows as i64, -1]);
        let rows =
            builder.node(MICROSOFT, "GatherBlockQuantized", &parts.after(&[&table, indices]), parts.attributes());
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
        let rows = self.decode(builder, &parts);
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

    fn whole(&mut self, builder: &mut Builder, mut node: Node, uses: &[&Use]) -> Node {
        for &&Use { site, input, data_type, ref form, .. } in uses {
            let Form::Operand { shape, order } = form else { continue };
            let parts = self.parts(builder, site);
            let (rows, lengths) = (self.decode(builder, &parts), order.iter().map(|&axis| shape[axis] as i64));
            let mut weight = builder.reshape(&rows, &lengths.collect::<Vec<_>>());
            if !order.is_sorted() {
                let mut back: Vec<i64> = (0..order.len() as i64).collect();
                back.sort_by_key(|&axis| order[axis as usize]);
                weight = builder.transpose(&weight, &back);
            }
            node.input[input] = builder.cast(&weight, FLOAT, data_type);
            // Of these products, only that of a recurrent layer's inputs has a bias to calibrate. It is the first half of `B`.
            if let Some(shift) = parts.bias.filter(|_| input == 1 && super::recurrent::cell(&node).is_some()) {
                let shift = builder.reshape(&shift, &[shape[0] as i64, -1]);
                let zeros = builder.op("Sub", &[&shift, &shift]);
                let both = builder.concat(&[&shift, &zeros], 1);
                let both = builder.cast(&both, FLOAT, data_type);
                node.input.resize(node.input.len().max(4), String::new());
                node.input[3] =
                    if node.input[3].is_empty() { both } else { builder.op("Add", &[&node.input[3], &both]) };
            }
        }
        node
    }
}

/// A function from `[rows, blocks, bytes]` codes, `[rows, blocks]` scales and perhaps packed zero points to padded
/// float rows. Without zero points it uses only ops that every opset from 7 on has, and with them from 10 on.
pub fn decoder(decoder: Decoder, opset: i64) -> Function {
    let (mut builder, Decoder { bits, zeros }) = (Builder::new(opset, "v".into()), decoder);
    let codes = unpack(&mut builder, "codes", bits);
    let levels = if zeros {
        let packed = builder.reshape("zeros", &[0, 1, -1]);
        let (padded, start, end) =
            (unpack(&mut builder, &packed, bits), builder.ints(&[0, 0]), builder.op("Shape", &["scales"]));
        let padded = builder.reshape(&padded, &[0, -1, 1]);
        let points = builder.op("Slice", &[&padded, &start, &end]);
        builder.op("Sub", &[&codes, &points])
    } else {
        builder.with_scalar("Sub", &codes, bits.middle().into())
    };
    let scales = builder.reshape("scales", &[0, 0, 1]);
    let weights = builder.op("Mul", &[&levels, &scales]);
    Function {
        name: decoder.name(),
        domain: DOMAIN.into(),
        input: ["codes", "scales", "zeros"][..2 + usize::from(zeros)].iter().map(|&name| name.into()).collect(),
        output: vec![builder.reshape(&weights, &[0, -1])],
        node: builder.nodes,
        opset_import: vec![Opset { domain: String::new(), version: opset }],
        ..Function::default()
    }
}

/// The codes of a tensor of bytes with three dimensions, as floats.
fn unpack(builder: &mut Builder, bytes: &str, bits: Bits) -> String {
    let codes = builder.cast(bytes, UINT8, FLOAT);
    if bits == Bits::Eight {
        return codes;
    }
    let bytes = builder.reshape(&codes, &[0, 0, -1, 1]);
    let sixteenths = builder.with_scalar("Div", &bytes, 16.0);
    let high = builder.op("Floor", &[&sixteenths]);
    let shifted = builder.with_scalar("Mul", &high, 16.0);
    let low = builder.op("Sub", &[&bytes, &shifted]);
    let pairs = builder.concat(&[&low, &high], 3);
    builder.reshape(&pairs, &[0, 0, -1])
}
