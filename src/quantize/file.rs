//! Quantizing an ONNX file into another.

use super::{Report, on_pool, take_encoded};
use crate::evaluate::{judged_outputs, time};
use crate::format::Format;
use crate::onnx::{Document, File, Layout, Stored};
use crate::output::{Staging, check_target, folder_of};
use crate::plan::{Calibration, Checked, Choice, Options, Plan, Subject, plan};
use crate::progress::{Progress, Silent};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tract_core::internal::*;
use tract_quant_kernels::Precision;

/// `model.q4.onnx` beside `model.onnx`, or `model.q8.onnx` for Q8_0.
pub fn default_output(input: &Path, format: Option<Format>) -> PathBuf {
    let mut name = input.file_stem().unwrap_or_default().to_owned();
    name.push(if format == Some(Format::Q8_0) { ".q8.onnx" } else { ".q4.onnx" });
    input.with_file_name(name)
}

/// Quantizes the ONNX file at `input`, loads the result back to check it, and moves it to `output`.
/// On an error, no file is changed.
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
    let options = &Options { beside: options.source().beside(input).beside, ..options.clone() };
    let document = Document::new(File::open(input)?)?;
    let samples = options.source().path;
    let inputs = || document.file.paths().chain(samples.as_deref());
    let name = if options.dry_run { output.file_name().unwrap_or_default() } else { check_target(output, inputs())? };
    let writer = Writer { document: &document, options, name, data_name: format!("{}.data", name.to_string_lossy()) };
    let (plan, mut report, staging) = on_pool(options, || {
        let subject = Subject {
            sites: &document.sites,
            graph: &|| document.import(),
            size: &|choices| writer.largest_size(choices),
            release: &|| document.file.release_pages(),
        };
        let mut plan = plan(&subject, options, progress)?;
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
    let Some(mut staging) = staging else { return Ok(report) };
    if let Some(checked) = &plan.checked {
        load_back(&staging.path(name), checked, &mut report, progress).context("the quantized model does not run")?;
    }
    carry_tokenizer(options, output, &mut staging, &mut report)?;
    report.files = staging.commit(folder_of(output))?;
    Ok(report)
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
            let fitted = self.options.calibration != Calibration::None && !site.ops.contains(&"Gather");
            let activations = if fitted { Precision::Per128 } else { Precision::Per32 };
            Some(Stored { bits: choice.format.bits()?, activations, biased: fitted })
        };
        Ok(self.layout_of(&self.document.sites.iter().zip(choices).map(stored).collect::<Vec<_>>())?.len())
    }

    fn layout(&self, plan: &Plan) -> TractResult<Layout> {
        let stored = |(choice, encoded): (&Choice, &Option<crate::encode::Encoded>)| {
            let (activations, biased) =
                encoded.as_ref().map(|e| (e.matrix.activations, e.bias.is_some())).unwrap_or_default();
            Some(Stored { bits: choice.format.bits()?, activations, biased })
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
        layout.write(&mut out, &mut external, &mut |site| {
            let encoded = take_encoded(plan, sites, site).expect("the layout stores the sites that the plan quantizes");
            self.document.file.release_pages();
            report.record(site, &encoded);
            progress.advance(sites[site].bytes as u64);
            encoded
        })?;
        Ok(out.flush().and(external.flush())?)
    }
}

/// Measures the file as users will load it.
fn load_back(path: &Path, checked: &Checked, report: &mut Report, progress: &dyn Progress) -> TractResult<()> {
    let Checked { rig, reference, .. } = checked;
    let settings = rig.settings;
    let (model, judged) = (settings.load(path)?, judged_outputs(&rig.lowered));
    let alone = RunOptions { executor: Some(Default::default()), ..RunOptions::default() };
    let single = TypedSimplePlan::new_with_options(model.model().clone(), &alone)?;
    let run = |sample: &crate::samples::Sample| {
        let outputs = sample.run(&mut single.spawn()?)?;
        Ok(judged.iter().map(|&at| outputs[at].clone()).collect())
    };
    report.set_errors(settings.pool()?.install(|| rig.measure(reference, progress, &run))?);
    // Without its panels at hand, the float model would be timed unfairly.
    if rig.room.frugal {
        return Ok(());
    }
    let size = |sample: &&crate::samples::Sample| sample.inputs.iter().map(|input| input.len()).sum::<usize>();
    let sample = reference.samples.iter().max_by_key(size).context("there are samples")?;
    let float = settings.plan(rig.lowered.clone(), &RunOptions::default())?;
    let ms = |model| time(model, sample, 1, Duration::from_millis(100)).map(|timing| Some(timing.median_ms));
    (report.float_ms, report.quantized_ms) = (ms(&float)?, ms(&model)?);
    Ok(())
}

/// `generate` looks for the tokenizer beside the model. One that is already there is left alone.
fn carry_tokenizer(options: &Options, output: &Path, staging: &mut Staging, report: &mut Report) -> TractResult<()> {
    const NAME: &str = "tokenizer.json";
    let from = options.tokenizer.clone().or_else(|| Some(options.beside.as_ref()?.join(NAME)));
    let Some(tokenizer) = from.and_then(|from| std::fs::read(from).ok()) else { return Ok(()) };
    let to = output.with_file_name(NAME);
    if to.symlink_metadata().is_err() && to != output {
        let mut file = staging.create(NAME)?;
        file.write_all(&tokenizer)
            .and_then(|()| file.flush())
            .with_context(|| format!("cannot write {}", to.display()))?;
    } else if std::fs::read(&to).is_ok_and(|there| there != tokenizer) {
        report.notes.push(format!("{} is not this model's tokenizer, and was left as it is.", to.display()));
    }
    Ok(())
}
