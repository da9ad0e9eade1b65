//! Measuring a model: how far its outputs are from another's, and how long it takes.

mod error;
mod outputs;
mod pairing;
mod tally;
mod timing;

pub use error::{Measures, OutputError, OutputKind, figure, worst_error, worst_output};
pub(crate) use error::{verdict, worst_damage, worst_excess};
pub(crate) use outputs::{Form, Output, describe, rounded_durations, scores_behind};
pub(crate) use tally::Tally;
pub use timing::{OpTime, Timing, peak_rss_bytes, profile, time};
