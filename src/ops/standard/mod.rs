//! Standard ONNX ops that tract lacks.
