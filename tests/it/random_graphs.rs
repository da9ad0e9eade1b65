//! Random small graphs against stock tract's float run, and damaged ones against nothing but crashes.

use crate::graph::{Graph, int, ints};
use crate::{Folder, config, error, plain};
use proptest::prelude::*;
use tract_quant::prelude::{TractError, TractResult};
use tract_quant::tract_onnx::pb::{AttributeProto, GraphProto, NodeProto, ValueInfoProto};
use tract_quant::{Format, Options, Quantize, Settings};

/// Every value is `[batch, length, width]`, and each step may read any that came before.
pub fn random_graph(seed: u64) -> Graph {
    let mut g = Graph::new(seed);
    let (length, width) = (g.rng.usize(3..9), 4 * g.rng.usize(3..12));
    let mut values = vec![g.input(&[2, length, width], &["batch"])];
    for _ in 0..g.rng.usize(2..9) {
        let (x, other) = (values[values.len() - 1].clone(), values[g.rng.usize(..values.len())].clone());
        let scale = (width as f32).sqrt().recip();
        let y = match g.rng.usize(..9) {
            0 | 1 => {
                let weight = g.noise(&[width, width], scale);
                g.with("MatMul", &other, weight)
            }
            2 => {
                let (flat, weight, bias) =
                    (g.reshape(&x, &[-1, width as i64]), g.noise(&[width, width], scale), g.weight(&[width]));
                let (weight, transposed) = (g.constant(weight), g.rng.i64(0..2));
                let y = g.node("Gemm", &[&flat, &weight, &bias], vec![int("transB", transposed)]);
                g.reshape(&y, &[-1, length as i64, width as i64])
            }
            3 => {
                let groups = [1, 2, width][g.rng.usize(..3)];
                let (turned, weight) = (g.transpose(&x, &[0, 2, 1]), g.noise(&[width, width / groups, 3], scale));
                let weight = g.constant(weight);
                let y = g.node("Conv", &[&turned, &weight], vec![int("group", groups as i64), ints("pads", &[1, 1])]);
                g.transpose(&y, &[0, 2, 1])
            }
            4 => {
                // Large scores would magnify any rounding.
                let x = g.with_weight("LayerNormalization", &x, &[width]);
                let [q, k, v] = [(); 3].map(|()| crate::fusion::project(&mut g, &x, width, 2, width / 2));
                crate::fusion::attend(&mut g, [&q, &k, &v], None, false, width).0
            }
            5 => g.with_weight("LayerNormalization", &x, &[width]),
            6 => g.with_weight(["Add", "Mul"][seed as usize % 2], &x, &[width]),
            7 => g.op(["Relu", "Tanh", "HardSwish"][seed as usize % 3], &[&x]),
            _ => g.op("Add", &[&x, &other]),
        };
        values.push(if g.rng.bool() { g.op("Add", &[&y, &x]) } else { y });
    }
    let middle = values[values.len() / 2].clone();
    g.output(&values[values.len() - 1]).output(&middle);
    g
}

fn mutate(g: &mut Graph) {
    let (rng, GraphProto { node, initializer, .. }) = (&mut g.rng, &mut g.proto);
    let numbers = [0, 1, -1, 2, 7, -9, 300, 1 << 40, i64::MAX, i64::MIN];
    let (number, donor, at) =
        (numbers[rng.usize(..numbers.len())], node[rng.usize(..node.len())].clone(), rng.usize(..node.len()));
    let (node, tensor) = (&mut node[at], rng.usize(..initializer.len().max(1)));
    match (rng.usize(..9), initializer.get_mut(tensor)) {
        (0, _) => node.op_type = donor.op_type,
        (1, _) => node.input.reverse(),
        (2, _) => _ = node.input.pop(),
        (3, _) => node.input.extend(donor.input),
        (4, _) => node.attribute = donor.attribute,
        (5, Some(tensor)) => tensor.dims.reverse(),
        (6, Some(tensor)) => tensor.data_type = rng.i32(0..26),
        (7, Some(tensor)) if tensor.data_type == 7 => tensor.raw_data[..8].copy_from_slice(&number.to_le_bytes()),
        _ => {
            for AttributeProto { i, ints, .. } in &mut node.attribute {
                *ints.first_mut().unwrap_or(i) = number;
            }
        }
    }
}

/// More with `FUZZ_CASES=100000 cargo test --release --test it mutated`.
fn fuzz_cases(usual: u32) -> u32 {
    std::env::var("FUZZ_CASES").map_or(usual, |cases| cases.parse().unwrap())
}

