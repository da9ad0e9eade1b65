//! Quantizing a tract graph in place.

use super::{Report, on_pool, take_encoded};
use crate::format::block_bytes;
use crate::passes::{self, Replacement};
use crate::plan::{Choice, Options, Subject, plan};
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
        let bytes = |(site, choice): (&Site, &Choice)| match site.weight.as_ref().zip(choice.format.bits()) {
            Some((weight, bits)) => block_bytes(bits, weight.rows(), weight.cols()),
            None => site.bytes,
        };
        let size = |choices: &[Choice]| Ok(sites.iter().zip(choices).map(bytes).sum());
        let subject = Subject { sites: &sites, graph: &|| Ok(portable.clone()), size: &size, release: &|| () };
        let mut plan = plan(&subject, options, progress)?;
        let mut report = Report::new(&sites, &plan);
        report.set_sizes(sites.iter().map(|site| site.bytes).sum(), size(&plan.choices)?);
        let replace = |site: usize| {
            let encoded = take_encoded(&mut plan, &sites, site)?;
            report.record(site, &encoded);
            Some(Replacement::new(sites[site].weight.as_ref()?, &encoded))
        };
        let replacements: Vec<Option<Replacement>> = (0..sites.len()).map(replace).collect();
        if !options.dry_run {
            passes::swap(&mut portable, &replacements, !options.settings.float_activations);
            *model = portable;
        }
        Ok(report)
    })
}
