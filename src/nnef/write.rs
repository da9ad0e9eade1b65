//! Writing a portable graph.

use super::manifest::{self, Entry, Manifest, label};
use super::primitives::{self, REGISTRY};
use super::{GRAPH, dims, tensors};
use crate::encode::is_ggml;
use crate::format::{FORMAT_VERSION, precision_name};
use crate::graph::Signature;
use crate::ops::overlap::OverlapAdd;
use crate::ops::recurrent::Recurrent;
use crate::ops::standard::Standard;
use crate::ops::{Late, Linear};
use crate::passes::pattern::{next, other, vector};
use crate::passes::{each_op, weights};
use crate::site::Site;
use crate::weight::{Values, Weight};
use std::io::Write;
use tract_core::ops::einsum::EinSum;
use tract_core::ops::math::{Add, add};
use tract_nnef::ProtoModel;
use tract_nnef::ast::LValue;
use tract_nnef::ast::dump::Dumper;
use tract_nnef::internal::*;
use tract_nnef::tensors::write_tensor;

/// What a file says of its model, beside the graph.
pub struct Description<'a> {
    pub sites: &'a [Site],
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    pub metadata: Vec<(String, String)>,
}

/// The same model gives the same bytes.
pub fn write(mut model: TypedModel, description: Description, out: impl Write) -> TractResult<()> {
    let Description { sites, inputs, outputs, metadata } = description;
    dims::check_ops(&mut model)?;
    let conditions = super::conditions::store(&model)?;
    unfuse_biases(&mut model)?;
    model.declutter()?;
    let used = renumber(&mut model);
    let stock = model.nodes().iter().all(stock_tract_reads);
    name_for_nnef(&mut model, &outputs)?;
    let files = graph_files(&model, stock)?;

    let mut checksum = crc32fast::Hasher::new();
    files.iter().for_each(|(_, bytes)| checksum.update(bytes));
    let parts = |weight: &Weight| match &weight.values {
        Values::Blocks(matrix) if !is_ggml(matrix) => 2 + usize::from(matrix.zero_points.is_some()),
        _ => 1,
    };
    let entries = files.len() + used.iter().map(|weight| parts(weight)).sum::<usize>();
    let weights = used.iter().map(|weight| entry(&sites[weight.site], weight)).collect::<TractResult<_>>()?;
    let manifest = Manifest {
        format_version: FORMAT_VERSION,
        entries,
        crc32: checksum.finalize(),
        inputs,
        outputs,
        metadata,
        weights,
        conditions,
    };

    let mut archive = tar::Builder::new(out);
    let mut append = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, bytes)
    };
    append(manifest::NAME, &serde_json::to_vec(&manifest)?)?;
    files.iter().try_for_each(|(name, bytes)| append(name, bytes))?;
    for (index, weight) in used.iter().enumerate() {
        for (tensor, suffix) in tensors::store(&weight.values)?.iter().zip(tensors::PARTS) {
            append(&(label(index) + suffix), &dat(tensor)?)?;
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

fn stock_tract_reads(node: &TypedNode) -> bool {
    let is_product = node.op_as::<Linear>().is_some_and(|op| op.geometry.is_none());
    let readable = |weight: &Arc<Weight>| !matches!(&weight.values, Values::Blocks(matrix) if !is_ggml(matrix));
    let is_own = node.op_is::<Standard>() || node.op_is::<Recurrent>() || node.op_is::<OverlapAdd>();
    !is_own && weights(&*node.op).all(|weight| is_product && readable(weight))
}

fn dat(tensor: &Tensor) -> TractResult<Vec<u8>> {
    let mut bytes = Vec::new();
    write_tensor(&mut bytes, tensor)?;
    ensure!(u32::try_from(bytes.len()).is_ok(), "a tensor is larger than the 4 GB that NNEF allows");
    Ok(bytes)
}

fn entry(site: &Site, weight: &Weight) -> TractResult<Entry> {
    let (bits, activations) = match &weight.values {
        Values::Blocks(matrix) => (Some(matrix.bits as u8), matrix.activations),
        _ => (None, tract_quant_kernels::Precision::Float),
    };
    let (name, ops) = (site.name.clone(), site.ops.iter().map(|&op| op.into()).collect());
    // The manifest comes first, and holding every weight's files until then would double the memory.
    let mut checksum = crc32fast::Hasher::new();
    for tensor in tensors::store(&weight.values)? {
        checksum.update(&dat(&tensor)?);
    }
    Ok(Entry {
        name,
        ops,
        columns: weight.cols(),
        groups: weight.groups,
        bits,
        activations: precision_name(activations).into(),
        crc32: Some(checksum.finalize()),
    })
}

/// Calibration leaves its biases in the products. Each becomes an addition, and joins the one that follows.
fn unfuse_biases(model: &mut TypedModel) -> TractResult<()> {
    for id in 0..model.nodes().len() {
        let Some(mut op) = model.node(id).op_as::<Linear>().cloned() else { continue };
        let Some(bias) = op.branches[0].main.bias.take() else { continue };
        let (node, mut patch, mut bias) = (model.node(id), TypedModelPatch::default(), bias.to_vec());
        let mut last = node;
        if let Some(reader) = next(model, node)
            && let Some(own) = other::<Add>(model, reader, id.into()).and_then(|term| vector(model, term, bias.len()))
        {
            bias.iter_mut().zip(own).for_each(|(bias, own)| *bias += own);
            last = reader;
        }
        let x = patch.tap_model(model, node.inputs[0])?;
        let (y, bias) = (patch.wire_node(&node.name, op, &[x])?[0], patch.add_const("bias", tensor1(&bias))?);
        let y = wire_with_rank_broadcast(format!("{}.bias", node.name), &mut patch, add(), &[y, bias])?[0];
        patch.shunt_outside(model, last.id.into(), y)?;
        patch.apply(model)?;
    }
    model.compact()
}

/// Numbers the graph's weights in the order in which it uses them. Returns them as they were.
fn renumber(model: &mut TypedModel) -> Vec<Arc<Weight>> {
    let (mut used, mut known) = (Vec::new(), HashMap::new());
    each_op(model, &mut |op| {
        for weight in crate::passes::weights_mut(op) {
            let numbered = known.entry(weight.site).or_insert_with(|| {
                used.push(weight.clone());
                Weight::new(used.len() - 1, weight.groups, weight.values.clone())
            });
            *weight = numbered.clone();
        }
    });
    used
}

/// Inner names become numbers. Those of inputs and outputs stay where NNEF's syntax can hold them.
fn name_for_nnef(model: &mut TypedModel, outputs: &[Signature]) -> TractResult<()> {
    let mut taken: Vec<String> = model.symbols.all_symbols().iter().map(Symbol::to_string).collect();
    let mut usable = |name: &str| {
        let free = !name.is_empty()
            && !name.starts_with("tract_")
            && !name.contains(|c: char| c == '\'' || c.is_control())
            && !taken.iter().any(|known| known == name);
        free.then(|| taken.push(name.to_owned())).is_some()
    };
    for id in 0..model.nodes().len() {
        let input = model.inputs.contains(&id.into());
        let node = model.node_mut(id);
        dims::check(node)?;
        if node.op_as::<EinSum>().is_some_and(|op| !op.quantized) && node.outputs[0].fact.datum_type == DatumType::F32 {
            node.op = Box::new(Late(node.op.clone()));
        }
        if !(input && usable(&node.name)) {
            node.name = format!("tract_{id}");
        }
    }
    model.properties.clear();
    let labels = model.outputs.iter().zip(outputs).filter(|(_, output)| usable(&output.name));
    model.outlet_labels = labels.map(|(&outlet, output)| (outlet, output.name.clone())).collect();
    Ok(())
}

/// `graph.nnef`, and the constants that are not weights.
fn graph_files(model: &TypedModel, stock: bool) -> TractResult<Vec<(String, Vec<u8>)>> {
    let mut framework = primitives::framework();
    // In the text, a number loses its type, and has no way to be infinite.
    framework.extern_all_constants(true);
    let ProtoModel { mut doc, mut tensors, quantization, .. } =
        tract_nnef::ser::to_proto_model(&framework, model).context("tract cannot write one of its ops as NNEF")?;
    ensure!(quantization.is_none(), "it has tensors of tract's quantized types");
    // tract cannot read its own properties back from tensor files, and they say nothing that is needed.
    doc.fragments.retain(|fragment| fragment.decl.id.0 != "tract_core_properties");
    doc.graph_def
        .body
        .retain(|line| !matches!(&line.left, LValue::Identifier(name) if name.0.starts_with("tract_nnef_")));
    tensors.retain(|label, _| !label.0.starts_with("tract_nnef_"));
    doc.extension.retain(|(kind, _)| kind.0 != "tract_registry");
    let registries = ["tract_core", REGISTRY].into_iter().take(if stock { 1 } else { 2 });
    doc.extension.splice(0..0, registries.map(|registry| ("tract_registry".into(), registry.into())));
    if stock {
        doc.fragments.push(primitives::stock_matmul()?);
    }
    doc.fragments.sort_by(|a, b| a.decl.id.cmp(&b.decl.id));
    let mut text = Vec::new();
    Dumper::new(&framework, &mut text).document(&doc)?;
    let mut files = tensors
        .iter()
        .map(|(label, tensor)| Ok((format!("{}.dat", label.0), dat(tensor)?)))
        .collect::<TractResult<Vec<_>>>()?;
    files.sort();
    files.insert(0, (GRAPH.into(), text));
    Ok(files)
}
