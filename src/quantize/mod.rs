//! The two ways to quantize: a file into a file, and a tract graph in place.

mod file;
mod finish;
mod gguf;
mod model;
mod nnef;
mod report;

pub use file::{default_output, quantize_file, quantize_file_with};
pub use model::{Quantize, quantize_model};
pub use report::{Report, TensorReport};

use crate::encode::Encoded;
use crate::plan::Plan;
use crate::site::{Reason, Site};
use finish::finish;
use tract_core::internal::*;

/// The blocks of a site that the plan quantizes: those it has, or else plain ones.
fn take_encoded(plan: &mut Plan, sites: &[Site], site: usize) -> TractResult<Option<Encoded>> {
    rule_if_some!(matrix = sites[site].as_float());
    plan.encoded[site].take().map_or_else(|| plan.choices[site].format.encode(matrix), |encoded| Ok(Some(encoded)))
}

fn ends_with(path: &std::path::Path, suffix: &str) -> bool {
    path.as_os_str().to_ascii_lowercase().as_encoded_bytes().ends_with(suffix.as_bytes())
}

fn already_quantized(sites: &[Site]) -> bool {
    sites.iter().any(|site| site.reason == Some(Reason::AlreadyQuantized))
}

/// Runs `work` on the pool that `options` ask for, with tract's panics turned into errors.
fn on_pool<T: Send>(options: &crate::Options, work: impl FnOnce() -> TractResult<T> + Send) -> TractResult<T> {
    ensure!(options.format != Some(crate::Format::Float), "the type to quantize to cannot be f32");
    ensure!(options.max_error.is_none_or(|error| error > 0.0), "the error budget must be above 0");
    ensure!(options.settings.device == crate::Device::Cpu, "quantizing runs on the processor only");
    crate::graph::guard(|| options.settings.pool()?.install(work))
}
