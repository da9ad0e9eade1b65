//! What is particular to the GPU. Its shaders also run in the property tests of `sites`, `fusion`,
//! `decoding` and `random_graphs`.

use crate::bad_input::refused;
use crate::decoding::write_language_model;
use crate::graph::{Graph, perceptron};
use crate::{DIGITS, Folder, command, config, count, error, json, plain};
use proptest::prelude::*;
use std::io::Write;
use std::sync::LazyLock;
use tract_quant::{Device, Format, Settings};

/// Settings for the GPU, if there is an adapter. `REQUIRE_GPU` makes the lack of one a failure.
pub fn settings() -> Option<Settings> {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let Err(reason) = tract_quant::gpu::adapter() else { return true };
        assert!(std::env::var_os("REQUIRE_GPU").is_none(), "{reason}");
        // Written past the test harness, which hides what passing tests print.
        let _ = writeln!(std::io::stderr(), "skipped: every check of the GPU's shaders, as {reason}");
        false
    });
    FOUND.then(|| Settings { device: Device::Gpu, ..Settings::default() })
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn products_equal_the_processors_in_f32(
        seed: u64, rows in prop_oneof![0..6usize, 6..140usize], cols in prop_oneof![2..140usize, 500..700usize], outputs in 1..140usize, four: bool,
    ) {
        let Some(gpu) = settings() else { return Ok(()) };
        let mut g = Graph::new(seed);
        let x = g.input(&[rows, cols], &["rows"]);
        let y = g.with_weight("MatMul", &x, &[cols, outputs]);
        let bytes = g.output(&y).quantize(&plain(if four { Format::Q4_0 } else { Format::Q8_0 })).unwrap().1;
        let [expected, found] = [Settings { float_activations: true, ..gpu.on_cpu() }, gpu].map(|settings| settings.load_bytes(bytes.clone()).unwrap());
        prop_assert_eq!(count(found.model(), "GpuRegion"), 1);
        prop_assert!(error(&g.run(&expected), &g.run(&found)) < 1e-5);
    }
}

#[test]
fn an_op_with_no_shader_runs_on_the_processor_and_the_profile_shows_each_transfer() {
    let (Some(gpu), mut g, folder) = (settings(), Graph::new(1), Folder::new()) else { return };
    let x = g.input(&[3, 32], &["batch"]);
    let first = g.with_weight("MatMul", &x, &[32, 32]);
    let between = g.op("Sin", &[&first]);
    let y = g.with_weight("MatMul", &between, &[32, 8]);
    let path = folder.write("m.onnx", g.output(&y).bytes());
    assert!(error(&g.expected(), &g.run(&gpu.load(&path).unwrap())) < 1e-5);
    let report = json(&["bench", &path, "--device", "gpu", "--runs", "2", "--profile"]);
    let ops = report["profile"].as_array().unwrap();
    let rows = |kind: &str| ops.iter().filter(|op| op["op"].as_str().unwrap().starts_with(kind)).count();
    assert_eq!(["GpuUpload", "GpuSubmission", "GpuDownload", "Sin"].map(rows), [2, 2, 2, 1]);
    assert_eq!(report["adapter"]["name"], tract_quant::gpu::adapter().unwrap().name);
}

#[test]
fn threads_share_one_model() {
    let (Some(gpu), g) = (settings(), perceptron(64, 2)) else { return };
    let model = gpu.load_bytes(g.bytes()).unwrap();
    let expected = g.run(&model);
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| (0..10).for_each(|_| assert_eq!(g.run(&model), expected))))
    });
}

#[test]
fn the_commands_take_it() {
    let (Some(_), folder) = (settings(), Folder::new()) else { return };
    let model = write_language_model(&folder);
    let [cpu, gpu] = ["cpu", "gpu"]
        .map(|device| json(&["generate", &model, "--prompt", "w3 w9", "--tokens", "9", "--device", device]));
    assert_eq!(cpu["text"], gpu["text"]);
    assert!(json(&["compare", DIGITS, DIGITS, "--device", "gpu"])["error"].as_f64().unwrap() < 1e-6);
    refused(&folder, &["quantize", &model, "--device", "gpu"], &["processor"]);
}

#[test]
fn no_adapter_is_a_clear_error() {
    let output = command(&["bench", DIGITS, "--device", "gpu"]).env("WGPU_BACKEND", "noop").assert().code(1);
    assert!(String::from_utf8_lossy(&output.get_output().stderr).contains("no GPU adapter"));
}
