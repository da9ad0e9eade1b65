//! The library and the command, from outside. Stock tract's float run is the reference.

mod attention;
mod bad_input;
mod calibration;
mod cli;
mod decoding;
mod encoders;
mod fusion;
mod gpu;
mod graph;
mod hub;
mod inputs;
mod lengths;
mod nnef;
mod random_graphs;
mod sites;

use proptest::test_runner::{Config, RngSeed};
use tract_quant::prelude::*;
use tract_quant::{Calibration, Format, Options};

const DIGITS: &str = "models/digits.onnx";
const DIGIT_INPUTS: &str = "models/digits.npz";

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, max_shrink_iters: 0, ..Config::default() }
}

/// One format for all, by scale search.
fn plain(format: Format) -> Options {
    Options { format: Some(format), calibration: Calibration::None, ..Options::default() }
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.cast_to::<f32>().unwrap().try_as_plain_ram().unwrap().as_slice().unwrap().to_vec()
}

/// The relative L2 error of the worst output.
#[track_caller]
fn error(expected: &[TValue], found: &[TValue]) -> f32 {
    assert_eq!(expected.len(), found.len());
    let each = expected.iter().zip(found).map(|(expected, found)| {
        assert_eq!((expected.shape(), expected.datum_type()), (found.shape(), found.datum_type()));
        let (a, b) = (values(expected), values(found));
        let noise: f32 = a.iter().zip(&b).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(!noise.is_nan());
        (noise / a.iter().map(|a| a * a).sum::<f32>().max(1e-30)).sqrt()
    });
    each.fold(0.0, f32::max)
}

/// How many nodes have an op of this name.
fn count(model: &TypedModel, op: &str) -> usize {
    tract_quant::inner_graph(model).nodes().iter().filter(|node| node.op.name() == op).count()
}

fn command(args: &[&str]) -> assert_cmd::Command {
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_tract-quant"));
    command.args(args);
    command
}

/// What the command prints with `--json`.
#[track_caller]
fn json(args: &[&str]) -> serde_json::Value {
    serde_json::from_slice(&command(args).arg("--json").assert().success().get_output().stdout).unwrap()
}

/// A temporary folder whose paths are strings.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(tempfile::Builder::new().prefix("odd näme & ").tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn write_npz(&self, name: &str, arrays: &[(&str, Tensor)]) -> String {
        let mut file = tract_data::npz::NpzWriter::new(std::fs::File::create(self.path(name)).unwrap());
        arrays.iter().for_each(|(key, array)| file.add(key, array).unwrap());
        file.finish().unwrap();
        self.path(name)
    }

    /// Every entry, with the bytes of those that are files.
    fn contents(&self) -> std::collections::BTreeMap<std::path::PathBuf, Option<Vec<u8>>> {
        let paths = self.0.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), std::fs::read(path).ok())).collect()
    }
}

fn read_array(path: &str, key: &str) -> Tensor {
    tract_data::npz::NpzReader::new(std::fs::File::open(path).unwrap()).unwrap().get(key).unwrap()
}
