//! Opening an ONNX file by mapping it, and refusing one that is not a usable model.

use super::proto::{Graph, Model, Node, Tensor, ValueInfo};
use super::{MAX_DEPTH, functions, order};
use crate::format::{VERSION_KEY, check_version};
use crate::graph::Signature;
use crate::mapped::Mapped;
use bytes::Bytes;
use prost::Message;
use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};
use tract_core::internal::*;

/// A model whose tensors are all slices of its files, and whose nodes are in an order that runs.
pub struct File {
    pub(super) model: Model,
    pub(super) graph: Graph,
    maps: Maps,
    /// Whether its graphs draw the same random numbers each time that they are loaded.
    pub fixed_seeds: bool,
}

struct Maps {
    folder: Option<PathBuf>,
    files: Vec<Mapped>,
    len: usize,
}

impl File {
    /// The files of external data that the model at `path` names, whether or not they are there.
    #[cfg(feature = "hub")]
    pub fn external_locations(path: &Path) -> TractResult<std::collections::BTreeSet<String>> {
        let Ok(Model { graph: Some(mut graph), .. }) = Model::decode(Mapped::open(path)?.bytes()) else {
            return Ok([].into());
        };
        let mut locations = std::collections::BTreeSet::new();
        each_tensor(&mut graph.initializer, &mut graph.node, &mut |tensor| {
            if tensor.data_location == 1 {
                locations.insert(location(tensor)?.to_owned());
            }
            Ok(())
        })?;
        Ok(locations)
    }

    /// `mapped` is the file that the bytes are, if they are one.
    pub fn new(bytes: Bytes, mapped: Option<Mapped>) -> TractResult<File> {
        let folder = mapped.as_ref().and_then(|mapped| mapped.path.parent()).map(Path::to_owned);
        let mut maps = Maps { folder, files: mapped.into_iter().collect(), len: bytes.len() };
        if let Some(kind) = other_kind(&bytes) {
            bail!("it is {kind}");
        }
        let mut model = Model::decode(bytes).map_err(|error| match error.to_string().contains("recursion limit") {
            true => anyhow!("its subgraphs nest more than {MAX_DEPTH} deep"),
            false => anyhow!("it is truncated, damaged or of another format"),
        })?;
        let mut graph = model.graph.take().context("it holds no graph")?;
        ensure!(!graph.output.is_empty(), "its graph has no outputs");
        ensure!(!model.opset_import.is_empty(), "it names no operator set, and may be truncated");
        model.metadata(VERSION_KEY).map(check_version).transpose()?;
        let resolve = &mut |tensor: &mut Tensor| maps.resolve(tensor);
        model.functions.iter_mut().try_for_each(|function| each_tensor(&mut [], &mut function.node, resolve))?;
        each_tensor(&mut graph.initializer, &mut graph.node, resolve)?;
        functions::inline(&mut model, &mut graph)?;
        super::unfuse::expose_weights(&model, &mut graph);
        order::sort(&mut graph, &[])?;
        if model.ir_version < 4 {
            // These versions had to list every initializer as an input.
            let constants: HashSet<&str> = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
            graph.input.retain(|input| !constants.contains(input.name.as_str()));
        }
        Ok(File { model, graph, maps, fixed_seeds: false })
    }

    /// The size of the model and its external data.
    pub fn len(&self) -> usize {
        self.maps.len
    }

    /// The model's file, then those of its external data.
    pub fn maps(&self) -> &[Mapped] {
        &self.maps.files
    }

    /// The inputs that a caller must give.
    pub(super) fn inputs_declared(&self) -> Vec<&ValueInfo> {
        let sparse = self.graph.sparse_initializer.iter().map(|sparse| &sparse.values);
        let constants: HashSet<&str> =
            self.graph.initializer.iter().chain(sparse).map(|tensor| &*tensor.name).collect();
        self.graph.input.iter().filter(|input| !constants.contains(input.name.as_str())).collect()
    }

    pub fn inputs(&self) -> Vec<Signature> {
        self.inputs_declared().into_iter().map(ValueInfo::signature).collect()
    }

