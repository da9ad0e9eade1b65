//! The last steps of quantizing a file: checking it, and moving it into place with the files that go beside it.

use super::Report;
use crate::calibrate::Findings;
use crate::evaluate::time;
use crate::output::{COMPANIONS, Staging, folder_of};
use crate::plan::{Checked, Options, Plan};
use crate::progress::Progress;
use crate::runtime::Settings;
use crate::samples::Sample;
use crate::stored::Stored;
use std::io::Write;
use std::num::NonZeroUsize;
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
    if let Some(checked) = plan.checked() {
        let path = staging.path(output.file_name().unwrap_or_default());
        load_back(&path, checked, &mut report, options, progress).context("the quantized model does not run")?;
    }
    for name in COMPANIONS {
        carry(name, options, output, &mut staging, &mut report)?;
    }
    report.files = staging.commit(folder_of(output))?;
    Ok(report)
}

/// Measures the file as users will load it.
fn load_back(
    path: &Path,
    checked: &Checked,
    report: &mut Report,
    options: &Options,
    progress: &dyn Progress,
) -> TractResult<()> {
    let Checked { graph, checks, .. } = checked;
    let alone = Settings { threads: Some(NonZeroUsize::MIN), ..graph.settings }
        .load_stored(&Stored::open(path)?.with_fixed_seeds())?;
    let run = |sample: &Sample, _: &[TValue]| {
        let outputs = sample.run(&mut alone.spawn()?)?;
        Ok(graph.judged.iter().map(|&at| outputs[at].clone()).collect())
    };
    if !graph.keeps_timing() {
        report.set_findings(Findings::of(
            checks,
            &graph.settings.pool()?.install(|| graph.measure(checks, progress, &run))?,
        ));
    }
    drop(alone);
    let size = |sample: &&Sample| sample.inputs.iter().map(|input| input.len()).sum::<usize>();
    let sample = checks[0].samples.iter().max_by_key(size).context("there are samples")?;
    let ms = |model| time(&model, sample, 1, Duration::from_millis(100)).map(|timing| Some(timing.median_ms));
    report.quantized_ms = ms(options.settings.load(path)?)?;
    // Without its panels at hand, the float model would be timed unfairly.
    if !graph.memory.frugal {
        report.float_ms = ms(graph.settings.plan(graph.lowered.clone(), &RunOptions::default())?)?;
    }
    Ok(())
}

/// Commands look for a model's tokenizer and configuration beside it. A file that is already there is left alone.
fn carry(name: &str, options: &Options, output: &Path, staging: &mut Staging, report: &mut Report) -> TractResult<()> {
    let named = options.tokenizer.clone().filter(|_| name == "tokenizer.json");
    let from = named.or_else(|| Some(options.beside.as_ref()?.join(name)));
    let Some(bytes) = from.and_then(|from| std::fs::read(from).ok()) else { return Ok(()) };
    let to = output.with_file_name(name);
    if to.symlink_metadata().is_err() && to != output {
        let mut file = staging.create(name)?;
        file.write_all(&bytes).and_then(|()| file.flush()).with_context(|| format!("cannot write {}", to.display()))?;
    } else if std::fs::read(&to).is_ok_and(|there| there != bytes) {
        report.notes.push(format!("{} is not this model's, and was left as it is.", to.display()));
    }
    Ok(())
}
