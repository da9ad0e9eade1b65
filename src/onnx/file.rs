//! Opening an ONNX file by mapping it, and refusing one that is not a usable model.

use super::proto::{Graph, Model, Node, Tensor, ValueInfo};
use super::{FORMAT_VERSION, MAX_DEPTH, Signature, VERSION_KEY, functions, order};
use bytes::Bytes;
use memmap2::Mmap;
use prost::Message;
use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};
use tract_core::internal::*;

/// A model whose tensors are all slices of its files, and whose nodes are in an order that runs.
pub struct File {
    pub(super) model: Model,
    pub(super) graph: Graph,
    maps: Maps,
}

#[derive(Default)]
struct Maps {
    folder: Option<PathBuf>,
    files: Vec<(PathBuf, Arc<Mmap>)>,
    len: usize,
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl File {
    pub fn open(path: &Path) -> TractResult<File> {
        let mut maps = Maps { folder: path.parent().map(Path::to_owned), ..Maps::default() };
        let bytes = maps.map(path)?;
        File::parse(bytes, maps).with_context(|| format!("{} is not a usable ONNX model", path.display()))
    }

    pub fn from_bytes(bytes: Bytes) -> TractResult<File> {
        let maps = Maps { len: bytes.len(), ..Maps::default() };
        File::parse(bytes, maps).context("the bytes are not a usable ONNX model")
    }

    /// The files of external data that the model at `path` names, whether or not they are there.
    #[cfg(feature = "hub")]
    pub fn external_locations(path: &Path) -> TractResult<std::collections::BTreeSet<String>> {
        let Ok(Model { graph: Some(mut graph), .. }) = Model::decode(Maps::default().map(path)?) else {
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

    fn parse(bytes: Bytes, mut maps: Maps) -> TractResult<File> {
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
        if let Some(version) = model.metadata(VERSION_KEY) {
            ensure!(
                version.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION),
                "it has format version {version:?}, and this tract-quant reads up to {FORMAT_VERSION}; upgrade it"
            );
        }
        let resolve = &mut |tensor: &mut Tensor| maps.resolve(tensor);
        model.functions.iter_mut().try_for_each(|function| each_tensor(&mut [], &mut function.node, resolve))?;
        each_tensor(&mut graph.initializer, &mut graph.node, resolve)?;
        functions::inline(&mut model, &mut graph)?;
        order::sort(&mut graph, &[])?;
        if model.ir_version < 4 {
            // These versions had to list every initializer as an input.
            let constants: HashSet<&str> = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
            graph.input.retain(|input| !constants.contains(input.name.as_str()));
        }
        Ok(File { model, graph, maps })
    }

    /// The size of the model and its external data.
    pub fn len(&self) -> usize {
        self.maps.len
    }

    /// The model's file, then those of its external data.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.maps.files.iter().map(|(path, _)| path.as_path())
    }

    /// The inputs that a caller must give.
    pub(super) fn inputs_declared(&self) -> Vec<&ValueInfo> {
        let constants: HashSet<&str> = self.graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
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

    /// Takes the pages read so far out of this process's memory. They come back when next read.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        for (_, map) in &self.maps.files {
            // SAFETY: the map is a read-only view of a file, so its pages come back unchanged.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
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
        if let Some((_, map)) = self.files.iter().find(|(known, _)| known == path) {
            return Ok(Bytes::from_owner(Shared(map.clone())));
        }
        ensure!(!path.is_dir(), "{} is a folder, not a file", path.display());
        // SAFETY: this crate replaces files by renaming and never writes into one. That no other
        // program does while a model is open is a stated limit.
        let map = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = Arc::new(map.with_context(|| format!("cannot read {}", path.display()))?);
        self.len += map.len();
        self.files.push((path.to_owned(), map.clone()));
        Ok(Bytes::from_owner(Shared(map)))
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
