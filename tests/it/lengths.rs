//! Lengths that only a run can tell.
