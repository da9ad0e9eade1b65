//! What a run takes, in work and in memory.
//!
//! Budgets count these and never seconds, so that the same input gives the same file.

use super::graph::CalibrationGraph;
use crate::graph::macs;
use crate::passes::{graphs, weights};
use crate::samples::Sample;
use std::sync::PoisonError;
use tract_core::internal::*;

/// Writing one value takes as long as this many multiply-adds: in this crate's ops, and in the slower ones of tract.
const OWN_VALUE: f64 = 24.0;
const OTHER_VALUE: f64 = 160.0;
/// And so does starting an op.
const OP: f64 = 30_000.0;

/// A model with this many weights gets the full budgets. A smaller one is expected to be done sooner, and gets less in
/// proportion, down to `LEAST_EFFORT`.
const FULL_SIZE: f64 = 100e6;
const LEAST_EFFORT: f64 = 0.2;

#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// In multiply-adds: of the whole run, and of the steps until the last new site.
    pub work: f64,
    pub walk_work: f64,
    pub input_bytes: f64,
    pub output_bytes: f64,
    /// The most that its values hold at once.
    pub live_bytes: f64,
    /// By step, the most that they hold from there to the last new site.
    pub later_bytes: Vec<f32>,
}

impl CalibrationGraph {
    /// The part of the full budgets that a model of this size gets.
    pub(super) fn effort(&self) -> f64 {
        (self.weight_count() / FULL_SIZE).clamp(LEAST_EFFORT, 1.0)
    }

    pub(super) fn weight_count(&self) -> f64 {
        let all = graphs(&self.model).into_iter().flat_map(TypedModel::nodes).flat_map(|node| weights(&*node.op));
        let sizes: HashMap<usize, usize> = all.map(|weight| (weight.site, weight.rows() * weight.cols())).collect();
        sizes.values().sum::<usize>() as f64
    }

    fn symbols(&self, sample: &Sample) -> SymbolValues {
        let Some(known) = &self.lengths.0 else { return sample.symbols(&self.interface) };
        let run = || {
            let mut pass = self.start(sample);
            // A run that fails here fails again where it counts.
            let _ = self.advance(&self.model, &mut pass, 0..self.steps.len());
            pass.symbols
        };
        let shapes = sample.inputs.iter().map(|input| input.shape().into()).collect();
        known.lock().unwrap_or_else(PoisonError::into_inner).entry(shapes).or_insert_with(run).clone()
    }

    pub(super) fn cost(&self, sample: &Sample) -> Cost {
        self.cost_with(&self.symbols(sample))
    }

    /// As far as it can be told without a run.
    pub(super) fn known_cost(&self, sample: &Sample) -> Cost {
        self.cost_with(&sample.symbols(&self.interface))
    }

    fn cost_with(&self, symbols: &SymbolValues) -> Cost {
        let len = |fact: &TypedFact| {
            fact.shape.iter().map(|dim| dim.maybe_eval_to_i64(symbols).unwrap_or(1) as f64).product::<f64>()
        };
        let values = |id: usize| self.model.node(id).outputs.iter().map(|output| len(&output.fact)).sum::<f64>();
        let bytes = |outlets: &[OutletId]| outlets.iter().map(|outlet| 4.0 * values(outlet.node)).sum::<f64>();
        let (mut live, last) = (bytes(&self.model.inputs), self.last_new_site());
        let mut cost =
            Cost { input_bytes: live, live_bytes: live, output_bytes: bytes(&self.model.outputs), ..Cost::default() };
        for (step, (id, done)) in self.steps.iter().enumerate() {
            let (node, written, before) = (self.model.node(*id), values(*id), live);
            let each = match node.op.name() {
                name if name.starts_with("Quant") => OWN_VALUE,
                _ if node.op_as::<AxisOp>().is_some_and(|op| !matches!(op, AxisOp::Move(..))) => 0.0,
                _ => OTHER_VALUE,
            };
            cost.walk_work = if step <= last { cost.work } else { cost.walk_work };
            cost.work += OP + each * written + macs(&self.model, node, symbols) as f64;
            cost.live_bytes = cost.live_bytes.max(live + 4.0 * written);
            live += 4.0 * (written - done.iter().map(|&id| values(id)).sum::<f64>());
            cost.later_bytes.extend((step <= last).then_some(before as f32));
        }
        for step in (1..cost.later_bytes.len()).rev() {
            cost.later_bytes[step - 1] = cost.later_bytes[step - 1].max(cost.later_bytes[step]);
        }
        cost
    }

    /// For each of `count` sites, its share of the multiply-adds of a run on `sample`.
    pub fn work_shares(&self, sample: &Sample, count: usize) -> Vec<f64> {
        let (symbols, mut shares) = (self.symbols(sample), vec![0.0; count]);
        let work = |node: &TypedNode| macs(&self.model, node, &symbols) as f64;
        let total = self.model.nodes().iter().map(work).sum::<f64>().max(1.0);
        for node in self.model.nodes() {
            let size: usize = weights(&*node.op).map(|weight| weight.rows()).sum();
            for weight in weights(&*node.op) {
                shares[weight.site] += work(node) * weight.rows() as f64 / size as f64 / total;
            }
        }
        shares
    }
}
