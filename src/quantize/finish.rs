//! The last steps of quantizing a file: checking it, and moving it into place with its tokenizer.

use super::Report;
use crate::evaluate::{judged_outputs, time};
use crate::output::{Staging, folder_of};
use crate::plan::{Checked, Options, Plan};
use crate::progress::Progress;
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use tract_core::internal::*;

/// Without `staging`, it is a dry run.
pub fn finish(
    plan: &Plan,
    mut report: Report,
    staging: Option<Staging>,
    output: &Path,
    options: &Options,
    progress: &dyn Progress,
) -> TractResult<Report> {
    let Some(mut staging) = staging else { return Ok(report) };
    if let Some(checked) = &plan.checked {
        let path = staging.path(output.file_name().unwrap_or_default());
        load_back(&path, checked, &mut report, progress).context("the quantized model does not run")?;
    }
    carry_tokenizer(options, output, &mut staging, &mut report)?;
    report.files = staging.commit(folder_of(output))?;
    Ok(report)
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
