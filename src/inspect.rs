//! What a model file holds.

#[cfg(feature = "quantize")]
use crate::checkpoint::{Checkpoint, Named};
use crate::format::precision_name;
use crate::graph::{Signature, quantized_share};
use crate::interface::Interface;
use crate::ops::Dispatch;
use crate::panic::guard;
use crate::passes;
use crate::site::{Reason, Site};
use crate::stored::{Declared, Stored};
use crate::weight::{Arithmetic, Values};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// With its external data.
    pub bytes: usize,
    /// `ONNX`, `NNEF` or `safetensors`.
    pub format: &'static str,
    /// Only ONNX has one.
    pub opset: Option<i64>,
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    pub metadata: BTreeMap<String, String>,
    pub tensors: Vec<WeightInfo>,
    /// Of the file's bytes, those of quantized weights.
    pub quantized_bytes_share: f64,
    /// Of the multiply-adds that involve a weight, on an input of the usual size, those that run on
    /// the quantized kernels.
    pub quantized_macs_share: Option<f64>,
    /// Why the model cannot be run, if it cannot.
    pub problem: Option<String>,
    /// Every op, attribute and type in it that is not supported, with the first place that has it.
    pub unsupported: Vec<String>,
    /// Why the graph is typed only when its inputs arrive, if it is. The first run of each size is then slower.
    pub deferred: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WeightInfo {
    pub name: String,
    /// The kinds of op that use it, joined by `+`.
    pub op: String,
    pub shape: Vec<usize>,
    pub format: String,
    /// How its products round their activations.
    pub activations: Option<&'static str>,
    pub bytes: usize,
}

impl WeightInfo {
    pub(crate) fn new(site: &Site) -> WeightInfo {
        let activations = match site.weight.as_ref().map(|weight| &weight.values) {
            Some(Values::Blocks(matrix)) if site.ops != ["Gather"] => Some(precision_name(matrix.activations)),
            _ => None,
        };
        let (name, op, shape) = (site.name.clone(), site.ops.join("+"), site.shape.clone());
        WeightInfo { name, op, shape, format: site.format_name(), activations, bytes: site.bytes }
    }
}

/// The files that make up the model at `path`: itself, then those of its external data.
pub fn files_of(path: impl AsRef<Path>) -> TractResult<Vec<PathBuf>> {
    Ok(Stored::open(path.as_ref())?.paths())
}

/// Describes the model at `path`. `dims` fixes symbolic dimensions for counting multiply-adds.
pub fn inspect(path: impl AsRef<Path>, dims: &[(String, usize)]) -> TractResult<Inspection> {
    #[cfg(feature = "quantize")]
    if let Some((path, _)) = Checkpoint::locate(path.as_ref()) {
        return Ok(describe_checkpoint(Checkpoint::open(&path)?));
    }
    let stored = Stored::open(path.as_ref())?;
    let lowered = guard(|| {
        let mut model = stored.import()?;
        passes::lower(&mut model, Arithmetic::default())?;
        Ok(model)
    });
    let deferred = lowered.as_ref().ok().and_then(|model| Dispatch::of(model)?.general.clone().err());
    let (quantized_macs_share, problem) = match lowered {
        Ok(model) => {
            let interface = Interface::new(&model, dims)?;
            (quantized_share(&model, &interface.symbols(interface.usual_extent())), None)
        }
        Err(error) => (None, Some(format!("{error:#}"))),
    };
    let (sites, Declared { inputs, outputs, metadata, opset }) = guard(|| Ok((stored.sites()?, stored.declared()?)))?;
    let quantized: usize =
        sites.iter().filter(|site| site.reason == Some(Reason::AlreadyQuantized)).map(|site| site.bytes).sum();
    Ok(Inspection {
        bytes: stored.len(),
        format: if opset.is_some() { "ONNX" } else { "NNEF" },
        opset,
        inputs,
        outputs,
        metadata: metadata.into_iter().collect(),
        tensors: sites.iter().map(WeightInfo::new).collect(),
        quantized_bytes_share: quantized as f64 / stored.len() as f64,
        quantized_macs_share,
        unsupported: if problem.is_some() { stored.missing() } else { vec![] },
        problem,
        deferred,
    })
}

#[cfg(feature = "quantize")]
fn describe_checkpoint(checkpoint: Checkpoint) -> Inspection {
    let describe = |tensor: &Named| WeightInfo {
        name: tensor.name.clone(),
        op: String::new(),
        shape: tensor.shape.clone(),
        format: tensor.type_name(),
        activations: None,
        bytes: tensor.bytes.len(),
    };
    Inspection {
        bytes: checkpoint.len(),
        format: "safetensors",
        opset: None,
        inputs: vec![],
        outputs: vec![],
        tensors: checkpoint.tensors.iter().map(describe).collect(),
        metadata: checkpoint.metadata,
        quantized_bytes_share: 0.0,
        quantized_macs_share: None,
        problem: Some("a checkpoint holds no graph".into()),
        unsupported: vec![],
        deferred: None,
    }
}
