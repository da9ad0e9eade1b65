//! Each fused op against the graph that it replaces, and graphs that must not be fused.

use crate::graph::{Graph, float, int, ints};
use crate::{config, count, error};
use proptest::prelude::*;
use tract_quant::prelude::*;

/// The float graph gives the same once fused, with this many of each op, and on the GPU.
#[track_caller]
fn check(g: &Graph, ops: &[(&str, usize)]) {
    let from_graph = tract_quant::Settings::default().prepare(g.typed().into_decluttered().unwrap()).unwrap();
    if let Some(gpu) = crate::gpu::settings() {
        assert!(error(&g.expected(), &g.run(&gpu.load_bytes(g.bytes()).unwrap())) < 2e-5, "on the GPU");
    }
    for model in [tract_quant::load_bytes(g.bytes()).unwrap(), from_graph] {
        assert!(error(&g.expected(), &g.run(&model)) < 2e-5);
        let names: Vec<_> = model.model().nodes().iter().map(|node| node.op.name()).collect();
        ops.iter().for_each(|&(op, expected)| assert_eq!(count(model.model(), op), expected, "{op} in {names:?}"));
    }
}

fn activation(g: &mut Graph, x: &str, kind: usize) -> String {
    let half_x_times = |g: &mut Graph, curve: String| {
        let shifted = g.with("Add", &curve, tensor0(1f32));
        let product = g.op("Mul", &[x, &shifted]);
        g.with("Mul", &product, tensor0(0.5f32))
    };
    match kind {
        0 => g.op("Relu", &[x]),
        1 => {
            let (low, high) = (g.constant(tensor0(-0.2f32)), g.constant(tensor0(0.6f32)));
            g.op("Clip", &[x, &low, &high])
        }
        2 => {
            let sigmoid = g.op("Sigmoid", &[x]);
            g.op("Mul", &[x, &sigmoid])
        }
        3 => g.op("HardSwish", &[x]),
        4 => {
            let scaled = g.with("Div", x, tensor0(2f32.sqrt()));
            let curve = g.op("Erf", &[&scaled]);
            half_x_times(g, curve)
        }
        _ => {
            let cube = g.with("Pow", x, tensor0(3f32));
            let term = g.with("Mul", &cube, tensor0(0.044715f32));
            let sum = g.op("Add", &[x, &term]);
            let scaled = g.with("Mul", &sum, tensor0(0.797_884_6_f32));
            let curve = g.op("Tanh", &[&scaled]);
            half_x_times(g, curve)
        }
    }
}

/// `[batch, length, width]` to `[batch, heads, length, depth]`.
pub fn project(g: &mut Graph, x: &str, width: usize, heads: usize, depth: usize) -> String {
    let projected = g.with_weight("MatMul", x, &[width, heads * depth]);
    let split = g.reshape(&projected, &[0, 0, heads as i64, depth as i64]);
    g.transpose(&split, &[0, 2, 1, 3])
}

/// Returns `[batch, length, heads * depth]`, and the softmax.
pub fn attend(g: &mut Graph, [q, k, v]: [&str; 3], mask: Option<&str>, guard: bool, width: usize) -> (String, String) {
    let k = g.transpose(k, &[0, 1, 3, 2]);
    let scores = g.op("MatMul", &[q, &k]);
    let mut scores = g.with("Div", &scores, tensor0(3f32));
    if let Some(mask) = mask {
        scores = g.op("Add", &[&scores, mask]);
    }
    let softmax = g.node("Softmax", &[&scores], vec![int("axis", -1)]);
    let mut weights = softmax.clone();
    if guard {
        let (nan, zero) = (g.op("IsNaN", &[&softmax]), g.constant(tensor0(0f32)));
        weights = g.op("Where", &[&nan, &zero, &softmax]);
    }
    let mixed = g.op("MatMul", &[&weights, v]);
    let joined = g.transpose(&mixed, &[0, 2, 1, 3]);
    (g.reshape(&joined, &[0, 0, width as i64]), softmax)
}

