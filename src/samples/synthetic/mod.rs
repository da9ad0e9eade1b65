//! Made-up content that trained models respond to as they do to real data: images, print, sound and text.

mod pictures;
mod print;
mod sound;
mod spectrum;

pub use pictures::photograph;
pub use print::page;
pub use sound::{RATE, music, speech};
pub use spectrum::{log_mel, magnitudes};

use fastrand::Rng;

/// Passages of many kinds, a line each, that were written to calibrate on.
pub const TEXT: &str = include_str!("text.txt");

/// Close to a standard normal.
pub fn normal(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0
}

pub fn log_uniform(rng: &mut Rng, low: f32, high: f32) -> f32 {
    low * (high / low).powf(rng.f32())
}

fn uniform(rng: &mut Rng, low: f32, high: f32) -> f32 {
    low + (high - low) * rng.f32()
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    // A `usize` would be drawn differently on a 32-bit machine.
    &items[rng.u32(..items.len() as u32) as usize]
}
