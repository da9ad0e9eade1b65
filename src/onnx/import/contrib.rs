//! ONNX Runtime's own products, convolutions and lookups.

use super::entry::Entry;

pub const OPS: &[Entry] = &[];
