//! What a caller can ask of quantizing.

use crate::format::Format;
use crate::runtime::Settings;
use crate::samples::{InputRole, Source};
use serde::Deserialize;
use std::path::PathBuf;
use tract_core::internal::*;

/// The inputs that weights are fitted to, and checked on.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "PathBuf")]
pub enum Calibration {
    /// Made from what the graph shows.
    #[default]
    Generated,
    /// None: scale search alone, with no model run and nothing checked.
    None,
    /// An `.npz`, `.npy`, image or text file, or a folder of arrays or of images.
    Path(PathBuf),
    /// The inputs of some runs, each in the order that the model takes them.
    Samples(Vec<TVec<TValue>>),
}

/// `none`, or a path.
impl From<PathBuf> for Calibration {
    fn from(path: PathBuf) -> Calibration {
        if path.as_os_str().eq_ignore_ascii_case("none") { Calibration::None } else { Calibration::Path(path) }
    }
}

/// How to quantize. The default needs no data, and checks its result.
///
/// These are also the options of the `quantize` transform, where `format` is called `type` and
/// `calibration` is called `calibrate`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The format of every weight that can have it. Without it, weights are Q4_0 but for the few that
    /// cannot bear it.
    #[serde(rename = "type")]
    pub format: Option<Format>,
    #[serde(rename = "calibrate")]
    pub calibration: Calibration,
    /// Formats for the weights whose name, or one of whose nodes' names, matches a pattern with `*`
    /// and `?`. The last match wins.
    pub set: Vec<(String, Format)>,
    /// In bytes. What it leaves over Q4_0 is spent where it saves the most error.
    pub max_size: Option<usize>,
    /// KL divergence for logits, and relative error for any other output.
    pub max_error: Option<f64>,
    /// In bytes, about the most that calibrating may take. By default, three quarters of the machine's.
    pub max_memory: Option<usize>,
    /// Sizes for the symbolic dimensions of generated inputs, by name.
    pub dims: Vec<(String, usize)>,
    /// What inputs are for, by name, where the graph does not show it.
    pub roles: Vec<(String, InputRole)>,
    /// The lowest and highest values of inputs, by name.
    pub ranges: Vec<(String, [f32; 2])>,
    /// By default, `tokenizer.json` beside the model.
    pub tokenizer: Option<PathBuf>,
    /// Whether to plan and report, but change and write nothing.
    pub dry_run: bool,
    #[serde(skip)]
    pub settings: Settings,
    /// The folder in which to look for `tokenizer.json` and `preprocessor_config.json`. By default,
    /// the model's, if it is a file.
    pub beside: Option<PathBuf>,
}

impl Options {
    pub(crate) fn source(&self) -> Source {
        let path = if let Calibration::Path(path) = &self.calibration { Some(path.clone()) } else { None };
        let (dims, roles, ranges) = (self.dims.clone(), self.roles.clone(), self.ranges.clone());
        Source { path, dims, roles, ranges, tokenizer: self.tokenizer.clone(), beside: self.beside.clone() }
    }

    /// For a file's metadata, which must not give away the user's paths.
    pub(crate) fn to_json(&self) -> String {
        let calibrate = match self.calibration {
            Calibration::Generated => "generated",
            Calibration::None => "none",
            Calibration::Path(_) | Calibration::Samples(_) => "samples",
        };
        let Options { format, set, max_size, max_error, dims, roles, ranges, .. } = self;
        serde_json::json!({"type": format, "calibrate": calibrate, "set": set, "max_size": max_size, "max_error": max_error, "dims": dims, "roles": roles, "ranges": ranges}).to_string()
    }
}
