//! The two ways to quantize: a file into a file, and a tract graph in place.

mod file;
mod finish;
mod model;
mod nnef;
mod report;

pub use file::{default_output, quantize_file, quantize_file_with};
pub use model::{Quantize, quantize_model};
pub use report::{Report, TensorReport};

use crate::encode::{self, Encoded};
use crate::plan::Plan;
use crate::site::{Reason, Site};
use finish::finish;
use tract_core::internal::*;

/// The blocks of a site that the plan quantizes: those it has, or else scale search's.
fn take_encoded(plan: &mut Plan, sites: &[Site], site: usize) -> Option<Encoded> {
    let (matrix, bits) = (sites[site].as_float()?, plan.choices[site].format.bits()?);
    Some(plan.encoded[site].take().unwrap_or_else(|| encode::search(matrix, bits)))
}

fn already_quantized(sites: &[Site]) -> bool {
    sites.iter().any(|site| site.reason == Some(Reason::AlreadyQuantized))
}

/// Runs `work` on the pool that `options` ask for, with tract's panics turned into errors.
fn on_pool<T: Send>(options: &crate::Options, work: impl FnOnce() -> TractResult<T> + Send) -> TractResult<T> {
    ensure!(options.format != Some(crate::Format::Float), "the type to quantize to must be q4_0 or q8_0");
    ensure!(options.max_error.is_none_or(|error| error > 0.0), "the error budget must be above 0");
    crate::graph::guard(|| options.settings.pool()?.install(work))
}
