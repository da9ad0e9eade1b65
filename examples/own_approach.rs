//! Tries a new way of rounding beside the ones that the laboratory has: `cargo run --example own_approach`.

use tract_quant::lab::{self, Approach, Distribution, Evidence, Matrix, Problem, Rounded};
use tract_quant::prelude::TractResult;

/// Sixteen levels that crowd towards zero, where most weights are, under one f16 scale for 32.
struct Companded;

impl Approach for Companded {
    fn name(&self) -> String {
        "companded".into()
    }

    fn round(&self, weights: &Matrix, _: &Evidence) -> TractResult<Rounded> {
        let blocks: Vec<&[f32]> = weights.values.chunks(weights.cols).flat_map(|row| row.chunks(32)).collect();
        let mut values = Vec::new();
        for block in &blocks {
            let peak = block.iter().fold(f32::MIN_POSITIVE, |peak, weight| peak.max(weight.abs()));
            let level = |weight: &f32| (((weight / peak).abs().powf(0.75) * 7.5).floor().min(7.0) + 0.5) / 7.5;
            values.extend(block.iter().map(|weight| (level(weight).powf(1.0 / 0.75) * peak).copysign(*weight)));
        }
        Ok(Rounded { values, bytes: 18 * blocks.len() })
    }
}

fn main() -> TractResult<()> {
    let (weights, inputs) = (Distribution::Laplace.matrix(256, 512, 1), Distribution::Gaussian.matrix(256, 512, 2));
    let approaches = [Box::new(Companded), lab::approach("q4_0-search")?, lab::approach("q4_k")?];
    for score in lab::compare(&Problem::new("laplace", weights, inputs, None)?, &approaches, &*lab::approach("q4_0")?)?
    {
        println!("{:12} {:.2} bits, {:.3} of plain Q4_0's error", score.name, score.bpw, score.ratio);
    }
    Ok(())
}
