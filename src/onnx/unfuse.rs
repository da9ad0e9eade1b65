//! Fused nodes of other runtimes, taken apart so that their weights are sites.
