//! Finding and swapping weights, in files and in tract graphs.

use crate::graph::{Graph, float, int, ints};
use crate::{config, count, error, plain};
use proptest::prelude::*;
use tract_quant::prelude::*;
use tract_quant::tract_core::transform::get_transform;
use tract_quant::{Calibration, Format, Options, QuantRuntime, Quantize, Reason, Report, Settings};

/// Every way to quantize and run the graph stays within 8-bit error, on `sites` sites.
#[track_caller]
fn check(g: &Graph, sites: usize) -> Report {
    let expected = g.expected();
    let (report, bytes) = g.quantize(&plain(Format::Q8_0)).unwrap();
    assert_eq!(report.tensors.iter().filter(|tensor| tensor.weight.format == "q8_0").count(), sites);
    assert_eq!(report.quantized_bytes, bytes.len());
    if let Some(gpu) = crate::gpu::settings() {
        assert!(error(&expected, &g.run(&gpu.load_bytes(bytes.clone()).unwrap())) < 0.03, "on the GPU");
    }
    let float_activations = Settings { float_activations: true, ..Settings::default() };
    let mut models =
        vec![tract_quant::load_bytes(bytes.clone()).unwrap(), float_activations.load_bytes(bytes).unwrap()];
    for mut model in [g.typed(), g.typed().into_decluttered().unwrap()] {
        model.transform(&Quantize(plain(Format::Q8_0))).unwrap();
        models.push(QuantRuntime.prepare(model.clone()).unwrap().typed_plan().unwrap().clone());
        models.push(model.into_optimized().unwrap().into_runnable().unwrap());
    }
    for (way, model) in models.iter().enumerate() {
        let ours: usize = ["QuantMatMul", "QuantConv", "QuantGather"].iter().map(|op| count(model.model(), op)).sum();
        assert_eq!(ours > 0, sites > 0, "way {way}");
        assert!(error(&expected, &g.run(model)) < 0.03, "way {way}");
    }
    assert!(error(&expected, &g.run(&tract_quant::load_bytes(g.bytes()).unwrap())) < 2e-3);
    report
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn matmul_with_the_weight_on_either_side(seed: u64, k in 2..100usize, n in 1..40usize, rank in 1..5usize, left: bool) {
        let mut g = Graph::new(seed);
        let n = if rank == 1 { n + 8 } else { n };
        let mut shape = [&[2, 3, 9][4 - rank..], &[k][..]].concat();
        if left && rank > 1 {
            shape.swap(rank - 1, rank - 2);
        }
        let (x, weight) = (g.input(&shape, if rank > 2 { &["batch"] } else { &[] }), g.weight(&if left { [n, k] } else { [k, n] }));
        let y = g.op("MatMul", &if left { [&*weight, &*x] } else { [&*x, &*weight] });
        check(g.output(&y), 1);
    }

    #[test]
    fn gemm_in_all_its_forms(seed: u64, transposed: [bool; 2], left: bool, bias in 0..5usize, alpha in prop::sample::select(vec![1.0f32, -0.5])) {
        let mut g = Graph::new(seed);
        let (m, k, n) = (5, 45, 7);
        let shapes = [if transposed[0] { [k, m] } else { [m, k] }, if transposed[1] { [n, k] } else { [k, n] }];
        let [a, b] = [0, 1].map(|side| if (side == 0) == left { g.weight(&shapes[side]) } else { g.input(&shapes[side], &[]) });
        let c = g.weight([&[][..], &[n], &[m, 1], &[1, n], &[m, n]][bias]);
        let attributes = vec![int("transA", transposed[0].into()), int("transB", transposed[1].into()), float("alpha", alpha), float("beta", 2.0)];
        let y = g.node("Gemm", &[&a, &b, &c], attributes);
        check(g.output(&y), 1);
    }

    #[test]
    fn conv_in_up_to_three_dimensions(seed: u64, rank in 1..4usize, groups in 1..3usize, channels in prop::sample::select(vec![2usize, 5, 32]), biased: bool) {
        let mut g = Graph::new(seed);
        let mut list = |len: usize, range: std::ops::Range<i64>| (0..len).map(|_| g.rng.i64(range.clone())).collect::<Vec<_>>();
        let window = list(rank, 1..4);
        let attributes = vec![ints("strides", &list(rank, 1..3)), ints("dilations", &list(rank, 1..3)), ints("pads", &list(2 * rank, 0..2)), int("group", groups as i64)];
        let x = g.input(&[&[2, channels * groups], &[6, 7, 5][..rank]].concat(), &["batch"]);
        let shape: Vec<usize> = [6 * groups, channels].into_iter().chain(window.iter().map(|&taps| taps as usize)).collect();
        let (weight, bias) = (g.weight(&shape), g.weight(&[6 * groups]));
        let y = g.node("Conv", &[&*x, &weight, &bias][..2 + usize::from(biased)], attributes);
        check(g.output(&y), 1);
    }

    #[test]
    fn transposed_conv(seed: u64, rank in 1..3usize, channels in 1..20usize, biased: bool) {
        let mut g = Graph::new(seed);
        let mut list = |len: usize, range: std::ops::Range<i64>| (0..len).map(|_| g.rng.i64(range.clone())).collect::<Vec<_>>();
        let window = list(rank, 1..5);
        let attributes = vec![ints("strides", &list(rank, 1..4)), ints("dilations", &list(rank, 1..3)), ints("pads", &list(2 * rank, 0..2))];
        let x = g.input(&[&[2, 24], &[6, 7][..rank]].concat(), &["batch"]);
        let shape: Vec<usize> = [24, channels].into_iter().chain(window.iter().map(|&taps| taps as usize)).collect();
        let (weight, bias) = (g.weight(&shape), g.weight(&[channels]));
        let y = g.node("ConvTranspose", &[&*x, &weight, &bias][..2 + usize::from(biased)], attributes);
        check(g.output(&y), 1);
    }

    #[test]
    fn gather_on_either_axis(seed: u64, axis in -2..2i64, width in 9..70usize) {
        let mut g = Graph::new(seed);
        let (table, indices) = (g.weight(&[width, 20]), g.feed(tensor2(&[[0i64, -1, 8], [3, -9, 3]]), &["batch"]));
        let y = g.node("Gather", &[&table, &indices], vec![int("axis", axis)]);
        check(g.output(&y), 1);
    }
}

