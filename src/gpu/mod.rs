//! Running a transformer's ops on a GPU, through `wgpu`.
//!
//! `place` gathers the lowered ops that have a shader into regions. A region is one tract op: it
//! uploads its inputs, has `steps` record a dispatch for each op, submits them once, and downloads its
//! outputs. Arithmetic is in `f32`.

mod device;
mod place;
mod region;
mod steps;
mod weights;
mod workspace;

pub(crate) use device::Gpu;
pub use device::{Adapter, adapter};
pub(crate) use place::place;
pub(crate) use region::Region;

/// Written past the test harness, which hides what passing tests print.
#[cfg(test)]
fn say_skipped() {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "skipped: the GPU's limits and errors, as there is no adapter");
}
