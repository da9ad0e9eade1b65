//! What `generate` takes from the files beside a model.

use crate::bad_input::refused;
use crate::decoding::write_language_model;
use crate::{Folder, json};
use serde_json::{Value, json};

fn generate(model: &str, flags: &[&str]) -> Value {
    json(&[&["generate", model, "--prompt", "w3 w9", "--tokens", "24"], flags].concat())
}

#[test]
fn an_ordinary_token_can_end_the_text() {
    let folder = Folder::new();
    let model = write_language_model(&folder);
    let whole = generate(&model, &["--seed", "1"]);
    let words: Vec<&str> = whole["text"].as_str().unwrap().split_whitespace().collect();
    let (end, before): (u32, _) = (words[9][1..].parse().unwrap(), words.iter().position(|word| *word == words[9]));
    assert_eq!(whole["finish_reason"], "length");
    for (name, ends) in [("config.json", json!(end)), ("generation_config.json", json!([999, end]))] {
        folder.write("config.json", r#"{"eos_token_id": 999}"#);
        folder.write(name, json!({"eos_token_id": ends}).to_string());
        let cut = generate(&model, &["--seed", "1"]);
        assert_eq!((&cut["tokens"], &cut["finish_reason"]), (&json!(before), &json!("stop")));
    }
    folder.write("generation_config.json", r#"{"eos_token_id": "end"}"#);
    refused(&folder, &["generate", &model, "--prompt", "w1"], &["generation_config.json", "eos_token_id"]);
}

#[test]
fn sampling_without_a_seed_varies_and_can_be_repeated() {
    let folder = Folder::new();
    let model = write_language_model(&folder);
    let [a, b] = [(); 2].map(|()| generate(&model, &["--temperature", "5"]));
    assert_ne!(a["text"], b["text"]);
    assert_eq!(generate(&model, &["--temperature", "5", "--seed", &a["seed"].to_string()])["text"], a["text"]);
}

#[test]
fn the_positions_of_the_configuration_hold() {
    let folder = Folder::new();
    let model = write_language_model(&folder);
    folder.write("config.json", r#"{"max_position_embeddings": 4}"#);
    refused(&folder, &["generate", &model, "--prompt", "w1 w2 w3 w4 w5"], &["5 tokens", "positions for 4"]);
    let cut = generate(&model, &[]);
    assert_eq!((&cut["tokens"], &cut["finish_reason"]), (&json!(3), &json!("positions")));
}

#[test]
fn a_tokenizer_with_a_regex_loads() {
    let folder = Folder::new();
    let (model, path) = (write_language_model(&folder), folder.path("tokenizer.json"));
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    tokenizer["normalizer"] = json!({"type": "Replace", "pattern": {"Regex": "-{2,}(?=w)"}, "content": " "});
    folder.write("tokenizer.json", tokenizer.to_string());
    assert_eq!(
        json(&["generate", &model, "--prompt", "w3---w9", "--tokens", "24"])["text"],
        generate(&model, &[])["text"]
    );
}
