//! Reading a tar file in place.

use super::manifest::{self, Entry, Manifest, label};
use super::primitives::{self, MATMUL, REGISTRY, Weights};
use super::{GRAPH, tensors};
use crate::graph::{Signature, set_output_names};
use crate::site::Site;
use crate::weight::Weight;
use bytes::Bytes;
use tract_nnef::ProtoModel;
use tract_nnef::internal::*;
use tract_quant_kernels::FloatType;

/// The kinds of op that a weight can be listed for.
const OPS: [&str; 9] = ["Gather", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM"];

/// A model's inputs, outputs and metadata.
type Described<'a> = (&'a [Signature], &'a [Signature], &'a [(String, String)]);

pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar") || bytes.starts_with(manifest::NAME.as_bytes())
}

pub struct Archive {
    bytes: Bytes,
    files: HashMap<String, Bytes>,
    /// Stock tract writes none.
    manifest: Option<Manifest>,
}

impl Archive {
    pub fn new(bytes: Bytes) -> TractResult<Archive> {
        const BROKEN: &str = "it is truncated or damaged";
        let (mut files, mut manifest, mut checksum) = (HashMap::new(), None, crc32fast::Hasher::new());
        for entry in tar::Archive::new(std::io::Cursor::new(&bytes)).entries_with_seek()? {
            let entry = entry.map_err(|_| anyhow!(BROKEN))?;
            let (start, name) = (entry.raw_file_position(), String::from_utf8_lossy(&entry.path_bytes()).into_owned());
            let end = start.checked_add(entry.size()).filter(|&end| end <= bytes.len() as u64).context(BROKEN)?;
            let file = bytes.slice(start as usize..end as usize);
            if name.ends_with(".dat") {
                tensors::Dat::new(&file).with_context(|| format!("its {name} is damaged"))?;
            }
            match name.as_str() {
                manifest::NAME => manifest = Some(Manifest::parse(&file)?),
                _ if name.starts_with("weights/") => _ = files.insert(name, file),
                _ => {
                    checksum.update(&file);
                    files.insert(name, file);
                }
            }
        }
        ensure!(
            manifest.as_ref().is_none_or(|whole| (whole.entries, whole.crc32) == (files.len(), checksum.finalize())),
            BROKEN
        );
        ensure!(files.keys().any(|name| name.ends_with(GRAPH)), "it is a tar file with no {GRAPH}");
        Ok(Archive { bytes, files, manifest })
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Its inputs, outputs and metadata, if it has them on record.
    pub fn described(&self) -> Option<Described<'_>> {
        self.manifest.as_ref().map(|manifest| (&*manifest.inputs, &*manifest.outputs, &*manifest.metadata))
    }

    pub fn entries(&self) -> &[Entry] {
        self.manifest.as_ref().map_or(&[], |manifest| &manifest.weights)
    }

    fn parts(&self, site: usize) -> [Option<&Bytes>; 3] {
        tensors::PARTS.map(|suffix| self.files.get(&(label(site) + suffix)))
    }

    pub fn weight(&self, site: usize) -> TractResult<Arc<Weight>> {
        let entry = &self.entries()[site];
        if let Some(listed) = entry.crc32 {
            let mut checksum = crc32fast::Hasher::new();
            self.parts(site).iter().flatten().for_each(|file| checksum.update(file));
            ensure!(checksum.finalize() == listed, "weight {:?} is damaged: its checksum differs", entry.name);
        }
        let values = tensors::load(entry, &self.parts(site)).with_context(|| format!("weight {:?}", entry.name))?;
        Ok(Weight::new(site, entry.groups, values))
    }

    /// A weight of the right shape with no values, to build the graph with while the real one is read.
    pub fn stand_in(&self, site: usize) -> TractResult<Arc<Weight>> {
        let (entry, file) = (&self.entries()[site], self.parts(site)[0].context("a weight is missing")?);
        let rows = tensors::Dat::new(file)?.dims.first().copied().unwrap_or(0);
        ensure!(
            entry.groups > 0 && (1..=2 * file.len()).contains(&entry.columns),
            "weight {:?} is damaged",
            entry.name
        );
        Ok(Weight::stand_in(site, entry.groups, rows, entry.columns))
    }

    pub fn site(&self, site: usize) -> TractResult<Site> {
        let (entry, weight) = (&self.entries()[site], self.weight(site)?);
        let (shape, ops) = (vec![weight.rows(), weight.cols()], OPS.into_iter().filter(|op| entry.has(op)));
        let bytes = self.parts(site).iter().flatten().map(|file| file.len()).sum();
        let (name, users, float_type) = (entry.name.clone(), vec![entry.name.clone()], FloatType::F32);
        Ok(Site {
            name,
            ops: ops.collect(),
            users,
            shape,
            bytes,
            float_type,
            weight: Some(weight),
            reason: entry.reason(),
        })
    }

    /// The graph, with these weights by site.
    pub fn graph(&self, weights: Vec<Arc<Weight>>) -> TractResult<TypedModel> {
        let framework = primitives::framework();
        let Some(manifest) = &self.manifest else { return framework.model_for_read(&mut &self.bytes[..]) };
        let text = std::str::from_utf8(self.files.get(GRAPH).context("it has no graph")?)?;
        let mut doc = tract_nnef::ast::parse::parse_document(text)?;
        doc.fragments.retain(|fragment| fragment.decl.id.0 != MATMUL);
        doc.extension.push(("tract_registry".into(), REGISTRY.into()));
        let constants = self.files.iter().filter(|(name, _)| !name.starts_with("weights/"));
        let tensors = constants.filter_map(|(name, file)| Some((name.strip_suffix(".dat")?, file)));
        let tensors =
            tensors.map(|(label, file)| Ok((label.into(), tract_nnef::tensors::read_tensor(&file[..])?.into())));
        let weights: Arc<dyn Resource> =
            Arc::new(Weights(weights.into_iter().map(|weight| (label(weight.site), weight)).collect()));
        let (tensors, resources) = (tensors.collect::<TractResult<_>>()?, [(REGISTRY.into(), weights)].into());
        let mut model = framework.model_for_proto_model(&ProtoModel { doc, tensors, quantization: None, resources })?;

        ensure!(
            (model.inputs.len(), model.outputs.len()) == (manifest.inputs.len(), manifest.outputs.len()),
            "its {} is damaged",
            manifest::NAME
        );
        for (position, input) in manifest.inputs.iter().enumerate() {
            let id = model.inputs[position].node;
            model.node_mut(id).name = input.name.clone();
        }
        super::conditions::restore(&manifest.conditions, &mut model);
        set_output_names(&mut model, manifest.outputs.iter().map(|output| output.name.clone()).collect());
        Ok(model)
    }
}
