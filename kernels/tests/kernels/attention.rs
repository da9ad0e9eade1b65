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
                let scaled = dot * f64::from(a.scale);
                let capped = a.softcap.map(f64::from).map_or(scaled, |cap| cap * (scaled / cap).tanh());
                capped + a.mask.map_or(0.0, |mask| at(mask, head.mask, query, key))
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

fn relative_error(found: &[f32], expected: &[f64]) -> f64 {
    let noise: f64 = found.iter().zip(expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    (noise / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

/// One head of self-attention, which may be done in int8.
#[derive(Clone)]
struct Sequence {
    depth: usize,
    /// Queries, keys and values.
    rows: [Vec<f32>; 3],
    /// A row for each query, or one for all.
    mask: Vec<f32>,
}

impl Sequence {
    /// Some queries are sharp enough to need the float path, and others to need finer weights.
    fn new(rng: &mut fastrand::Rng, len: usize, depth: usize) -> Sequence {
        let mut rows = [(); 3].map(|()| noise(rng, len * depth));
        for query in rows[0].chunks_mut(depth) {
            let sharpness = [1.0, 3.0, 10.0, 25.0, 200.0][rng.usize(..5)];
            query.iter_mut().for_each(|x| *x *= sharpness);
        }
        Sequence { depth, rows, mask: vec![0.0; len] }
    }

    fn len(&self) -> usize {
        self.rows[0].len() / self.depth
    }

    fn set_mask(&mut self, term: impl Fn(usize, usize) -> f32) {
        let len = self.len();
        self.mask = (0..len * len).map(|at| term(at / len, at % len)).collect();
    }

    fn attention(&self) -> Attention<'_> {
        let (len, depth) = (self.len(), self.depth);
        let [q, k, v] = self.rows.each_ref().map(|values| Operand { values, stride: depth });
        Attention {
            q,
            k,
            v,
            mask: Some(Operand { values: &self.mask, stride: if self.mask.len() == len { 0 } else { len } }),
            heads: &[Head { q: 0, k: 0, v: 0, mask: 0 }],
            interleaved: 1,
            queries: len,
            keys: len,
            depth,
            value_depth: depth,
            scale: (depth as f32).sqrt().recip(),
            softcap: None,
            zero_nan: false,
            int8: true,
        }
    }

    fn run(&self, kernel: Kernel) -> Vec<f32> {
        let mut out = vec![0.0; self.rows[0].len()];
        self.attention().run(kernel, &Team::default(), &mut out);
        out
    }

    fn bits(&self, kernel: Kernel) -> Vec<Vec<u32>> {
        self.run(kernel).chunks(self.depth).map(|row| row.iter().map(|x| x.to_bits()).collect()).collect()
    }
}

fn hidden() -> impl Strategy<Value = f32> {
    prop::sample::select(vec![f32::NEG_INFINITY, f32::MIN, -1e9, -1e4])
}

fn depth() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![16usize, 44, 64])
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn hidden_tokens_change_no_bit_of_the_others(
        seed: u64,
        len in 40..300usize,
        depth in depth(),
        hidden in hidden(),
        kind in 0..5usize,
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut before, cut) = (Sequence::new(rng, len, depth), rng.usize(len / 2..len));
        let scattered: Vec<bool> = (0..len).map(|token| token > 0 && rng.usize(..4) == 0).collect();
        // Causal, a window, padding on the right, padding on the left, and keys hidden from every other query.
        let changes = |token: usize| [token >= cut, token >= cut, token >= cut, token < len - cut, scattered[token]][kind];
        let sees = |query: usize, key: usize| match kind {
            0 => key <= query,
            1 => key <= query && query - key < 50,
            2 | 3 => !changes(key),
            _ => !changes(key) || query % 2 == 1,
        };
        before.set_mask(|query, key| if sees(query, key) { 0.0 } else { hidden });
        let mut after = before.clone();
        for token in (0..len).filter(|&token| changes(token)) {
            for (rows, largest) in after.rows.iter_mut().zip([300.0, 10.0, 1e20]) {
                let size = [0.0, 1.0, largest][rng.usize(..3)];
                rows[token * depth..][..depth].fill_with(|| size * (rng.f32() - 0.3));
            }
        }
        for kernel in Kernel::available() {
            for (query, (a, b)) in before.bits(kernel).into_iter().zip(after.bits(kernel)).enumerate() {
                let touched = changes(query) || (0..len).any(|key| changes(key) && sees(query, key));
                prop_assert!(touched || a == b, "{kernel}: query {query}");
            }
        }
    }

    #[test]
    fn the_number_of_tokens_that_follow_changes_no_bit(
        seed: u64,
        len in prop_oneof![1..6usize, 6..40usize, 40..200usize],
        more in 1..150usize,
        depth in depth(),
        hidden in hidden(),
        causal: bool,
    ) {
        let mut long = Sequence::new(&mut fastrand::Rng::with_seed(seed), len + more, depth);
        let mut short = Sequence { depth, rows: long.rows.each_ref().map(|rows| rows[..len * depth].to_vec()), mask: vec![0.0; len] };
        long.mask[len..].fill(hidden);
        for sequence in [&mut short, &mut long].into_iter().filter(|_| causal) {
            sequence.set_mask(|query, key| if key <= query { 0.0 } else { hidden });
        }
        for kernel in Kernel::available() {
            prop_assert!(short.bits(kernel) == long.bits(kernel)[..len], "{kernel}");
        }
    }

    #[test]
    fn small_weights_beside_dominant_keys_keep_their_mass(
        seed: u64,
        len in 100..300usize,
        depth in depth(),
        lead in 5.0..9.0f32,
        dominant in 1..3usize,
        silent: bool,
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut sequence = Sequence { depth, rows: [(); 3].map(|()| noise(rng, len * depth)), mask: vec![0.0; len] };
        // The small keys agree, so that their mass adds up. The dominant ones oppose them, or hold next to nothing.
        sequence.rows[2].iter_mut().for_each(|x| *x = 1.0 + 0.3 * *x);
        for key in (0..dominant).map(|_| rng.usize(..len)) {
            sequence.mask[key] = lead;
            sequence.rows[2][key * depth..][..depth].fill(if silent { 1e-3 } else { -1.0 });
        }
        let expected = reference(&sequence.attention());
        for kernel in Kernel::available() {
            let found = sequence.run(kernel);
            if silent {
                prop_assert!(relative_error(&found, &expected) < 0.02, "{kernel}");
            } else {
                assert_close(&found, &expected, 0.05, kernel);
            }
        }
    }

    #[test]
    fn int8_stays_close_to_the_reference(seed: u64, len in 33..300usize, depth in depth(), offset: bool) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut sequence = Sequence { depth, rows: [(); 3].map(|()| noise(rng, len * depth)), mask: vec![0.0; len] };
        sequence.rows[0].iter_mut().for_each(|x| *x *= 3.0);
        // Keys with a large common part have to be left to the float path.
        sequence.rows[1].iter_mut().step_by(depth).for_each(|x| *x += if offset { 300.0 } else { 0.0 });
        let expected = reference(&sequence.attention());
        for kernel in Kernel::available() {
            let error = relative_error(&sequence.run(kernel), &expected);
            prop_assert!(if offset { error < 1e-3 } else { (1e-3..0.03).contains(&error) }, "{kernel}: {error}");
        }
    }
}

#[test]
fn what_is_not_finite_reaches_the_outputs_that_it_would_in_float() {
    for (operand, bad) in (0..3).flat_map(|operand| [f32::NAN, f32::INFINITY].map(|bad| (operand, bad))) {
        let mut sequence = Sequence::new(&mut fastrand::Rng::with_seed(1), 50, 16);
        sequence.rows[operand][40 * 16 + 3] = bad;
        let expected: Vec<bool> = reference(&sequence.attention()).iter().map(|x| x.is_finite()).collect();
        for kernel in Kernel::available() {
            assert!(
                sequence.run(kernel).iter().map(|x| x.is_finite()).eq(expected.iter().copied()),
                "{kernel} {operand} {bad}"
            );
        }
    }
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
            softcap: (rng.usize(..4) == 0).then_some(5.0),
            zero_nan: rng.bool(),
            int8: false,
        };
        let expected = reference(&attention);
        for kernel in Kernel::available() {
            for (int8, tolerance) in [(false, 2e-4), (true, if sharpness < 10.0 { 0.03 } else { 0.1 })] {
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
