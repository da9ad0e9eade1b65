//! NNEF files: what they keep, who can read them, and damage.

use crate::bad_input::refused;
use crate::graph::{Graph, perceptron};
use crate::{DIGIT_INPUTS, DIGITS, Folder, error, json, plain, read_array};
use tract_quant::prelude::*;
use tract_quant::{Format, Options, Settings};

fn write(g: &Graph, options: &Options) -> Vec<u8> {
    let folder = Folder::new();
    let report =
        tract_quant::quantize_file(folder.write("m.onnx", g.bytes()), folder.path("m.nnef.tar"), options).unwrap();
    let bytes = std::fs::read(folder.path("m.nnef.tar")).unwrap();
    assert_eq!(report.quantized_bytes, bytes.len());
    bytes
}

#[test]
fn every_command_reads_it_and_it_equals_the_onnx_file() {
    let folder = Folder::new();
    let [onnx, nnef, out] = ["q.onnx", "q.nnef.tar", "out.npz"].map(|name| folder.path(name));
    let logits = [&onnx, &nnef].map(|model| {
        assert!(json(&["quantize", DIGITS, "-o", model])["error"].as_f64().unwrap() < 0.1);
        json(&["run", model, "-i", DIGIT_INPUTS, "-o", &out]);
        read_array(&out, "logits").into()
    });
    assert!(error(&logits[..1], &logits[1..]) < 0.01);
    let (inspection, original) = (json(&["inspect", &nnef]), json(&["inspect", DIGITS]));
    assert_eq!((&inspection["inputs"], &inspection["outputs"]), (&original["inputs"], &original["outputs"]));
    assert_eq!(inspection["quantized_macs_share"], json(&["inspect", &onnx])["quantized_macs_share"]);
    assert!(!json(&["compare", DIGITS, &nnef])["sites"].as_array().unwrap().is_empty());
    assert_eq!(json(&["bench", &nnef, "--runs", "2"])["runs"], 2);
    assert!(json(&["quantize", &nnef])["files"][0].as_str().unwrap().ends_with("q.q4.nnef.tar"));
    refused(&folder, &["quantize", &nnef, "-o", &onnx], &[".nnef.tar"]);
}

#[test]
fn a_graph_of_products_alone_loads_in_stock_tract() {
    for format in [Format::Q4_0, Format::Q8_0] {
        let g = perceptron(45, 2);
        let bytes = write(&g, &plain(format));
        let stock = tract_quant::tract_nnef::nnef().model_for_read(&mut &*bytes).unwrap();
        assert_eq!(tract_quant::input_names(&stock), ["x0"]);
        assert_eq!(tract_quant::output_names(&stock), [g.proto.output[0].name.clone()]);
        let ours = tract_quant::Settings { float_activations: true, ..Default::default() }.load_bytes(bytes).unwrap();
        assert!(error(&g.run(&stock.into_optimized().unwrap().into_runnable().unwrap()), &g.run(&ours)) < 1e-3);
    }
}

#[test]
fn stock_tracts_own_files_load() {
    let (g, mut bytes) = (perceptron(32, 1), vec![]);
    tract_quant::tract_nnef::nnef().write(&g.typed().into_decluttered().unwrap(), &mut bytes).unwrap();
    assert!(error(&g.expected(), &g.run(&tract_quant::load_bytes(bytes).unwrap())) < 1e-5);
}

#[test]
fn names_are_kept_whatever_they_hold() {
    for (input, output) in [("past.0/key:1", "ünï \"code\""), ("it's\n", "batch"), ("tract_1", "graph")] {
        let mut g = perceptron(32, 1);
        let last = g.proto.node.len() - 1;
        (g.proto.input[0].name, g.proto.node[0].input[0]) = (input.into(), input.into());
        (g.proto.output[0].name, g.proto.node[last].output[0]) = (output.into(), output.into());
        let model = tract_quant::load_bytes(write(&g, &plain(Format::Q8_0))).unwrap();
        assert_eq!(
            [tract_quant::input_names(model.model()), tract_quant::output_names(model.model())],
            [[input], [output]]
        );
        assert!(error(&g.expected(), &g.run(&model)) < 0.03);
    }
}

#[test]
fn a_size_budget_holds() {
    let g = perceptron(256, 3);
    let smallest = write(&g, &plain(Format::Q4_0)).len();
    let len = write(&g, &Options { max_size: Some(smallest * 3 / 2), ..Options::default() }).len();
    assert!(smallest + 30_000 < len && len <= smallest * 3 / 2);
}

#[test]
fn damage_to_a_weight_is_an_error() {
    for options in [plain(Format::Q4_0), plain("int4-block32-asym".parse().unwrap())] {
        let whole = write(&perceptron(64, 1), &options);
        let mut archive = tar::Archive::new(&whole[..]);
        let weights = archive.entries().unwrap().flatten().filter(|entry| entry.path_bytes().starts_with(b"weights/"));
        let ends: Vec<u64> = weights.map(|entry| entry.raw_file_position() + entry.size()).collect();
        assert!(ends.len() >= 2);
        for end in ends {
            let mut bytes = whole.clone();
            bytes[end as usize - 2] ^= 1;
            assert!(format!("{:#}", tract_quant::load_bytes(bytes).unwrap_err()).contains("checksum"));
        }
    }
}

/// `tests/data/make_first_release.py` had that release write the files, and their outputs with float activations.
#[test]
fn files_of_the_first_release_give_the_same_outputs() {
    let (folder, settings) = ("tests/data/first_release", Settings { float_activations: true, ..Settings::default() });
    let arrays = format!("{folder}/arrays.npz");
    let inputs: TVec<TValue> = ["image", "ids"].map(|name| read_array(&arrays, name).into()).into_iter().collect();
    for name in ["q4.onnx", "q4.nnef.tar", "int4.onnx", "int4.nnef.tar"] {
        let path = format!("{folder}/{name}");
        let found = settings.load(&path).unwrap().run(inputs.clone()).unwrap();
        assert!(error(&[read_array(&arrays, name).into()], &found) < 1e-5, "{name}");
        let inspection = json(&["inspect", &path]);
        let formats = inspection["tensors"].as_array().unwrap().iter().map(|tensor| tensor["format"].as_str().unwrap());
        assert_eq!(formats.filter(|format| format.starts_with(&name[..2])).count(), 3, "{name}");
        assert_eq!(inspection["metadata"]["licence"], "kept");
    }
}

#[test]
fn damage_and_later_versions_are_errors() {
    let bytes = write(&perceptron(32, 1), &plain(Format::Q4_0));
    for (old, new, cause) in [
        ("\"format_version\":1", "\"format_version\":7", "upgrade"),
        ("[32, 32]", "[32, 99]", "damaged"),
        ("\"columns\":32", "\"columns\":99", "weight"),
    ] {
        let (mut bytes, at) =
            (bytes.clone(), bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap());
        bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
        let message = format!("{:#}", tract_quant::load_bytes(bytes).unwrap_err());
        assert!(message.contains(cause) || message.contains("channels"), "{message}");
    }
}
