//! Comparing a model with a reference, output by output and site by site.

use super::check::{CheckedInputs, Findings};
use super::damage::damages;
use super::graph::CalibrationGraph;
use super::memory::{MemoryBudget, usual_limit};
use super::select::{read_samples, select_checks, settle};
use crate::evaluate::{Measures, OutputError, Tally, describe, worst_error};
use crate::graph::{guard, input_names, output_names};
use crate::passes::Replacement;
use crate::progress::Progress;
use crate::runtime::Settings;
use crate::samples::{Origin, Sample, Samples, Source};
use crate::site::Site;
use crate::stored::Stored;
use serde::Serialize;
use std::path::Path;
use tract_core::internal::*;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// How close the model is, in plain words.
    pub verdict: String,
    /// On the kind of input with the largest error.
    pub outputs: Vec<OutputError>,
    /// That of the worst output that is judged.
    pub error: f64,
    pub inputs: Origin,
    pub samples: usize,
    /// Each kind of input apart.
    pub checks: Vec<CheckedInputs>,
    /// The weights that the model has quantized and the reference has in float, in the graph's order.
    pub sites: Vec<SiteDamage>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SiteDamage {
    pub name: String,
    /// The first node that uses it.
    pub node: String,
    pub format: String,
    pub bytes: usize,
    /// The KL divergence, or the squared relative error, of the reference with this one weight replaced.
    pub damage: f64,
}

/// The most samples that are kept to measure the sites on.
const PROBES: usize = 64;

/// Runs both models on every sample of `source`. Neither is changed or quantized.
pub fn compare(
    reference: impl AsRef<Path>,
    model: impl AsRef<Path>,
    source: &Source,
    settings: &Settings,
    progress: &dyn Progress,
) -> TractResult<Comparison> {
    let paths = [reference.as_ref(), model.as_ref()];
    let [reference, model] = [Stored::open(paths[0])?.with_fixed_seeds(), Stored::open(paths[1])?.with_fixed_seeds()];
    let (sites, other_sites) = guard(|| Ok((reference.sites()?, model.sites()?)))?;
    let memory =
        MemoryBudget::within(usual_limit(), &sites).unwrap_or(MemoryBudget { frugal: true, ..MemoryBudget::AMPLE });
    let (cannot_run, source) = (|path: &Path| format!("cannot run {}", path.display()), source.beside(paths[0]));
    let mut graph =
        guard(|| CalibrationGraph::new(reference.import()?, settings, memory)).with_context(|| cannot_run(paths[0]))?;
    let expected = match memory.frugal {
        true => guard(|| graph.settings.plan(graph.lowered.clone(), &RunOptions::default())),
        false => graph.settings.load_stored(&reference),
    };
    let expected = expected.with_context(|| cannot_run(paths[0]))?;
    let found = settings.load_stored(&model).with_context(|| cannot_run(paths[1]))?;
    let inputs = positions("input", &input_names(found.model()), &input_names(expected.model()), paths[0])?;
    let outputs = positions("output", &output_names(expected.model()), &output_names(found.model()), paths[1])?;
    graph.state(&source)?;
    settle(
        &mut graph,
        &|inputs| inputs.map_or_else(|| reference.import(), |inputs| reference.import_for(inputs)),
        &source,
        None,
    )?;

    let (pool, mut notes) = (settings.pool()?, vec![]);
    let kinds: Vec<(String, Measures, Samples)> = match &source.path {
        Some(path) => {
            vec![("real samples".into(), Measures::CEILING, read_samples(&graph, &source, path, false, &mut notes)?)]
        }
        None => {
            let selection = guard(|| pool.install(|| select_checks(&graph, &source)))?;
            ensure!(
                !selection.checks.is_empty(),
                "no generated input brings the outputs of {} to life; give real samples",
                paths[0].display()
            );
            notes = selection.notes;
            selection
                .checks
                .into_iter()
                .map(|check| (check.inputs, check.ceiling, Box::new(check.samples.into_iter().map(Ok)) as Samples))
                .collect()
        }
    };
    progress.stage("comparing", kinds.iter().map(|kind| kind.2.size_hint().0 as u64).sum());
    let (described, mut probes, mut results) = (describe(&graph.lowered)?, vec![], vec![]);
    for (kind, ceiling, samples) in kinds {
        let (mut tally, mut count) = (Tally::new(&described), 0);
        for sample in samples {
            let sample = sample?;
            let reordered = Sample {
                name: sample.name.clone(),
                inputs: inputs.iter().map(|&at| sample.inputs[at].clone()).collect(),
            };
            let results = reordered.run(&mut found.spawn()?)?;
            tally.add(
                &sample.run(&mut expected.spawn()?)?,
                &outputs.iter().map(|&at| results[at].clone()).collect::<Vec<_>>(),
            )?;
            if probes.len() < PROBES && graph.takes(&sample) {
                probes.extend(sample.split(&graph.interface, PROBES)?);
            }
            count += 1;
            progress.advance(1);
        }
        results.push((kind, count, ceiling, tally.finish()));
    }
    let findings = Findings::new(source.origin(), results);

    let twins: Vec<Option<&Site>> = sites.iter().map(|site| quantized_twin(site, &other_sites)).collect();
    let replace = |(site, twin): (&Site, &Option<&Site>)| {
        Some(Replacement {
            weight: site.weight.as_ref()?.with(twin.as_ref()?.weight.as_ref()?.values.clone()),
            bias: None,
        })
    };
    let replacements: Vec<_> = sites.iter().zip(&twins).map(replace).collect();
    let damages = guard(|| pool.install(|| damages(&graph, &probes, graph.effort().sqrt(), &replacements, progress)))?;
    let describe = |((site, twin), damage): ((&Site, Option<&Site>), f64)| {
        let node = site.users.first().cloned().unwrap_or_default();
        Some(SiteDamage { name: site.name.clone(), node, format: twin?.format_name(), bytes: twin?.bytes, damage })
    };
    Ok(Comparison {
        verdict: findings.verdict(),
        error: worst_error(&findings.outputs),
        inputs: findings.origin,
        samples: findings.samples(),
        outputs: findings.outputs,
        checks: findings.checks,
        sites: sites.iter().zip(twins).zip(damages).filter_map(describe).collect(),
        notes,
    })
}

/// Where each of `names` is in `among`, the inputs or outputs of the model at `path`.
fn positions(kind: &str, names: &[String], among: &[String], path: &Path) -> TractResult<Vec<usize>> {
    let find = |name: &String| {
        among
            .iter()
            .position(|other| other == name)
            .with_context(|| format!("{} has no {kind} {name:?}", path.display()))
    };
    names.iter().map(find).collect()
}

fn quantized_twin<'a>(site: &Site, others: &'a [Site]) -> Option<&'a Site> {
    let shape = |site: &Site| site.weight.as_ref().map(|weight| (weight.rows(), weight.cols(), weight.groups));
    site.as_float()?;
    others.iter().find(|other| other.name == site.name && shape(other) == shape(site) && other.as_float().is_none())
}
