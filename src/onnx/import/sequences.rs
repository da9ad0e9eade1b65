//! Sequences and optionals. They exist only while the graph is typed, as lists of ordinary values.

use super::entry::{Entry, MANY, structural};
use super::scope::{Item, Scope};
use super::walk::Importer;
use super::wiring::axis;
use crate::onnx::MAX_NODES;
use crate::onnx::order::captured;
use crate::onnx::proto::{Attribute, Node};
use crate::passes::{Growing, Value};
use tract_core::internal::*;

pub const OPS: &[Entry] = &[
    structural("SequenceEmpty", |_, _, _, _| sequence(vec![])).inputs(0, 0).attributes(&["dtype"]),
    structural("SequenceConstruct", construct).inputs(1, MANY),
    structural("SequenceLength", |_, node, _, scope| Ok(vec![tensor0(items(node, scope)?.len() as i64).into()])),
    structural("SequenceAt", at).inputs(2, 2),
    structural("SequenceInsert", insert).inputs(2, 3),
    structural("SequenceErase", erase).inputs(1, 2),
    structural("SequenceMap", map).inputs(1, MANY).outputs(MANY).attributes(&["body"]),
    structural("SplitToSequence", split).inputs(1, 2).attributes(&["axis", "keepdims"]),
    structural("ConcatFromSequence", concat).attributes(&["axis", "new_axis"]),
    structural("Optional", optional).inputs(0, 1).attributes(&["type"]),
    structural("OptionalHasElement", has_element).inputs(0, 1),
    structural("OptionalGetElement", get_element),
];

fn sequence(items: Vec<Item>) -> TractResult<Vec<Item>> {
    Ok(vec![Item::Sequence(items.into())])
}

fn items(node: &Node, scope: &Scope) -> TractResult<Arc<Vec<Item>>> {
    let Item::Sequence(items) = scope.get(node.input(0))? else { bail!("its input is not a sequence") };
    Ok(items)
}

/// The place among `len` items that an input names, up to `last`, which is also the default.
fn position(node: &Node, input: usize, scope: &Scope, len: usize, last: i64) -> TractResult<usize> {
    let given = scope.optional(node.input(input))?.map_or(Some(last), |item| item.scalar());
    let given = given.context("its position must be known before the run")?;
    ensure!((-(len as i64)..=last).contains(&given) && last >= 0, "position {given} is out of range for {len} tensors");
    Ok(if given < 0 { given + len as i64 } else { given } as usize)
}

fn construct(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    sequence(node.input.iter().map(|name| scope.get(name)).collect::<TractResult<_>>()?)
}

fn at(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let items = items(node, scope)?;
    Ok(vec![items[position(node, 1, scope, items.len(), items.len() as i64 - 1)?].clone()])
}

fn insert(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let mut items = items(node, scope)?.to_vec();
    items.insert(position(node, 2, scope, items.len(), items.len() as i64)?, scope.get(node.input(1))?);
    sequence(items)
}

fn erase(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let mut items = items(node, scope)?.to_vec();
    items.remove(position(node, 1, scope, items.len(), items.len() as i64 - 1)?);
    sequence(items)
}

fn map(importer: &mut Importer, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let (body, outer) = (node.subgraphs().next().context("it has no body")?, scope.part(&captured(node))?);
    let mut results = vec![vec![]; body.output.len()];
    for at in 0..items(node, scope)?.len() {
        let mut inner = outer.clone();
        for (input, name) in body.input.iter().zip(&node.input) {
            match scope.get(name)? {
                Item::Sequence(items) => {
                    inner.set(&input.name, items.get(at).context("its sequences differ in length")?.clone())
                }
                shared => inner.set(&input.name, shared),
            }
        }
        results.iter_mut().zip(importer.graph(body, target, inner)?).for_each(|(all, item)| all.push(item));
    }
    Ok(results.into_iter().map(|items| Item::Sequence(items.into())).collect())
}

fn split(importer: &mut Importer, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let (x, given) = (scope.get(node.input(0))?, scope.optional(node.input(1))?);
    let shape = importer.shape(&x, target)?;
    let along = axis(node.int("axis", 0), shape.len())?;
    let listed = given.as_ref().map(|widths| importer.shape(widths, target)).transpose()?.unwrap_or_default();
    let (count, widths) = match (&listed[..], &given) {
        ([count], Some(widths)) => (count.to_usize()?, widths.clone()),
        _ => {
            let width = given.as_ref().map_or(Some(1), Item::scalar::<i64>).filter(|&width| width > 0);
            let width = width.context("its size must be positive, and known before the run")?;
            let len = shape[along].as_i64().context("the number of its pieces must be known before the run")?;
            ensure!(len / width <= MAX_NODES as i64, "it makes more than {MAX_NODES} pieces");
            let widths: Vec<i64> = (0..len).step_by(width as usize).map(|start| width.min(len - start)).collect();
            (widths.len(), tensor1(&widths).into())
        }
    };
    ensure!(count <= MAX_NODES, "it makes more than {MAX_NODES} pieces");
    if count == 0 {
        return sequence(vec![]);
    }
    let axis = vec![Attribute::int("axis", along as i64)];
    let mut pieces = importer.helper(node, "Split", axis, vec![x, widths], count, target)?;
    for piece in pieces.iter_mut().filter(|_| given.is_none() && node.int("keepdims", 1) == 0) {
        let inputs = vec![piece.clone(), tensor1(&[along as i64]).into()];
        *piece = importer.helper(node, "Squeeze", vec![], inputs, 1, target)?.remove(0);
    }
    sequence(pieces)
}

/// Joins tensors along an axis, which `stacks` makes a new one.
pub fn join(
    importer: &mut Importer,
    node: &Node,
    mut items: Vec<Item>,
    along: i64,
    stacks: bool,
    target: &mut Growing,
) -> TractResult<Item> {
    ensure!(!items.is_empty(), "it has no tensors to join");
    for item in items.iter_mut().filter(|_| stacks) {
        let inputs = vec![item.clone(), Value::Constant(rctensor1(&[along])).into()];
        *item = importer.helper(node, "Unsqueeze", vec![], inputs, 1, target)?.remove(0);
    }
    Ok(importer.helper(node, "Concat", vec![Attribute::int("axis", along)], items, 1, target)?.remove(0))
}

fn concat(importer: &mut Importer, node: &Node, target: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    let (along, stacks) = (node.int("axis", 0), node.int("new_axis", 0) != 0);
    Ok(vec![join(importer, node, items(node, scope)?.to_vec(), along, stacks, target)?])
}

fn optional(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    Ok(vec![Item::Optional(scope.optional(node.input(0))?.map(Box::new))])
}

fn has_element(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    Ok(vec![tensor0(!matches!(scope.optional(node.input(0))?, None | Some(Item::Optional(None)))).into()])
}

fn get_element(_: &mut Importer, node: &Node, _: &mut Growing, scope: &Scope) -> TractResult<Vec<Item>> {
    Ok(vec![match scope.get(node.input(0))? {
        Item::Optional(item) => *item.context("its input is empty")?,
        item => item,
    }])
}