#[test]
fn a_weight_is_found_behind_ops_that_rearrange_it() {
    let mut g = Graph::new(1);
    let (x, stored) = (g.input(&[3, 40], &[]), g.noise(&[20 * 40], 0.2));
    let stored = g.constant(stored.cast_to::<f16>().unwrap().into_owned());
    let (cast, shape) = (g.node("Cast", &[&stored], vec![int("to", 1)]), [20, -1]);
    let matrix = g.reshape(&cast, &shape);
    let turned = g.transpose(&matrix, &[1, 0]);
    let weight = g.op("Identity", &[&turned]);
    let y = g.op("MatMul", &[&x, &weight]);
    check(g.output(&y), 1);
}

#[test]
fn a_recurrent_layer_keeps_its_sites_through_a_tract_graph() {
    let (folder, mut g) = (crate::Folder::new(), Graph::new(1));
    let (x, weights) = (g.input(&[5, 2, 40], &["steps"]), [g.weight(&[1, 96, 40]), g.weight(&[1, 96, 24])]);
    let y = g.node("LSTM", &[&x, &weights[0], &weights[1]], vec![int("hidden_size", 24)]);
    let mut model = tract_quant::import(folder.write("m.onnx", g.output(&y).bytes())).unwrap();
    let report = tract_quant::quantize_model(&mut model, &plain(Format::Q8_0), &tract_quant::Silent).unwrap();
    assert_eq!(report.tensors.iter().filter(|tensor| tensor.weight.format == "q8_0").count(), 2);
    assert!((1e-4..0.03).contains(&error(&g.expected(), &g.run(&Settings::default().prepare(model).unwrap()))));
}

