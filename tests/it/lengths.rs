//! Lengths that only a run can tell.

use crate::graph::{Graph, int};
use crate::{Folder, config, count, error, values};
use proptest::prelude::*;
use tract_quant::prelude::*;
use tract_quant::{Decoder, Settings};

/// Slices, pads and joins a matrix by numbers that come from its own shape. `names` are those of its dimensions.
fn arithmetic(seed: u64, shape: [usize; 2], names: &[&str]) -> Graph {
    let (mut g, mut rng) = (Graph::new(1), fastrand::Rng::with_seed(seed));
    let mut x = g.input(&shape, names);
    let whole = g.op("Shape", &[&x]);
    let mut numbers = vec![g.with("Gather", &whole, tensor1(&[0i64])), g.with("Gather", &whole, tensor1(&[1i64]))];
    for _ in 0..rng.usize(2..8) {
        let small = g.constant(tensor1(&[[-5i64, -1, 1, 2, 3, 8][rng.usize(..6)]]));
        let [a, b] = [(); 2].map(|()| numbers[rng.usize(..numbers.len())].clone());
        let axis = g.constant(tensor1(&[rng.i64(0..2)]));
        match rng.usize(..8) {
            0 | 1 => {
                numbers.push(g.op(["Add", "Sub", "Mul", "Min"][rng.usize(..4)], &[&a, [&b, &small][rng.usize(..2)]]))
            }
            2 | 3 => numbers.push(g.op(["Div", "Mod"][rng.usize(..2)], &[&a, &small])),
            4 => {
                let same = g.op(["Equal", "Less"][rng.usize(..2)], &[&a, &small]);
                numbers.push(g.op("Where", &[&same, &b, &small]));
            }
            5 => x = g.node("Concat", &[&x, &x], vec![int("axis", rng.i64(0..2))]),
            6 => x = g.op("Slice", &[&x, &small, &a, &axis]),
            _ => x = g.op("Slice", &[&x, &a, &b, &axis, &small]),
        }
    }
    let all = g.node("Concat", &numbers.iter().map(String::as_str).collect::<Vec<_>>(), vec![int("axis", 0)]);
    g.output(&all).output(&x);
    g
}

proptest! {
    #![proptest_config(config(120))]

    /// A loaded model would hide a failure of its symbolic plan by typing itself again. A prepared graph cannot.
    #[test]
    fn a_symbolic_plan_gives_what_the_fixed_one_does_or_says_that_it_does_not_fit(seed: u64) {
        let path = Folder::new();
        let path = path.write("m.onnx", arithmetic(seed, [1, 1], &["a", "b"]).bytes());
        let (loaded, alone) = (tract_quant::load(&path).unwrap(), tract_quant::import(&path).unwrap());
        prop_assert_eq!(alone.nodes().iter().filter(|node| node.op.name() == "Dispatch").count(), 0);
        let alone = Settings::default().prepare(alone).unwrap();
        for shape in [[0, 2], [1, 1], [3, 1], [2, 8], [9, 4], [17, 23]] {
            let fixed = arithmetic(seed, shape, &[]);
            let expected = fixed.run(&tract_quant::load_bytes(fixed.bytes()).unwrap());
            prop_assert_eq!(&fixed.run(&loaded), &expected, "{:?} {}", shape, loaded.model());
            match alone.run(fixed.inputs.clone()) {
                Ok(found) => prop_assert_eq!(&found, &expected, "{:?} {}", shape, alone.model()),
                Err(error) => prop_assert!(format!("{error:#}").contains("do not fit"), "{shape:?}: {error:#}"),
            }
        }
    }
}

/// The rows of a product, cut to at most six.
fn truncated(rows: usize) -> (Graph, TVec<TValue>) {
    let mut g = Graph::new(1);
    let weight = g.weight(&[32, 16]);
    let (x, start, end) = (g.input(&[rows, 32], &["rows"]), g.constant(tensor1(&[0i64])), g.constant(tensor1(&[6i64])));
    let y = g.op("MatMul", &[&x, &weight]);
    let whole = g.output(&y).expected();
    let cut = g.op("Slice", &[&y, &start, &end]);
    g.proto.output.clear();
    g.output(&cut);
    (g, tvec!(whole[0].slice(0, 0, rows.min(6)).unwrap().into()))
}

