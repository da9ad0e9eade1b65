//! Writing a quantized model as a stream, one tensor at a time.

use super::forms::{self, BIAS, CODES, Forms, SCALES, Stored, ZEROS};
use super::proto::{Entry, GRAPH_TAG, Graph, INITIALIZER_TAG, Model, Opset, RAW_DATA_TAG, Tensor};
use super::rewrite::rewrite;
use super::tensor::{FLOAT, FLOAT16, UINT8};
use super::{ACTIVATIONS_KEY, DOMAIN, Document, MICROSOFT};
use crate::encode::{Encoded, pack_codes};
use crate::format::{FORMAT_VERSION, OPTIONS_KEY, VERSION_KEY};
use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use std::collections::BTreeMap;
use std::io::Write;
use tract_core::internal::*;
use tract_quant_kernels::{QuantizedMatrix, Scales};

/// Protobuf readers refuse a larger message.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// With external data, smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL: usize = 1024;

/// A quantized model, complete but for the bytes of its blocks.
pub struct Layout {
    model: Model,
    graph: Graph,
    initializers: Vec<Initializer>,
}

struct Initializer {
    /// Without its data.
    header: Tensor,
    len: usize,
    data: Data,
}

enum Data {
    None,
    Kept(Bytes),
    /// A site's parts follow each other, the codes first.
    Codes(usize),
    Scales,
    Zeros,
    Bias,
}

impl Layout {
    /// `stored` has an entry for each site. External data, if needed, is said to be in `data_name`.
    pub fn new(document: &Document, stored: &[Option<Stored>], options: &str, data_name: &str) -> TractResult<Layout> {
        ensure!(
            document.file.opset() >= 10 || stored.iter().flatten().all(|stored| stored.scheme().is_none()),
            "the integer schemes need a model of opset 10 or later"
        );
        let mut forms = Forms::new(&document.file.graph, &document.sites, stored);
        let mut graph = rewrite(document, &mut forms);
        let mut initializers = Vec::new();
        for mut header in std::mem::take(&mut graph.initializer) {
            let data = header.raw_data.take();
            initializers.push(Initializer {
                header,
                len: data.as_ref().map_or(0, Bytes::len),
                data: data.map_or(Data::None, Data::Kept),
            });
        }
        for (index, (site, stored)) in document.sites.iter().zip(stored).enumerate() {
            let (Some(weight), Some(stored)) = (&site.weight, stored) else { continue };
            let (rows, block, bits) = (weight.rows(), stored.block(), stored.bits());
            let [height, width] = stored.scale_shape(rows, weight.cols());
            let parts = [
                Some((CODES, UINT8, vec![rows, weight.cols().div_ceil(block), bits.bytes(block)], Data::Codes(index))),
                Some((
                    SCALES,
                    if stored.scheme().is_some() { FLOAT } else { FLOAT16 },
                    vec![height, width],
                    Data::Scales,
                )),
                stored.has_zeros().then(|| (ZEROS, UINT8, vec![height, bits.bytes(width)], Data::Zeros)),
                stored.biased.then(|| (BIAS, FLOAT16, vec![rows], Data::Bias)),
            ];
            for (suffix, data_type, dims, data) in parts.into_iter().flatten() {
                let header = Tensor::new(&format!("{}{suffix}", forms.names[index]), data_type, &dims, None);
                initializers.push(Initializer { len: header.expected_bytes()?.unwrap_or(0), header, data });
            }
        }
        let mut layout = Layout { model: describe(&document.file.model, &forms, options)?, graph, initializers };
        if layout.len() > MAX_MESSAGE {
            layout.move_out(data_name);
            let inner = layout.model.encoded_len() + layout.graph_len();
            ensure!(
                inner <= MAX_MESSAGE,
                "the model's nodes and subgraphs hold more than 2 GB, which ONNX cannot store"
            );
        }
        Ok(layout)
    }

    fn move_out(&mut self, location: &str) {
        let mut offset = 0;
        for Initializer { header, len, .. } in self.initializers.iter_mut().filter(|tensor| tensor.len >= MIN_EXTERNAL)
        {
            let fields =
                [("location", location.to_owned()), ("offset", offset.to_string()), ("length", len.to_string())];
            (header.data_location, header.external_data) =
                (1, fields.map(|(key, value)| Entry { key: key.into(), value }).into());
            offset += *len;
        }
    }

    pub fn has_external_data(&self) -> bool {
        self.initializers.iter().any(Initializer::is_external)
    }

    fn graph_len(&self) -> usize {
        let inner = |tensor: &Initializer| tensor.prefix().len() + if tensor.is_external() { 0 } else { tensor.len };
        self.graph.encoded_len() + self.initializers.iter().map(inner).sum::<usize>()
    }

    /// The bytes that [`Layout::write`] writes, external data included.
    pub fn len(&self) -> usize {
        let external: usize =
            self.initializers.iter().filter(|tensor| tensor.is_external()).map(|tensor| tensor.len).sum();
        let graph = self.graph_len();
        self.model.encoded_len() + field(GRAPH_TAG, graph).len() + graph + external
    }

