//! `LinearAttention`: a matrix for each head, which every token updates and then reads.

use super::tensors::{dims, slice_mut, values, zeros};
use tract_core::internal::*;

/// Query, key and value are `[batch, tokens, heads, depth]`. Returns the output in that layout, and the new state.
pub fn run(
    [query, key, value]: [&Tensor; 3],
    state: &Tensor,
    decay: Option<&Tensor>,
    beta: Option<&Tensor>,
    scale: f32,
) -> TractResult<TVec<Tensor>> {
    let ([batch, heads, depth, width], [_, tokens, readers, _]) = (dims(state, "state")?, dims(query, "query")?);
    let per_token = |x: Option<&Tensor>, lens: [usize; 2]| {
        x.is_none_or(|x| lens.iter().any(|&len| x.shape() == [batch, tokens, len]))
    };
    ensure!(
        [query.shape(), key.shape(), value.shape()]
            == [[batch, tokens, readers, depth], [batch, tokens, heads, depth], [batch, tokens, heads, width]]
            && heads * depth * width > 0
            && readers.is_multiple_of(heads)
            && per_token(decay, [heads, heads * depth])
            && per_token(beta, [heads, 1]),
        "its inputs do not all fit a query of shape {:?} and a state of {:?}",
        query.shape(),
        state.shape()
    );
    let (decays, betas) = (decay.map_or(0, |x| x.shape()[2] / heads), beta.map_or(0, |x| x.shape()[2]));
    let (decay, beta) = (decay.map(values::<f32>).transpose()?, beta.map(values::<f32>).transpose()?);
    let (query, key, value) = (values::<f32>(query)?, values::<f32>(key)?, values::<f32>(value)?);
    let (mut y, mut state) =
        (zeros(DatumType::F32, &[batch, tokens, readers, width])?, state.cast_to::<f32>()?.into_owned());
    let (out, group, mut update) = (slice_mut::<f32>(&mut y), readers / heads, vec![0.0; width]);
    for (index, state) in slice_mut::<f32>(&mut state).chunks_exact_mut(depth * width).enumerate() {
        let (item, head) = (index / heads, index % heads);
        for token in item * tokens..(item + 1) * tokens {
            let at = token * heads + head;
            let key = &key[at * depth..][..depth];
            if let Some(decay) = &decay {
                for (row, decay) in state.chunks_exact_mut(width).zip(decay[at * decays..][..decays].iter().cycle()) {
                    let factor = decay.exp();
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
            update.copy_from_slice(&value[at * width..][..width]);
            if let Some(beta) = &beta {
                add_rows(state, key, -1.0, &mut update);
                update.iter_mut().for_each(|value| *value *= beta[token * betas + head % betas]);
            }
            for (row, key) in state.chunks_exact_mut(width).zip(key) {
                row.iter_mut().zip(&update).for_each(|(value, update)| *value += key * update);
            }
            for reader in at * group..(at + 1) * group {
                add_rows(state, &query[reader * depth..][..depth], scale, &mut out[reader * width..][..width]);
            }
        }
    }
    Ok(tvec!(y, state))
}

/// Adds `scale` times the product of `weights` and `rows` to `out`.
fn add_rows(rows: &[f32], weights: &[f32], scale: f32, out: &mut [f32]) {
    for (row, weight) in rows.chunks_exact(out.len()).zip(weights) {
        out.iter_mut().zip(row).for_each(|(out, value)| *out += scale * weight * value);
    }
}
