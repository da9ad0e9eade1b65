//! A model in either format, told apart by its first bytes.

use crate::graph::{Signature, input_names, output_names};
use crate::mapped::Mapped;
use crate::nnef::{Archive, is_archive};
#[cfg(feature = "onnx")]
use crate::onnx::{Document, File};
use crate::passes;
use crate::site::Site;
use bytes::Bytes;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub enum Stored {
    #[cfg(feature = "onnx")]
    Onnx(Box<Document>),
    Nnef(Box<Archive>, Option<Mapped>),
}

/// What a file says of its model, beside the graph.
pub struct Declared {
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    pub metadata: Vec<(String, String)>,
    /// NNEF has none.
    pub opset: Option<i64>,
}

impl Stored {
    pub fn open(path: &Path) -> TractResult<Stored> {
        let mapped = Mapped::open(path)?;
        let named = path.as_os_str().as_encoded_bytes().ends_with(crate::nnef::SUFFIX.as_bytes());
        Stored::new(mapped.bytes(), Some(mapped), named, &format!("{} is", path.display()))
    }

    pub fn from_bytes(bytes: Bytes) -> TractResult<Stored> {
        Stored::new(bytes, None, false, "the bytes are")
    }

    fn new(bytes: Bytes, mapped: Option<Mapped>, named_nnef: bool, subject: &str) -> TractResult<Stored> {
        if named_nnef || is_archive(&bytes) {
            let archive = Archive::new(bytes).with_context(|| format!("{subject} not a usable NNEF model"))?;
            return Ok(Stored::Nnef(archive.into(), mapped));
        }
        #[cfg(feature = "onnx")]
        {
            let file = File::new(bytes, mapped).with_context(|| format!("{subject} not a usable ONNX model"))?;
            Ok(Stored::Onnx(Document::new(file)?.into()))
        }
        #[cfg(not(feature = "onnx"))]
        bail!("{subject} not an NNEF model, and reading ONNX takes tract-quant's `onnx` feature")
    }

    /// Its graphs then draw the same random numbers each time, so that two models can be compared.
    pub fn with_fixed_seeds(self) -> Stored {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(mut document) => {
                document.file.fixed_seeds = true;
                Stored::Onnx(document)
            }
            nnef @ Stored::Nnef(..) => nnef,
        }
    }

    /// The portable graph, and the sites that its ops hold.
    pub fn import(&self) -> TractResult<TypedModel> {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => document.import(),
            Stored::Nnef(archive, _) => {
                let mut model = archive.graph(
                    (0..archive.entries().len()).map(|site| archive.weight(site)).collect::<TractResult<_>>()?,
                )?;
                if archive.described().is_none() {
                    passes::find(&mut model)?;
                }
                Ok(model)
            }
        }
    }

    /// The same for inputs such as these, with the branches that they settle inlined.
    #[cfg(feature = "onnx")]
    pub fn import_for(&self, inputs: &[TValue]) -> TractResult<TypedModel> {
        match self {
            Stored::Onnx(document) => document.import_for(inputs),
            Stored::Nnef(..) => self.import(),
        }
    }

    /// Every op, attribute and type that keeps the model from running.
    pub fn missing(&self) -> Vec<String> {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => document.template().missing(),
            Stored::Nnef(..) => vec![],
        }
    }

    /// In the order in which the ops of [`Stored::import`] number them.
    pub fn sites(&self) -> TractResult<Vec<Site>> {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => Ok(document.sites.clone()),
            Stored::Nnef(archive, _) if archive.described().is_none() => passes::find(&mut archive.graph(vec![])?),
            Stored::Nnef(archive, _) => (0..archive.entries().len()).map(|site| archive.site(site)).collect(),
        }
    }

    pub fn declared(&self) -> TractResult<Declared> {
        let archive = match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => {
                let file = &document.file;
                return Ok(Declared {
                    inputs: file.inputs(),
                    outputs: file.outputs(),
                    metadata: file.metadata(),
                    opset: Some(file.opset()),
                });
            }
            Stored::Nnef(archive, _) => archive,
        };
        if let Some((inputs, outputs, metadata)) = archive.described() {
            return Ok(Declared {
                inputs: inputs.into(),
                outputs: outputs.into(),
                metadata: metadata.into(),
                opset: None,
            });
        }
        let model = archive.graph(vec![])?;
        let describe = |names: Vec<String>, outlets: &[OutletId]| -> TractResult<Vec<Signature>> {
            names
                .into_iter()
                .zip(outlets)
                .map(|(name, &outlet)| Ok(Signature::of(name, model.outlet_fact(outlet)?)))
                .collect()
        };
        let (inputs, outputs) =
            (describe(input_names(&model), &model.inputs)?, describe(output_names(&model), &model.outputs)?);
        Ok(Declared { inputs, outputs, metadata: vec![], opset: None })
    }

    /// With any external data.
    pub fn len(&self) -> usize {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => document.file.len(),
            Stored::Nnef(archive, _) => archive.len(),
        }
    }

    fn maps(&self) -> &[Mapped] {
        match self {
            #[cfg(feature = "onnx")]
            Stored::Onnx(document) => document.file.maps(),
            Stored::Nnef(_, mapped) => mapped.as_slice(),
        }
    }

    /// The model's file, then those of its external data.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.maps().iter().map(|mapped| mapped.path.clone()).collect()
    }

    pub fn release_pages(&self) {
        self.maps().iter().for_each(Mapped::release_pages);
    }
}
