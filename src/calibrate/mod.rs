//! Running a float graph on samples, to learn which sites matter and how best to round each.
//!
//! A [`CalibrationGraph`] holds the graph. `select` chooses the samples, with `plausible` to say which readings of the
//! inputs the model responds to. `damage` measures each site's effect on the output. `walk` goes through the graph
//! once, and at each product `layer` has `moments` sum up its inputs and `fit` choose its blocks. `check` measures the result.
//! All sums run in an order that does not depend on the number of threads.

mod algebra;
mod capture;
mod check;
mod compare;
mod cost;
mod damage;
mod feedback;
mod fit;
mod graph;
mod history;
mod layer;
mod memory;
mod moments;
mod pass;
mod plausible;
mod select;
mod walk;

pub use capture::{capture, error_feedback};
pub use check::{Check, CheckedInputs, Findings};
pub use compare::{Comparison, SiteDamage, compare};
pub use damage::{coarse_damages, damages};
pub use graph::{CalibrationGraph, Import};
pub use layer::Target;
pub use memory::{MemoryBudget, usual_limit};
pub use select::{Likeness, Selection, read_samples, select_samples, settle};
pub use walk::walk;
