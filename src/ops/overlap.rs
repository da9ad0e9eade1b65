//! Adding up the overlapping windows of a transposed convolution.
