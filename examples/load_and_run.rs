//! An app's way in: load a file, quantized or not, and run it.
//!
//! `cargo run --release --example load_and_run [MODEL INPUTS.npz]`

use std::time::Duration;
use tract_quant::prelude::*;
use tract_quant::{evaluate, samples};

fn main() -> TractResult<()> {
    let mut args = std::env::args().skip(1);
    let path = args.next().unwrap_or("models/digits.onnx".into());
    let inputs = args.next().unwrap_or("models/digits.npz".into());

    let model = tract_quant::load(path)?;
    let sample = samples::read_npz(inputs, model.model())?;

    // Threads share the model. Each keeps a state of its own, and uses it for all its runs.
    let mut state = model.spawn()?;
    let outputs = state.run(sample.inputs.clone())?;

    println!("{} has shape {:?}", tract_quant::output_names(model.model())[0], outputs[0].shape());
    println!("{:.3} ms a run", evaluate::time(&model, &sample, 15, Duration::from_secs(1))?.median_ms);
    Ok(())
}
