//! Quantizing an ONNX file into another.

use super::{Report, ends_with, finish, gguf, on_pool, take_encoded};
use crate::checkpoint::Checkpoint;
use crate::format::Format;
use crate::nnef::SUFFIX;
use crate::onnx::{Document, Layout, Stored};
use crate::output::{Staging, check_target, folder_of};
use crate::plan::{Calibration, Choice, Options, Outcome, Plan, Subject, plan};
use crate::progress::{Progress, Silent};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tract_core::internal::*;
use tract_quant_kernels::Precision;

/// `model.q4.onnx` beside `model.onnx`, or `model.q8.onnx` for Q8_0. NNEF stays NNEF, and a checkpoint becomes GGUF.
pub fn default_output(input: &Path, format: Option<Format>) -> PathBuf {
    let stem = |path: &Path| path.file_stem().unwrap_or_default().to_owned();
    let (beside, mut name, suffix) = match Checkpoint::locate(input) {
        Some((path, name)) => (path, name.into(), gguf::SUFFIX),
        None if ends_with(input, SUFFIX) => (input.into(), stem(&input.with_extension("")), SUFFIX),
        None => (input.into(), stem(input), ".onnx"),
    };
    let (kind, bits) = (if let Some(Format::Integer(_)) = format { "int" } else { "q" }, format.and_then(Format::bits));
    name.push(format!(".{kind}{}{suffix}", bits.map_or(4, |bits| bits as u8)));
    beside.with_file_name(name)
}

/// Quantizes the model at `input`, loads the result back to check it, and moves it to `output`.
/// That is NNEF if its name ends with `.nnef.tar`, and otherwise ONNX. A safetensors checkpoint
/// becomes GGUF. On an error, no file is changed.
pub fn quantize_file(input: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> TractResult<Report> {
    quantize_file_with(input.as_ref(), output.as_ref(), options, &Silent)
}

/// As [`quantize_file`], with progress.
pub fn quantize_file_with(
    input: &Path,
    output: &Path,
    options: &Options,
    progress: &dyn Progress,
) -> TractResult<Report> {
    if let Some((checkpoint, _)) = Checkpoint::locate(input) {
        return gguf::quantize(
            &checkpoint,
            output,
            &Options { beside: options.source().beside(&checkpoint).beside, ..options.clone() },
            progress,
        );
    }
    let options = &Options { beside: options.source().beside(input).beside, ..options.clone() };
    let stored = crate::stored::Stored::open(input)?;
    let (paths, samples) = (stored.paths(), options.source().path);
    let inputs = || paths.iter().chain(&samples).chain(&options.tokenizer).map(PathBuf::as_path);
    let name = if options.dry_run { output.file_name().unwrap_or_default() } else { check_target(output, inputs())? };
    let document = match &stored {
        _ if ends_with(output, gguf::SUFFIX) => {
            bail!("GGUF holds no graph, and is written from a safetensors checkpoint only")
        }
        _ if ends_with(output, SUFFIX) => return super::nnef::quantize(&stored, output, name, options, progress),
        crate::stored::Stored::Onnx(document) => &**document,
        crate::stored::Stored::Nnef(..) => {
            bail!("{} is NNEF, so the output's name must end with {SUFFIX}", input.display())
        }
    };
    let writer = Writer { document, options, name, data_name: format!("{}.data", name.to_string_lossy()) };
    let (plan, report, staging) = on_pool(options, || {
        let subject = Subject {
            sites: &document.sites,
            graph: &|inputs| inputs.map_or_else(|| document.import(), |inputs| document.import_for(inputs)),
            size: &|choices| writer.largest_size(choices),
            release: &|| document.file.release_pages(),
        };
        let mut plan = plan(&subject, options, progress)?;
        // The list of ops tells this much with no model run.
        if let (Calibration::None, missing @ [_, ..]) = (&options.calibration, &stored.missing()[..]) {
            plan.outcome = Outcome::CannotRun(missing.join("; "));
        }
        let layout = writer.layout(&plan)?;
        let mut report = Report::new(&document.sites, &plan);
        report.set_sizes(document.file.len(), layout.len());
        let mut staging = (!options.dry_run).then(|| Staging::new(folder_of(output))).transpose()?;
        if layout.has_external_data() && !options.dry_run {
            check_target(&output.with_file_name(&writer.data_name), inputs())?;
        }
        writer
            .write(&layout, &mut plan, &mut report, staging.as_mut(), progress)
            .with_context(|| format!("cannot write {}", output.display()))?;
        Ok((plan, report, staging))
    })?;
    finish(&plan, report, staging, output, options, progress)
}

struct Writer<'a> {
    document: &'a Document,
    options: &'a Options,
    name: &'a OsStr,
    data_name: String,
}

impl Writer<'_> {
    fn layout_of(&self, stored: &[Option<Stored>]) -> TractResult<Layout> {
        Layout::new(self.document, stored, &self.options.to_json(), &self.data_name)
    }

    /// With all that calibration may add to each product.
    fn largest_size(&self, choices: &[Choice]) -> TractResult<usize> {
        let stored = |(site, choice): (&crate::site::Site, &Choice)| {
            let fitted = self.options.calibration != Calibration::None
                && !site.ops.contains(&"Gather")
                && !matches!(choice.format, Format::Integer(_));
            let activations = if fitted { Precision::Per128 } else { Precision::Per32 };
            choice.format.bits().map(|_| Stored { format: choice.format, activations, biased: fitted })
        };
        Ok(self.layout_of(&self.document.sites.iter().zip(choices).map(stored).collect::<Vec<_>>())?.len())
    }

    fn layout(&self, plan: &Plan) -> TractResult<Layout> {
        let stored = |(choice, encoded): (&Choice, &Option<crate::encode::Encoded>)| {
            let (activations, biased) =
                encoded.as_ref().map(|e| (e.matrix.activations, e.bias.is_some())).unwrap_or_default();
            choice.format.bits().map(|_| Stored { format: choice.format, activations, biased })
        };
        self.layout_of(&plan.choices.iter().zip(&plan.encoded).map(stored).collect::<Vec<_>>())
    }

    /// Without `staging`, the sites are still encoded, for the report.
    fn write(
        &self,
        layout: &Layout,
        plan: &mut Plan,
        report: &mut Report,
        mut staging: Option<&mut Staging>,
        progress: &dyn Progress,
    ) -> TractResult<()> {
        let sites = &self.document.sites;
        let mut create = |name: &OsStr, needed: bool| -> TractResult<Box<dyn Write>> {
            Ok(match staging.as_mut().filter(|_| needed) {
                Some(staging) => Box::new(staging.create(name)?),
                None => Box::new(io::sink()),
            })
        };
        let (mut external, mut out) =
            (create(self.data_name.as_ref(), layout.has_external_data())?, create(self.name, true)?);
        let quantized = sites.iter().zip(&plan.choices).filter(|(_, choice)| choice.format != Format::Float);
        progress.stage("writing", quantized.map(|(site, _)| site.bytes as u64).sum());
        let mut encode = |site: usize| {
            let encoded =
                take_encoded(plan, sites, site)?.context("the layout stores the sites that the plan quantizes")?;
            report.record(site, plan.choices[site].format, &encoded);
            progress.advance(sites[site].bytes as u64);
            Ok(encoded)
        };
        layout.write(&mut out, &mut external, &mut encode, &|| self.document.file.release_pages())?;
        Ok(out.flush().and(external.flush())?)
    }
}
