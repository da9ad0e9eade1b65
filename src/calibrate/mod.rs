//! Running a float graph on samples, to learn which sites matter and how best to round each.
//!
//! A [`Rig`] holds the graph. `damage` measures each site's effect on the output. `walk` goes through
//! the graph once, and at each product has `moments` sum up its inputs and `fit` choose its blocks.
//! All sums run in an order that does not depend on the number of threads.

mod algebra;
mod capture;
mod compare;
mod damage;
mod draw;
mod feedback;
mod fit;
mod moments;
mod pass;
mod rig;
mod room;
mod walk;

pub use capture::{capture, error_feedback};
pub use compare::{Comparison, SiteDamage, compare};
pub use damage::{coarse_damages, damages};
pub use draw::{Drawn, Likeness, draw};
pub use rig::{Reference, Rig};
pub use room::{Room, usual_limit};
pub use walk::{Target, walk};