#[test]
fn a_tied_table_is_stored_once_even_if_exported_twice() {
    for width in [64, 50] {
        let mut g = Graph::new(1);
        let (values, ids) = (g.noise(&[3000, width], 0.2), g.feed(tensor2(&[[1i64, 2999, 5]]), &["batch", "length"]));
        let table = g.constant(values.clone());
        let rows = g.op("Gather", &[&table, &ids]);
        let y = g.with("MatMul", &rows, values.permute_axes(&[1, 0]).unwrap());
        let report = check(g.output(&y), 1);
        assert_eq!(report.tensors[0].weight.op, "Gather+MatMul");
        assert!(report.quantized_bytes < 3000 * 2 * 34 + 2000);

        let folder = crate::Folder::new();
        let path = folder.write("tied.onnx", g.quantize(&plain(Format::Q4_0)).unwrap().1);
        assert_eq!(tract_quant::inspect(&path, &[]).unwrap().tensors.len(), 1);
        let ops: Vec<String> =
            tract_quant::load(&path).unwrap().model().nodes().iter().map(|node| format!("{:?}", node.op)).collect();
        assert_eq!(ops.iter().filter(|op| op.contains("packed for")).count(), 2, "{ops:?}");
    }
}

#[test]
fn other_uses_of_a_weight_see_its_float_values() {
    let mut g = Graph::new(1);
    let (x, weight) = (g.input(&[3, 64], &[]), g.weight(&[64, 8]));
    let (y, negated) = (g.op("MatMul", &[&x, &weight]), g.op("Neg", &[&weight]));
    g.output(&y).output(&negated).output(&weight);
    let model = tract_quant::load_bytes(g.quantize(&plain(Format::Q4_0)).unwrap().1).unwrap();
    assert_eq!(g.run(&model)[1..], g.expected()[1..]);
    assert_eq!(g.quantize(&Options::default()).unwrap().0.tensors[0].reason, Some(Reason::OtherUses));
}

#[test]
fn half_precision_models_keep_their_types() {
    let mut g = Graph::new(1);
    let [x, weight] = [[3, 40], [40, 9]].map(|shape| g.noise(&shape, 0.3).cast_to::<f16>().unwrap().into_owned());
    let x = g.feed(x, &[]);
    let y = g.with("MatMul", &x, weight);
    check(g.output(&y), 1);
}

#[test]
fn no_rows_give_no_rows() {
    let mut g = Graph::new(1);
    let x = g.input(&[0, 40], &["batch"]);
    let y = g.with_weight("MatMul", &x, &[40, 9]);
    let bytes = g.output(&y).quantize(&plain(Format::Q4_0)).unwrap().1;
    assert_eq!(g.run(&tract_quant::load_bytes(bytes).unwrap())[0].shape(), [0, 9]);
}

#[test]
fn weights_that_blocks_would_ruin_stay_float() {
    type Case = (fn(usize, f32) -> f32, Option<Reason>);
    let cases: [Case; 7] = [
        (|_, w| w * 1e-9, Some(Reason::TooSmall)),
        (|_, w| w * 1e7, Some(Reason::TooLarge)),
        (|at, w| if at == 70 { f32::NAN } else { w }, Some(Reason::NotFinite)),
        (|at, w| if at == 70 { f32::INFINITY } else { w }, Some(Reason::NotFinite)),
        (|at, _| (at as f32 * 0.3).cos(), Some(Reason::NotLearned)),
        (|at, w| if at < 32 * 16 { w * 1e-30 } else { w }, None),
        (|at, w| if at < 32 * 16 { 0.0 } else { w * 4e5 / 2.0 }, None),
    ];
    for (change, reason) in cases {
        let mut g = Graph::new(1);
        let (x, weights) = (g.input(&[3, 64], &[]), crate::values(&g.noise(&[64 * 16], 1.0)));
        let weights: Vec<f32> = weights.into_iter().enumerate().map(|(at, w)| change(at, w)).collect();
        let y = g.with("MatMul", &x, Tensor::from_shape(&[64, 16], &weights).unwrap());
        let (report, bytes) =
            g.output(&y).quantize(&Options { calibration: Calibration::None, ..Options::default() }).unwrap();
        assert_eq!(report.tensors[0].reason, reason);
        let (expected, found) = (g.expected(), g.run(&tract_quant::load_bytes(bytes).unwrap()));
        match reason {
            Some(_) => found[0].close_enough(&expected[0], true).unwrap(),
            None => assert!(error(&expected, &found) < 0.15),
        }
    }
}