    pub fn outputs(&self) -> Vec<Signature> {
        self.graph.output.iter().map(|output| output.signature()).collect()
    }

    pub fn opset(&self) -> i64 {
        self.model.opset()
    }

    /// The producer, then the model's own keys.
    pub fn metadata(&self) -> Vec<(String, String)> {
        let Model { producer_name, producer_version, metadata_props, .. } = &self.model;
        let producer = [("producer_name", producer_name), ("producer_version", producer_version)];
        let producer = producer.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value.clone()?)));
        producer.chain(metadata_props.iter().map(|entry| (entry.key.clone(), entry.value.clone()))).collect()
    }

    pub fn release_pages(&self) {
        self.maps.files.iter().for_each(Mapped::release_pages);
    }
}

fn other_kind(bytes: &[u8]) -> Option<&'static str> {
    Some(match bytes {
        [] => "empty",
        _ if bytes.starts_with(b"version https://git-lfs") => "a Git LFS pointer; run `git lfs pull` to get the model",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file, which holds no ONNX graph",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch checkpoint; export the model to ONNX first",
        [0x80, 2..=5, ..] => "a Python pickle, such as a PyTorch checkpoint; export the model to ONNX first",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors checkpoint, which holds no graph; export it to ONNX first",
        _ => return None,
    })
}

impl Maps {
    fn map(&mut self, path: &Path) -> TractResult<Bytes> {
        if let Some(known) = self.files.iter().find(|known| known.path == path) {
            return Ok(known.bytes());
        }
        let mapped = Mapped::open(path)?;
        self.len += mapped.as_ref().len();
        self.files.push(mapped.clone());
        Ok(mapped.bytes())
    }

    fn resolve(&mut self, tensor: &mut Tensor) -> TractResult<()> {
        if tensor.data_location == 1 {
            let data =
                self.external(tensor).with_context(|| format!("reading the external data of {:?}", tensor.name))?;
            (tensor.raw_data, tensor.data_location, tensor.external_data) = (Some(data), 0, vec![]);
        }
        tensor.normalize()
    }

    fn external(&mut self, tensor: &Tensor) -> TractResult<Bytes> {
        let number = |key: &str| {
            field(tensor, key).map(|text| text.parse::<usize>().with_context(|| format!("bad {key} {text:?}")))
        };
        let location = location(tensor)?;
        let path =
            self.folder.as_ref().context("a model with external data must be loaded from a path")?.join(location);
        let bytes = self.map(&path)?;
        let offset = number("offset").transpose()?.unwrap_or(0);
        let len = number("length").transpose()?.or(tensor.expected_bytes()?).context("it has no length")?;
        let end = offset.saturating_add(len);
        ensure!(
            end <= bytes.len(),
            "{} is too short: it has {} bytes, and {end} are needed",
            path.display(),
            bytes.len()
        );
        Ok(bytes.slice(offset..end))
    }
}

fn field<'a>(tensor: &'a Tensor, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

/// Only the name is checked: a Hugging Face cache links each file to somewhere outside its folder.
fn location(tensor: &Tensor) -> TractResult<&str> {
    let location = field(tensor, "location").context("it has no location")?;
    ensure!(
        Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        "its location {location:?} is not a relative path within the model's folder"
    );
    Ok(location)
}

fn each_tensor(
    initializers: &mut [Tensor],
    nodes: &mut [Node],
    visit: &mut dyn FnMut(&mut Tensor) -> TractResult<()>,
) -> TractResult<()> {
    initializers.iter_mut().try_for_each(&mut *visit)?;
    for node in nodes {
        let mut attributes =
            node.attribute.iter_mut().flat_map(|a| a.t.as_deref_mut().into_iter().chain(&mut a.tensors));
        attributes.try_for_each(&mut *visit)?;
        node.subgraphs_mut().try_for_each(|graph| each_tensor(&mut graph.initializer, &mut graph.node, visit))?;
    }
    Ok(())
}