fn rotate(g: &mut Graph, x: &str, [cos, sin]: [&str; 2], cut: i64, negate: bool) -> String {
    let [first, mut second] = [[0, cut], [cut, 8]].map(|bounds| {
        let [start, end, axis] = [bounds[0], bounds[1], 3].map(|value| g.constant(tensor1(&[value])));
        g.op("Slice", &[x, &start, &end, &axis])
    });
    if negate {
        second = g.op("Neg", &[&second]);
    }
    let turned = g.node("Concat", &[&second, &first], vec![int("axis", 3)]);
    let (straight, crossed) = (g.op("Mul", &[x, cos]), g.op("Mul", &[sin, &turned]));
    g.op("Add", &[&straight, &crossed])
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn sums_and_products(seed: u64, multiply: bool, swapped: bool, ones: [bool; 2], lone: bool, width in 1..70usize) {
        let mut g = Graph::new(seed);
        let x = g.input(&[2, 5, width], &["batch", "length"]);
        let names = [if ones[0] { "" } else { "batch" }, if ones[1] { "" } else { "length" }];
        let other = g.input(&[if ones[0] { 1 } else { 2 }, if ones[1] { 1 } else { 5 }, if lone && ones == [true; 2] { 1 } else { width }], &names);
        let y = g.op(if multiply { "Mul" } else { "Add" }, &if swapped { [&*other, &x] } else { [&*x, &other] });
        check(g.output(&y), &[(if multiply { "QuantMul" } else { "QuantAdd" }, 1)]);
    }

    #[test]
    fn epilogues(seed: u64, kind in 0..6usize, gated: bool, residual: bool, rectified: bool, rows in 1..20usize) {
        let mut g = Graph::new(seed);
        let x = g.input(&[2, rows, 24], &["batch", "length"]);
        let product = g.with_weight("MatMul", &x, &[24, 24]);
        let mut biased = g.with_weight("Add", &product, &[24]);
        if seed.is_multiple_of(2) {
            let scaled = g.with_weight("Mul", &biased, &[24]);
            biased = g.with_weight("Add", &scaled, &[24]);
        }
        let mut y = activation(&mut g, &biased, kind);
        if gated {
            let gate = g.with_weight("MatMul", &x, &[24, 24]);
            y = g.op("Mul", &[&gate, &y]);
        }
        if residual {
            y = g.op("Add", &[&x, &y]);
        }
        if rectified {
            y = g.op("Relu", &[&y]);
        }
        check(g.output(&y), &[("QuantMatMul", 1)]);
        prop_assert_eq!(tract_quant::load_bytes(g.bytes()).unwrap().model().nodes().len(), 2);
    }

    #[test]
    fn norms(seed: u64, width in 2..70usize, centred: bool) {
        let mut g = Graph::new(seed);
        let (x, scale, bias) = (g.input(&[3, 2, width], &["batch"]), g.weight(&[width]), g.weight(&[width]));
        let y = if centred {
            g.node("LayerNormalization", &[&x, &scale, &bias], vec![float("epsilon", 1e-3)])
        } else {
            let square = g.with("Pow", &x, tensor0(2f32));
            let mean = g.node("ReduceMean", &[&square], vec![ints("axes", &[-1])]);
            let padded = g.with("Add", &mean, tensor0(1e-5f32));
            let root = g.op("Sqrt", &[&padded]);
            let unit = g.op("Div", &[&x, &root]);
            g.op("Mul", &[&scale, &unit])
        };
        check(g.output(&y), &[(if centred { "QuantLayerNorm" } else { "QuantRmsNorm" }, 1)]);
    }

    #[test]
    fn a_norm_goes_into_the_products_that_alone_read_it(seed: u64, width in 2..70usize, shared: bool) {
        let mut g = Graph::new(seed);
        let x = g.input(&[3, 2, width], &["batch"]);
        let normed = g.with_weight("LayerNormalization", &x, &[width]);
        let product = g.with_weight("MatMul", &normed, &[width, width]);
        let y = g.op("Add", &[&product, if shared { &normed } else { &x }]);
        check(g.output(&y), &[("QuantLayerNorm", usize::from(shared)), ("QuantMatMul", 1)]);
    }

    #[test]
    fn concatenation(seed: u64, axis in 0..3usize, lengths in [0..5usize, 1..5usize]) {
        let mut g = Graph::new(seed);
        let [a, b] = [0, 1].map(|side| {
            let (mut shape, mut names) = ([2, 3, 4], [""; 3]);
            (shape[axis], names[axis]) = (lengths[side], ["past", "new"][side]);
            g.input(&shape, &names)
        });
        let y = g.node("Concat", &[&a, &b], vec![int("axis", axis as i64)]);
        check(g.output(&y), &[("QuantConcat", 1)]);
    }

    #[test]
    fn attention(seed: u64, length in prop_oneof![2..5usize, 5..150usize], mask in 0..4usize, guard: bool, grouped: bool, rotary: bool, symbolic: bool) {
        let mut g = Graph::new(seed);
        let names = |names: &'static [&'static str]| if symbolic { names } else { &[] };
        let x = g.input(&[2, length, 16], names(&["batch", "length"]));
        let shared = if grouped { 2 } else { 4 };
        let [mut q, mut k, mut v] = [4, shared, shared].map(|heads| project(&mut g, &x, 16, heads, 8));
        if rotary {
            let [cos, sin] = [(); 2].map(|()| g.input(&[1, 1, length, 8], names(&["", "", "length"])));
            [q, k] = [q, k].map(|x| rotate(&mut g, &x, [&cos, &sin], 4, true));
        }
        if grouped {
            [k, v] = [k, v].map(|x| {
                let wide = g.with("Unsqueeze", &x, tensor1(&[2i64]));
                let repeated = g.with("Expand", &wide, tensor1(&[1i64, 1, 2, 1, 1]));
                g.reshape(&repeated, &[0, 4, -1, 8])
            });
        }
        let mask = match mask {
            0 => None,
            1 => Some(g.input(&[2, 1, 1, length], names(&["batch", "", "", "length"]))),
            2 => Some(g.input(&[1, 4, length, length], names(&["", "", "length", "length"]))),
            _ => Some(g.input(&[length, length], names(&["length", "length"]))),
        };
        let (mixed, _) = attend(&mut g, [&q, &k, &v], mask.as_deref(), guard, 32);
        let y = g.with_weight("MatMul", &mixed, &[32, 5]);
        check(g.output(&y), &[]);
        let model = tract_quant::load_bytes(g.bytes()).unwrap();
        let counts = ["QuantAttention", "QuantMatMul", "QuantRotary"].map(|op| count(model.model(), op));
        prop_assert_eq!(counts, [1, 2, 2 * usize::from(rotary)], "{}", model.model());
    }

    #[test]
    fn pooling_and_depthwise(seed: u64, channels in 2..40usize, stride in 1..3i64, kind in 0..6usize, ceil: bool) {
        let mut g = Graph::new(seed);
        let (x, pointwise) = (g.input(&[2, 3, 9, 8], &["batch"]), g.weight(&[channels, 3, 1, 1]));
        let (wide, filter, bias) = (g.op("Conv", &[&x, &pointwise]), g.weight(&[channels, 1, 3, 2]), g.weight(&[channels]));
        let attributes = vec![int("group", channels as i64), ints("pads", &[1, 0, 1, 1]), ints("strides", &[stride, 1])];
        let filtered = g.node("Conv", &[&wide, &filter, &bias], attributes);
        let active = activation(&mut g, &filtered, kind);
        let attributes = vec![ints("kernel_shape", &[3, 3]), ints("strides", &[2, 2]), ints("pads", &[1, 0, 1, 0]), int("ceil_mode", ceil.into())];
        let (pooled, last) = (g.node("MaxPool", &[&active], attributes), g.weight(&[4, channels, 1, 1]));
        let y = g.op("Conv", &[&pooled, &last]);
        check(g.output(&y), &[]);
        let model = tract_quant::load_bytes(g.bytes()).unwrap();
        prop_assert_eq!(["QuantDepthwise", "QuantMaxPool", "MoveAxis"].map(|op| count(model.model(), op)), [1, 1, 2]);
    }

    #[test]
    fn what_follows_a_last_convolution(seed: u64, kind in 0..4usize, rank in 1..3usize, shared: bool) {
        let mut g = Graph::new(seed);
        let x = g.input(&[2, 3, 9, 8][..2 + rank], &["batch"]);
        let convolved = g.with_weight("Conv", &x, &[5, 3, 3, 3][..2 + rank]);
        let scaled = g.with_weight("Mul", &convolved, &[5, 1, 1][..1 + rank]);
        let active = activation(&mut g, &scaled, kind);
        let pooled = g.node("MaxPool", &[&active], vec![ints("kernel_shape", &[2, 2][..rank])]);
        let y = g.op("Flatten", &[&pooled]);
        if shared {
            check(g.output(&y).output(&active), &[]);
        } else {
            check(g.output(&y), &[("QuantMaxPool", 1), ("Max", 0), ("Mul", 0), ("QuantMul", 0)]);
        }
    }
}

