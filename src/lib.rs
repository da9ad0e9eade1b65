//! Quantize ONNX models to Q4_0 and Q8_0 blocks, and run them on tract with SIMD kernels.
//!
//! An app loads a quantized file and gets a tract runnable, which threads can share:
//!
//! ```
//! use tract_quant::prelude::*;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("digits.q4.onnx");
//! tract_quant::quantize_file("models/digits.onnx", &path, &Default::default())?;
//!
//! let model = tract_quant::load(&path)?;
//! let logits = model.run(tvec!(Tensor::zero::<f32>(&[1, 1, 8, 8])?.into()))?;
//! assert_eq!(logits[0].shape(), [1, 10]);
//! # Ok::<(), TractError>(())
//! ```
//!
//! A program that holds a `TypedModel` applies the [`Quantize`] transform, which is registered as
//! `quantize`, and runs the result on the [`QuantRuntime`], which is registered as `quant`:
//!
//! ```
//! use tract_quant::prelude::*;
//!
//! let mut model = tract_quant::tract_onnx::onnx().model_for_path("models/digits.onnx")?.into_typed()?;
//! model.transform(&tract_quant::Quantize::default())?;
//! let model = tract_quant::QuantRuntime.prepare(model)?;
//! # Ok::<(), TractError>(())
//! ```

#![cfg_attr(
    not(feature = "quantize"),
    allow(dead_code, unused_imports, reason = "loading shares its modules with quantizing")
)]

// Each group of modules imports only from the groups above it.

// Weights, sites and blocks.
pub mod encode;
mod format;
pub mod panic;
mod progress;
mod site;
mod weight;

// tract ops, and the passes that find sites in a graph, swap their weights and fuse the rest.
#[cfg(feature = "gpu")]
pub mod gpu;
mod graph;
mod ops;
mod passes;

// Files, and running them.
#[cfg(feature = "quantize")]
mod checkpoint;
mod decoder;
#[cfg(feature = "hub")]
pub mod hub;
mod inspect;
mod interface;
mod mapped;
mod nnef;
#[cfg(feature = "onnx")]
mod onnx;
mod runtime;
mod stored;
#[cfg(feature = "text")]
pub mod text;

// Samples, measuring on them, calibrating, planning, and the two ways to quantize.
#[cfg(feature = "quantize")]
mod calibrate;
#[cfg(feature = "quantize")]
pub mod evaluate;
#[cfg(feature = "quantize")]
pub mod lab;
#[cfg(feature = "quantize")]
pub mod output;
#[cfg(feature = "quantize")]
mod plan;
#[cfg(feature = "quantize")]
mod quantize;
#[cfg(feature = "quantize")]
pub mod samples;

#[cfg(feature = "quantize")]
pub use calibrate::{CheckedInputs, Comparison, SiteDamage, compare};
pub use decoder::{Decoder, Sampler};
pub use format::Format;
pub use graph::{Signature, inner_graph, input_names, output_names};
pub use inspect::{Inspection, WeightInfo, files_of, inspect};
#[cfg(feature = "quantize")]
pub use plan::{Calibration, Options};
pub use progress::{Progress, Silent};
#[cfg(feature = "quantize")]
pub use quantize::{Quantize, Report, TensorReport, default_output, quantize_file, quantize_file_with, quantize_model};
pub use runtime::{Device, QuantRuntime, Settings, import, load, load_bytes};
pub use site::Reason;

#[cfg(feature = "onnx")]
pub use tract_onnx;
pub use tract_quant_kernels as kernels;
pub use {tract_core, tract_linalg, tract_nnef};

/// tract's own prelude, with its ONNX importer where that feature is on.
pub mod prelude {
    #[cfg(not(feature = "onnx"))]
    pub use tract_core::prelude::*;
    #[cfg(feature = "onnx")]
    pub use tract_onnx::prelude::*;
}
