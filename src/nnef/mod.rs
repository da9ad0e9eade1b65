//! NNEF, tract's own deployment format, as one tar file. `docs/format.md` describes it.

mod archive;
mod conditions;
#[cfg(feature = "quantize")]
mod dims;
mod manifest;
mod primitives;
mod standard;
mod tensors;
#[cfg(feature = "quantize")]
mod write;

pub use archive::{Archive, is_archive};
#[cfg(feature = "quantize")]
pub use write::{Description, write};

/// The name that an NNEF file ends with.
pub const SUFFIX: &str = ".nnef.tar";

const GRAPH: &str = "graph.nnef";
