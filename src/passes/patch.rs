//! Applying a patch in time that depends on the patch alone.
//!
//! tract's own `apply` compares each new node with every node of the graph, which makes a pass quadratic.

use tract_core::internal::*;

/// The nodes that the patch makes dead stay as dummies until the graph is compacted.
pub fn apply(patch: TypedModelPatch, model: &mut TypedModel) -> TractResult<()> {
    let TypedModelPatch { model: added, taps: mut places, shunts, obliterate, .. } = patch;
    let (first, mut edges) = (model.nodes().len(), vec![]);
    for node in added.nodes {
        if places.contains_key(&node.id.into()) {
            continue;
        }
        let slots = node.outputs.len();
        let id = model.add_node(node.name, node.op, node.outputs.into_iter().map(|output| output.fact).collect())?;
        places.extend((0..slots).map(|slot| (OutletId::new(node.id, slot), OutletId::new(id, slot))));
        edges.extend(node.inputs.into_iter().enumerate().map(|(slot, input)| (input, InletId::new(id, slot))));
    }
    let mut shunts: Vec<(OutletId, OutletId)> = shunts.into_iter().map(|(old, new)| (old, places[&new])).collect();
    shunts.sort_unstable();
    for &(old, new) in &shunts {
        for reader in model.outlet_successors(old).to_vec() {
            model.add_edge(new, reader)?;
        }
        model.outputs.iter_mut().filter(|output| **output == old).for_each(|output| *output = new);
        if let Some(label) = model.outlet_labels.remove(&old) {
            model.set_outlet_label(new, label)?;
        }
    }
    // Only now, or a new node that reads a replaced outlet would have been made to read itself.
    edges.into_iter().try_for_each(|(input, inlet)| model.add_edge(places[&input], inlet))?;
    obliterate.into_iter().for_each(|id| model.node_mut(id).op = model.create_dummy());
    let mut freed = remove_unread(model, shunts.iter().map(|(old, _)| old.node).collect());
    for node in &mut model.nodes_mut()[first..] {
        match freed.iter().position(|name| *name == node.name) {
            Some(at) => _ = freed.swap_remove(at),
            None => node.name = format!("{}.{}", node.name, node.id),
        }
    }
    Ok(())
}

/// Removes those of the nodes that nothing reads, and then what only they read. Returns their names.
fn remove_unread(model: &mut TypedModel, mut todo: Vec<usize>) -> Vec<String> {
    let mut names = vec![];
    while let Some(id) = todo.pop() {
        let outputs = &model.node(id).outputs;
        let is_end = || model.inputs.iter().chain(&model.outputs).any(|outlet| outlet.node == id);
        if outputs.is_empty() || outputs.iter().any(|output| !output.successors.is_empty()) || is_end() {
            continue;
        }
        let op = model.create_dummy();
        let dummy = TypedNode { id, name: format!("removed ({id})"), inputs: vec![], op, outputs: tvec!() };
        let node = std::mem::replace(model.node_mut(id), dummy);
        for input in node.inputs {
            model.node_mut(input.node).outputs[input.slot].successors.retain(|reader| reader.node != id);
            todo.push(input.node);
        }
        names.push(node.name);
    }
    names
}
