//! The commands on the small real model.

mod generate;
mod images;
mod outputs;

use crate::graph::perceptron;
use crate::{DIGIT_INPUTS, DIGITS, Folder, command, json, read_array, values};
use serde_json::Value;

fn quantized(folder: &Folder) -> (String, Value) {
    let model = folder.write("digits.onnx", std::fs::read(DIGITS).unwrap());
    (folder.path("digits.q4.onnx"), json(&["quantize", &model, "--calibrate", DIGIT_INPUTS]))
}

#[test]
fn the_quantized_digits_model_still_reads_digits() {
    let folder = Folder::new();
    let (model, report) = quantized(&folder);
    assert_eq!(report["quantized_bytes"], std::fs::metadata(&model).unwrap().len());
    assert!(report["compression_ratio"].as_f64().unwrap() > 5.5 && report["error"].as_f64().unwrap() < 0.01);
    let ops: Vec<&Value> = report["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["op"]).collect();
    assert_eq!(ops, ["Conv", "Conv", "MatMul", "Gemm"]);

    let labels = values(&read_array(DIGIT_INPUTS, "label"));
    for flags in [&[][..], &["--kernel", "portable", "--threads", "3"], &["--activations", "f32"]] {
        let output = folder.path("out.npz");
        assert_eq!(
            json(&[&["run", &model, "--input", DIGIT_INPUTS, "--output", &output], flags].concat())["files"][0],
            *output
        );
        let logits = values(&read_array(&output, "logits"));
        let right = logits
            .chunks(10)
            .zip(&labels)
            .filter(|(row, label)| row.iter().all(|&logit| logit <= row[**label as usize]));
        assert!(right.count() >= 250);
    }

    let inspection = json(&["inspect", &model]);
    assert_eq!(inspection["inputs"][0]["shape"], serde_json::json!(["batch", 1, 8, 8]));
    assert_eq!(inspection["metadata"]["tract_quant.format_version"], "1");
    assert!(
        inspection["quantized_macs_share"].as_f64().unwrap() > 0.95
            && inspection["quantized_bytes_share"].as_f64().unwrap() > 0.9
    );
    assert!(!inspection["metadata"].to_string().contains(DIGIT_INPUTS));

    let bench = json(&["bench", &model, "--runs", "3", "--threads", "1", "--dim", "batch=4", "--profile"]);
    assert!(bench["min_ms"].as_f64().unwrap() <= bench["median_ms"].as_f64().unwrap() && bench["threads"] == 1);
    assert!(
        bench["profile"]
            .as_array()
            .unwrap()
            .iter()
            .any(|op| op["op"] == "QuantConv 64x288" && op["macs"] == 4 * 64 * 64 * 288)
    );
}

#[test]
fn compare_measures_what_the_outputs_show() {
    let folder = Folder::new();
    let (model, _) = quantized(&folder);
    let [a, b] = [DIGITS, &model].map(|model| {
        json(&["run", model, "-i", DIGIT_INPUTS, "-o", &folder.path("out.npz")]);
        values(&read_array(&folder.path("out.npz"), "logits")).into_iter().map(f64::from).collect::<Vec<_>>()
    });
    let log_softmax =
        |row: &[f64]| row.iter().map(|x| x - row.iter().map(|x| x.exp()).sum::<f64>().ln()).collect::<Vec<_>>();
    let kl = |(a, b): (&[f64], &[f64])| {
        log_softmax(a).iter().zip(log_softmax(b)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let difference: Vec<f64> = a.iter().zip(&b).map(|(a, b)| a - b).collect();

    let comparison = json(&["compare", DIGITS, &model, "--input", DIGIT_INPUTS]);
    for (key, expected) in [
        ("kl", a.chunks(10).zip(b.chunks(10)).map(kl).sum::<f64>() / 256.0),
        ("relative_error", (dot(&difference, &difference) / dot(&a, &a)).sqrt()),
        ("cosine", dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()),
        ("max_abs_error", difference.iter().fold(0.0, |max, d| d.abs().max(max))),
    ] {
        assert!((comparison["outputs"][0][key].as_f64().unwrap() - expected).abs() < 1e-6, "{key}");
    }
    assert_eq!(comparison["inputs"], "real");
    command(&["compare", DIGITS, &model, "--max-error", "1e-9"]).assert().code(1);
    command(&["compare", DIGITS, DIGITS, "--max-error", "0"]).assert().success();
}

#[test]
fn a_folder_of_inputs_gives_a_folder_of_outputs() {
    let (inputs, outputs, images) = (Folder::new(), Folder::new(), read_array(DIGIT_INPUTS, "image"));
    inputs.write_npz("a.npz", &[("image", images.clone())]);
    inputs.write_npz("b.NPZ", &[("arr_0", images.cast_to::<f64>().unwrap().into_owned())]);
    inputs.write("._a.npz", "not a sample");
    let files = json(&["run", DIGITS, "-i", &inputs.path(""), "-o", &outputs.path("new")]);
    assert_eq!(files["files"].as_array().unwrap().len(), 2);
    assert_eq!(read_array(&outputs.path("new/a.npz"), "logits"), read_array(&outputs.path("new/b.NPZ"), "logits"));
}

#[test]
fn images_calibrate_as_their_preprocessor_says() {
    let (folder, images) = (Folder::new(), values(&read_array(DIGIT_INPUTS, "image")));
    folder.write(
        "preprocessor_config.json",
        r#"{"size": {"height": 8, "width": 8}, "image_mean": [-0.25], "image_std": [2]}"#,
    );
    let bytes: Vec<u8> = images[..40 * 64].iter().map(|pixel| (pixel * 255.0) as u8).collect();
    for (index, pixels) in bytes.chunks(64).enumerate() {
        image::save_buffer(folder.path(&format!("{index:02}.png")), pixels, 8, 8, image::ColorType::L8).unwrap();
    }
    let (other, scaled) =
        (Folder::new(), bytes.iter().map(|&byte| (f32::from(byte) / 255.0 + 0.25) / 2.0).collect::<Vec<_>>());
    let arrays = other.write_npz(
        "same.npz",
        &[("image", tract_quant::prelude::Tensor::from_shape(&[40, 1, 8, 8], &scaled).unwrap())],
    );
    let model = other.path("out.onnx");
    assert_eq!(json(&["quantize", DIGITS, "-o", &model, "--calibrate", &folder.path("")])["inputs"], "real");
    let [a, b] = [folder.path(""), arrays].map(|input| {
        json(&["compare", DIGITS, &model, "-i", &input, "--activations", "f32"])["error"].as_f64().unwrap()
    });
    assert!((a / b - 1.0).abs() < 0.02, "{a} {b}");
}

#[test]
fn flags_choose_formats_and_a_dry_run_writes_nothing() {
    let folder = Folder::new();
    let (model, before) = (folder.write("m.onnx", perceptron(64, 2).bytes()), folder.contents());
    let formats = |flags: &[&str]| {
        let report = json(&[&["quantize", &model, "--dry-run", "--calibrate", "none"], flags].concat());
        assert!(report["error"].is_null());
        report["tensors"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tensor| tensor["format"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(formats(&["--type", "Q8"]), ["q8_0"; 3]);
    assert_eq!(formats(&["--type", "Q4_0", "--max-size", "1.5 MiB"]), ["q4_0"; 3]);
    assert_eq!(formats(&["--set", "w*=q8_0", "--set", "y0=f32"]), ["f32", "q8_0", "q8_0"]);
    assert_eq!(folder.contents(), before);
    for usage in
        [&["--type", "q5"][..], &["--threads", "0"], &["--kernel", "none"], &["--max-size", "big"], &["--set", "w"]]
    {
        command(&[&["quantize", &*model], usage].concat()).assert().code(2);
    }
}

#[test]
fn names_stay_text_on_the_page_and_in_the_terminal() {
    let (folder, mut g, name) = (Folder::new(), perceptron(64, 1), "<script>\u{1b}[2J\"&");
    (g.proto.initializer[0].name, g.proto.node[0].input[1]) = (name.into(), name.into());
    let (model, page) = (folder.write("<b>.onnx", g.bytes()), folder.path("page.html"));
    json(&["quantize", &model, "--type", "q4", "-o", &folder.path("q.onnx")]);
    for args in [&["inspect", &model][..], &["compare", &model, &folder.path("q.onnx"), "--html", &page]] {
        let printed = String::from_utf8(command(args).assert().success().get_output().stdout.clone()).unwrap();
        assert!(printed.contains("<script>") && !printed.contains('\u{1b}'));
    }
    let page = std::fs::read_to_string(page).unwrap();
    assert!(
        page.contains("&lt;script&gt;")
            && page.contains("generated")
            && !page.contains("<script")
            && !page.contains("<b>")
    );
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = json(&["completions", shell])["script"].to_string();
        assert!(script.contains("quantize") && script.contains("max-size"));
    }
    command(&["completions", "cmd"]).assert().code(2);
}
