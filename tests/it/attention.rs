//! Attention, through the fusion and the kernels.
