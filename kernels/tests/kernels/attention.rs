use crate::{assert_close, config, noise, team_of_three};
use proptest::prelude::*;
use tract_quant_kernels::attention::{Attention, Head, Operand};
use tract_quant_kernels::{Kernel, Team};

fn reference(a: &Attention) -> Vec<f64> {
    let mut out = vec![0.0; a.heads.len() * a.queries * a.value_depth];
    let at = |x: Operand, start: usize, row: usize, col: usize| f64::from(x.values[start + row * x.stride + col]);
    for (index, head) in a.heads.iter().enumerate() {
        for query in 0..a.queries {
            let score = |key| {
                let dot: f64 = (0..a.depth).map(|d| at(a.q, head.q, query, d) * at(a.k, head.k, key, d)).sum();
                dot * f64::from(a.scale) + a.mask.map_or(0.0, |mask| at(mask, head.mask, query, key))
            };
            let scores: Vec<f64> = (0..a.keys).map(score).collect();
            let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
            let total: f64 = weights.iter().sum();
            let row = (index / a.interleaved * a.queries + query) * a.interleaved + index % a.interleaved;
            for d in 0..a.value_depth {
                let sum: f64 = weights.iter().enumerate().map(|(key, w)| w / total * at(a.v, head.v, key, d)).sum();
                out[row * a.value_depth + d] = if a.zero_nan && total.is_nan() { 0.0 } else { sum };
            }
        }
    }
    out
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn attention_matches_the_reference(
        seed: u64,
        queries in prop_oneof![1..10usize, 10..110usize],
        keys in prop_oneof![0..20usize, 20..150usize, 250..270usize],
        depth in prop::sample::select(vec![1usize, 6, 32, 70]),
        value_depth in prop::sample::select(vec![3usize, 32, 72]),
        hidden in prop::sample::select(vec![None, Some(f32::MIN), Some(f32::NEG_INFINITY)]),
        padded: bool,
        sharpness in prop::sample::select(vec![3.0f32, 300.0]),
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (q, k, v) = (noise(rng, queries * 4 * depth), noise(rng, 2 * keys * depth), noise(rng, keys * 2 * value_depth));
        // One row that hides padding, or a causal mask with a bias, whose first row hides every key.
        let (kept, zeros) = (rng.usize(..=keys), rng.usize(..=keys));
        let mask = hidden.map(|hidden| {
            let seen = |at: usize| at % keys < if padded { kept } else { at / keys * 3 };
            let value = |at| if !seen(at) { hidden } else if at % keys < zeros { 0.0 } else { rng.f32() };
            (0..queries * keys).map(value).collect::<Vec<_>>()
        });
        let heads: Vec<Head> =
            (0..4).map(|h| Head { q: h * depth, k: h / 2 * keys * depth, v: h / 2 * value_depth, mask: 0 }).collect();
        let attention = Attention {
            q: Operand { values: &q, stride: 4 * depth },
            k: Operand { values: &k, stride: depth },
            v: Operand { values: &v, stride: 2 * value_depth },
            mask: mask.as_ref().map(|values| Operand { values, stride: if padded { 0 } else { keys } }),
            heads: &heads,
            interleaved: 1 << rng.usize(0..3),
            queries,
            keys,
            depth,
            value_depth,
            scale: sharpness / (depth as f32).sqrt(),
            zero_nan: rng.bool(),
            int8: false,
        };
        let expected = reference(&attention);
        for kernel in Kernel::available() {
            for (int8, tolerance) in [(false, 2e-4), (true, if sharpness < 10.0 { 0.03 } else { 0.15 })] {
                let [alone, shared] = [Team::default(), team_of_three()].map(|team| {
                    let mut found = vec![f32::INFINITY; expected.len()];
                    Attention { int8, ..attention }.run(kernel, &team, &mut found);
                    found
                });
                assert_close(&alone, &expected, tolerance, (kernel, int8));
                prop_assert!(alone.iter().zip(shared).all(|(a, b)| a.to_bits() == b.to_bits()));
            }
        }
    }
}
