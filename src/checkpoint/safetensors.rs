//! A safetensors checkpoint: one file, or shards that an index lists.

use crate::mapped::Mapped;
use bytes::Bytes;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use tract_core::internal::*;
use tract_quant_kernels::{FloatMatrix, FloatType};

const INDEX: &str = ".safetensors.index.json";

pub struct Checkpoint {
    /// Shard after shard, in the order in which they are stored.
    pub tensors: Vec<Named>,
    pub metadata: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    pub shards: Vec<Mapped>,
    index: Option<PathBuf>,
}

pub struct Named {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: Dtype,
    pub bytes: Bytes,
}

#[derive(serde::Deserialize)]
struct Index {
    #[serde(default)]
    metadata: BTreeMap<String, serde_json::Value>,
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// The checkpoint's own name, if `path` is a `.safetensors` file, an index, or a folder with either.
    pub fn locate(path: &Path) -> Option<(PathBuf, String)> {
        let inside = [INDEX, ".safetensors"].map(|suffix| path.join(format!("model{suffix}")));
        let path = inside.into_iter().find(|file| file.is_file()).unwrap_or_else(|| path.to_owned());
        let name = path.file_name()?.to_string_lossy().into_owned();
        let stem = name.strip_suffix(INDEX).or(name.strip_suffix(".safetensors"))?;
        Some((path, stem.to_owned()))
    }

    /// Maps each shard once. `path` is as [`Checkpoint::locate`] gives it.
    pub fn open(path: &Path) -> TractResult<Checkpoint> {
        let mut all =
            Checkpoint { tensors: vec![], metadata: BTreeMap::new(), warnings: vec![], shards: vec![], index: None };
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            return all.add_shard(path).map(|()| all);
        }
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .with_context(|| format!("{} is not a safetensors index", path.display()))?;
        let mut by_shard = BTreeMap::<&str, Vec<&str>>::new();
        index.weight_map.iter().for_each(|(name, shard)| by_shard.entry(shard).or_default().push(name));
        for (shard, listed) in by_shard {
            let inside =
                Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(inside, "{} names the shard {shard:?}, which is not within its folder", path.display());
            let (shard, start) = (path.with_file_name(shard), all.tensors.len());
            all.add_shard(&shard)?;
            let held: BTreeMap<&str, ()> = all.tensors[start..].iter().map(|tensor| (&*tensor.name, ())).collect();
            if let Some(name) = listed.iter().find(|name| !held.contains_key(*name)) {
                bail!("{} lacks the tensor {name:?}, which {} says that it has", shard.display(), path.display());
            }
            let unlisted = held.keys().filter(|name| listed.binary_search(name).is_err());
            all.warnings.extend(unlisted.map(|name| {
                format!("{} has {name:?}, which the index does not list there. It is included.", shard.display())
            }));
        }
        let mut seen = std::collections::HashSet::new();
        if let Some(twice) = all.tensors.iter().find(|tensor| !seen.insert(&tensor.name)) {
            bail!("two shards of {} have a tensor named {:?}", path.display(), twice.name);
        }
        all.metadata.extend(
            index
                .metadata
                .into_iter()
                .map(|(key, value)| (key, value.as_str().map_or_else(|| value.to_string(), Into::into))),
        );
        all.index = Some(path.to_owned());
        Ok(all)
    }

    fn add_shard(&mut self, path: &Path) -> TractResult<()> {
        let shard = Mapped::open(path)?;
        let bytes = shard.bytes();
        let (header, metadata) = SafeTensors::read_metadata(&bytes).with_context(|| {
            format!("{} is not a safetensors file, or its header disagrees with its length", path.display())
        })?;
        let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
        tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        for (name, info) in tensors {
            let bytes = bytes.slice(8 + header + info.data_offsets.0..8 + header + info.data_offsets.1);
            self.tensors.push(Named { name, shape: info.shape.clone(), kind: info.dtype, bytes });
        }
        self.metadata.extend(metadata.metadata().clone().unwrap_or_default());
        self.shards.push(shard);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.as_ref().len()).sum()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.index.as_deref().into_iter().chain(self.shards.iter().map(|shard| &*shard.path))
    }

    pub fn release_pages(&self) {
        self.shards.iter().for_each(Mapped::release_pages);
    }
}

impl Named {
    pub fn float_type(&self) -> Option<FloatType> {
        match self.kind {
            Dtype::F32 => Some(FloatType::F32),
            Dtype::F16 => Some(FloatType::F16),
            Dtype::BF16 => Some(FloatType::Bf16),
            _ => None,
        }
    }

    pub fn type_name(&self) -> String {
        self.kind.to_string().to_lowercase()
    }

    /// Its floats, with the last axis as the columns.
    pub fn matrix(&self) -> Option<FloatMatrix> {
        let (kind, cols) =
            (self.float_type().filter(|_| !self.bytes.is_empty())?, self.shape.last().copied().unwrap_or(1));
        Some(FloatMatrix::new(self.bytes.clone(), kind, &[(self.bytes.len() / kind.size() / cols, cols)], &[(cols, 1)]))
    }

    /// Its elements as little-endian `f32`, unless tract has no such type or an integer would change.
    pub fn as_f32(&self) -> Option<Vec<u8>> {
        let datum_type = match self.kind {
            Dtype::BOOL | Dtype::U8 => DatumType::U8,
            Dtype::U16 => DatumType::U16,
            Dtype::U32 => DatumType::U32,
            Dtype::U64 => DatumType::U64,
            Dtype::I8 => DatumType::I8,
            Dtype::I16 => DatumType::I16,
            Dtype::I32 => DatumType::I32,
            Dtype::I64 => DatumType::I64,
            Dtype::BF16 => DatumType::BF16,
            Dtype::F32 => DatumType::F32,
            Dtype::F64 => DatumType::F64,
            _ => return None,
        };
        let mut tensor = Tensor::zero_dt(datum_type, &[self.bytes.len() / datum_type.size_of()]).ok()?;
        tensor.as_bytes_mut().copy_from_slice(&self.bytes);
        let floats = tensor.cast_to::<f32>().ok()?;
        (datum_type.is_float() || *floats.cast_to_dt(datum_type).ok()? == tensor).then(|| floats.as_bytes().to_vec())
    }
}