#[test]
fn one_state_takes_sizes_on_either_side_of_a_condition_on_every_device() {
    for settings in crate::gpu::settings().into_iter().chain([Settings::default()]) {
        let model = settings.load_bytes(truncated(1).0.bytes()).unwrap();
        assert_eq!(count(model.model(), "Dispatch"), 0, "it has a general plan");
        let mut state = model.spawn().unwrap();
        for (g, expected) in [9, 2, 6, 5, 30, 1].map(truncated) {
            assert!(error(&expected, &state.run(g.inputs).unwrap()) < 1e-5);
        }
    }
}

/// Each position's logits come from its own word and from the mean of the last four, which a cache holds.
fn sliding_window(tokens: &[i64], names: &[&str], reshapes: bool) -> Graph {
    let mut g = Graph::new(2);
    let (table, head) = (g.weight(&[40, 32]), g.weight(&[32, 40]));
    let ids = g.feed(tensor1(tokens).into_shape(&[1, tokens.len()]).unwrap(), &names[..2]);
    let past = g.feed(Tensor::zero::<f32>(&[1, 0, 32]).unwrap(), &names[2..]);
    let words = g.op("Gather", &[&table, &ids]);
    let present = g.node("Concat", &[&past, &words], vec![int("axis", 1)]);
    let [start, end, axis] = [-4, i64::MAX, 1].map(|value| g.constant(tensor1(&[value])));
    let mut window = g.op("Slice", &[&present, &start, &end, &axis]);
    if reshapes {
        // The axis is computed from a length, so that the graph is typed only when it runs.
        let shape = g.op("Shape", &[&ids]);
        let batch = g.with("Gather", &shape, tensor1(&[0i64]));
        let real = g.node("Cast", &[&batch], vec![int("to", 1)]);
        let some = g.op("Sign", &[&real]);
        let axis = g.node("Cast", &[&some], vec![int("to", 7)]);
        let wider = g.op("Unsqueeze", &[&window, &axis]);
        window = g.op("Squeeze", &[&wider, &axis]);
    }
    let mean = g.node("ReduceMean", &[&window], vec![crate::graph::ints("axes", &[1])]);
    let mixed = g.op("Add", &[&words, &mean]);
    let logits = g.op("MatMul", &[&mixed, &head]);
    g.output(&logits).output(&present);
    g
}

#[test]
fn a_decoder_runs_a_graph_that_no_one_plan_can() {
    let (tokens, folder) = ([3u32, 9, 27, 1, 14, 8, 30], Folder::new());
    for reshapes in [false, true] {
        let path =
            folder.write("m.onnx", sliding_window(&[0], &["batch", "length", "batch", "past"], reshapes).bytes());
        let mut decoder = Decoder::load(path, &Settings::default()).unwrap();
        for (start, end) in [(0, 2), (2, 3), (3, 4), (4, 7)] {
            let whole = sliding_window(&tokens.map(i64::from)[..end], &[""; 4], false);
            let expected = values(&whole.run(&tract_quant::load_bytes(whole.bytes()).unwrap())[0]);
            let found = tensor1(decoder.step(&tokens[start..end]).unwrap());
            assert!(error(&[tensor1(&expected[(end - 1) * 40..]).into()], &[found.into()]) < 1e-5);
        }
    }
}

#[test]
fn an_index_past_the_end_of_a_row_does_not_read_the_next() {
    let mut g = Graph::new(1);
    let (x, index) = (g.input(&[3, 4], &[]), g.feed(tensor1(&[4i64]), &[]));
    let y = g.node("Gather", &[&x, &index], vec![int("axis", 1)]);
    let error = tract_quant::load_bytes(g.output(&y).bytes()).unwrap().run(g.inputs).unwrap_err();
    assert!(format!("{error:#}").contains("index 4 is out of range for a length of 4"));
}

#[test]
fn a_constant_past_the_limit_is_refused_before_it_is_made() {
    let mut g = Graph::new(1);
    let (x, shape) = (g.input(&[1], &[]), g.constant(tensor1(&[1i64 << 20, 1 << 20])));
    let zeros = g.op("ConstantOfShape", &[&shape]);
    let y = g.op("Add", &[&x, &zeros]);
    let message = format!("{:#}", tract_quant::load_bytes(g.output(&y).bytes()).unwrap_err());
    assert!(message.contains("impossible shape [1048576, 1048576]"), "{message}");
}

#[test]
fn no_more_threads_start_than_can_be_of_use() {
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(Settings { threads: 100_000.try_into().ok(), ..Settings::default() }.thread_count(), cores.max(8));
}
