//! Timing a model, whole and op by op.

use crate::graph::{macs, plan_for};
use crate::ops::Linear;
use crate::passes::weights;
use crate::runtime::Settings;
use crate::samples::Sample;
use serde::Serialize;
use std::time::{Duration, Instant};
use tract_core::internal::*;
use tract_quant_kernels::limits::peak_macs;

#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    pub median_ms: f64,
    pub min_ms: f64,
    pub runs: usize,
}

/// Times at least `runs` runs, and goes on until `at_least` has passed. One run before them warms up.
pub fn time(model: &Arc<TypedRunnableModel>, sample: &Sample, runs: usize, at_least: Duration) -> TractResult<Timing> {
    let (mut state, mut times) = (model.spawn()?, Vec::new());
    sample.run(&mut state)?;
    let begun = Instant::now();
    while times.len() < runs.max(1) || begun.elapsed() < at_least {
        let start = Instant::now();
        sample.run(&mut state)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok(Timing {
        median_ms: (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0,
        min_ms: times[0],
        runs: times.len(),
    })
}

/// The time of all the nodes of one kind and, for products, of one shape.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpTime {
    pub op: String,
    pub nodes: usize,
    /// For each run.
    pub ms: f64,
    pub macs: u64,
    /// Of the int8 peak of as many cores as there are threads.
    pub share_of_peak: Option<f64>,
}

/// The mean time of each op over `runs` runs, slowest first. `settings` are those of the model.
pub fn profile(
    model: &Arc<TypedRunnableModel>,
    sample: &Sample,
    runs: usize,
    settings: &Settings,
) -> TractResult<Vec<OpTime>> {
    sample.run(&mut model.spawn()?)?;
    let options = RunOptions { executor: Some(settings.executor()?), ..RunOptions::default() };
    let model = TypedSimplePlan::new_with_options(plan_for(model, &sample.inputs).model().clone(), &options)?;
    let (mut state, graph) = (model.spawn()?, model.model());
    sample.run(&mut state)?;
    #[allow(unused_mut, reason = "only a GPU's regions have parts")]
    let mut parts = HashMap::<(usize, String), Duration>::new();
    #[cfg(feature = "gpu")]
    graph.nodes().iter().filter_map(|node| node.op_as::<crate::gpu::Region>()).for_each(|region| _ = region.trace());
    let (mut times, mut symbols) = (vec![Duration::ZERO; graph.nodes().len()], None);
    for _ in 0..runs {
        state.run_plan_with_eval(sample.inputs.clone(), |ctx, op_state, node, inputs| {
            symbols.get_or_insert_with(|| ctx.symbols.clone());
            let start = Instant::now();
            let outputs = tract_core::plan::eval(ctx, op_state, node, inputs);
            times[node.id] += start.elapsed();
            #[cfg(feature = "gpu")]
            for (part, time) in node.op_as::<crate::gpu::Region>().map(|region| region.trace()).unwrap_or_default() {
                times[node.id] = times[node.id].saturating_sub(time);
                *parts.entry((node.id, part)).or_default() += time;
            }
            outputs
        })?;
    }
    let (mut ops, symbols) = (HashMap::<String, OpTime>::new(), symbols.unwrap_or_default());
    for node in model.order_without_consts().iter().map(|&id| graph.node(id)) {
        let shapes = weights(&*node.op)
            .filter(|_| node.op_is::<Linear>())
            .map(|weight| format!(" {}x{}", weight.rows(), weight.cols()));
        let op = node.op.name().into_owned() + &shapes.collect::<String>();
        let entry = ops.entry(op.clone()).or_insert(OpTime { op, nodes: 0, ms: 0.0, macs: 0, share_of_peak: None });
        entry.nodes += 1;
        entry.ms += times[node.id].as_secs_f64() * 1e3 / runs as f64;
        entry.macs += macs(graph, node, &symbols);
    }
    let peak = peak_macs(settings.kernel) * settings.thread_count() as f64;
    let rate = |op: OpTime| OpTime {
        share_of_peak: (op.macs > 0 && op.op.starts_with("Quant")).then(|| op.macs as f64 * 1e3 / op.ms / peak),
        ..op
    };
    let mut ops: Vec<OpTime> = ops.into_values().map(rate).collect();
    ops.extend(parts.into_iter().map(|((_, op), time)| OpTime {
        op,
        nodes: 1,
        ms: time.as_secs_f64() * 1e3 / runs as f64,
        macs: 0,
        share_of_peak: None,
    }));
    ops.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    Ok(ops)
}

/// The most memory that this process has held, where the system tells.
pub fn peak_rss_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}
