//! Results as text for a terminal.

use comfy_table::{Table, presets};
use std::collections::BTreeMap;
pub use tract_quant::evaluate::figure;
use tract_quant::evaluate::{OpTime, OutputError};
use tract_quant::samples::Origin;
use tract_quant::{CheckedInputs, Comparison, Inspection, Report, Settings, Signature, SiteDamage, WeightInfo};

/// A model's names are text, and must not move the cursor or change the terminal's state.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

pub fn table<const N: usize>(header: Option<[&str; N]>, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn facts<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(None, rows.into_iter().map(|(name, value)| [name.into(), value]))
}

pub fn bytes(count: usize) -> String {
    match count as f64 {
        count @ 1e9.. => format!("{:.2} GB", count / 1e9),
        count @ 1e6.. => format!("{:.1} MB", count / 1e6),
        count @ 1e3.. => format!("{:.1} kB", count / 1e3),
        count => format!("{count} B"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn machine(settings: &Settings) -> Vec<(&'static str, String)> {
    let threads = settings.thread_count();
    vec![("kernel", format!("{}, {threads} thread{}", settings.kernel, if threads == 1 { "" } else { "s" }))]
}

pub fn origin(origin: Origin) -> &'static str {
    if origin == Origin::Real { "real" } else { "generated" }
}

fn weight_row(weight: &WeightInfo, last: String) -> [String; 6] {
    [
        weight.name.clone(),
        weight.op.clone(),
        format!("{:?}", weight.shape),
        weight.format.clone(),
        bytes(weight.bytes),
        last,
    ]
}

fn sections(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// The error on each kind of input, if there are several.
fn checks(checks: &[CheckedInputs]) -> Option<String> {
    let rows = checks.iter().map(|check| [check.inputs.clone(), check.samples.to_string(), figure(check.error)]);
    (checks.len() > 1).then(|| table(Some(["generated inputs", "samples", "error"]), rows))
}

/// A dry run lists every weight. Otherwise only those with a reason are listed.
pub fn report(report: &Report, dry_run: bool, peak: Option<u64>, seconds: f64) -> String {
    let listed: Vec<_> = report.tensors.iter().filter(|tensor| dry_run || tensor.reason.is_some()).collect();
    let rows =
        listed.iter().map(|tensor| weight_row(&tensor.weight, tensor.reason.map(String::from).unwrap_or_default()));
    let mut counts = BTreeMap::<&str, usize>::new();
    report.tensors.iter().for_each(|tensor| *counts.entry(&tensor.weight.format).or_default() += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|count| std::cmp::Reverse(count.1));
    let counts: Vec<String> = counts.iter().map(|(format, count)| format!("{count} {format}")).collect();
    let speed = report
        .float_ms
        .zip(report.quantized_ms)
        .map(|(before, after)| format!("{before:.3} ms -> {after:.3} ms, {:.2}x as fast", before / after));
    let files: Vec<String> = report.files.iter().map(|file| file.display().to_string()).collect();
    let summary = [
        (
            "tensors",
            Some(format!(
                "{}; largest MSE {}",
                if counts.is_empty() { "none".into() } else { counts.join(", ") },
                figure(report.max_mse)
            )),
        ),
        (
            "size",
            Some(format!(
                "{} -> {}, {:.2}x smaller",
                bytes(report.original_bytes),
                bytes(report.quantized_bytes),
                report.compression_ratio
            )),
        ),
        ("shards", report.shards.map(|shards| shards.to_string())),
        ("error", Some(report.error.map_or("not checked".into(), figure))),
        ("speed", speed),
        ("memory", peak.map(|peak| format!("{} at most while quantizing", bytes(peak as usize)))),
        ("time", Some(format!("{seconds:.1} s"))),
        ("wrote", Some(if dry_run { "nothing: this is a dry run".into() } else { files.join(", ") })),
    ];
    sections([
        Some(printable(&report.verdict)),
        checks(&report.checks),
        (!listed.is_empty()).then(|| table(Some(["weight", "op", "shape", "format", "size", "reason"]), rows)),
        Some(facts(summary.into_iter().filter_map(|(name, value)| Some((name, value?))))),
    ])
}

pub fn inspection(inspection: &Inspection) -> String {
    let signatures = |title: &str, list: &[Signature]| {
        let row = |signature: &Signature| {
            let dims: Vec<String> =
                signature.shape.iter().map(|dim| dim.as_str().map_or_else(|| dim.to_string(), Into::into)).collect();
            [signature.name.clone(), signature.element_type.clone(), format!("[{}]", dims.join(", "))]
        };
        (!list.is_empty()).then(|| table(Some([title, "type", "shape"]), list.iter().map(row)))
    };
    let shorten =
        |value: &str| value.char_indices().nth(120).map_or(value.into(), |(end, _)| format!("{}...", &value[..end]));
    let metadata = inspection.metadata.iter().map(|(key, value)| [key.clone(), shorten(value)]);
    let weights =
        inspection.tensors.iter().map(|weight| weight_row(weight, weight.activations.unwrap_or_default().into()));
    let macs = match (inspection.quantized_macs_share, &inspection.problem) {
        (Some(share), _) => format!("{} of those with a weight are quantized", percent(share)),
        (None, Some(_)) => "unknown".into(),
        (None, None) if inspection.deferred.is_some() => "unknown until the model is run".into(),
        (None, None) => "none with a weight".into(),
    };
    let size =
        format!("{}, of which {} is quantized", bytes(inspection.bytes), percent(inspection.quantized_bytes_share));
    let problems =
        if inspection.unsupported.is_empty() { inspection.problem.as_slice() } else { &inspection.unsupported };
    let problems: String = problems.iter().map(|problem| format!("\n  {}", printable(problem))).collect();
    sections([
        (!problems.is_empty()).then(|| format!("This runtime cannot run the model:{problems}")),
        signatures("input", &inspection.inputs),
        signatures("output", &inspection.outputs),
        (!inspection.metadata.is_empty()).then(|| table(Some(["metadata", ""]), metadata)),
        (!inspection.tensors.is_empty())
            .then(|| table(Some(["weight", "op", "shape", "format", "size", "activations"]), weights)),
        Some(facts(
            [
                ("format", inspection.opset.map_or(inspection.format.into(), |opset| format!("ONNX, opset {opset}"))),
                ("size", size),
                ("multiply-adds", macs),
            ]
            .into_iter()
            .chain(inspection.deferred.iter().map(|reason| ("typed", format!("for each size of input, as {reason}")))),
        )),
    ])
}

pub const OUTPUT_HEADER: [&str; 7] =
    ["output", "error", "relative error", "cosine", "largest difference", "top-1", "KL"];

pub fn output_row(output: &OutputError) -> [String; 7] {
    let (top1, kl) = (output.top1.map(percent).unwrap_or_default(), output.kl.map(figure).unwrap_or_default());
    [
        output.name.clone(),
        if output.judged { figure(output.error()) } else { "not judged".into() },
        figure(output.relative_error),
        format!("{:.5}", output.cosine),
        figure(output.max_abs_error),
        top1,
        kl,
    ]
}

/// The weights that do the most damage come first.
pub fn worst_first(comparison: &Comparison) -> Vec<&SiteDamage> {
    let mut sites: Vec<_> = comparison.sites.iter().collect();
    sites.sort_by(|a, b| b.damage.total_cmp(&a.damage));
    sites
}

pub fn comparison(comparison: &Comparison) -> String {
    let (sites, total) = (worst_first(comparison), comparison.sites.iter().map(|site| site.damage).sum::<f64>());
    let worst = sites
        .iter()
        .take(8)
        .map(|site| [site.name.clone(), site.node.clone(), site.format.clone(), percent(site.damage / total)]);
    sections([
        Some(printable(&comparison.verdict)),
        checks(&comparison.checks),
        Some(table(Some(OUTPUT_HEADER), comparison.outputs.iter().map(output_row))),
        (total > 0.0).then(|| table(Some(["weight", "node", "format", "share of damage"]), worst)),
        Some(facts([("error", figure(comparison.error))])),
    ])
}

pub fn profile(ops: &[OpTime]) -> String {
    let total: f64 = ops.iter().map(|op| op.ms).sum();
    let row = |op: &OpTime| {
        [
            op.op.clone(),
            op.nodes.to_string(),
            format!("{:.3}", op.ms),
            percent(op.ms / total),
            op.share_of_peak.map(percent).unwrap_or_default(),
        ]
    };
    table(Some(["op", "nodes", "ms", "of the run", "of int8 peak"]), ops.iter().map(row))
}
