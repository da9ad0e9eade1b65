//! The command line's grammar.

use clap::{Args, Parser, Subcommand, ValueEnum};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use tract_quant::kernels::Kernel;
use tract_quant::prelude::TractResult;
use tract_quant::samples::InputRole;
use tract_quant::{Device, Format, Settings};

/// Quantize ONNX models to 4 bits, and run them fast
#[derive(Parser)]
#[command(name = "tract-quant", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON object and nothing else
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a model, check the result, and report its size, error and speed
    Quantize(Quantize),
    /// Show a model's inputs, outputs, metadata and weights
    Inspect(Inspect),
    /// Run a model on .npz files
    Run(Run),
    /// Measure how far a model's outputs are from a reference's
    Compare(Compare),
    /// Time a model
    Bench(Bench),
    /// Continue a text with a language model
    Generate(Generate),
    /// Try ways of rounding on a weight, or time one product
    #[command(subcommand)]
    Lab(Lab),
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Lab {
    /// Show the size and error of each way of rounding a weight
    Compare(Box<LabCompare>),
    /// Time one vector times a large matrix, in f32 and in Q4_0
    Matvec(LabMatvec),
}

#[derive(Args)]
pub struct LabCompare {
    /// gaussian, laplace, uniform or offset; an .f32bin or .npy file, or a folder of them; or a model
    #[arg(long, value_name = "SOURCE", default_value = "gaussian")]
    pub weights: PathBuf,
    /// The weights of a model whose name, or whose node's name, matches PATTERN, with * and ?
    #[arg(long, value_name = "PATTERN")]
    pub tensor: Vec<String>,
    /// Of generated weights
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub rows: usize,
    /// Of generated weights
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub cols: usize,
    /// The activations: a generator, an .f32bin or .npy file, or a folder with one for each weight
    #[arg(long, value_name = "SOURCE", default_value = "gaussian")]
    pub inputs: PathBuf,
    /// Capture the activations by running the model on an .npz file, a text file, or a folder
    #[arg(long, value_name = "SAMPLES", conflicts_with = "inputs")]
    pub samples: Option<PathBuf>,
    /// The rows of activations to generate or capture
    #[arg(long, value_name = "N", default_value = "2048")]
    pub input_rows: NonZeroUsize,
    /// A file of one f32 for each column, or a llama.cpp imatrix [default: from the activations]
    #[arg(long, value_name = "FILE")]
    pub importance: Option<PathBuf>,
    /// The entry of the imatrix [default: the weight's name]
    #[arg(long, value_name = "NAME", requires = "importance")]
    pub importance_entry: Option<String>,
    /// Try only these: names from the table, or any integer scheme
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = approach)]
    pub approach: Vec<String>,
    /// The approach whose ratio is 1
    #[arg(long, value_name = "NAME", default_value = "q4_0", value_parser = approach)]
    pub baseline: String,
    /// For the generators
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Write the ratios as an SVG picture
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    #[command(flatten)]
    pub sample_options: Inputs,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct LabMatvec {
    #[arg(long, value_name = "N", default_value_t = 10240)]
    pub rows: usize,
    #[arg(long, value_name = "N", default_value_t = 2560)]
    pub cols: usize,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Quantize {
    /// An ONNX or NNEF file, a safetensors checkpoint, or hf://OWNER/REPO[@REVISION]/PATH
    pub model: PathBuf,
    /// An .onnx or .nnef.tar file or, for a safetensors checkpoint, a .gguf file [default: NAME.q4.onnx beside the model]
    #[arg(short, long)]
    pub output: Option<PathBuf>,
    /// Store every weight that can be as q4_0, q8_0, or an integer scheme such as int4-block64-asym [default: q4_0 but for the few that cannot bear it]
    #[arg(long = "type", value_name = "TYPE", value_parser = block_format)]
    pub format: Option<Format>,
    /// An .npz, .npy or text file, a folder of arrays or images, or `none` to run no model [default: generated inputs]
    #[arg(long, value_name = "SAMPLES")]
    pub calibrate: Option<PathBuf>,
    /// Give the weights or nodes whose names match PATTERN, with * and ?, a format: one of --type, or f32
    #[arg(long, value_name = "PATTERN=FORMAT", value_parser = pair::<Format>)]
    pub set: Vec<(String, Format)>,
    /// The most that the output may take, such as 20MB or 16MiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_size: Option<usize>,
    /// The most error to allow: KL divergence for logits, the share changed for labels, relative error for other outputs
    #[arg(long, value_name = "E", value_parser = non_negative)]
    pub max_error: Option<f64>,
    /// About the most memory that calibrating may take [default: three quarters of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_memory: Option<usize>,
    /// Print the plan, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Inspect {
    /// An ONNX or NNEF file, a safetensors checkpoint, or hf://OWNER/REPO[@REVISION]/PATH
    pub model: PathBuf,
    /// The size of a symbolic dimension, for counting multiply-adds
    #[arg(long, value_name = "NAME=N", value_parser = pair::<usize>)]
    pub dim: Vec<(String, usize)>,
}

#[derive(Args)]
pub struct Run {
    /// An ONNX or NNEF file, or hf://OWNER/REPO[@REVISION]/PATH
    pub model: PathBuf,
    /// An .npz file with an array for each input, or a folder of them
    #[arg(short, long, value_name = "SAMPLES")]
    pub input: PathBuf,
    /// An .npz file or, for a folder, a folder
    #[arg(short, long)]
    pub output: PathBuf,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Compare {
    /// The model to judge by, usually the float one
    pub reference: PathBuf,
    /// The model to judge
    pub model: PathBuf,
    /// An .npz file, a text file, or a folder of .npz files or images [default: generated inputs]
    #[arg(short, long, value_name = "SAMPLES")]
    pub input: Option<PathBuf>,
    /// Exit with 1 past this error: KL divergence for logits, the share changed for labels, relative error for other outputs
    #[arg(long, value_name = "E", value_parser = non_negative)]
    pub max_error: Option<f64>,
    /// Write a page that plots error and bytes by weight
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Bench {
    /// An ONNX or NNEF file, or hf://OWNER/REPO[@REVISION]/PATH
    pub model: PathBuf,
    /// An .npz file [default: a generated input]
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// [default: as many as fit in a second, and at least 5]
    #[arg(long, value_name = "N")]
    pub runs: Option<NonZeroUsize>,
    /// Show the time of each kind of op, and each product's share of the processor's peak
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Generate {
    /// An ONNX or NNEF file, or hf://OWNER/REPO[@REVISION]/PATH
    pub model: PathBuf,
    /// The text to continue. No chat template is applied
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: String,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub tokens: usize,
    /// 0 always picks the likeliest token [default: 0, or 0.8 with --seed]
    #[arg(long, value_name = "T", value_parser = non_negative)]
    pub temperature: Option<f64>,
    /// Sample with this seed [default: a new one each time]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// [default: tokenizer.json beside the model]
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub struct Inputs {
    /// The size of a symbolic dimension in generated inputs
    #[arg(long, value_name = "NAME=N", value_parser = pair::<usize>)]
    pub dim: Vec<(String, usize)>,
    /// What an input is for, if the graph does not show it: tokens, positions, mask, lengths, zeros, image, audio, spectrogram or numbers
    #[arg(long, value_name = "INPUT=ROLE", value_parser = pair::<InputRole>)]
    pub role: Vec<(String, InputRole)>,
    /// The values that an input takes, such as pixels=0..255, or its one value, such as rate=16000
    #[arg(long, value_name = "INPUT=LOW..HIGH", value_parser = range)]
    pub range: Vec<(String, [f32; 2])>,
    /// For text samples [default: tokenizer.json beside the model]
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Running")]
pub struct Machine {
    /// [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// avx512-vnni, avx-vnni, avx2, neon-i8mm, neon-dot, neon or portable [default: the best that this processor has]
    #[arg(long, value_name = "NAME")]
    kernel: Option<Kernel>,
    /// What quantized weights are multiplied with
    #[arg(long, value_enum, ignore_case = true, default_value_t = Activations::Int8)]
    activations: Activations,
    /// Where the model runs
    #[arg(long, value_enum, ignore_case = true, default_value_t = Processor::Cpu)]
    device: Processor,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Processor {
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Activations {
    Int8,
    F32,
}

impl Command {
    pub fn uses_gpu(&self) -> bool {
        match self {
            Command::Run(Run { machine, .. })
            | Command::Compare(Compare { machine, .. })
            | Command::Bench(Bench { machine, .. })
            | Command::Generate(Generate { machine, .. })
            | Command::Lab(Lab::Matvec(LabMatvec { machine, .. })) => machine.device == Processor::Gpu,
            _ => false,
        }
    }
}

impl Machine {
    pub fn settings(&self) -> TractResult<Settings> {
        let device = match self.device {
            Processor::Cpu => Device::Cpu,
            Processor::Gpu => tract_quant::gpu::adapter().map(|_| Device::Gpu)?,
        };
        Ok(Settings {
            device,
            threads: self.threads.and_then(|threads| NonZeroUsize::new(threads.into())),
            kernel: self.kernel.unwrap_or_default(),
            float_activations: self.activations == Activations::F32,
        })
    }
}

fn block_format(name: &str) -> Result<Format, String> {
    Some(name.parse()?)
        .filter(|&format| format != Format::Float)
        .ok_or("use q4_0, q8_0, or an integer scheme such as int8".into())
}

fn approach(name: &str) -> Result<String, String> {
    tract_quant::lab::approach(name).map(|approach| approach.name()).map_err(|error| error.to_string())
}

fn pair<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.rsplit_once('=').ok_or("it has no `=`")?;
    Ok((name.into(), value.trim().parse().map_err(|error: T::Err| error.to_string())?))
}

fn range(text: &str) -> Result<(String, [f32; 2]), String> {
    let (name, bounds) = pair::<String>(text)?;
    let (low, high) = bounds.split_once("..").unwrap_or((&bounds, &bounds));
    match [low, high].map(|bound| bound.trim().parse::<f32>().ok().filter(|bound| bound.is_finite())) {
        [Some(low), Some(high)] if low <= high => Ok((name, [low, high])),
        _ => Err("use a number, or LOW..HIGH with the lower first".into()),
    }
}

fn non_negative(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value >= 0.0)
        .ok_or("use a number of 0 or more".into())
}

fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.trim_end_matches(|c: char| c.is_ascii_alphabetic()).len());
    let unit = match unit.strip_suffix('b').unwrap_or(unit) {
        "" => 1u64,
        "k" => 1000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "ki" => 1 << 10,
        "mi" => 1 << 20,
        "gi" => 1 << 30,
        _ => return Err("use a unit of B, kB, MB, GB, KiB, MiB or GiB".into()),
    };
    Ok((non_negative(number)? * unit as f64).round() as usize)
}
