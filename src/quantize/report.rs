//! What quantizing did.

use crate::calibrate::{CheckedInputs, Findings};
use crate::encode::Encoded;
use crate::evaluate::{OutputError, worst_error};
use crate::format::{Format, precision_name};
use crate::inspect::WeightInfo;
use crate::plan::{Outcome, Plan};
use crate::samples::Origin;
use crate::site::{Reason, Site};
use serde::Serialize;
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// How close the result is to the original, or why that is not known, in plain words.
    pub verdict: String,
    /// Why this runtime cannot run the model, if it cannot.
    pub problem: Option<String>,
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
    /// That of the worst output, on the worst kind of held-out input.
    pub error: Option<f64>,
    pub inputs: Option<Origin>,
    /// The number of held-out samples.
    pub samples: usize,
    /// Each kind of input apart.
    pub checks: Vec<CheckedInputs>,
    /// On the kind of input with the largest error.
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
            verdict: plan.verdict(),
            problem: if let Outcome::CannotRun(problem) = &plan.outcome { Some(problem.clone()) } else { None },
            files: vec![],
            original_bytes: 0,
            quantized_bytes: 0,
            compression_ratio: 1.0,
            shards: None,
            error: None,
            inputs: None,
            samples: 0,
            checks: vec![],
            outputs: vec![],
            float_ms: None,
            quantized_ms: None,
            max_mse: 0.0,
            tensors: sites.iter().zip(&plan.choices).map(tensor).collect(),
            notes: plan.notes.clone(),
        };
        if let Some(checked) = plan.checked() {
            report.set_findings(checked.findings.clone());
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

    pub(super) fn set_findings(&mut self, findings: Findings) {
        (self.verdict, self.samples, self.inputs) = (findings.verdict(), findings.samples(), Some(findings.origin));
        (self.error, self.checks, self.outputs) =
            (Some(worst_error(&findings.outputs)), findings.checks, findings.outputs);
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
