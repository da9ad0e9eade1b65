//! Quantizing a tract graph in place.

use super::{Report, on_pool, take_encoded};
use crate::format::Format;
use crate::passes::{self, Replacement};
use crate::plan::{Choice, Options, Plan, Subject, plan};
use crate::progress::{Progress, Silent};
use crate::site::Site;
use tract_core::internal::*;
use tract_core::transform::ModelTransform;

/// The transform that is registered with tract as `quantize`.
///
/// After it, tract's own `into_optimized()` packs the weights for this crate's kernels, and the
/// [`QuantRuntime`](crate::QuantRuntime) also fuses the graph around them.
#[derive(Clone, Debug, Default)]
pub struct Quantize(pub Options);

impl ModelTransform for Quantize {
    fn name(&self) -> StaticName {
        "quantize".into()
    }

    fn transform(&self, model: &mut TypedModel) -> TractResult<()> {
        quantize_model(model, &self.0, &Silent).map(drop)
    }
}

register_model_transform!("quantize", Options, |options| Ok(Box::new(Quantize(options))));

/// What [`Quantize`] does, with a report. On an error, the model is as it was.
pub fn quantize_model(model: &mut TypedModel, options: &Options, progress: &dyn Progress) -> TractResult<Report> {
    on_pool(options, || {
        let mut portable = model.clone();
        let sites = passes::find(&mut portable)?;
        passes::shield_symbolic_factors(&mut portable)?;
        let (quantized, _, report) = quantize_graph(&portable, &sites, None, &|| (), options, progress)?;
        if !options.dry_run {
            *model = quantized;
        }
        Ok(report)
    })
}

/// Sizes count the weights alone or, given the `overhead` of a file, count that and float weights as `f32`.
pub(super) fn quantize_graph(
    portable: &TypedModel,
    sites: &[Site],
    overhead: Option<usize>,
    release: &(dyn Fn() + Sync),
    options: &Options,
    progress: &dyn Progress,
) -> TractResult<(TypedModel, Plan, Report)> {
    let bytes = |(site, choice): (&Site, &Choice)| match (site.as_float(), overhead) {
        (Some(matrix), _) if choice.format != Format::Float => choice.format.bytes(matrix.rows(), matrix.cols()),
        (matrix, Some(_)) => matrix.map_or(0, |matrix| 4 * matrix.rows() * matrix.cols()),
        (_, None) => site.bytes,
    };
    let size = |choices: &[Choice]| Ok(sites.iter().zip(choices).map(bytes).sum::<usize>() + overhead.unwrap_or(0));
    let mut plan = plan(&Subject { sites, graph: &|_| Ok(portable.clone()), size: &size, release }, options, progress)?;
    let mut report = Report::new(sites, &plan);
    report.set_sizes(sites.iter().map(|site| site.bytes).sum(), size(&plan.choices)?);
    let replace = |site: usize| {
        rule_if_some!((encoded, weight) = take_encoded(&mut plan, sites, site)?.zip(sites[site].weight.as_ref()));
        report.record(site, plan.choices[site].format, &encoded);
        release();
        Ok(Some(Replacement::new(weight, &encoded)))
    };
    let replacements: Vec<Option<Replacement>> = (0..sites.len()).map(replace).collect::<TractResult<_>>()?;
    let mut model = portable.clone();
    passes::swap(&mut model, &replacements, !options.settings.float_activations);
    Ok((model, plan, report))
}
