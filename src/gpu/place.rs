//! Gathering the nodes that have shaders into as few regions as the others allow.
//!
//! Each node gets a stage: even ones run on the processor, and odd ones on the device. A node takes
//! the first stage of its kind at which all its inputs are ready.

use super::Gpu;
use super::region::{Input, Node, Program, Region};
use super::steps::{Fit, Known, Step, fit};
use crate::graph::output_names;
use crate::passes::each_graph;
use std::collections::BTreeMap;
use tract_core::internal::*;

pub fn place(model: &mut TypedModel, gpu: &Arc<Gpu>) -> TractResult<()> {
    // The weights' addresses must stay theirs for as long as they are keys.
    let (_alive, mut known) = (model.clone(), Known::new());
    gpu.checked(|| {
        each_graph(model, &mut |model| {
            let (mut stages, mut regions) = (vec![0; model.nodes().len()], BTreeMap::<usize, Vec<usize>>::new());
            for node in model.eval_order()?.into_iter().map(|id| model.node(id)) {
                let (before, fit) = (node.inputs.iter().map(|input| stages[input.node]), fit(model, node));
                let on_device =
                    fit == Fit::Worthwhile || (fit == Fit::IfThere && before.clone().any(|stage| stage % 2 == 1));
                let ready = before.max().unwrap_or(0);
                stages[node.id] = ready + usize::from((ready % 2 == 1) != on_device);
                if on_device {
                    regions.entry(stages[node.id]).or_default().push(node.id);
                }
            }
            regions.values().try_for_each(|ids| gather(model, ids, gpu, &mut known))?;
            model.compact()
        })
    })
}

/// Puts one region in the place of these nodes, which are in an order that runs.
fn gather(model: &mut TypedModel, ids: &[usize], gpu: &Arc<Gpu>, known: &mut Known) -> TractResult<()> {
    let steps = ids.iter().map(|&id| Step::new(gpu, &*model.node(id).op, known)).collect::<TractResult<Vec<_>>>()?;
    let inside: std::collections::HashSet<usize> = ids.iter().copied().collect();
    // Indices are checked against their table as they are uploaded, so each table gets its own.
    let (mut numbers, mut sources, mut inputs) = (HashMap::<(OutletId, Option<usize>), usize>::new(), vec![], vec![]);
    for (node, step) in ids.iter().map(|&id| model.node(id)).zip(&steps) {
        for &source in node.inputs.iter().filter(|source| !inside.contains(&source.node)) {
            let (table, constant) = (step.table_rows(), model.outlet_fact(source)?.konst.is_some());
            numbers.entry((source, table)).or_insert_with(|| {
                sources.push(source);
                inputs.push(Input { name: model.node(source.node).name.clone(), constant, table });
                sources.len() - 1
            });
        }
    }
    let (names, mut nodes, mut outputs, mut exits) = (output_names(model), Vec::<Node>::new(), vec![], vec![]);
    let mut last_reader = HashMap::new();
    for (node, step) in ids.iter().map(|&id| model.node(id)).zip(steps) {
        let inputs: TVec<usize> = node.inputs.iter().map(|&source| numbers[&(source, step.table_rows())]).collect();
        last_reader.extend(inputs.iter().map(|&value| (value, nodes.len())));
        for (slot, output) in node.outputs.iter().enumerate() {
            let (outlet, value) = (OutletId::new(node.id, slot), numbers.len());
            numbers.insert((outlet, None), value);
            let name = model.outputs.iter().position(|&given| given == outlet).map(|position| &names[position]);
            if name.is_some() || output.successors.iter().any(|inlet| !inside.contains(&inlet.node)) {
                outputs.push((name.unwrap_or(&node.name).clone(), value, f32::fact(output.fact.shape.clone())));
                exits.push(outlet);
            }
        }
        let shapes = node.outputs.iter().map(|output| output.fact.shape.clone()).collect();
        nodes.push(Node { name: node.name.clone(), step, inputs, shapes, done: tvec!() });
    }
    for (value, reader) in last_reader.into_iter().filter(|(value, _)| outputs.iter().all(|output| output.1 != *value))
    {
        nodes[reader].done.push(value);
    }

    let program =
        Program { gpu: gpu.clone(), inputs, nodes, outputs, idle: Default::default(), trace: Default::default() };
    let name = model.unique_name("gpu").into_owned();
    for (old, new) in exits.into_iter().zip(model.wire_node(name, Region(program.into()), &sources)?) {
        for inlet in model.outlet_successors(old).to_vec().into_iter().filter(|inlet| !inside.contains(&inlet.node)) {
            model.add_edge(new, inlet)?;
        }
        model.outputs.iter_mut().filter(|output| **output == old).for_each(|output| *output = new);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Linear, Lookup};
    use crate::weight::{Values, Weight};
    use tract_quant_kernels::{Bits, FloatMatrix};

    /// A table of 300 rows of 64 bytes, and the product that is tied to it.
    fn tied() -> TractResult<TypedModel> {
        let values: Vec<f32> = (0..300 * 64).map(|at| (at as f32 * 0.37).sin()).collect();
        let weight = Weight::new(
            0,
            1,
            Values::Blocks(crate::encode::round(&FloatMatrix::from_rows(&values, 64), Bits::Eight).matrix),
        );
        let mut model = TypedModel::default();
        let ids = model.add_source("ids", i64::fact([model.symbols.sym("n")]))?;
        let rows = model.wire_node("rows", Lookup { weight: weight.clone(), width: 64 }, &[ids])?;
        let arithmetic = crate::weight::Arithmetic { float_activations: true, ..Default::default() };
        model.outputs = model.wire_node("scores", Linear { arithmetic, ..Linear::new(weight, None) }, &rows)?.to_vec();
        Ok(model)
    }

    #[test]
    fn a_weight_past_the_limit_is_split_and_what_the_device_cannot_do_is_an_error() -> TractResult<()> {
        let Ok(mut gpu) = Gpu::open() else {
            crate::gpu::say_skipped();
            return Ok(());
        };
        gpu.limit = 8192;
        let (gpu, mut model) = (Arc::new(gpu), tied()?);
        place(&mut model, &gpu)?;
        let (model, reference) = (model.into_runnable()?, tied()?.into_runnable()?);
        for ids in [&[299i64, 0][..], &[5, 127, 128, -1, 200, 256]] {
            let ids: TVec<TValue> = tvec!(tensor1(ids).into());
            model.run(ids.clone())?[0].close_enough(&reference.run(ids)?[0], Approximation::SuperApproximate)?;
        }
        let failure = |ids: &[i64]| format!("{:#}", model.run(tvec!(tensor1(ids).into())).unwrap_err());
        assert!(failure(&[0; 7]).contains("past the 8192") && failure(&[300]).contains("out of range"));
        gpu.device.destroy();
        assert!(failure(&[0]).contains("was lost"), "{}", failure(&[0]));
        Ok(())
    }
}
