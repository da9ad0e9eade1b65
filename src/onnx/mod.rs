//! ONNX files: mapping them, finding their sites, writing them with blocks, and importing them.

mod activation;
mod builder;
mod constant;
mod dequantized;
mod document;
mod einsum;
mod file;
mod find;
mod forms;
mod functions;
mod import;
mod order;
mod proto;
mod recognize;
mod recurrent;
mod rewrite;
mod tensor;
mod unfuse;
mod uses;

mod write;

pub use document::Document;
pub use file::File;
pub use forms::Stored;
pub use write::Layout;

/// The metadata key of the activation choices.
const ACTIVATIONS_KEY: &str = "tract_quant.activations";

/// The limits on the nodes of a model, with its functions expanded, and on graphs and calls within each other.
const MAX_NODES: usize = 250_000;
const MAX_DEPTH: usize = 24;

/// The domain of the functions that decode blocks.
const DOMAIN: &str = "tract_quant";
const MICROSOFT: &str = "com.microsoft";