#[test]
fn a_value_that_is_also_an_output_is_not_fused_away() {
    let mut g = Graph::new(1);
    let x = g.input(&[1, 7, 16], &[]);
    let [q, k, v] = [(); 3].map(|()| project(&mut g, &x, 16, 2, 8));
    let (mixed, softmax) = attend(&mut g, [&q, &k, &v], None, false, 16);
    let product = g.with_weight("MatMul", &mixed, &[16, 16]);
    let y = g.op("Relu", &[&product]);
    check(g.output(&y).output(&product).output(&softmax), &[("QuantAttention", 0)]);
}

#[test]
fn what_only_resembles_a_rotation_is_left_alone() {
    for (cut, negate) in [(3, true), (4, false)] {
        let mut g = Graph::new(1);
        let [x, cos, sin] = [(); 3].map(|()| g.input(&[2, 2, 3, 8], &[]));
        let y = rotate(&mut g, &x, [&cos, &sin], cut, negate);
        check(g.output(&y), &[("QuantRotary", 0)]);
    }
}

#[test]
fn constants_that_vary_by_row_are_no_bias_and_no_scale() {
    let mut g = Graph::new(1);
    let (x, scale) = (g.input(&[6, 6], &[]), g.weight(&[6]));
    let product = g.with_weight("MatMul", &x, &[6, 6]);
    let shifted = g.with_weight("Add", &product, &[6, 1]);
    let normed = g.op("LayerNormalization", &[&shifted, &scale]);
    let y = g.with_weight("Mul", &normed, &[6, 1]);
    check(g.output(&y), &[("QuantMatMul", 1), ("QuantLayerNorm", 1)]);
}

