//! The tract op that runs a part of the graph on the device, in one submission.

use super::Gpu;
use super::device::lock;
use super::steps::Step;
use super::workspace::{Value, Workspace};
use crate::ops::row_of;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tract_core::internal::*;

/// A region's values are numbered: its inputs, and then the outputs of each node in turn.
#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub step: Step,
    pub inputs: TVec<usize>,
    pub shapes: TVec<ShapeFact>,
    /// The values that no later node reads.
    pub done: TVec<usize>,
}

#[derive(Debug)]
pub struct Input {
    pub name: String,
    pub constant: bool,
    /// If it holds indices, the rows of the table that they are into.
    pub table: Option<usize>,
}

#[derive(Debug)]
pub struct Program {
    pub gpu: Arc<Gpu>,
    pub inputs: Vec<Input>,
    pub nodes: Vec<Node>,
    /// Their names, values and facts.
    pub outputs: Vec<(String, usize, TypedFact)>,
    pub idle: Mutex<Vec<Workspace>>,
    /// What the last run did, if anyone has asked.
    pub trace: Mutex<Option<Vec<(String, Duration)>>>,
}

#[derive(Clone, Debug)]
pub struct Region(pub Arc<Program>);

impl Region {
    /// Each transfer and the submission of the last run, with their times. Runs are traced from the first call on.
    pub fn trace(&self) -> Vec<(String, Duration)> {
        lock(&self.0.trace).replace(vec![]).unwrap_or_default()
    }
}

impl Program {
    fn run(
        &self,
        space: &mut Workspace,
        tensors: &[TValue],
        symbols: &SymbolValues,
        kept: &mut [Option<Value>],
    ) -> TractResult<TVec<TValue>> {
        let (mut trace, mut start) = (lock(&self.trace).is_some().then(Vec::new), Instant::now());
        let mut lap = || std::mem::replace(&mut start, Instant::now()).elapsed();
        let mut values = Vec::new();
        for (position, (input, tensor)) in self.inputs.iter().zip(tensors).enumerate() {
            let rows = input.table.map(|rows| indices(tensor, rows)).transpose()?;
            let bytes = rows.as_deref().map_or_else(|| tensor.as_bytes(), bytemuck::cast_slice);
            values.push(Some(space.upload(position, tensor.shape(), bytes, input.constant)?));
            if let Some(trace) = trace.as_mut().filter(|_| !input.constant) {
                trace.push((format!("GpuUpload {} ({} B)", input.name, bytes.len()), lap()));
            }
        }
        for (node, kept) in self.nodes.iter().zip(kept) {
            let inputs: TVec<Value> = node.inputs.iter().filter_map(|&input| values[input].clone()).collect();
            let shapes = node
                .shapes
                .iter()
                .map(|shape| Ok(shape.eval_to_usize(symbols)?.into_owned()))
                .collect::<TractResult<TVec<_>>>()?;
            let outputs = node
                .step
                .record(space, &inputs, &shapes, symbols, kept)
                .with_context(|| format!("node {:?}", node.name))?;
            values.extend(outputs.into_iter().map(Some));
            node.done.iter().for_each(|&value| values[value] = None);
        }
        let outputs: Vec<Value> = self.outputs.iter().filter_map(|output| values[output.1].clone()).collect();
        let (dispatches, submitted) = (space.submit(&outputs)?, lap());
        let tensors = space.download(&outputs)?;
        if let Some(mut trace) = trace {
            let (copied, total) = (lap(), outputs.iter().map(Value::len).sum::<usize>().max(1));
            trace.push((format!("GpuSubmission of {dispatches} dispatches"), submitted));
            for ((name, ..), output) in self.outputs.iter().zip(&outputs) {
                trace.push((
                    format!("GpuDownload {name} ({} B)", 4 * output.len()),
                    copied.mul_f64(output.len() as f64 / total as f64),
                ));
            }
            *lock(&self.trace) = Some(trace);
        }
        Ok(tensors)
    }
}

fn indices(tensor: &Tensor, rows: usize) -> TractResult<Vec<u32>> {
    tensor
        .cast_to::<i64>()?
        .try_as_plain_ram()?
        .as_slice::<i64>()?
        .iter()
        .map(|&index| Ok(row_of(index, rows)? as u32))
        .collect()
}

impl PartialEq for Region {
    fn eq(&self, other: &Region) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

crate::ops::op!(Region, |_| "GpuRegion");

impl EvalOp for Region {
    not_out_of_plan!();

    fn state(&self, _: &EvalContext) -> TractResult<Option<Box<dyn OpState>>> {
        Ok(Some(Box::new(Caches(vec![None; self.0.nodes.len()]))))
    }
}

impl TypedOp for Region {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.0.outputs.iter().map(|output| output.2.clone()).collect())
    }
}

/// By node.
#[derive(Clone, Debug)]
struct Caches(Vec<Option<Value>>);

impl OpState for Caches {
    fn eval(&mut self, ctx: &EvalContext, op: &dyn Op, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let Region(program) = op.downcast_ref().context("a region's state belongs to a region")?;
        let mut space = lock(&program.idle).pop().unwrap_or_else(|| Workspace::new(program.gpu.clone()));
        // A workspace that has failed halfway is dropped.
        let outputs = program.gpu.checked(|| program.run(&mut space, &inputs, ctx.symbols, &mut self.0))?;
        lock(&program.idle).push(space);
        Ok(outputs)
    }

    fn reset_lanes(&mut self, _: &[LaneId]) -> TractResult<()> {
        bail!("a region has no lanes")
    }
}
