//! Softmax along any axis, a row of the inner axes at a time.

use super::tensors::{convert, slice_mut};
use crate::ops::with_team;
use tract_core::internal::*;
use tract_linalg::routines::Func;

/// About as many values as stay in the first cache between the passes over them.
const BATCH: usize = 4096;

pub fn softmax(x: Tensor, [first, last]: [usize; 2], log: bool) -> TractResult<Tensor> {
    let mut y = convert(x, DatumType::F32)?;
    let len: usize = y.shape().get(first..=last).context("its axis is out of range")?.iter().product();
    let inner: usize = y.shape()[last + 1..].iter().product();
    let (block, exp) = (len * inner, Func::Exp.ew_f32()?);
    let normalize = |values: &mut [f32], lanes: &mut [f32], powers: &mut Vec<f32>| {
        for values in values.chunks_exact_mut(block) {
            fold_rows(values, lanes, |most, x| if x > most { x } else { most });
            update_rows(values, lanes, |x, most| x - most);
        }
        powers.clear();
        powers.extend_from_slice(values);
        exp.run(powers).expect("the kernel takes any slice");
        for (values, powers) in values.chunks_exact_mut(block).zip(powers.chunks_exact(block)) {
            fold_rows(powers, lanes, |sum, x| sum + x);
            if log {
                lanes.iter_mut().for_each(|sum| *sum = sum.ln());
                update_rows(values, lanes, |x, log| x - log);
            } else {
                lanes.iter_mut().for_each(|sum| *sum = sum.recip());
                values.copy_from_slice(powers);
                update_rows(values, lanes, |x, factor| x * factor);
            }
        }
    };
    with_team(|team| {
        team.rows(slice_mut::<f32>(&mut y), block, 64, &|_, values| {
            let (mut lanes, mut powers) = (vec![0.0; inner], vec![]);
            values
                .chunks_mut(BATCH.next_multiple_of(block))
                .for_each(|batch| normalize(batch, &mut lanes, &mut powers));
        });
    });
    Ok(y)
}

fn fold_rows(rows: &[f32], lanes: &mut [f32], join: impl Fn(f32, f32) -> f32) {
    if let [lane] = lanes {
        *lane = rows[1..].iter().copied().fold(rows[0], join);
        return;
    }
    let (first, rest) = rows.split_at(lanes.len());
    lanes.copy_from_slice(first);
    for row in rest.chunks_exact(first.len()) {
        lanes.iter_mut().zip(row).for_each(|(lane, &x)| *lane = join(*lane, x));
    }
}

fn update_rows(rows: &mut [f32], lanes: &[f32], update: impl Fn(f32, f32) -> f32) {
    if let &[lane] = lanes {
        return rows.iter_mut().for_each(|x| *x = update(*x, lane));
    }
    for row in rows.chunks_exact_mut(lanes.len()) {
        row.iter_mut().zip(lanes).for_each(|(x, &lane)| *x = update(*x, lane));
    }
}