#[test]
fn a_sibling_that_feeds_a_residual_is_not_merged() {
    let mut g = Graph::new(1);
    let x = g.input(&[3, 8], &[]);
    let [a, b] = [(); 2].map(|()| g.with_weight("MatMul", &x, &[8, 8]));
    let y = g.op("Add", &[&a, &b]);
    check(g.output(&y), &[("QuantMatMul", 2)]);
}

#[test]
fn an_epilogue_is_reached_across_the_reshapes_around_a_gemm() {
    let mut g = Graph::new(1);
    let (x, weight, bias) = (g.input(&[2, 5, 8], &[]), g.weight(&[8, 12]), g.weight(&[12]));
    let flat = g.reshape(&x, &[10, 8]);
    let product = g.op("Gemm", &[&flat, &weight, &bias]);
    let restored = g.reshape(&product, &[2, 5, 12]);
    let y = activation(&mut g, &restored, 5);
    check(g.output(&y), &[("QuantMatMul", 1), ("GeluApproximate", 0)]);
}

#[test]
fn element_wise_work_moves_before_a_broadcast() {
    let mut g = Graph::new(1);
    let (x, other) = (g.input(&[2, 1, 5], &[]), g.input(&[2, 4, 5], &[]));
    let wide = g.with("Expand", &x, tensor1(&[2i64, 4, 5]));
    let shifted = g.with("Sub", &wide, tensor0(1f32));
    let curved = g.op("Tanh", &[&shifted]);
    let y = g.op("Mul", &[&curved, &other]);
    check(g.output(&y).output(&curved), &[]);
    let model = tract_quant::load_bytes(g.bytes()).unwrap();
    let tanh = model.model().nodes().iter().find(|node| node.op.name() == "Tanh").unwrap();
    assert_eq!(tanh.outputs[0].fact.shape.as_concrete(), Some(&[2, 1, 5][..]));
}
