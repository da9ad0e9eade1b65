//! Measuring a model: how far its outputs are from another's, and how long it takes.

mod error;
mod timing;

pub use error::{OutputError, worst_error};
pub(crate) use error::{Tally, judged_outputs, worst_damage};
pub use timing::{OpTime, Timing, peak_rss_bytes, profile, time};
