//! Comparing a model with a reference, output by output and site by site.

use super::damage::damages;
use super::draw::checks_only;
use super::rig::Rig;
use super::room::{Room, usual_limit};
use crate::evaluate::{OutputError, Tally, worst_error};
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
    pub outputs: Vec<OutputError>,
    /// That of the worst output that is judged.
    pub error: f64,
    pub inputs: Origin,
    pub samples: usize,
    /// The weights that the model has quantized and the reference has in float, in the graph's order.
    pub sites: Vec<SiteDamage>,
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
    let [reference, model] = [Stored::open(paths[0])?, Stored::open(paths[1])?];
    let (sites, other_sites) = guard(|| Ok((reference.sites()?, model.sites()?)))?;
    let room = Room::within(usual_limit(), &sites).unwrap_or(Room { frugal: true, ..Room::AMPLE });
    let cannot_run = |path: &Path| format!("cannot run {}", path.display());
    let rig =
        guard(|| Rig::new(reference.import()?, settings, &source.dims, room)).with_context(|| cannot_run(paths[0]))?;
    let expected = guard(|| rig.settings.plan(rig.lowered.clone(), &RunOptions::default()))
        .with_context(|| cannot_run(paths[0]))?;
    let found = settings.load_stored(&model).with_context(|| cannot_run(paths[1]))?;
    let inputs = positions("input", &input_names(found.model()), &input_names(expected.model()), paths[0])?;
    let outputs = positions("output", &output_names(expected.model()), &output_names(found.model()), paths[1])?;

    let source = source.beside(paths[0]);
    let samples: Samples = match &source.path {
        Some(path) => source.read(path, &rig.interface, false)?,
        None => Box::new(guard(|| checks_only(&rig, &source))?.into_iter().map(Ok)),
    };
    progress.stage("comparing", samples.size_hint().0 as u64);
    let (mut tally, mut states, mut probes, mut count) =
        (Tally::new(&rig.lowered), [expected.spawn()?, found.spawn()?], vec![], 0);
    for sample in samples {
        let sample = sample?;
        let reordered =
            Sample { name: sample.name.clone(), inputs: inputs.iter().map(|&at| sample.inputs[at].clone()).collect() };
        let results = reordered.run(&mut states[1])?;
        tally.add(&sample.run(&mut states[0])?, &outputs.iter().map(|&at| results[at].clone()).collect::<Vec<_>>())?;
        if probes.len() < PROBES {
            probes.extend(sample.split(&rig.interface, PROBES)?);
        }
        count += 1;
        progress.advance(1);
    }

    let twins: Vec<Option<&Site>> = sites.iter().map(|site| quantized_twin(site, &other_sites)).collect();
    let replace = |(site, twin): (&Site, &Option<&Site>)| {
        Some(Replacement {
            weight: site.weight.as_ref()?.with(twin.as_ref()?.weight.as_ref()?.values.clone()),
            bias: None,
        })
    };
    let replacements: Vec<_> = sites.iter().zip(&twins).map(replace).collect();
    let damages = guard(|| settings.pool()?.install(|| damages(&rig, &probes, &replacements, true, progress)))?;
    let describe = |((site, twin), damage): ((&Site, Option<&Site>), f64)| {
        let node = site.users.first().cloned().unwrap_or_default();
        Some(SiteDamage { name: site.name.clone(), node, format: twin?.format_name(), bytes: twin?.bytes, damage })
    };
    let (outputs, sites) = (tally.finish(), sites.iter().zip(twins).zip(damages).filter_map(describe).collect());
    Ok(Comparison { error: worst_error(&outputs), outputs, inputs: source.origin(), samples: count, sites })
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
