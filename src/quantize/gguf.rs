//! Quantizing a safetensors checkpoint into one GGUF file, a tensor at a time.

use super::{Report, finish, on_pool, take_encoded};
use crate::checkpoint::gguf::{Entry, Kind, fit_name, fit_shape, header, padding};
use crate::checkpoint::{Checkpoint, Named};
use crate::encode::to_ggml;
use crate::format::{FORMAT_VERSION, Format, VERSION_KEY};
use crate::output::{Staging, check_target, folder_of, read_json};
use crate::plan::{Calibration, Choice, Options, Subject, plan};
use crate::progress::Progress;
use crate::site::{Reason, Site};
use crate::weight::{Values, Weight};
use safetensors::Dtype;
use serde_json::json;
use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, FloatType};

pub const SUFFIX: &str = ".gguf";

/// The metadata key of the tensors that had to change to fit the format.
const ALTERED_KEY: &str = "tract_quant.altered_tensors";

fn site(index: usize, tensor: &Named) -> Site {
    let reason = match (tensor.matrix(), &tensor.shape[..]) {
        (Some(_), [_, .., cols]) if cols.is_multiple_of(BLOCK) => None,
        (Some(_), [_, .., _]) => Some(Reason::PartialBlocks),
        (None, _) if tensor.float_type().is_none() => {
            Some(if tensor.as_f32().is_some() { Reason::OtherType } else { Reason::Unconverted })
        }
        _ => Some(Reason::NotAMatrix),
    };
    let weight =
        tensor.matrix().filter(|_| reason.is_none()).map(|matrix| Weight::new(index, 1, Values::Float(matrix)));
    // candle reads no other float types.
    let float_type = tensor.float_type().filter(|&kind| kind == FloatType::F16).unwrap_or(FloatType::F32);
    let site = Site::skipped(&tensor.name, tensor.shape.clone(), float_type, Reason::NotAMatrix);
    let bytes = if reason == Some(Reason::Unconverted) { tensor.bytes.len() } else { site.bytes };
    Site { weight, reason, bytes, ..site }
}

/// Each tensor as it is written if it is not quantized.
fn float_entries(checkpoint: &Checkpoint, sites: &[Site]) -> Vec<Entry> {
    let taken: HashSet<&str> = sites.iter().map(|site| &*site.name).collect();
    let entry = |(position, (tensor, site)): (usize, (&Named, &Site))| {
        let kind = match (site.reason == Some(Reason::Unconverted), tensor.kind) {
            (false, Dtype::F16) => Kind::F16,
            (false, _) => Kind::F32,
            (true, Dtype::I32) => Kind::I32,
            (true, Dtype::I64) => Kind::I64,
            (true, _) => Kind::I8,
        };
        let shape = if kind == Kind::I8 { vec![site.bytes] } else { fit_shape(&site.shape) };
        Entry { name: fit_name(&site.name, position, &taken), shape, kind, len: site.bytes }
    };
    checkpoint.tensors.iter().zip(sites).enumerate().map(entry).collect()
}

/// What the checkpoint said of each tensor that has another name or shape in the file, or is there as raw bytes.
fn altered<'a>(checkpoint: &Checkpoint, entries: &'a [Entry]) -> BTreeMap<&'a str, serde_json::Value> {
    let pairs = checkpoint.tensors.iter().zip(entries);
    pairs
        .filter(|(tensor, entry)| tensor.name != entry.name || tensor.shape != entry.shape || entry.kind == Kind::I8)
        .map(|(tensor, entry)| {
            (&*entry.name, json!({"name": tensor.name, "shape": tensor.shape, "type": tensor.type_name()}))
        })
        .collect()
}

fn entries(unquantized: &[Entry], choices: &[Choice]) -> Vec<Entry> {
    let entry = |(entry, choice): (&Entry, &Choice)| {
        let blocks = || choice.format.bytes(entry.shape.iter().product::<usize>() / BLOCK, BLOCK);
        let (kind, len) = match choice.format {
            Format::Q4_0 => (Kind::Q4_0, blocks()),
            Format::Q8_0 => (Kind::Q8_0, blocks()),
            _ => (entry.kind, entry.len),
        };
        Entry { name: entry.name.clone(), shape: entry.shape.clone(), kind, len }
    };
    unquantized.iter().zip(choices).map(entry).collect()
}

