//! Attention, rotary embeddings, and the fused ops of other runtimes.

use super::entry::Entry;

pub const OPS: &[Entry] = &[];