/// The model is refused, or loads and then runs or fails. A panic or an abort fails the test.
fn survives(g: &Graph, bytes: Vec<u8>) -> bool {
    let folder = Folder::new();
    let (path, arrays) = (folder.write("m", &bytes), folder.write_npz("in.npz", &[("x0", (*g.inputs[0]).clone())]));
    let problem = no_bug(tract_quant::inspect(&path, &[])).and_then(|inspection| inspection.problem);
    no_bug(problem.map_or(Ok(()), |problem| Err(TractError::msg(problem))));
    let Some(model) = no_bug(tract_quant::load_bytes(bytes)) else { return false };
    let out = folder.path("out.npz");
    no_bug(tract_quant::samples::run_npz(&model, arrays.as_ref(), out.as_ref(), &[], &tract_quant::Silent));
    true
}

/// Any error will do, but for a caught panic in this crate's own code.
#[track_caller]
fn no_bug<T>(result: TractResult<T>) -> Option<T> {
    result.inspect_err(|error| assert!(!format!("{error:#}").contains("a bug in tract-quant"), "{error:#}")).ok()
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn a_random_graph_agrees_with_its_float_self(seed: u64) {
        let (g, folder) = (random_graph(seed), Folder::new());
        let (expected, float) = (g.expected(), folder.write("m.onnx", g.bytes()));
        for settings in crate::gpu::settings().into_iter().chain([Settings::default()]) {
            prop_assert!(error(&expected, &g.run(&settings.load(&float).unwrap())) < 1e-4, "{:?}", settings.device);
        }
        for name in ["q.onnx", "q.nnef.tar"] {
            tract_quant::quantize_file(&float, folder.path(name), &plain(Format::Q8_0)).unwrap();
            let found = error(&expected, &g.run(&tract_quant::load(folder.path(name)).unwrap()));
            prop_assert!(found < 0.06, "{name}: {found} in {:?}", g.proto.node.iter().map(|node| &node.op_type).collect::<Vec<_>>());
        }
        let mut model = g.typed();
        model.transform(&Quantize(plain(Format::Q8_0))).unwrap();
        prop_assert!(error(&expected, &g.run(&Settings::default().prepare(model).unwrap())) < 0.06);
    }
}

proptest! {
    #![proptest_config(config(fuzz_cases(150)))]

    #[test]
    fn a_mutated_graph_is_an_error_or_a_model(seed: u64) {
        let mut g = random_graph(seed);
        (0..g.rng.usize(1..3)).for_each(|_| mutate(&mut g));
        let loads = survives(&g, g.bytes());
        let options = if seed.is_multiple_of(16) { Options::default() } else { plain(Format::Q4_0) };
        if let Some((_, bytes)) = no_bug(g.quantize(&options)) {
            prop_assert_eq!(survives(&g, bytes), loads);
        }
    }

    #[test]
    fn a_mutated_file_is_an_error_or_a_model(seed: u64, nnef: bool, cut: bool) {
        let (mut g, folder) = (random_graph(seed % 8), Folder::new());
        let output = folder.path(if nnef { "q.nnef.tar" } else { "q.onnx" });
        tract_quant::quantize_file(folder.write("m.onnx", g.bytes()), &output, &plain(Format::Q4_0)).unwrap();
        let mut bytes = std::fs::read(output).unwrap();
        g.rng.seed(seed);
        if cut {
            // A tar file ends with up to three blocks of padding.
            bytes.truncate(g.rng.usize(..bytes.len() - if nnef { 1536 } else { 20 }));
            prop_assert!(!survives(&g, bytes));
        } else {
            for _ in 0..3 {
                let at = g.rng.usize(..bytes.len());
                bytes[at] = [g.rng.u8(..), g.rng.u8(b'0'..=b'9')][at % 2];
            }
            survives(&g, bytes);
        }
    }
}

#[test]
fn a_graph_past_the_limits_is_refused() {
    let mut g = Graph::new(1);
    let mut x = g.input(&[1], &[]);
    for depth in [25, 60] {
        let mut node = NodeProto {
            op_type: "Relu".into(),
            input: vec![x.clone()],
            output: vec!["y".into()],
            ..Default::default()
        };
        for _ in 0..depth {
            let output = vec![ValueInfoProto { name: "y".into(), ..Default::default() }];
            let body = Some(GraphProto { node: vec![node.clone()], output, ..Default::default() });
            (node.op_type, node.attribute) =
                ("If".into(), vec![AttributeProto { name: "then_branch".into(), g: body, ..Default::default() }]);
        }
        g.proto.node = vec![node];
        assert!(
            format!("{:#}", tract_quant::load_bytes(g.output("y").bytes()).unwrap_err()).contains("more than 24 deep")
        );
    }
    g.proto.node.clear();
    (0..250_001).for_each(|_| x = g.op("Relu", &[&x]));
    assert!(format!("{:#}", tract_quant::load_bytes(g.bytes()).unwrap_err()).contains("more than 250000 nodes"));
}
