//! Quantizing a file of either format into NNEF. The whole quantized graph is held in memory.

use super::model::quantize_graph;
use super::{Report, finish, on_pool};
use crate::format::{OPTIONS_KEY, VERSION_KEY};
use crate::nnef::{Description, write};
use crate::output::{Staging, folder_of};
use crate::plan::Options;
use crate::progress::Progress;
use crate::stored::{Declared, Stored};
use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use tract_core::internal::*;

struct Counter(usize);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn quantize(
    stored: &Stored,
    output: &Path,
    name: &OsStr,
    options: &Options,
    progress: &dyn Progress,
) -> TractResult<Report> {
    let (sites, Declared { inputs, outputs, mut metadata, .. }) = (stored.sites()?, stored.declared()?);
    metadata.retain(|(key, _)| !key.starts_with("tract_quant."));
    metadata.extend([
        (VERSION_KEY.into(), crate::format::FORMAT_VERSION.to_string()),
        (OPTIONS_KEY.into(), options.to_json()),
    ]);
    let write_to = |model: &TypedModel, out: &mut dyn Write| {
        let description =
            Description { sites: &sites, inputs: inputs.clone(), outputs: outputs.clone(), metadata: metadata.clone() };
        write(model.clone(), description, out).with_context(|| format!("cannot write {}", output.display()))
    };
    let size = |model: &TypedModel| {
        let mut counter = Counter(0);
        write_to(model, &mut counter).map(|()| counter.0)
    };
    let (plan, report, staging) = on_pool(options, || {
        let float = stored.import().context("NNEF holds a tract graph, and tract cannot read this model")?;
        // This also finds out, before any long work, whether the graph can be written.
        let held = sites.iter().filter_map(|site| site.as_float()).map(|matrix| 4 * matrix.rows() * matrix.cols());
        let around = size(&float)?.saturating_sub(held.sum());
        let rest = |site: &crate::site::Site| match site.as_float() {
            // A bias that calibration adds, and the padding of the tar entries.
            Some(matrix) => 4 * matrix.rows() + 2048,
            None => 0,
        };
        let overhead = around + sites.iter().map(rest).sum::<usize>();
        let (model, plan, mut report) =
            quantize_graph(&float, &sites, Some(overhead), &|| stored.release_pages(), options, progress)?;
        let mut staging = (!options.dry_run).then(|| Staging::new(folder_of(output))).transpose()?;
        let written = match &mut staging {
            Some(staging) => write_to(&model, &mut staging.create(name)?)
                .and_then(|()| Ok(staging.path(name).metadata()?.len() as usize)),
            None => size(&model),
        }?;
        report.set_sizes(stored.len(), written);
        Ok((plan, report, staging))
    })?;
    finish(&plan, report, staging, output, options, progress)
}
