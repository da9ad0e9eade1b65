//! Packing and SIMD arithmetic for block-quantized weights, on plain slices.
//!
//! A [`QuantizedMatrix`] or a [`FloatMatrix`] is [`Packed`] into panels for one [`Kernel`], and
//! [`multiply`] runs rows of activations over it on a [`Team`] of threads. [`attention`] and
//! [`rows`] hold the arithmetic that sits between a model's products.
//!
//! Each algorithm is written once over the `Simd` trait. An instruction set is one file under
//! `simd/` and one line in `kernel.rs`. Shapes that do not fit each other are the caller's bug,
//! and panic.

pub mod attention;
mod buffer;
mod filter;
mod interleave;
mod kernel;
mod lanes;
mod layout;
pub mod limits;
mod math;
mod matrix;
mod pack;
mod product;
pub mod recurrent;
pub mod rows;
mod search;
mod simd;
mod storage;
mod team;
mod tile;
mod window;

pub use filter::Filter;
pub use interleave::split_nibbles;
pub use kernel::Kernel;
pub use math::Activation;
pub use matrix::{BLOCK, Bits, FloatMatrix, FloatType, GROUP, HALF_BLOCK, Precision, QuantizedMatrix, Scales};
pub use pack::Packed;
pub use product::{Affine, Input, Product, multiply};
pub use search::{UNITS, best_multiples, best_scales};
pub use simd::ROUNDER;
pub use team::Team;
pub use window::{Axis, Window};
