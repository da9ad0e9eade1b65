//! A tract program's way in: quantize a `TypedModel` with the `quantize` transform, and run it.
//!
//! `cargo run --release --example transform [MODEL INPUTS.npz]`

use std::time::Duration;
use tract_quant::prelude::*;
use tract_quant::tract_core::transform::get_transform;
use tract_quant::{evaluate, samples};

fn main() -> TractResult<()> {
    let mut args = std::env::args().skip(1);
    let path = args.next().unwrap_or("models/digits.onnx".into());
    let inputs = args.next().unwrap_or("models/digits.npz".into());

    let mut model = onnx().model_for_path(path)?.into_typed()?;
    let sample = samples::read_npz(inputs, &model)?;
    let float = model.clone().into_optimized()?.into_runnable()?;

    model.transform(&*get_transform("quantize")?.expect("linking tract-quant registers the transform"))?;
    let optimized = model.clone().into_optimized()?.into_runnable()?;
    let fused = runtime_for_name("quant")?.expect("and the runtime").prepare(model)?;

    let fused = fused.typed_plan().expect("it is a tract plan");
    for (name, plan) in
        [("float, on tract", &float), ("quantized, into_optimized()", &optimized), ("quantized, on `quant`", fused)]
    {
        println!("{name:30}{:8.3} ms", evaluate::time(plan, &sample, 15, Duration::from_secs(1))?.median_ms);
    }
    Ok(())
}
