//! As much of tract's declutter as the fusion rules need.
//!
//! Run until nothing changes, it would be most of a model's load time. Whatever it has left undone is
//! done when the fused graph, which is far smaller, is optimized.

use super::pattern::{fact, is_f32};
use super::shield::{shield_rounded_quotients, shield_strides, shield_symbolic_factors, undo_integer_squares};
use tract_core::internal::*;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::dummy::Dummy;
use tract_core::ops::identity::Identity;
use tract_core::optim::{Optimizer, OptimizerSession, TypedPass};

/// The passes that follow the ops' own rules, as they print themselves.
const ROUND: [&str; 3] = ["PushSliceUp", "PushSplitDown", "ChangeAxes"];

const MOST_ROUNDS: usize = 5;

pub fn declutter(model: &mut TypedModel) -> TractResult<()> {
    shield_symbolic_factors(model)?;
    shield_rounded_quotients(model);
    shield_strides(model);
    let (optimizer, _proofs) = (Optimizer::declutter(), model.symbols.proof_cache_session());
    let mut session = optimizer.session();
    for round in 0..MOST_ROUNDS {
        if has_foldable_node(model) {
            model.prop_consts()?;
        }
        session.run_one_pass_outer(round, &mut OwnRules::default(), model)?;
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
    undo_integer_squares(model)
}

/// Each op's own declutter rules, from the node with this id on.
#[derive(Clone, Debug, Default)]
struct OwnRules(usize);

impl TypedPass for OwnRules {
    fn reset(&mut self) -> TractResult<()> {
        self.0 = 0;
        Ok(())
    }

    fn next(&mut self, session: &mut OptimizerSession, model: &TypedModel) -> TractResult<Option<TypedModelPatch>> {
        for node in model.nodes()[self.0..].iter().filter(|node| !node.op_is::<Dummy>()) {
            let patch = match node.op_as::<TypedBinOp>().filter(|_| is_ordinary(model, node)) {
                Some(op) => op.0.declutter(model, node),
                None => node.op.declutter_with_session(session, model, node),
            };
            if let Some(patch) = patch.with_context(|| format!("simplifying {node}"))? {
                self.0 = node.id + usize::from(patch.dont_apply_twice.is_some());
                return Ok(Some(patch));
            }
        }
        Ok(None)
    }
}

/// Whether a binary op is one that the rules common to all such ops would leave alone. Asking them means multiplying
/// out its symbolic shapes, which is a sixth of a language model's load time.
fn is_ordinary(model: &TypedModel, node: &TypedNode) -> bool {
    let plain =
        |value: &Arc<Tensor>| value.cast_to_scalar::<f32>().is_ok_and(|value| value.is_normal() && value != 1.0);
    let operands = node.inputs.iter().all(|&input| fact(model, input).uniform.as_ref().is_none_or(plain));
    operands && is_f32(node) && !node.outputs[0].fact.shape.is_concrete()
}

fn has_foldable_node(model: &TypedModel) -> bool {
    let constant = |&input: &OutletId| {
        model.outlet_fact(input).is_ok_and(|fact| fact.konst.is_some() && !fact.datum_type.is_tdim())
    };
    let small = |node: &TypedNode| node.outputs.iter().all(|output| output.fact.shape.is_concrete());
    model.nodes().iter().any(|node| !node.inputs.is_empty() && node.inputs.iter().all(constant) && small(node))
}