/// The `model_type` of the `config.json` beside a checkpoint, in the letters and digits that GGUF allows.
fn architecture(checkpoint: &Path) -> TractResult<String> {
    let config = read_json(&checkpoint.with_file_name("config.json"))?.unwrap_or_default();
    let mut name = config["model_type"].as_str().unwrap_or_default().to_ascii_lowercase();
    name.retain(|letter| letter.is_ascii_alphanumeric());
    Ok(if name.is_empty() { "unknown".into() } else { name })
}

pub fn quantize(input: &Path, output: &Path, options: &Options, progress: &dyn Progress) -> TractResult<Report> {
    let (shown, runs) = (input.display(), !matches!(options.calibration, Calibration::Generated | Calibration::None));
    ensure!(
        super::ends_with(output, SUFFIX),
        "{shown} is a checkpoint with no graph, so the output's name must end with {SUFFIX}"
    );
    ensure!(
        !runs && options.max_error.is_none(),
        "{shown} has no graph to run, so it cannot be calibrated or held to an error"
    );
    let mut formats = options.set.iter().map(|set| set.1).chain(options.format);
    ensure!(
        !formats.any(|format| matches!(format, Format::Integer(_))),
        "GGUF has no integer schemes; use q4_0 or q8_0"
    );
    let checkpoint = Checkpoint::open(input)?;
    let name = if options.dry_run { Default::default() } else { check_target(output, checkpoint.paths())? };
    let sites: Vec<Site> = checkpoint.tensors.iter().enumerate().map(|(index, tensor)| site(index, tensor)).collect();
    let mut metadata: BTreeMap<_, _> =
        checkpoint.metadata.iter().map(|(key, value)| (format!("safetensors.{key}"), value.clone())).collect();
    metadata.insert(VERSION_KEY.into(), FORMAT_VERSION.to_string());
    metadata.insert("general.architecture".into(), architecture(input)?);
    let unquantized = float_entries(&checkpoint, &sites);
    let altered = altered(&checkpoint, &unquantized);
    if !altered.is_empty() {
        metadata.insert(ALTERED_KEY.into(), json!(altered).to_string());
    }
    let size = |choices: &[Choice]| {
        let entries = entries(&unquantized, choices);
        Ok(header(&metadata, &entries).len()
            + entries.iter().map(|entry| entry.len + padding(entry.len).len()).sum::<usize>())
    };

    let options = &Options { calibration: Calibration::None, ..options.clone() };
    let (plan, report, staging) = on_pool(options, || {
        let subject = Subject {
            sites: &sites,
            graph: &|_| bail!("it has no graph"),
            size: &size,
            release: &|| checkpoint.release_pages(),
        };
        let mut plan = plan(&subject, options, progress)?;
        plan.notes = vec!["A GGUF file of tensors holds no graph: it is for a program that has the model's code, and nothing was checked.".into()];
        plan.notes.extend(checkpoint.warnings.iter().cloned());
        plan.notes.extend((!altered.is_empty()).then(|| {
            format!(
                "GGUF cannot hold the name, shape or type of {} tensors. Its key {ALTERED_KEY} lists what they were.",
                altered.len()
            )
        }));
        let (mut report, entries) = (Report::new(&sites, &plan), entries(&unquantized, &plan.choices));
        report.set_sizes(checkpoint.len(), size(&plan.choices)?);
        report.shards = Some(checkpoint.shards.len());

        let mut staging = (!options.dry_run).then(|| Staging::new(folder_of(output))).transpose()?;
        let mut file = staging.as_mut().map(|staging| staging.create(name)).transpose()?;
        let mut write = |bytes: &[u8]| {
            let written = file.as_mut().map_or(Ok(()), |file| {
                file.write_all(bytes).and_then(|()| file.write_all(padding(bytes.len()))).and_then(|()| file.flush())
            });
            written.with_context(|| format!("cannot write {}", output.display()))
        };
        write(&header(&metadata, &entries))?;
        progress.stage("writing", checkpoint.len() as u64);
        for (index, (tensor, entry)) in checkpoint.tensors.iter().zip(&entries).enumerate() {
            match take_encoded(&mut plan, &sites, index)? {
                Some(encoded) => {
                    checkpoint.release_pages();
                    report.record(index, plan.choices[index].format, &encoded);
                    write(&to_ggml(&encoded.matrix).context("the blocks are Q4_0 or Q8_0")?)?;
                }
                None if entry.kind == Kind::F32 => write(&tensor.as_f32().context("the tensor converts to f32")?)?,
                None => write(&tensor.bytes)?,
            }
            checkpoint.release_pages();
            progress.advance(tensor.bytes.len() as u64);
        }
        Ok((plan, report, staging))
    })?;
    finish(&plan, report, staging, output, options, progress)
}
