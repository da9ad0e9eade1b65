//! A comparison as one page, with no script and nothing to fetch.

use super::tables::{OUTPUT_HEADER, bytes, output_row, percent, printable, worst_first};
use std::path::Path;
use tract_quant::{Comparison, SiteDamage};

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem; color: #1c2430 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th { text-align: left; border-bottom: 1px solid #9aa5b1 }
th, td { padding: .15rem .8rem .15rem 0 }
td:first-child { overflow-wrap: anywhere }
tbody tr:hover { background: #eef2f6 }
small { color: #616e7c }
.plot { width: 24%; white-space: nowrap }
.plot span { display: inline-block; height: .75rem; margin-right: .4rem }
.damage span { background: #c2410c }
.size span { background: #2563a8 }
";

pub fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn cells(tag: &str, cells: &[impl AsRef<str>]) -> String {
    cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell.as_ref()))).collect()
}

fn bar(class: &str, share: f64, label: &str) -> String {
    format!(r#"<td class="plot {class}"><span style="width: {:.1}%"></span>{label}</td>"#, 70.0 * share)
}

pub fn page(comparison: &Comparison, reference: &Path, model: &Path) -> String {
    let [reference, model] =
        [reference, model].map(|path| escape(&path.file_name().unwrap_or_default().to_string_lossy()));
    // Caches come by the dozen, and would push the plot off the first screen.
    let judged = comparison.outputs.iter().filter(|output| output.judged);
    let outputs: String = judged.map(|output| format!("<tr>{}</tr>\n", cells("td", &output_row(output)))).collect();
    let damages = comparison.sites.iter().map(|site| site.damage);
    let (total, worst) =
        (damages.clone().sum::<f64>().max(f64::MIN_POSITIVE), damages.fold(f64::MIN_POSITIVE, f64::max));
    let largest = comparison.sites.iter().map(|site| site.bytes).max().unwrap_or(1) as f64;
    let row = |site: &SiteDamage| {
        let (damage, size) = (
            bar("damage", site.damage / worst, &percent(site.damage / total)),
            bar("size", site.bytes as f64 / largest, &bytes(site.bytes)),
        );
        format!(
            "<tr><td>{} <small>{}</small></td><td>{}</td>{damage}{size}</tr>\n",
            escape(&site.node),
            escape(&site.name),
            escape(&site.format)
        )
    };
    let (sites, header, verdict) = (
        worst_first(comparison).into_iter().map(row).collect::<String>(),
        cells("th", &OUTPUT_HEADER),
        escape(&comparison.verdict),
    );
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{model} against {reference}</title>
<style>{STYLE}</style>
<h1>{model} against {reference}</h1>
<p>{verdict}</p>
<table><thead><tr>{header}</tr></thead><tbody>
{outputs}</tbody></table>
<h2>Error and bytes by weight</h2>
<p>The worst come first. A weight's damage is the error of the reference with that one weight replaced.</p>
<table><thead><tr><th>node and weight</th><th>format</th><th>share of damage</th><th>size</th></tr></thead><tbody>
{sites}</tbody></table>
</html>
"#
    )
}
