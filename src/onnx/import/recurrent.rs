//! `RNN`, `GRU` and `LSTM`.

use super::entry::Entry;

pub const OPS: &[Entry] = &[];
