//! The `lab` commands.

use super::args::{self, Lab};
use super::tables::{facts, figure, percent, table};
use super::{COMPANIONS, Outcome, bars::Bars, html::escape, locate, source};
use serde_json::json;
use tract_quant::lab::{self, Score, Sources};
use tract_quant::output;
use tract_quant::tract_core::internal::*;

pub fn dispatch(command: &Lab, bars: &Bars) -> TractResult<Outcome> {
    match command {
        Lab::Compare(args) => compare(args, bars),
        Lab::Matvec(args) => matvec(args),
    }
}

fn compare(args: &args::LabCompare, bars: &Bars) -> TractResult<Outcome> {
    let sources = Sources {
        weights: locate(&args.weights, COMPANIONS, bars)?,
        tensors: args.tensor.clone(),
        shape: [args.rows, args.cols],
        inputs: args.inputs.clone(),
        samples: source(&args.samples, &args.sample_options),
        input_rows: args.input_rows.get(),
        importance: args.importance.clone(),
        importance_entry: args.importance_entry.clone(),
        seed: args.seed,
    };
    if let Some(plot) = &args.plot {
        let inputs = [&sources.weights, &sources.inputs].into_iter().chain(&args.importance).chain(&args.samples);
        output::check_target(plot, inputs.map(|path| path.as_path()))?;
    }
    let (mut problems, mut each) = (vec![], vec![]);
    sources.each(&args.machine.settings()?, &mut |problem| {
        let chosen = args.approach.iter().map(|name| lab::approach(name)).collect::<TractResult<Vec<_>>>()?;
        let approaches = if chosen.is_empty() { lab::standard_approaches() } else { chosen };
        each.push(lab::compare(&problem, &approaches, &*lab::approach(&args.baseline)?)?);
        problems.push((problem.shape(), problem.name));
        Ok(())
    })?;
    let pooled = if let [only] = &each[..] { only.clone() } else { lab::pool(&each) };
    if let Some(path) = &args.plot {
        output::write_file(path, plot(&pooled, &args.baseline).as_bytes())?;
    }
    let mut tables: Vec<String> = problems
        .iter()
        .zip(&each)
        .map(|(([rows, cols], name), scores)| scores_table(&format!("{name}, {rows}x{cols}"), scores))
        .collect();
    tables.extend((each.len() > 1).then(|| scores_table(&format!("all {}", each.len()), &pooled)));
    let weights = problems
        .iter()
        .zip(&each)
        .map(|((shape, name), scores)| json!({"name": name, "shape": shape, "approaches": scores}));
    Ok(Outcome::new(
        json!({"approaches": pooled, "baseline": args.baseline, "weights": weights.collect::<Vec<_>>()}),
        tables.join("\n\n"),
    ))
}

fn scores_table(title: &str, scores: &[Score]) -> String {
    let row = |score: &Score| {
        let rows = if score.held_out { "held out" } else { "all" };
        [
            score.name.clone(),
            format!("{:.2}", score.bpw),
            figure(score.rmse),
            figure(score.matmul_error),
            format!("{:.3}", score.ratio),
            rows.into(),
        ]
    };
    table(
        Some([&super::tables::printable(title), "bits", "weight RMSE", "product error", "ratio", "rows"]),
        scores.iter().map(row),
    )
}

/// A bar for each approach, the cheapest first.
fn plot(scores: &[Score], baseline: &str) -> String {
    let mut scores = scores.to_vec();
    scores.sort_by(|a, b| a.bpw.total_cmp(&b.bpw).then(b.ratio.total_cmp(&a.ratio)));
    let unit = 380.0 / scores.iter().map(|score| score.ratio).filter(|ratio| ratio.is_finite()).fold(1.0, f64::max);
    let bar = |(row, score): (usize, &Score)| {
        let (y, width) = (52 + 22 * row, (score.ratio * unit).min(380.0));
        format!(
            r##"<text x="8" y="{y}">{}</text><text x="228" y="{y}" text-anchor="end">{:.2}</text><rect x="240" y="{}" width="{width:.1}" height="14" fill="#2563a8"/><text x="{:.1}" y="{y}">{:.3}</text>"##,
            escape(&score.name),
            score.bpw,
            y - 12,
            246.0 + width,
            score.ratio,
        )
    };
    let (height, bars, baseline) =
        (48 + 22 * scores.len(), scores.iter().enumerate().map(bar).collect::<Vec<_>>().join("\n"), escape(baseline));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="690" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<g font-weight="bold"><text x="228" y="24" text-anchor="end">bits</text><text x="240" y="24">error of the product, where that of {baseline} is 1</text></g>
{bars}
</svg>
"#
    )
}

fn matvec(args: &args::LabMatvec) -> TractResult<Outcome> {
    let settings = args.machine.settings()?;
    let report = lab::matvec(args.rows, args.cols, &settings)?;
    let row = |result: &lab::MatvecResult| {
        let bandwidth =
            report.gpu_bandwidth_gb_per_s.filter(|_| result.backend == "gpu").unwrap_or(report.bandwidth_gb_per_s);
        let share = percent(result.gb_per_s / bandwidth);
        let speedup = format!("{:.2}x", report.results[0].ms / result.ms);
        [
            result.backend.into(),
            format!("{:.3}", result.ms),
            format!("{:.1}", result.gb_per_s),
            share,
            speedup,
            figure(result.relative_error),
        ]
    };
    let results =
        table(Some(["back end", "ms", "GB/s", "of bandwidth", "speed", "error"]), report.results.iter().map(row));
    let machine = facts(
        [("bandwidth", format!("{:.1} GB/s", report.bandwidth_gb_per_s))]
            .into_iter()
            .chain(super::tables::machine(&settings)),
    );
    Ok(Outcome::new(json!(report), format!("{results}\n\n{machine}")))
}
