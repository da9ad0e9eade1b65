//! As much of tract's declutter as the fusion rules need.
//!
//! Run until nothing changes, it would be most of a model's load time. Whatever it has left undone is
//! done when the fused graph, which is far smaller, is optimized.

use super::shield::shield_symbolic_factors;
use tract_core::internal::*;
use tract_core::ops::identity::Identity;
use tract_core::optim::Optimizer;

/// Passes, as they print themselves.
const ROUND: [&str; 4] = ["declutter", "PushSliceUp", "PushSplitDown", "ChangeAxes"];

const MOST_ROUNDS: usize = 5;

pub fn declutter(model: &mut TypedModel) -> TractResult<()> {
    shield_symbolic_factors(model)?;
    let (optimizer, _proofs) = (Optimizer::declutter(), model.symbols.proof_cache_session());
    let mut session = optimizer.session();
    for round in 0..MOST_ROUNDS {
        if has_foldable_node(model) {
            model.prop_consts()?;
        }
        let mut before = 0;
        for name in ROUND {
            let pass = optimizer.passes.iter().find(|pass| format!("{pass:?}").starts_with(name));
            before = model.nodes().len();
            session.run_one_pass_outer(
                round,
                &mut *pass.with_context(|| format!("tract has no pass {name}"))?.clone(),
                model,
            )?;
        }
        // Moving axes is what gives the other passes more to do.
        let moved = model.nodes().len() != before || model.nodes().iter().any(|node| node.op_is::<Identity>());
        if round > 0 && !moved && !has_foldable_node(model) {
            break;
        }
    }
    Ok(())
}

fn has_foldable_node(model: &TypedModel) -> bool {
    let constant = |&input: &OutletId| {
        model.outlet_fact(input).is_ok_and(|fact| fact.konst.is_some() && !fact.datum_type.is_tdim())
    };
    let small = |node: &TypedNode| node.outputs.iter().all(|output| output.fact.shape.is_concrete());
    model.nodes().iter().any(|node| !node.inputs.is_empty() && node.inputs.iter().all(constant) && small(node))
}
