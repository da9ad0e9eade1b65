//! Quantizing a safetensors checkpoint into one GGUF file, a tensor at a time.

use super::{Report, finish, on_pool, take_encoded};
use crate::checkpoint::gguf::{Entry, Kind, header, padding};
use crate::checkpoint::{Checkpoint, Named};
use crate::encode::to_ggml;
use crate::format::{FORMAT_VERSION, Format, VERSION_KEY};
use crate::output::{Staging, check_target, folder_of};
use crate::plan::{Calibration, Choice, Options, Subject, plan};
use crate::progress::Progress;
use crate::site::{Reason, Site};
use crate::weight::{Values, Weight};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, FloatType};

pub const SUFFIX: &str = ".gguf";

fn site(index: usize, tensor: &Named) -> Site {
    let reason = match (tensor.matrix(), &tensor.shape[..]) {
        (Some(_), [_, .., cols]) if cols.is_multiple_of(BLOCK) => None,
        (Some(_), [_, .., _]) => Some(Reason::PartialBlocks),
        (None, _) if tensor.float_type().is_none() => Some(Reason::OtherType),
        _ => Some(Reason::NotAMatrix),
    };
    let weight =
        tensor.matrix().filter(|_| reason.is_none()).map(|matrix| Weight::new(index, 1, Values::Float(matrix)));
    // candle reads no other float types.
    let float_type = tensor.float_type().filter(|&kind| kind == FloatType::F16).unwrap_or(FloatType::F32);
    Site { weight, reason, ..Site::skipped(&tensor.name, tensor.shape.clone(), float_type, Reason::NotAMatrix) }
}

fn entries<'a>(sites: &'a [Site], choices: &[Choice]) -> Vec<Entry<'a>> {
    let entry = |(site, choice): (&'a Site, &Choice)| {
        let blocks = || choice.format.bytes(site.shape.iter().product::<usize>() / BLOCK, BLOCK);
        let (kind, len) = match (choice.format, site.float_type) {
            (Format::Q4_0, _) => (Kind::Q4_0, blocks()),
            (Format::Q8_0, _) => (Kind::Q8_0, blocks()),
            (_, FloatType::F16) => (Kind::F16, site.bytes),
            _ => (Kind::F32, site.bytes),
        };
        Entry { name: &site.name, shape: &site.shape, kind, len }
    };
    sites.iter().zip(choices).map(entry).collect()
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
    let size = |choices: &[Choice]| {
        let entries = entries(&sites, choices);
        Ok(header(&metadata, &entries).len()
            + entries.iter().map(|entry| entry.len + padding(entry.len).len()).sum::<usize>())
    };

    let options = &Options { calibration: Calibration::None, ..options.clone() };
    let (plan, report, staging) = on_pool(options, || {
        let subject = Subject {
            sites: &sites,
            graph: &|| bail!("it has no graph"),
            size: &size,
            release: &|| checkpoint.release_pages(),
        };
        let mut plan = plan(&subject, options, progress)?;
        plan.notes = vec!["A GGUF file of tensors holds no graph: it is for a program that has the model's code, and nothing was checked.".into()];
        plan.notes.extend(checkpoint.warnings.iter().cloned());
        let (mut report, entries) = (Report::new(&sites, &plan), entries(&sites, &plan.choices));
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
                None if entry.kind == Kind::F16 => write(&tensor.bytes)?,
                None => write(&tensor.as_f32().with_context(|| format!("in {shown}"))?)?,
            }
            checkpoint.release_pages();
            progress.advance(tensor.bytes.len() as u64);
        }
        Ok((plan, report, staging))
    })?;
    finish(&plan, report, staging, output, options, progress)
}