    /// Asks `encode` for each site's blocks as their turn comes, and calls `release` after each tensor.
    pub fn write(
        &self,
        out: &mut dyn Write,
        external: &mut dyn Write,
        encode: &mut dyn FnMut(usize) -> TractResult<Encoded>,
        release: &dyn Fn(),
    ) -> TractResult<()> {
        // The graph goes first, so that a truncated file lacks its operator sets and is refused.
        out.write_all(&field(GRAPH_TAG, self.graph_len()))?;
        out.write_all(&self.graph.encode_to_vec())?;
        let halves = |values: &[f16]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>().into();
        let mut encoded = None;
        for initializer in &self.initializers {
            if let Data::Codes(site) = initializer.data {
                drop(encoded.take());
                encoded = Some(encode(site)?);
            }
            let data: Bytes = match (&initializer.data, &encoded) {
                (Data::Kept(bytes), _) => bytes.clone(),
                (Data::Codes(_), Some(encoded)) => encoded.matrix.codes.clone(),
                (Data::Scales, Some(Encoded { matrix, .. })) => match &matrix.scales {
                    Scales::F16(scales) => halves(scales),
                    // A tensor's one scale is the first row's.
                    Scales::F32(scales) => {
                        scales.iter().flat_map(|scale| scale.to_le_bytes()).take(initializer.len).collect()
                    }
                },
                (Data::Zeros, Some(encoded)) => packed_zeros(&encoded.matrix).slice(..initializer.len),
                (Data::Bias, Some(Encoded { bias: Some(bias), .. })) => halves(bias),
                _ => Bytes::new(),
            };
            assert_eq!(data.len(), initializer.len, "{} was not encoded as planned", initializer.header.name);
            out.write_all(&initializer.prefix())?;
            if initializer.is_external() {
                external.write_all(&data)?
            } else {
                out.write_all(&data)?
            }
            release();
        }
        let Model { opset_import, .. } = &self.model;
        out.write_all(&Model { opset_import: vec![], ..self.model.clone() }.encode_to_vec())?;
        Ok(out.write_all(&Model { opset_import: opset_import.clone(), ..Model::default() }.encode_to_vec())?)
    }
}

/// A row's lone zero point fills its byte, so that repeating the byte repeats it.
fn packed_zeros(matrix: &QuantizedMatrix) -> Bytes {
    let (per_row, width) = (matrix.blocks_per_row(), matrix.bits.bytes(matrix.blocks_per_row()));
    let mut packed = vec![0; matrix.rows * width];
    for (points, packed) in
        matrix.zero_points.iter().flat_map(|points| points.chunks(per_row)).zip(packed.chunks_mut(width))
    {
        let codes = points.iter().cycle().take(width * 8 / matrix.bits as usize).map(|&point| point as u8);
        pack_codes(matrix.bits, &codes.collect::<Vec<_>>(), packed);
    }
    packed.into()
}

impl Initializer {
    fn is_external(&self) -> bool {
        self.header.data_location == 1
    }

    /// All that comes before the data in the graph's message.
    fn prefix(&self) -> Vec<u8> {
        let inline = !self.is_external() && !matches!(self.data, Data::None);
        let mut header = self.header.encode_to_vec();
        if inline {
            header.extend(field(RAW_DATA_TAG, self.len));
        }
        [field(INITIALIZER_TAG, header.len() + if inline { self.len } else { 0 }), header].concat()
    }
}

/// The start of a protobuf field of `len` bytes.
fn field(tag: u32, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(len as u64, &mut bytes);
    bytes
}

/// The model around the graph: its operator sets, functions and metadata.
fn describe(original: &Model, forms: &Forms, options: &str) -> TractResult<Model> {
    let mut model = original.clone();
    let mut domains = vec![MICROSOFT];
    // Version 4 lets initializers be constant, and version 8 brings functions.
    model.ir_version = model.ir_version.max(if forms.decoders.is_empty() { 4 } else { 8 });
    for &decoder in &forms.decoders {
        domains.push(DOMAIN);
        if model.functions.iter().all(|function| function.name != decoder.name()) {
            model.functions.push(forms::decoder(decoder, original.opset()));
        }
    }
    for domain in domains {
        if model.opset_import.iter().all(|opset| opset.domain != domain) {
            model.opset_import.push(Opset { domain: domain.into(), version: 1 });
        }
    }
    let mut activations: BTreeMap<String, String> =
        serde_json::from_str(original.metadata(ACTIVATIONS_KEY).unwrap_or("{}"))?;
    activations.extend(forms.activations());
    let entries = [
        (VERSION_KEY, FORMAT_VERSION.to_string()),
        (OPTIONS_KEY, options.into()),
        (ACTIVATIONS_KEY, serde_json::to_string(&activations)?),
    ];
    model.metadata_props.retain(|entry| entries.iter().all(|(key, _)| entry.key != *key));
    model.metadata_props.extend(entries.map(|(key, value)| Entry { key: key.into(), value }));
    Ok(model)
}
