//! The standard ops that compute on values.

use super::entry::Entry;

pub const OPS: &[Entry] = &[];
