//! Each command: from arguments to a library call, and from its result to the terminal.

mod args;
mod bars;
mod html;
mod lab;
mod tables;

use args::{Cli, Command};
use bars::Bars;
use clap::{CommandFactory, Parser};
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use tract_quant::output::COMPANIONS;
use tract_quant::samples::Source;
use tract_quant::text::{FinishReason, GenerationConfig, Tokenizer, tokenizer_beside};
use tract_quant::tract_core::internal::*;
use tract_quant::{Decoder, Device, Options, Sampler, evaluate, hub, output, samples};

/// What a command has to say, in both forms.
struct Outcome {
    json: Value,
    text: String,
    warnings: Vec<String>,
    /// Why to exit with 1 after saying it.
    failure: Option<String>,
}

impl Outcome {
    fn new(json: Value, text: String) -> Outcome {
        Outcome { json, text, warnings: vec![], failure: None }
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let bars = Bars::new();
    let outcome = tract_quant::panic::guard(|| dispatch(&cli, &bars));
    bars.clear();
    let failure = match outcome {
        Ok(Outcome { json, text, warnings, failure }) => {
            let printed = writeln!(std::io::stdout(), "{}", if cli.json { json.to_string() } else { text });
            warnings.iter().for_each(|warning| say("note", warning));
            failure.or(printed
                .err()
                .filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
                .map(|error| error.to_string()))
        }
        Err(error) => Some(format!("{error:#}")),
    };
    failure.map_or(ExitCode::SUCCESS, |failure| {
        say("error", &failure);
        ExitCode::FAILURE
    })
}

/// `eprintln!` would panic if nobody is reading.
fn say(kind: &str, message: &str) {
    let _ = writeln!(std::io::stderr(), "{kind}: {}", tables::printable(message));
}

fn dispatch(cli: &Cli, bars: &Bars) -> TractResult<Outcome> {
    let mut outcome = match &cli.command {
        Command::Quantize(args) => quantize(args, bars),
        Command::Inspect(args) => {
            let inspection = tract_quant::inspect(locate(&args.model, &[], bars)?, &args.dim)?;
            Ok(Outcome::new(json!(inspection), tables::inspection(&inspection)))
        }
        Command::Run(args) => run(args, bars),
        Command::Compare(args) => compare(args, bars),
        Command::Bench(args) => bench(args, bars),
        Command::Lab(command) => lab::dispatch(command, bars),
        Command::Generate(args) => generate(args, !cli.json, bars),
        Command::Completions { shell } => completions(*shell),
    }?;
    if cli.command.uses_gpu() {
        let adapter = tract_quant::gpu::adapter()?;
        outcome.warnings.push(format!("ran on {adapter}"));
        outcome.json["adapter"] = json!(adapter);
    }
    Ok(outcome)
}

fn hub_name(model: &Path) -> Option<&str> {
    model.to_str().filter(|name| name.starts_with(hub::SCHEME))
}

fn locate(model: &Path, companions: &[&str], bars: &Bars) -> TractResult<PathBuf> {
    hub_name(model).map_or_else(|| Ok(model.to_owned()), |name| hub::fetch(name, companions, bars))
}

fn source(path: &Option<PathBuf>, inputs: &args::Inputs) -> Source {
    let (dims, roles, ranges) = (inputs.dim.clone(), inputs.role.clone(), inputs.range.clone());
    Source { path: path.clone(), dims, roles, ranges, tokenizer: inputs.tokenizer.clone(), beside: None }
}

fn quantize(args: &args::Quantize, bars: &Bars) -> TractResult<Outcome> {
    let model = locate(&args.model, COMPANIONS, bars)?;
    let place = if hub_name(&args.model).is_some() { model.file_name().unwrap_or_default().as_ref() } else { &*model };
    let output = args.output.clone().unwrap_or_else(|| tract_quant::default_output(place, args.format));
    let options = Options {
        format: args.format,
        calibration: args.calibrate.clone().map(Into::into).unwrap_or_default(),
        set: args.set.clone(),
        max_size: args.max_size,
        max_error: args.max_error,
        max_memory: args.max_memory,
        dims: args.inputs.dim.clone(),
        roles: args.inputs.role.clone(),
        ranges: args.inputs.range.clone(),
        tokenizer: args.inputs.tokenizer.clone(),
        dry_run: args.dry_run,
        settings: args.machine.settings()?,
        beside: None,
    };
    let start = Instant::now();
    let report = tract_quant::quantize_file_with(&model, &output, &options, bars)?;
    let (mut json, peak) = (json!(report), evaluate::peak_rss_bytes());
    let seconds = start.elapsed().as_secs_f64();
    (json["peak_rss_bytes"], json["seconds"]) = (json!(peak), json!(seconds));
    Ok(Outcome {
        warnings: report.notes.clone(),
        failure: report.problem.as_ref().map(|problem| {
            format!(
                "this runtime cannot run the model, so the result is unchecked and of use only in another: {problem}"
            )
        }),
        ..Outcome::new(json, tables::report(&report, args.dry_run, peak, seconds))
    })
}

fn run(args: &args::Run, bars: &Bars) -> TractResult<Outcome> {
    let path = locate(&args.model, &[], bars)?;
    let (model, own) = (args.machine.settings()?.load(&path)?, tract_quant::files_of(&path)?);
    let files = samples::run_npz(&model, &args.input, &args.output, &own, bars)?;
    let files: Vec<String> = files.iter().map(|file| file.display().to_string()).collect();
    let text = if let [file] = &files[..] {
        format!("wrote {file}")
    } else {
        format!("wrote {} files in {}", files.len(), args.output.display())
    };
    let warnings = samples::unused_by_run(&args.input)?.into_iter().collect();
    Ok(Outcome { warnings, ..Outcome::new(json!({ "files": files }), text) })
}

fn compare(args: &args::Compare, bars: &Bars) -> TractResult<Outcome> {
    let (reference, model) = (locate(&args.reference, COMPANIONS, bars)?, locate(&args.model, &[], bars)?);
    let mut inputs: Vec<PathBuf> = args.input.iter().chain(&args.inputs.tokenizer).cloned().collect();
    if let Some(page) = &args.html {
        inputs.extend([tract_quant::files_of(&reference)?, tract_quant::files_of(&model)?].concat());
        output::check_target(page, inputs.iter().map(PathBuf::as_path))?;
    }
    let comparison =
        tract_quant::compare(&reference, &model, &source(&args.input, &args.inputs), &args.machine.settings()?, bars)?;
    if let Some(page) = &args.html {
        output::write_file(page, html::page(&comparison, &reference, &model).as_bytes())?;
    }
    let past = args.max_error.filter(|&limit| comparison.error > limit);
    let failure = past.map(|limit| format!("the error of {:.4} is past --max-error {limit}", comparison.error));
    Ok(Outcome {
        failure,
        warnings: comparison.notes.clone(),
        ..Outcome::new(json!(comparison), tables::comparison(&comparison))
    })
}

fn bench(args: &args::Bench, bars: &Bars) -> TractResult<Outcome> {
    let (path, settings) = (locate(&args.model, &[], bars)?, args.machine.settings()?);
    let start = Instant::now();
    let model = settings.load(&path)?;
    let load_ms = start.elapsed().as_secs_f64() * 1e3;
    let source = source(&args.input, &args.inputs);
    // Generating inputs needs to see the ops that a GPU's regions hide.
    let seen = if args.input.is_none() && settings.device != Device::Cpu {
        settings.on_cpu().load(&path)?
    } else {
        model.clone()
    };
    let sample =
        samples::first(seen.model(), &if args.input.is_some() { source.beside(&path) } else { source.clone() })?;
    let (runs, at_least) = args.runs.map_or((5, Duration::from_secs(1)), |runs| (runs.get(), Duration::ZERO));
    let timing = evaluate::time(&model, &sample, runs, at_least)?;
    let (peak, kernel, threads) = (evaluate::peak_rss_bytes(), settings.kernel.name(), settings.thread_count());
    let mut json = json!({
        "median_ms": timing.median_ms, "min_ms": timing.min_ms, "runs": timing.runs, "load_ms": load_ms,
        "peak_rss_bytes": peak, "kernel": kernel, "threads": threads, "inputs": source.origin(),
    });
    let shapes: Vec<String> = sample.inputs.iter().take(3).map(|input| format!("{:?}", input.shape())).collect();
    let mut text = tables::facts(
        [
            (
                "time",
                format!("{:.3} ms median, {:.3} ms fastest, of {} runs", timing.median_ms, timing.min_ms, timing.runs),
            ),
            (
                "input",
                format!(
                    "{}, {}{}",
                    tables::origin(source.origin()),
                    shapes.join(" "),
                    if sample.inputs.len() > 3 { " ..." } else { "" }
                ),
            ),
            ("load", format!("{load_ms:.1} ms")),
            ("memory", peak.map_or("unknown".into(), |peak| tables::bytes(peak as usize))),
        ]
        .into_iter()
        .chain(tables::machine(&settings)),
    );
    if args.profile {
        let ops = evaluate::profile(&model, &sample, timing.runs, &settings)?;
        (json["profile"], text) = (json!(ops), format!("{}\n\n{text}", tables::profile(&ops)));
    }
    Ok(Outcome::new(json, text))
}

fn generate(args: &args::Generate, stream: bool, bars: &Bars) -> TractResult<Outcome> {
    let path = locate(&args.model, COMPANIONS, bars)?;
    let mut decoder = Decoder::load(&path, &args.machine.settings()?)?;
    let tokenizer = Tokenizer::open(&args.tokenizer.clone().unwrap_or_else(|| tokenizer_beside(&path)))?;
    let config = GenerationConfig { max_tokens: args.tokens, ..GenerationConfig::beside(&path)? };
    let temperature = args.temperature.unwrap_or(if args.seed.is_some() { 0.8 } else { 0.0 });
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut sampler = Sampler::new(temperature as f32, seed);
    bars.clear();
    let mut show = |piece: &str| {
        let mut out = std::io::stdout();
        Ok(if stream { out.write_all(piece.as_bytes()).and_then(|()| out.flush()) } else { Ok(()) }?)
    };
    let generation =
        tract_quant::text::generate(&mut decoder, &tokenizer, &mut sampler, &args.prompt, &config, &mut show)?;
    let pace = generation.tokens_per_s.map_or(String::new(), |pace| format!(" at {pace:.1}/s"));
    let (read, rate, wrote) = (generation.prompt_tokens, generation.prompt_tokens_per_s, generation.tokens);
    let silent = "the model ended the text at once. A chat model needs its template in the prompt, as in \
        $'<|im_start|>user\\nHello<|im_end|>\\n<|im_start|>assistant\\n'";
    let warnings = [
        stream.then(|| format!("read {read} tokens at {rate:.0}/s, wrote {wrote}{pace}")),
        (stream && temperature > 0.0 && args.seed.is_none()).then(|| format!("--seed {seed} gives this text again")),
        (generation.finish_reason == FinishReason::Positions).then(|| {
            format!("the text was cut short, as the model has positions for only {} tokens", read + wrote - 1)
        }),
        (wrote == 0 && args.tokens > 0).then(|| silent.into()),
    ];
    let warnings = warnings.into_iter().flatten().collect();
    let mut json = json!(generation);
    json["seed"] = json!((temperature > 0.0).then_some(seed));
    Ok(Outcome { warnings, ..Outcome::new(json, String::new()) })
}

fn completions(shell: clap_complete::Shell) -> TractResult<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_BIN_NAME"), &mut script);
    let script = String::from_utf8(script)?;
    Ok(Outcome::new(json!({ "script": script }), script))
}
