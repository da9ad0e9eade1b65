//! The laboratory: what each way of rounding does to a weight, and how fast a product can be.
//!
//! ```
//! use tract_quant::lab::{self, Distribution, Problem};
//!
//! let weights = Distribution::Laplace.matrix(64, 256, 1);
//! let problem = Problem::new("laplace", weights, Distribution::Gaussian.matrix(128, 256, 2), None)?;
//! let scores = lab::compare(&problem, &lab::standard_approaches(), &*lab::approach("q4_0")?)?;
//! assert!(scores.iter().any(|score| score.name == "q4_0-search" && score.ratio < 1.0));
//! # Ok::<(), tract_quant::prelude::TractError>(())
//! ```

mod approaches;
mod importance;
mod matvec;
mod problem;
mod score;
mod sources;

pub use approaches::{Approach, Evidence, Rounded, approach, standard_approaches};
pub use matvec::{Matvec, MatvecResult, matvec};
pub use problem::{Distribution, Matrix, Problem};
pub use score::{Score, compare, pool};
pub use sources::Sources;
