//! What writing a file may and may not change.

use crate::bad_input::refused;
use crate::graph::perceptron;
use crate::{Folder, json};
use std::path::Path;

#[test]
fn samples_and_companions_are_never_replaced() {
    let (folder, samples, g) = (Folder::new(), Folder::new(), perceptron(32, 1));
    let (model, all) = (folder.write("m.onnx", g.bytes()), samples.path(""));
    let sample = samples.write_npz("a.npz", &[("x0", (*g.inputs[0]).clone())]);
    refused(&samples, &["quantize", &model, "--calibrate", &all, "-o", &sample], &["would replace", "a.npz"]);
    refused(&samples, &["compare", &model, &model, "-i", &all, "--html", &sample], &["would replace", "a.npz"]);
    let named = folder.write("words.json", "{}");
    for kept in [folder.write("tokenizer.json", "{}"), folder.write("preprocessor_config.json", "{}"), named.clone()] {
        refused(&folder, &["quantize", &model, "--tokenizer", &named, "-o", &kept], &["would replace"]);
        refused(&folder, &["compare", &model, &model, "--tokenizer", &named, "--html", &kept], &["would replace"]);
    }
}

#[test]
fn folders_are_created_only_on_success() {
    let folder = Folder::new();
    let (model, output) = (folder.write("m.onnx", perceptron(32, 1).bytes()), folder.path("a/b/q.onnx"));
    refused(&folder, &["quantize", &model, "--max-size", "10", "-o", &output], &["the smallest that can"]);
    refused(&folder, &["quantize", &model, "-o", &folder.path("m.onnx/q.onnx")], &["not a folder"]);
    refused(&folder, &["quantize", &model, "-o", &folder.path("new/")], &["it is a folder"]);
    json(&["quantize", &model, "--calibrate", "none", "-o", &output]);
    json(&["compare", &model, &output, "--html", &folder.path("c/page.html")]);
    assert!(Path::new(&folder.path("c/page.html")).is_file());
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_permissions_and_its_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (folder, store) = (Folder::new(), Folder::new());
    let (model, link) = (folder.write("m.onnx", perceptron(32, 1).bytes()), folder.path("q.onnx"));
    let real = store.write("real.onnx", "old");
    std::fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&real, &link).unwrap();
    json(&["quantize", &model, "--calibrate", "none", "-o", &link]);
    assert!(Path::new(&link).is_symlink() && tract_quant::load(&real).is_ok());
    assert_eq!(Path::new(&real).metadata().unwrap().permissions().mode() & 0o777, 0o640);

    symlink("round.onnx", folder.path("round.onnx")).unwrap();
    refused(&folder, &["quantize", &model, "-o", &folder.path("round.onnx")], &["circle"]);
}

#[test]
fn a_closed_stderr_does_not_change_the_exit_status() {
    let folder = Folder::new();
    let model = folder.write("m.onnx", perceptron(32, 1).bytes());
    // The first has a note to print, and the second an error.
    for (flags, code) in [(["--set", "*=f32"], 0), (["--max-size", "10"], 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tract-quant"));
        command.args(["quantize", &model, "--calibrate", "none"]).args(flags).stderr(writer);
        assert_eq!(command.output().unwrap().status.code(), Some(code));
    }
}
