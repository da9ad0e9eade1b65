//! Decoding step by step against running the whole sequence, and text in and out.

use crate::fusion::{attend, project};
use crate::graph::{Graph, float, int};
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
    /// It is that of ONNX Runtime's `GroupQueryAttention`.
    Grouped,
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
    let mixed = match cache {
        Cache::Grouped => grouped_attention(&mut g, &x),
        _ => plain_attention(&mut g, cache, &x, &column),
    };
    let sum = g.op("Add", &[&mixed, &words]);
    let logits = g.with_weight("MatMul", &sum, &[32, WORDS]);
    g.output(&logits);
    g
}

/// The same as [`plain_attention`], with the lengths taken from a mask.
fn grouped_attention(g: &mut Graph, x: &str) -> String {
    let [q, k, v] = [(); 3].map(|()| g.with_weight("MatMul", x, &[32, 32]));
    let mask = g.feed(tensor2(&[[1i64]]), &["batch", "total"]);
    let [keys, values] =
        [(); 2].map(|()| g.feed(Tensor::zero::<f32>(&[1, 2, 0, 16]).unwrap(), &["batch", "", "past", "depth"]));
    let (axes, shape) = (g.constant(tensor1(&[1i64])), g.op("Shape", &[&mask]));
    let lengths = g.node("ReduceSum", &[&mask, &axes], vec![int("keepdims", 0)]);
    let [last, total] = [g.with("Sub", &lengths, tensor0(1i64)), g.with("Gather", &shape, tensor0(1i64))]
        .map(|length| g.node("Cast", &[&length], vec![int("to", 6)]));
    let attributes = vec![int("num_heads", 2), int("kv_num_heads", 2), float("scale", 1.0 / 3.0)];
    let mixed = g.node("GroupQueryAttention", &[&q, &k, &v, &keys, &values, &last, &total], attributes);
    let node = g.proto.node.last_mut().unwrap();
    node.domain = "com.microsoft".into();
    node.output.extend(["keys".into(), "values".into()]);
    g.output("keys").output("values");
    mixed
}

/// `column` has the positions.
fn plain_attention(g: &mut Graph, cache: Cache, x: &str, column: &str) -> String {
    let [q, mut k, mut v] = [(); 3].map(|()| project(g, x, 32, 2, 16));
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
    let (keys, queries) = (g.node("Cast", &[&keys], vec![int("to", 1)]), g.with("Unsqueeze", column, tensor1(&[1i64])));
    let (hidden, [low, none]) =
        (g.op("Greater", &[&keys, &queries]), [f32::MIN, 0.0].map(|value| g.constant(tensor0(value))));
    let mask = g.op("Where", &[&hidden, &low, &none]);
    attend(g, [&q, &k, &v], Some(&mask), false, 32).0
}

#[test]
fn steps_give_the_logits_of_the_whole_sequence() {
    let tokens: Vec<u32> = (0..270).map(|at| at * 7 % WORDS as u32).collect();
    let devices = crate::gpu::settings().into_iter().chain([Settings::default()]);
    for (settings, cache) in devices.flat_map(|settings| {
        [Cache::None, Cache::Plain, Cache::Entangled, Cache::Grouped].map(|cache| (settings, cache))
    }) {
        let [plain, g] = [if cache == Cache::Grouped { Cache::None } else { cache }, cache]
            .map(|cache| language_model(cache, &tokens.iter().map(|&token| token.into()).collect::<Vec<_>>()));
        let (expected, folder) = (values(plain.expected().last().unwrap()), Folder::new());
        let mut decoder = Decoder::load(folder.write("lm.onnx", g.bytes()), &settings).unwrap();
        assert_eq!(format!("{decoder:?}").contains("InPlace"), matches!(cache, Cache::Plain | Cache::Grouped));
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
fn a_model_with_grouped_attention_is_calibrated_on_generated_tokens() {
    let folder = Folder::new();
    let (model, output) =
        (folder.write("lm.onnx", language_model(Cache::Grouped, &[0]).bytes()), folder.path("q.onnx"));
    assert_eq!(json(&["quantize", &model, "-o", &output, "--type", "q8_0"])["inputs"], "generated");
    let [float, quantized] = [model, output].map(|path| {
        let mut decoder = Decoder::load(path, &Settings::default()).unwrap();
        decoder.step(&[3, 1, 4]).unwrap();
        [tensor1(decoder.step(&[1]).unwrap()).into()]
    });
    assert!(error(&float, &quantized) < 0.03);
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
