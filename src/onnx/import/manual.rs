//! Keeps the tables in docs/ops.md the same as the table of ops. `UPDATE_DOCS=1 cargo test --lib` rewrites them.

use super::entry::{Entry, LATEST_OPSET, MANY};
use super::table::TABLE;
use std::fmt::Write;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ops.md");
const MARK: &str = "<!-- The rest is generated from src/onnx/import/ by `UPDATE_DOCS=1 cargo test --lib`. -->\n";

fn range(least: usize, most: usize) -> String {
    match most {
        MANY => format!("{least} or more"),
        _ if least == most => least.to_string(),
        _ => format!("{least} to {most}"),
    }
}

fn row(entry: &Entry) -> String {
    let attribute = |rule: &&str| match rule.split_once('=') {
        Some((name, values)) => format!("`{name}` ({})", values.replace('|', ", ")),
        None => format!("`{rule}`"),
    };
    let opsets = match entry.opsets {
        [1, LATEST_OPSET] => "all".into(),
        [first, LATEST_OPSET] => format!("from {first}"),
        [first, last] => range(first as usize, last as usize),
    };
    let inputs = range(entry.inputs[0], entry.inputs[1]);
    let attributes = entry.attributes.iter().map(attribute).collect::<Vec<_>>().join(", ");
    format!("| {} | {opsets} | {inputs} | {} | {attributes} |", entry.op_type, range(1, entry.outputs))
}

#[test]
fn the_manual_lists_the_table() -> Result<(), Box<dyn std::error::Error>> {
    let page = std::fs::read_to_string(PAGE)?;
    let (mut text, mut domain) = (page.split(MARK).next().unwrap_or_default().to_owned() + MARK, None);
    for entry in TABLE.values().flatten() {
        if domain.replace(entry.domain) != Some(entry.domain) {
            let title = if entry.domain.is_empty() { "Standard ops" } else { entry.domain };
            writeln!(text, "\n## {title}\n\n| op | opsets | inputs | outputs | attributes |\n|---|---|---|---|---|")?;
        }
        writeln!(text, "{}", row(entry))?;
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return Ok(std::fs::write(PAGE, text)?);
    }
    assert!(page == text, "docs/ops.md is out of date; run `UPDATE_DOCS=1 cargo test --lib`");
    Ok(())
}

#[test]
fn no_two_entries_claim_one_opset() {
    for (op, entries) in TABLE.iter() {
        for opset in 1..=LATEST_OPSET {
            let claims = entries.iter().filter(|entry| (entry.opsets[0]..=entry.opsets[1]).contains(&opset));
            assert!(claims.count() <= 1, "{op:?} in opset {opset}");
        }
    }
}
