//! What must be refused: exit 1, a message that names the cause, and every file as it was.

use crate::graph::{Graph, perceptron};
use crate::{DIGIT_INPUTS, DIGITS, Folder, command, plain};
use tract_quant::prelude::*;
use tract_quant::tract_onnx::pb::StringStringEntryProto;

#[track_caller]
pub fn refused(folder: &Folder, args: &[&str], causes: &[&str]) {
    let before = folder.contents();
    let output = command(args).assert().code(1).get_output().clone();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(causes.iter().all(|cause| message.contains(cause)) && !message.contains("panicked"), "{message}");
    assert!(output.stdout.is_empty() && folder.contents() == before);
}

fn changed(change: impl FnOnce(&mut Graph)) -> Vec<u8> {
    let mut g = perceptron(32, 1);
    change(&mut g);
    g.bytes()
}

fn external(location: &str) -> Vec<u8> {
    changed(|g| {
        let tensor = &mut g.proto.initializer[0];
        tensor.external_data.push(StringStringEntryProto { key: "location".into(), value: location.into() });
        (tensor.data_location, tensor.raw_data) = (Some(1), vec![]);
    })
}

#[test]
fn files_that_are_not_usable_models() {
    let (folder, digits) = (Folder::new(), std::fs::read(DIGITS).unwrap());
    folder.write("short.bin", [0; 100]);
    folder.write("m.q4.onnx", "an earlier output");
    let cases: [(Vec<u8>, &str); 14] = [
        (vec![], "empty"),
        (digits[..digits.len() / 2].into(), "truncated"),
        (b"just some text\n".into(), "another format"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS"),
        (b"PK\x03\x04archive".into(), "PyTorch"),
        (b"GGUF\x03\0\0\0".into(), "GGUF"),
        (external("absent.bin"), "absent.bin"),
        (external("short.bin"), "too short"),
        (external("../short.bin"), "not a relative path"),
        (external(&folder.path("short.bin")), "not a relative path"),
        (changed(|g| g.proto.initializer[0].dims[0] = 1 << 40), "but holds 1024"),
        (changed(|g| g.proto.initializer[0].dims = vec![1 << 40, 1 << 40]), "impossible dimensions"),
        (changed(|g| g.proto.node[0].input[0] = "y2".into()), "cycle"),
        (changed(|g| g.proto.node[0].input[0] = "ghost".into()), "\"ghost\", which nothing produces"),
    ];
    for (bytes, cause) in cases {
        let model = folder.write("m.onnx", bytes);
        for args in [
            &["quantize", &model][..],
            &["inspect", &model],
            &["run", &model, "-i", DIGIT_INPUTS, "-o", &folder.path("out.npz")],
        ] {
            refused(&folder, args, &["m.onnx", cause]);
        }
    }
    refused(&folder, &["bench", &folder.path("absent.onnx")], &["absent.onnx"]);
    refused(&folder, &["bench", &folder.path("")], &["folder"]);
}

#[test]
fn a_file_from_a_later_version() {
    let (folder, mut bytes) = (Folder::new(), perceptron(32, 1).quantize(&plain(tract_quant::Format::Q4_0)).unwrap().1);
    let key = b"format_version\x12\x01";
    let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[at + key.len()] = b'9';
    refused(&folder, &["bench", &folder.write("m.onnx", bytes)], &["format version \"9\"", "upgrade"]);
}

#[test]
fn inputs_that_do_not_fit() {
    let (folder, zeros) = (Folder::new(), |shape: &[usize]| Tensor::zero::<f32>(shape).unwrap());
    let cases = [
        (folder.write_npz("a.npz", &[("picture", zeros(&[1, 1, 8, 8]))]), ["\"image\"", "picture"]),
        (folder.write_npz("b.npz", &[("image", zeros(&[1, 1, 8, 9]))]), ["[1, 1, 8, 9]", "[batch, 1, 8, 8]"]),
        (folder.write_npz("c.npz", &[("image", zeros(&[8, 8]))]), ["[8, 8]", "\"image\""]),
        (folder.write("d.npz", "text"), ["not an .npz", "file"]),
    ];
    for (file, causes) in &cases {
        let (causes, out) = ([&**file, causes[0], causes[1]], folder.path("out"));
        refused(&folder, &["run", DIGITS, "-i", file, "-o", &out], &causes);
        refused(&folder, &["quantize", DIGITS, "--calibrate", file, "-o", &out], &causes);
        refused(&folder, &["compare", DIGITS, DIGITS, "-i", file], &causes);
    }
    folder.write_npz("0 is fine.npz", &[("image", zeros(&[1, 1, 8, 8]))]);
    refused(&folder, &["run", DIGITS, "-i", &folder.path(""), "-o", &folder.path("out")], &["a.npz"]);
    refused(&folder, &["bench", DIGITS, "--dim", "length=3"], &["\"length\""]);
}

#[test]
fn indices_that_do_not_fit() {
    let (folder, mut g) = (Folder::new(), Graph::new(1));
    let (table, ids) = (g.weight(&[10, 32]), g.feed(tensor1(&[1i64]), &[]));
    let y = g.op("Gather", &[&table, &ids]);
    let model = folder.write("m.onnx", g.output(&y).quantize(&plain(tract_quant::Format::Q4_0)).unwrap().1);
    for (index, cause) in [
        (tensor1(&[10i32]), "index 10 is out of range"),
        (tensor1(&[-11i64]), "index -11"),
        (tensor1(&[1.5f32]), "do not fit"),
    ] {
        refused(
            &folder,
            &["run", &model, "-i", &folder.write_npz("in.npz", &[("x0", index)]), "-o", &folder.path("out.npz")],
            &[cause],
        );
    }
}

#[test]
fn requests_that_cannot_be_met() {
    let folder = Folder::new();
    let (model, data) = (folder.write("m.onnx", external("m.bin")), folder.write("m.bin", [0; 1024]));
    let input = folder.write_npz("in.npz", &[("x0", Tensor::zero::<f32>(&[1, 8]).unwrap())]);
    refused(&folder, &["quantize", &model, "--set", "nothing*=q8_0"], &["nothing*", "matches no"]);
    refused(&folder, &["quantize", &model, "--max-size", "10"], &["the smallest that can"]);
    for output in [&model, &data, &input] {
        refused(&folder, &["quantize", &model, "--calibrate", &input, "-o", output], &["would replace"]);
        refused(&folder, &["run", &model, "-i", &input, "-o", output], &["would replace"]);
        refused(&folder, &["compare", &model, &model, "-i", &input, "--html", output], &["would replace"]);
    }
    let unknown = folder.write("unknown.onnx", changed(|g| g.proto.node[2].op_type = "Mystery".into()));
    refused(&folder, &["bench", &unknown], &["Mystery", "\"y2\""]);
    refused(&folder, &["generate", &model, "--prompt", "a"], &["not a language model"]);
}
