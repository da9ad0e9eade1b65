//! Telling the caller how far long work has got. The library itself never prints.

/// Receives progress, from any thread.
pub trait Progress: Sync {
    /// A stage of `total` units of work begins, and the one before it ends.
    fn stage(&self, name: &'static str, total: u64);
    fn advance(&self, units: u64);
}

/// Ignores progress.
#[derive(Clone, Copy, Debug)]
pub struct Silent;

impl Progress for Silent {
    fn stage(&self, _: &'static str, _: u64) {}
    fn advance(&self, _: u64) {}
}
