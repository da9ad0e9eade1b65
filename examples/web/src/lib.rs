//! The digits model behind three functions that a page can call. `index.html` says how to build and serve it.

use std::sync::{Arc, LazyLock, Mutex};
use tract_quant::prelude::*;

const MODEL: &[u8] = include_bytes!("../../../models/digits.q4.nnef.tar");

static PIXELS: Mutex<[f32; 64]> = Mutex::new([0.0; 64]);
static RUNNABLE: LazyLock<Option<Arc<TypedRunnableModel>>> = LazyLock::new(|| tract_quant::load_bytes(MODEL).ok());
static SHARES: Mutex<[f32; 10]> = Mutex::new([0.0; 10]);

fn shares(pixels: &[f32; 64]) -> Option<[f32; 10]> {
    let outputs = RUNNABLE.as_ref()?.run(tvec!(Tensor::from_shape(&[1, 1, 8, 8], pixels).ok()?.into())).ok()?;
    let weights = outputs[0].try_as_plain_ram().ok()?.as_slice::<f32>().ok()?.as_array()?.map(f32::exp);
    Some(weights.map(|weight| weight / weights.iter().sum::<f32>()))
}

/// Sets one of the 8 by 8 pixels, from 0 for paper to 1 for ink.
#[unsafe(no_mangle)]
pub extern "C" fn set_pixel(index: usize, ink: f32) {
    if let Ok(mut pixels) = PIXELS.lock() {
        pixels[index % 64] = ink;
    }
}

/// Runs the model, and says whether that worked.
#[unsafe(no_mangle)]
pub extern "C" fn classify() -> bool {
    let found = PIXELS.lock().ok().and_then(|pixels| shares(&pixels));
    found.zip(SHARES.lock().ok()).map(|(found, mut kept)| *kept = found).is_some()
}

/// The probability of a digit in the last run.
#[unsafe(no_mangle)]
pub extern "C" fn probability(digit: usize) -> f32 {
    SHARES.lock().map_or(0.0, |shares| shares[digit % 10])
}
