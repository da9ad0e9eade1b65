//! Random numbers, each of which is a function of a seed and of its own coordinates.

use super::tensors::{slice_mut, values, zeros};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering};
use tract_core::internal::*;

/// Standard normal values, or uniform ones from 0 up to 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Random {
    normal: bool,
    /// Tells this op's draws from those of the graph's other ops.
    stream: u64,
    /// Whether the model asks for a sequence of draws that repeats whenever it is loaded.
    seeded: bool,
    /// Whether every run draws the same.
    #[serde(skip)]
    pub(super) fixed: bool,
    #[serde(skip)]
    runs: Arc<AtomicU64>,
}

impl PartialEq for Random {
    fn eq(&self, other: &Random) -> bool {
        Arc::ptr_eq(&self.runs, &other.runs) && self.fixed == other.fixed
    }
}

fn mix(seed: u64, value: u64) -> u64 {
    fastrand::Rng::with_seed(seed ^ value).u64(..)
}

impl Random {
    pub fn new(normal: bool, stream: u64, seeded: bool) -> Random {
        Random { normal, stream, seeded, fixed: false, runs: Arc::default() }
    }

    pub(super) fn run(&self, shape: &Tensor) -> TractResult<Tensor> {
        let shape: Vec<usize> = values::<i64>(shape)?.iter().map(|&len| len.try_into()).collect::<Result<_, _>>()?;
        let run = match (self.fixed, self.seeded) {
            (true, _) => 0,
            (_, true) => self.runs.fetch_add(1, Ordering::Relaxed),
            _ => fastrand::u64(..),
        };
        let (mut y, (&width, outer)) = (zeros(DatumType::F32, &shape)?, shape.split_last().unwrap_or((&1, &[])));
        for (row, out) in slice_mut::<f32>(&mut y).chunks_exact_mut(width.max(1)).enumerate() {
            let step = |(seed, rest): (u64, usize), &len: &usize| (mix(seed, (rest % len) as u64), rest / len);
            let (seed, _) = outer.iter().rev().fold((mix(mix(self.stream, 0), run), row), step);
            let mut rng = fastrand::Rng::with_seed(seed);
            // The low 24 bits of a draw are exact in an `f32`, so that the result stays under 1.
            let mut uniform = || rng.u32(..1 << 24) as f32 / (1 << 24) as f32;
            out.fill_with(|| match self.normal {
                true => (-2.0 * (1.0 - uniform()).ln()).sqrt() * (std::f32::consts::TAU * uniform()).cos(),
                false => uniform(),
            });
        }
        Ok(y)
    }
}
