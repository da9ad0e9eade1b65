//! Keeping the order of a run right where a length is found during it.
//!
//! tract takes the first op that may find lengths, and has a symbol in its result, for the origin of that symbol. It
//! runs whatever else needs the symbol after that op. So no such op may repeat a symbol that another one finds.

use super::wiring::Wiring;
use crate::ops::{Fit, Late, Origin, symbols_of};
use tract_core::internal::*;

/// Leaves each op in the wiring that finds lengths with none but its own. `outputs` follow any node that is replaced.
pub fn separate(wiring: &mut Wiring, outputs: &mut [OutletId]) -> TractResult<()> {
    let finds = |node: &TypedNode| !node.inputs.is_empty() && node.op.mints_runtime_symbols();
    let mut earlier: Vec<Symbol> =
        wiring.sizes.told.take().into_iter().filter(|s| !wiring.sizes.is_given(&s.into())).collect();
    let Some(last) = wiring.model.nodes().iter().rposition(finds) else { return Ok(()) };
    for id in 0..=last {
        let node = wiring.model.node(id).clone();
        let found: Vec<Symbol> = symbols_of(&node).into_iter().filter(|s| !wiring.sizes.is_given(&s.into())).collect();
        if finds(&node) && found.iter().all(|symbol| earlier.contains(symbol)) && !found.is_empty() {
            wiring.model.node_mut(id).op = Box::new(Late(node.op));
        } else if finds(&node) && found.iter().any(|symbol| earlier.contains(symbol)) {
            rename(wiring, node, &earlier, outputs)?;
        }
        earlier.extend(found);
    }
    Ok(())
}

/// Gives the node new symbols for the lengths that use `earlier` ones, and puts those back in an op after it.
fn rename(wiring: &mut Wiring, node: TypedNode, earlier: &[Symbol], outputs: &mut [OutletId]) -> TractResult<()> {
    let mut facts = tvec!();
    for (slot, output) in node.outputs.into_iter().enumerate() {
        let own = |dim: &TDim| match dim.symbols().iter().any(|symbol| earlier.contains(symbol)) {
            true => wiring.fresh(),
            false => dim.clone(),
        };
        let (outlet, shape) = (OutletId::new(node.id, slot), output.fact.shape.iter().map(own).collect::<TVec<_>>());
        facts.push(output.fact.datum_type.fact(shape));
        wiring.model.set_outlet_fact(outlet, facts[slot].clone())?;
        let fitted = wiring.op(Fit { shape: output.fact.shape, broadcasts: false }, &[outlet])?;
        output.successors.into_iter().try_for_each(|reader| wiring.model.add_edge(fitted, reader))?;
        outputs.iter_mut().filter(|y| **y == outlet).for_each(|y| *y = fitted);
    }
    wiring.model.node_mut(node.id).op = Box::new(Origin { op: Late(node.op), facts });
    Ok(())
}
