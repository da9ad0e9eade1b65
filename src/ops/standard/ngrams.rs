//! Counting n-grams of integer tokens, for `TfIdfVectorizer`.

use super::tensors::{slice_mut, values, with_len, zeros};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ngrams {
    /// Each n-gram with the column that counts it, sorted.
    pub pool: Vec<(Vec<i64>, usize)>,
    pub columns: usize,
    /// The most tokens that may be skipped between those of an n-gram.
    pub skips: usize,
}

impl Ngrams {
    /// The tokens lie along the last axis.
    pub(super) fn run(&self, x: &Tensor) -> TractResult<Tensor> {
        let len = *x.shape().last().context("its input is a scalar")?;
        let mut y = zeros(DatumType::F32, &with_len(x.shape(), x.rank() - 1, self.columns))?;
        let (rows, mut gram) = (slice_mut::<f32>(&mut y).chunks_exact_mut(self.columns.max(1)), vec![]);
        for (counts, tokens) in rows.zip(values::<i64>(x)?.chunks_exact(len.max(1))) {
            for (step, start) in (1..=self.skips.min(len) + 1).flat_map(|step| (0..len).map(move |at| (step, at))) {
                gram.clear();
                for &token in tokens[start..].iter().step_by(step) {
                    gram.push(token);
                    let next = self.pool.get(self.pool.partition_point(|(known, _)| *known < gram));
                    let Some((known, column)) = next.filter(|(known, _)| known.starts_with(&gram)) else { break };
                    // A single token is the same n-gram at every step.
                    if *known == gram && (gram.len() > 1 || step == 1) {
                        *counts.get_mut(*column).context("an n-gram has no column")? += 1.0;
                    }
                }
            }
        }
        Ok(y)
    }
}
