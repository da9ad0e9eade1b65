//! Ops that the fused transformer ops of ONNX and other runtimes need.
