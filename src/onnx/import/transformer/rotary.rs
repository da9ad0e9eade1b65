//! Rotary position embeddings: the standard op and ONNX Runtime's.

use super::heads::{join, split};
use super::masks::{positions, with_axes};
use super::{count, dims, widened};
use crate::onnx::import::wiring::Wiring;
use crate::onnx::proto::Attribute;
use tract_core::internal::*;
use tract_core::ops::array::{Slice, TypedConcat};

pub fn standard(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let tables = [wiring.input(1)?, wiring.input(2)?];
    let angles = wiring.optional(3).map_or(Ok(tables), |positions| look_up(wiring, tables, positions))?;
    embed(wiring, angles)
}

pub fn microsoft(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let mut places = wiring.cast(wiring.input(1)?, DatumType::I64)?;
    // A lone position is that of the first token.
    if let rank @ ..2 = wiring.fact(places).rank() {
        let shape = &wiring.fact(wiring.input(0)?).shape;
        let length = shape[shape.rank().checked_sub(2).context("its input must have 3 or 4 dimensions")?].clone();
        let start = with_axes(wiring, places, &[0][rank..])?;
        let start =
            wiring.fit(start, &[1.into()]).context("its position_ids must be one number, or one for each token")?;
        places = positions(wiring, start, &length)?;
    }
    let angles = look_up(wiring, [wiring.input(2)?, wiring.input(3)?], places)?;
    embed(wiring, angles)
}

fn embed(wiring: &mut Wiring, angles: [OutletId; 2]) -> TractResult<TVec<OutletId>> {
    let (node, mut x, half) = (wiring.node, wiring.input(0)?, dims::<3>(wiring, angles[0], "cosines")?[2].to_usize()?);
    let joined = wiring.fact(x).rank() == 3;
    if joined {
        // Without a number of heads, each is rotated whole.
        let implied = (wiring.fact(x).shape[2].to_usize()? / (2 * half).max(1)).max(1);
        let heads = if node.int("num_heads", 0) == 0 { implied } else { count(wiring, "num_heads")? };
        x = split(wiring, x, heads, "input")?;
    }
    let rotated = match node.int("rotary_embedding_dim", 0) {
        0 => dims::<4>(wiring, x, "input")?[3].to_i64()?,
        stated => stated,
    };
    ensure!(rotated == 2 * half as i64, "it rotates {rotated} values of each head, but has {half} angles");
    let y = rotate(wiring, x, angles, node.int("interleaved", 0) == 1)?;
    Ok(tvec!(if joined { join(wiring, y)? } else { y }))
}

/// The rows of the tables of cosines and sines at positions of `[batch, length]`.
pub fn look_up(wiring: &mut Wiring, [cos, sin]: [OutletId; 2], positions: OutletId) -> TractResult<[OutletId; 2]> {
    Ok([wiring.onnx("Gather", &[cos, positions], vec![])?, wiring.onnx("Gather", &[sin, positions], vec![])?])
}

/// Rotates the first values of each head of `[batch, heads, length, depth]`, by cosines and sines of
/// `[batch, length, pairs]`. A pair is two neighbours if `interleaved`, and otherwise has one value in each half.
pub fn rotate(wiring: &mut Wiring, x: OutletId, angles: [OutletId; 2], interleaved: bool) -> TractResult<OutletId> {
    let (shape, kind) = (dims::<4>(wiring, x, "input")?, wiring.fact(x).datum_type);
    let (depth, half) = (shape[3].to_usize()?, dims::<3>(wiring, angles[0], "cosines")?[2].to_usize()?);
    ensure!((1..=depth / 2).contains(&half), "{half} angles do not fit heads of {depth} values");
    let whole = widened(wiring, x)?;
    let mut x = if 2 * half < depth { wiring.op(Slice::new(3, 0, 2 * half), &[whole])? } else { whole };
    if interleaved {
        x = transpose_last(wiring, x, [half, 2])?;
    }
    let (first, second) = (wiring.op(Slice::new(3, 0, half), &[x])?, wiring.op(Slice::new(3, half, 2 * half), &[x])?);
    let negated = wiring.op(tract_core::ops::math::neg(), &[second])?;
    let mut terms = [x, wiring.op(TypedConcat { axis: 3 }, &[negated, first])?];
    for (term, table) in terms.iter_mut().zip(angles) {
        dims::<3>(wiring, table, "cosines and sines")?;
        let table = widened(wiring, table)?;
        let table = with_axes(wiring, table, &[1])?;
        let table = wiring.op(TypedConcat { axis: 3 }, &[table, table])?;
        *term = wiring.onnx("Mul", &[*term, table], vec![])?;
    }
    let mut y = wiring.onnx("Add", &terms, vec![])?;
    if interleaved {
        y = transpose_last(wiring, y, [2, half])?;
    }
    if 2 * half < depth {
        let rest = wiring.op(Slice::new(3, 2 * half, depth), &[whole])?;
        y = wiring.op(TypedConcat { axis: 3 }, &[y, rest])?;
    }
    let y = wiring.fit(y, &shape).context("its positions do not fit its input")?;
    wiring.cast(y, kind)
}

/// Takes the last axis for a matrix, and transposes that.
fn transpose_last(wiring: &mut Wiring, x: OutletId, [rows, cols]: [usize; 2]) -> TractResult<OutletId> {
    // Declutter would carry the two axes of a reshape on into attention, which could then not be fused.
    let order: Vec<i64> = (0..rows * cols).map(|at| (at % rows * cols + at / rows) as i64).collect();
    let order = wiring.constant(tensor1(&order))?;
    wiring.onnx("Gather", &[x, order], vec![Attribute::int("axis", 3)])
}
