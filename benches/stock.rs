//! Stock tract's time on one thread, with every shape fixed to the input's: in float, and with `block_quant`.
//!
//! `cargo bench --bench stock -- MODEL.onnx INPUT.npz` prints a JSON object of milliseconds, with the reason
//! wherever tract cannot run the model.

use serde_json::{Value, json};
use std::time::Instant;
use tract_quant::prelude::*;
use tract_quant::tract_core::transform::get_transform;

fn load(path: &str, input: &str) -> TractResult<(TypedModel, TVec<TValue>)> {
    let mut model = onnx().with_ignore_value_info(true).with_ignore_output_shapes(true).model_for_path(path)?;
    let (mut arrays, mut inputs) = (tract_data::npz::NpzReader::new(std::fs::File::open(input)?)?, tvec!());
    for position in 0..model.inputs.len() {
        let array = arrays.get(&model.node(model.inputs[position].node).name)?;
        model.set_input_fact(position, InferenceFact::dt_shape_from_tensor(&array))?;
        inputs.push(array.into());
    }
    Ok((model.into_typed()?.into_decluttered()?, inputs))
}

fn time(mut model: TypedModel, inputs: &TVec<TValue>, transform: Option<&str>) -> TractResult<f64> {
    if let Some(transform) = transform.map(get_transform).transpose()?.flatten() {
        model.transform(&*transform)?;
    }
    let (mut state, mut times) = (model.into_optimized()?.into_runnable()?.spawn()?, vec![]);
    while times.len() < 3 || times.iter().sum::<f64>() < 500.0 {
        let start = Instant::now();
        state.run(inputs.clone())?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(times.into_iter().fold(f64::INFINITY, f64::min))
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with("--")).collect();
    let [path, input] = &args[..] else { return eprintln!("give a model and an .npz file") };
    let reason = |error: &TractError| Value::from(error.root_cause().to_string());
    let loaded = load(path, input);
    let [float, blocks] = [None, Some("block_quant")].map(|transform| match &loaded {
        Ok((model, inputs)) => time(model.clone(), inputs, transform).map_or_else(|error| reason(&error), Value::from),
        Err(error) => reason(error),
    });
    println!("{}", json!({ "tract-f32": float, "tract-block_quant": blocks }));
}
