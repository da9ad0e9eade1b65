//! Finds the sentence nearest in meaning to a query, with MiniLM in 13 MB.
//!
//! `cargo run --release --example sentence_search -- "how do I bake bread?"`
//!
//! The first run downloads the model and quantizes it, which takes about ten seconds.

use tract_quant::prelude::*;
use tract_quant::text::{Tokenizer, tokenizer_beside};

const MODEL: &str = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx";

const SENTENCES: [&str; 5] = [
    "Knead the dough, and leave it to rise for an hour.",
    "The train to the airport leaves every ten minutes.",
    "Cats sleep for most of the day.",
    "Interest rates went up again this spring.",
    "Restart the router if the light stays red.",
];

/// The mean of the tokens' vectors, at a length of 1.
fn embed(state: &mut TypedSimpleState, tokenizer: &Tokenizer, text: &str) -> TractResult<Vec<f32>> {
    let ids: Vec<i64> = tokenizer.frame(&tokenizer.encode(text)?).into_iter().map(i64::from).collect();
    let (shape, mask, types) = ([1, ids.len()], vec![1; ids.len()], vec![0; ids.len()]);
    let inputs = [ids, mask, types].into_iter().map(|values| Ok(Tensor::from_shape(&shape, &values)?.into()));
    let outputs = state.run(inputs.collect::<TractResult<_>>()?)?;
    let sum = outputs[0].to_plain_array_view::<f32>()?.sum_axis(tract_ndarray::Axis(1));
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    Ok(sum.iter().map(|value| value / length).collect())
}

fn main() -> TractResult<()> {
    let query = std::env::args().nth(1).unwrap_or("how do I bake bread?".into());
    let float = tract_quant::hub::fetch(MODEL, &["tokenizer.json"], &tract_quant::Silent)?;
    let quantized = tract_quant::default_output(&float, None);
    if !quantized.exists() {
        tract_quant::quantize_file(&float, &quantized, &Default::default())?;
    }

    let (mut state, tokenizer) =
        (tract_quant::load(&quantized)?.spawn()?, Tokenizer::open(&tokenizer_beside(&quantized))?);
    let (wanted, mut found) = (embed(&mut state, &tokenizer, &query)?, vec![]);
    for sentence in SENTENCES {
        let vector = embed(&mut state, &tokenizer, sentence)?;
        found.push((vector.iter().zip(&wanted).map(|(a, b)| a * b).sum::<f32>(), sentence));
    }
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    found.iter().for_each(|(cosine, sentence)| println!("{cosine:5.2}  {sentence}"));
    Ok(())
}
