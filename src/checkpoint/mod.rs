//! Files of named tensors with no graph: safetensors to read, and GGUF to write.

pub mod gguf;
mod safetensors;

pub use safetensors::{Checkpoint, Named};
