//! The table of ONNX ops. A node is imported only if an entry honours all of it.

use super::entry::Entry;
use super::{recurrent, standard, transformer};
use crate::onnx::proto::Node;

const LISTS: &[&[Entry]] = &[standard::OPS, transformer::OPS, recurrent::OPS];

pub fn entries() -> impl Iterator<Item = &'static Entry> {
    LISTS.iter().copied().flatten()
}

/// The entry of the node's op in that version of its domain.
pub fn find(node: &Node, opset: i64) -> Option<&'static Entry> {
    entries().find(|entry| {
        entry.op_type == node.op_type
            && entry.domain == node.domain_name()
            && (entry.opsets[0]..=entry.opsets[1]).contains(&opset)
    })
}
