//! What quantizing did.

use crate::encode::Encoded;
use crate::evaluate::{OutputError, worst_error};
use crate::format::{Format, precision_name};
use crate::inspect::WeightInfo;
use crate::plan::Plan;
use crate::samples::Origin;
use crate::site::{Reason, Site};
use serde::Serialize;
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The files written.
    #[serde(serialize_with = "lossy_paths")]
    pub files: Vec<PathBuf>,
    /// Of the file with its external data or, for a graph, of its weights.
    pub original_bytes: usize,
    pub quantized_bytes: usize,
    pub compression_ratio: f64,
    /// The files of a safetensors checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<usize>,
    /// On held-out inputs: KL divergence for logits, and relative error for any other output.
    pub error: Option<f64>,
    pub inputs: Option<Origin>,
    pub outputs: Vec<OutputError>,
    /// The time of one run on one of those inputs, before and after.
    pub float_ms: Option<f64>,
    pub quantized_ms: Option<f64>,
    /// The largest `mse` of the tensors.
    pub max_mse: f64,
    pub tensors: Vec<TensorReport>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorReport {
    /// As it is after quantizing.
    #[serde(flatten)]
    pub weight: WeightInfo,
    /// Why it is not in the smallest format, or in the one asked for.
    pub reason: Option<Reason>,
    /// The mean squared difference between the weights and their blocks.
    pub mse: f64,
}

fn lossy_paths<S: serde::Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

impl Report {
    /// A report of no change, which [`Report::record`] and [`Report::set_sizes`] complete.
    pub(super) fn new(sites: &[Site], plan: &Plan) -> Report {
        let tensor = |(site, choice): (&Site, &crate::plan::Choice)| TensorReport {
            weight: WeightInfo::new(site),
            reason: choice.reason,
            mse: 0.0,
        };
        let mut report = Report {
            files: vec![],
            original_bytes: 0,
            quantized_bytes: 0,
            compression_ratio: 1.0,
            shards: None,
            error: None,
            inputs: plan.checked.as_ref().map(|checked| checked.origin),
            outputs: vec![],
            float_ms: None,
            quantized_ms: None,
            max_mse: 0.0,
            tensors: sites.iter().zip(&plan.choices).map(tensor).collect(),
            notes: plan.notes.clone(),
        };
        if let Some(checked) = &plan.checked {
            report.set_errors(checked.outputs.clone());
        }
        if super::already_quantized(sites) {
            report.notes.push(
                "The model was already quantized. Those weights are as they were, and the error is against that model."
                    .into(),
            );
        } else if plan.choices.iter().all(|choice| choice.format.bits().is_none()) {
            report.notes.push("No weight was quantized.".into());
        }
        report
    }

    pub(super) fn set_errors(&mut self, outputs: Vec<OutputError>) {
        (self.error, self.outputs) = (Some(worst_error(&outputs)), outputs);
    }

    pub(super) fn set_sizes(&mut self, original: usize, quantized: usize) {
        (self.original_bytes, self.quantized_bytes) = (original, quantized);
        self.compression_ratio = original.max(1) as f64 / quantized.max(1) as f64;
    }

    pub(super) fn record(&mut self, site: usize, format: Format, encoded: &Encoded) {
        let TensorReport { weight, mse, .. } = &mut self.tensors[site];
        (weight.format, weight.bytes) = (format.to_string(), format.bytes(encoded.matrix.rows, encoded.matrix.cols));
        weight.activations =
            (!matches!(&*weight.op, "" | "Gather")).then(|| precision_name(encoded.matrix.activations));
        (*mse, self.max_mse) = (encoded.mse, self.max_mse.max(encoded.mse));
    }
}
