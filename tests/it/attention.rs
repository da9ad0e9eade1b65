//! Fused attention in a quantized model, at lengths that reach the int8 path.

use crate::fusion::{attend, project};
use crate::graph::{Graph, int};
use crate::{config, count, error, plain, values};
use proptest::prelude::*;
use tract_quant::Format;
use tract_quant::prelude::*;

const WIDTH: usize = 64;

/// Two layers of self-attention over `x`, with the same additive mask.
fn two_layers(seed: u64, rows: &str) -> Graph {
    let mut g = Graph::new(seed);
    let mut x = g.input(&[1, 1, WIDTH], &["", "length"]);
    let mask = g.input(&[1, 1, 1, 1], &["", "", rows, "length"]);
    for _ in 0..2 {
        let [q, k, v] = [(); 3].map(|()| project(&mut g, &x, WIDTH, 2, WIDTH / 2));
        x = attend(&mut g, [&q, &k, &v], Some(&mask), false, WIDTH).0;
    }
    g.output(&x);
    g
}

fn quantized(g: &Graph) -> Arc<TypedRunnableModel> {
    tract_quant::load_bytes(g.quantize(&plain(Format::Q8_0)).unwrap().1).unwrap()
}

fn mask(rows: usize, keys: usize, term: impl Fn(usize, usize) -> f32) -> Tensor {
    let terms: Vec<f32> = (0..rows * keys).map(|at| term(at / keys, at % keys)).collect();
    Tensor::from_shape(&[1, 1, rows, keys], &terms).unwrap()
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn later_and_padding_tokens_change_no_bit_of_the_others(
        seed: u64,
        kept in prop_oneof![2..33usize, 33..150usize],
        causal: bool,
        hidden in prop::sample::select(vec![f32::NEG_INFINITY, f32::MIN, -1e4]),
    ) {
        let mut g = two_layers(seed, if causal { "length" } else { "" });
        let (model, start) = (quantized(&g), g.noise(&[1, kept, WIDTH], 1.0));
        prop_assert_eq!(count(model.model(), "QuantAttention"), 2);
        let [alone, few, many] = [(0, 1.0), (7, 0.1), (140, 5.0)].map(|(more, size)| {
            let x = Tensor::stack_tensors(1, &[&start, &g.noise(&[1, more, WIDTH], size)]).unwrap();
            let (len, term) = (kept + more, |query, key| if key <= if causal { query } else { kept - 1 } { 0.0 } else { hidden });
            let y = model.run(tvec!(x.into(), mask(if causal { len } else { 1 }, len, term).into())).unwrap();
            values(&y[0])[..kept * WIDTH].iter().map(|y| y.to_bits()).collect::<Vec<_>>()
        });
        prop_assert!(alone == few && alone == many);
    }

    #[test]
    fn a_dominant_key_leaves_the_others_their_weight(seed: u64, len in 64..200usize, lead in 5.5..8.0f32) {
        let mut g = Graph::new(seed);
        let [q, k] = [(); 2].map(|()| g.input(&[1, 1, len, 32], &[]));
        // The first key holds nothing, and the others' values change sign halfway.
        let value = |at: usize| if at < 32 { 0.0 } else if at / 32 < len / 2 { 1.0 } else { -0.2 };
        let v = g.feed(Tensor::from_shape(&[1, 1, len, 32], &(0..len * 32).map(value).collect::<Vec<f32>>()).unwrap(), &[]);
        let bias = g.feed(mask(1, len, |_, key| if key == 0 { lead } else { 0.0 }), &[]);
        let q = g.with("Mul", &q, tensor0(0.5f32));
        let (mixed, _) = attend(&mut g, [&q, &k, &v], Some(&bias), false, 32);
        let y = g.with_weight("MatMul", &mixed, &[32, 64]);
        g.output(&mixed).output(&y);
        let found = error(&g.expected()[..1], &g.run(&quantized(&g))[..1]);
        // Float attention would come closer than the lower bound.
        prop_assert!((1e-4..0.02).contains(&found), "{found}");
    }
}

#[test]
fn a_soft_cap_is_fused_and_a_free_mask_may_have_one_key() {
    let mut g = Graph::new(1);
    let [q, k, v] =
        [([1, 2, 40, 8], [""; 4]), ([1, 2, 8, 40], ["", "", "", "length"]), ([1, 2, 40, 8], ["", "", "length", ""])]
            .map(|(shape, names)| g.input(&shape, &names));
    let (mask, scores) = (g.input(&[1, 1, 40, 40], &["", "", "", "keys"]), g.op("MatMul", &[&q, &k]));
    let scaled = g.with("Div", &scores, tensor0(3f32));
    let curved = g.op("Tanh", &[&scaled]);
    let capped = g.with("Mul", &curved, tensor0(2f32));
    let masked = g.op("Add", &[&capped, &mask]);
    let weights = g.node("Softmax", &[&masked], vec![int("axis", -1)]);
    let y = g.op("MatMul", &[&weights, &v]);
    g.output(&y);
    for settings in [Some(Default::default()), crate::gpu::settings()].into_iter().flatten() {
        let model = settings.load_bytes(g.bytes()).unwrap();
        assert_eq!(count(model.model(), "Softmax"), 0);
        for keys in [40, 1] {
            g.inputs[3] = g.noise(&[1, 1, 40, keys], 1.0).into();
            assert!(error(&g.expected(), &g.run(&model)) < 2e-5);
        }
    }
}