#[test]
fn depthwise_and_batched_weights_are_reported_and_still_run() {
    let mut g = Graph::new(1);
    let (x, filter) = (g.input(&[2, 6, 5, 5], &[]), g.weight(&[6, 1, 3, 3]));
    let filtered = g.node("Conv", &[&x, &filter], vec![int("group", 6)]);
    let y = g.with_weight("MatMul", &filtered, &[6, 3, 4]);
    let reasons: Vec<_> = check(g.output(&y), 0).tensors.iter().map(|tensor| tensor.reason).collect();
    assert_eq!(reasons, [Some(Reason::Depthwise), Some(Reason::NotAMatrix)]);
}

#[test]
fn quantizing_twice_degrades_nothing() {
    let (folder, g) = (crate::Folder::new(), crate::graph::perceptron(64, 2));
    let once = folder.write("once.onnx", g.quantize(&plain(Format::Q8_0)).unwrap().1);
    let report = tract_quant::quantize_file(&once, folder.path("twice.onnx"), &Options::default()).unwrap();
    assert!(report.tensors.iter().all(|tensor| tensor.reason == Some(Reason::AlreadyQuantized)));
    assert!(report.notes.iter().any(|note| note.contains("already quantized")));
    assert_eq!(g.run(&tract_quant::load(once).unwrap()), g.run(&tract_quant::load(folder.path("twice.onnx")).unwrap()));
}

#[test]
fn tracts_own_blocks_are_adopted_as_they_are() {
    let mut g = Graph::new(1);
    let x = g.input(&[5, 64], &[]);
    let y = g.with_weight("MatMul", &x, &[64, 24]);
    let mut model = g.output(&y).typed().into_decluttered().unwrap();
    model.transform(&*get_transform("block_quant").unwrap().unwrap()).unwrap();
    let expected = g.run(&model.clone().into_runnable().unwrap());
    let adopted = Settings { float_activations: true, ..Settings::default() }.prepare(model).unwrap();
    assert_eq!(count(adopted.model(), "QuantMatMul"), 1);
    assert!(error(&expected, &g.run(&adopted)) < 1e-3 && error(&expected, &g.expected()) > 0.03);
}

#[test]
fn the_transform_and_the_runtime_are_registered() {
    let g = crate::graph::perceptron(64, 1);
    let options = serde_json::json!({"type": "Q8", "calibrate": "none", "set": [["w0*", "f32"]]});
    let mut options = <dyn erased_serde::Deserializer>::erase(options);
    let transform =
        tract_quant::tract_core::transform::get_transform_with_params("quantize", &mut options).unwrap().unwrap();
    let model = transform.transform_into(g.typed()).unwrap();
    let outputs = runtime_for_name("quant").unwrap().unwrap().prepare(model).unwrap().run(g.inputs.clone()).unwrap();
    assert!((1e-4..0.02).contains(&error(&g.expected(), &outputs)));
}

#[test]
fn threads_share_one_model() {
    let g = crate::graph::perceptron(256, 2);
    let model = tract_quant::load_bytes(g.quantize(&plain(Format::Q4_0)).unwrap().1).unwrap();
    let expected = g.run(&model);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20).for_each(|_| assert_eq!(g.run(&model), expected)));
        }
    });
}
