//! Panics, turned into errors.
