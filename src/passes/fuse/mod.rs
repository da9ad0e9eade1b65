//! Rewrite rules that replace what a decluttered subgraph computes with one fused op.
//!
//! A rule is a function in a file of its own, and a line in [`RULES`]. Whatever no rule matches
//! stays with tract's ops.

mod attention;
mod attention_output;
mod broadcast;
mod combine;
mod concat;
mod epilogue;
mod filter;
mod layout;
mod merge;
mod norm;
pub mod pattern;
mod prologue;
mod reshape;
mod rotary;
mod standard;

use tract_core::internal::*;
use tract_quant_kernels::Kernel;

/// Looks at one node. The nodes of its patch are looked at in turn, so a rule may take one step.
type Rule = fn(Kernel, &TypedModel, &TypedNode) -> TractResult<Option<TypedModelPatch>>;

pub const RULES: &[(&str, Rule)] = &[
    ("broadcast", broadcast::sink),
    ("rotary", rotary::detect),
    ("attention", attention::detect),
    ("attention output", attention_output::absorb),
    ("norm", norm::detect),
    ("norm affine", norm::absorb),
    ("layout", layout::sink),
    ("filter", filter::detect),
    ("bias", epilogue::absorb),
    ("reshape", reshape::hoist),
    ("epilogue", epilogue::absorb),
    ("merge", merge::siblings),
    ("standard", standard::replace),
];

/// Rules that would hide from calibration and decoding what they look for, and so wait until a graph is to be run.
pub const LAST_RULES: &[(&str, Rule)] =
    &[("prologue", prologue::absorb), ("concat", concat::detect), ("combine", combine::detect)];

pub fn fuse(model: &mut TypedModel, rules: &[(&str, Rule)], kernel: Kernel) -> TractResult<()> {
    for (name, rule) in rules {
        let (mut id, before) = (0, model.nodes().len());
        while id < model.nodes().len() {
            let patch =
                rule(kernel, model, model.node(id)).with_context(|| format!("fusing {name} at {}", model.node(id)))?;
            patch.map_or(Ok(()), |patch| super::patch::apply(patch, model))?;
            id += 1;
        }
        if id > before {
            model.compact()?;
        }
    }
    Ok(())
}
