//! Decoding step by step against running the whole sequence, and text in and out.

use crate::fusion::{attend, project};
use crate::graph::{Graph, int};
use crate::{Folder, error, json, values};
use tract_quant::prelude::*;
use tract_quant::{Decoder, Sampler, Settings};

const WORDS: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum Cache {
    None,
    /// Only attention reads it, so it can stay in place.
    Plain,
    /// Another op reads it too.
    Entangled,
}

/// One causal attention layer between a table and a head, fed `tokens` and no past.
fn language_model(cache: Cache, tokens: &[i64]) -> Graph {
    let mut g = Graph::new(5);
    let table = g.weight(&[WORDS, 32]);
    let ids = g.feed(tensor1(tokens).into_shape(&[1, tokens.len()]).unwrap(), &["batch", "length"]);
    let positions = g.feed(
        tensor1(&(0..tokens.len() as i64).collect::<Vec<_>>()).into_shape(&[1, tokens.len()]).unwrap(),
        &["batch", "length"],
    );
    let position = g.node("Cast", &[&positions], vec![int("to", 1)]);
    let column = g.with("Unsqueeze", &position, tensor1(&[2i64]));
    let angles = g.with_weight("Mul", &column, &[32]);
    let (words, waves) = (g.op("Gather", &[&table, &ids]), g.op("Cos", &[&angles]));
    let x = g.op("Add", &[&words, &waves]);
    let [q, mut k, mut v] = [(); 3].map(|()| project(&mut g, &x, 32, 2, 16));
    if cache != Cache::None {
        [k, v] = [k, v].map(|new| {
            let past = g.feed(Tensor::zero::<f32>(&[1, 2, 0, 16]).unwrap(), &["batch", "", "past"]);
            let present = g.node("Concat", &[&past, &new], vec![int("axis", 2)]);
            g.output(&present);
            if cache == Cache::Entangled { g.op("Tanh", &[&present]) } else { present }
        });
    }
    let shape = g.op("Shape", &[&k]);
    let (total, [zero, one]) =
        (g.with("Gather", &shape, tensor0(2i64)), [0i64, 1].map(|value| g.constant(tensor0(value))));
    let keys = g.op("Range", &[&zero, &total, &one]);
    let (keys, queries) =
        (g.node("Cast", &[&keys], vec![int("to", 1)]), g.with("Unsqueeze", &column, tensor1(&[1i64])));
    let (hidden, [low, none]) =
        (g.op("Greater", &[&keys, &queries]), [f32::MIN, 0.0].map(|value| g.constant(tensor0(value))));
    let mask = g.op("Where", &[&hidden, &low, &none]);
    let (mixed, _) = attend(&mut g, [&q, &k, &v], Some(&mask), false, 32);
    let sum = g.op("Add", &[&mixed, &words]);
    let logits = g.with_weight("MatMul", &sum, &[32, WORDS]);
    g.output(&logits);
    g
}

#[test]
fn steps_give_the_logits_of_the_whole_sequence() {
    let tokens: Vec<u32> = (0..270).map(|at| at * 7 % WORDS as u32).collect();
    let devices = crate::gpu::settings().into_iter().chain([Settings::default()]);
    for (settings, cache) in
        devices.flat_map(|settings| [Cache::None, Cache::Plain, Cache::Entangled].map(|cache| (settings, cache)))
    {
        let g = language_model(cache, &tokens.iter().map(|&token| token.into()).collect::<Vec<_>>());
        let (expected, folder) = (values(g.expected().last().unwrap()), Folder::new());
        let mut decoder = Decoder::load(folder.write("lm.onnx", g.bytes()), &settings).unwrap();
        assert_eq!(format!("{decoder:?}").contains("InPlace"), cache == Cache::Plain);
        // The cache grows past 256 tokens, and is used again after a reset.
        for ends in [&[5, 6, 7, 255, 256, 257, 270][..], &[1, 3]] {
            decoder.reset();
            for (&start, &end) in [&0].into_iter().chain(ends).zip(ends) {
                let found = tensor1(decoder.step(&tokens[start..end]).unwrap());
                assert!(error(&[tensor1(&expected[(end - 1) * WORDS..][..WORDS]).into()], &[found.into()]) < 1e-4);
            }
        }
        assert!(format!("{:#}", decoder.step(&[99]).unwrap_err()).contains("index 99 is out of range"));
    }
}

#[test]
fn sampling_follows_the_softmax() {
    let (logits, mut sampler) = ([0.0, f32::NEG_INFINITY, 2.0 * 3f32.ln()], Sampler::new(2.0, 1));
    let mut counts = [0; 3];
    (0..4000).for_each(|_| counts[sampler.pick(&logits) as usize] += 1);
    assert!(counts[1] == 0 && (2900..3100).contains(&counts[2]), "{counts:?}");
    assert_eq!(Sampler::greedy().pick(&logits), 2);
}

pub fn write_language_model(folder: &Folder) -> String {
    let vocabulary: serde_json::Map<_, _> = (0..WORDS).map(|id| (format!("w{id}"), id.into())).collect();
    let tokenizer = serde_json::json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null, "post_processor": null, "decoder": null,
        "pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    });
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("lm.onnx", language_model(Cache::Plain, &[0]).bytes())
}

#[test]
fn quantize_carries_the_tokenizer_and_generate_uses_it() {
    let (from, to) = (Folder::new(), Folder::new());
    let output = to.path("lm.q4.onnx");
    assert_eq!(json(&["quantize", &write_language_model(&from), "-o", &output])["inputs"], "generated");
    let generate =
        |more: &[&str]| json(&[&["generate", &output, "--prompt", "w3 w9", "--tokens", "12"], more].concat());
    let greedy = generate(&[]);
    assert_eq!(greedy["text"].as_str().unwrap().split_whitespace().count(), 12);
    assert!(greedy["tokens_per_s"].as_f64().unwrap() > 0.0 && greedy["prompt_tokens_per_s"].as_f64().unwrap() > 0.0);
    assert_eq!(generate(&["--seed", "1"])["text"], generate(&["--seed", "1"])["text"]);
    assert_ne!(generate(&["--seed", "1"])["text"], generate(&["--seed", "2"])["text"]);
}

#[test]
fn text_calibrates_alike_however_it_was_saved() {
    let folder = Folder::new();
    let (model, mut rng) = (write_language_model(&folder), fastrand::Rng::with_seed(1));
    let clean: String =
        (0..3000).map(|at| format!("w{}{}", rng.usize(..WORDS), if at % 9 == 8 { '\n' } else { ' ' })).collect();
    let files = [clean.clone(), format!("\u{feff}{}\r\n\r\n", clean.replace('\n', " \r\n"))].map(|text| {
        json(&["quantize", &model, "--calibrate", &folder.write("text.txt", text), "-o", &folder.path("out.onnx")]);
        std::fs::read(folder.path("out.onnx")).unwrap()
    });
    assert!(files[0] == files[1]);
    let wide = folder.write("wide.txt", clean.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    crate::bad_input::refused(&folder, &["quantize", &model, "--calibrate", &wide], &["wide.txt", "UTF-8"]);
}
