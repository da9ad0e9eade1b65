//! Reads a picture of a digit, with a model that is part of the program and no ONNX code.
//!
//! `cargo run --release --no-default-features --example embedded_classifier`

use tract_quant::prelude::*;

/// From `tract-quant quantize models/digits.onnx -o models/digits.q4.nnef.tar`.
const MODEL: &[u8] = include_bytes!("../models/digits.q4.nnef.tar");

const PICTURE: [&str; 8] = [
    "..+##+..", //
    "..#++#+.", //
    ".....#+.", //
    "...+##..", //
    "....+#+.", //
    ".....+#.", //
    "..#++##.", //
    "..+##+..", //
];

fn main() -> TractResult<()> {
    let ink = |pixel: char| ".+#".find(pixel).unwrap_or(0) as f32 / 2.0;
    let pixels: Vec<f32> = PICTURE.iter().flat_map(|row| row.chars().map(ink)).collect();

    let model = tract_quant::load_bytes(MODEL)?;
    let outputs = model.run(tvec!(Tensor::from_shape(&[1, 1, 8, 8], &pixels)?.into()))?;

    let logits = outputs[0].try_as_plain_ram()?.as_slice::<f32>()?;
    println!("{}\nis a {}", PICTURE.join("\n"), tract_quant::Sampler::greedy().pick(logits));
    Ok(())
}
