//! Calibration, mixed precision and budgets.

use crate::graph::{Graph, perceptron};
use crate::{DIGIT_INPUTS, DIGITS, Folder, error, plain};
use tract_quant::prelude::*;
use tract_quant::{Calibration, Format, Options, Reason, Settings, Silent};

/// The true error of the file, on inputs that calibration has not seen.
fn true_error(g: &Graph, options: &Options) -> f32 {
    error(&g.expected(), &g.run(&tract_quant::load_bytes(g.quantize(options).unwrap().1).unwrap()))
}

fn q4(calibration: Calibration) -> Options {
    Options { calibration, ..plain(Format::Q4_0) }
}

#[test]
fn calibration_beats_scale_search_in_files_and_in_graphs() {
    let g = perceptron(128, 3);
    let searched = true_error(&g, &plain(Format::Q4_0));
    let samples = Calibration::Samples(vec![tvec!(Graph::new(9).noise(&[4000, 8], 1.0).into())]);
    for options in [q4(Calibration::Generated), q4(samples)] {
        assert!(true_error(&g, &options) < 0.6 * searched);
        let mut model = g.typed();
        let reported = tract_quant::quantize_model(&mut model, &options, &Silent).unwrap().error.unwrap() as f32;
        let found = error(&g.expected(), &g.run(&model.into_optimized().unwrap().into_runnable().unwrap()));
        assert!(found < 0.6 * searched && (found / reported - 1.0).abs() < 0.3, "{found} {reported} {searched}");
    }
}

#[test]
fn activations_share_a_scale_over_128_unless_an_outlier_would_swamp_them() {
    for (outlier, coarse) in [(0.0, true), (100.0, false)] {
        let mut g = Graph::new(1);
        let (x, mut weight) = (g.input(&[4, 512], &["batch"]), g.noise(&[512, 64], 0.2));
        // Each value comes twice, which gives calibration something to win by.
        let rows = g.noise(&[900, 256, 1], 1.0).broadcast_to_shape(&[900, 256, 2]).unwrap();
        let mut rows = rows.into_shape(&[900, 512]).unwrap();
        weight.to_plain_array_view_mut::<f32>().unwrap().index_axis_mut(tract_ndarray::Axis(0), 0).fill(0.0);
        rows.to_plain_array_view_mut::<f32>().unwrap().index_axis_mut(tract_ndarray::Axis(1), 0).fill(outlier);
        let y = g.with("MatMul", &x, weight);
        let report = g.output(&y).quantize(&q4(Calibration::Samples(vec![tvec!(rows.into())]))).unwrap().0;
        assert_eq!(report.tensors[0].weight.activations == Some("int8/128"), coarse, "{outlier}");
    }
}

#[test]
fn poor_samples_are_never_worse_than_none() {
    let (g, mut other) = (perceptron(128, 3), Graph::new(9));
    let searched = true_error(&g, &plain(Format::Q4_0));
    let repeated = other.noise(&[1, 8], 1.0).broadcast_to_shape(&[500, 8]).unwrap();
    let constant = tensor0(0.7f32).broadcast_scalar_to_shape(&[500, 8]).unwrap();
    for rows in [
        other.noise(&[1, 8], 1.0),
        other.noise(&[20, 8], 1.0),
        Tensor::zero::<f32>(&[300, 8]).unwrap(),
        repeated,
        constant,
    ] {
        assert!(true_error(&g, &q4(Calibration::Samples(vec![tvec!(rows.into())]))) <= searched * 1.001);
    }
}

#[test]
fn the_bytes_do_not_depend_on_the_threads() {
    let (folder, mut files) = (Folder::new(), vec![]);
    for threads in [1, 3] {
        let settings = Settings { threads: threads.try_into().ok(), ..Settings::default() };
        let options = Options { calibration: Calibration::Path(DIGIT_INPUTS.into()), settings, ..Options::default() };
        tract_quant::quantize_file(DIGITS, folder.path("out.onnx"), &options).unwrap();
        files.push([
            std::fs::read(folder.path("out.onnx")).unwrap(),
            perceptron(224, 2).quantize(&Options { settings, ..Options::default() }).unwrap().1,
        ]);
    }
    assert!(files[0] == files[1]);
}

#[test]
fn a_small_site_that_does_outsized_damage_is_raised() {
    let formats: Vec<_> = perceptron(256, 3)
        .quantize(&Options::default())
        .unwrap()
        .0
        .tensors
        .into_iter()
        .map(|t| (t.weight.format, t.reason))
        .collect();
    assert_eq!(formats[0].1, Some(Reason::Sensitive));
    assert!(formats[1..3].iter().all(|format| *format == ("q4_0".into(), None)), "{formats:?}");
}

#[test]
fn budgets_are_kept_or_refused() {
    let g = perceptron(128, 3);
    let (tight, _) = g.quantize(&Options { max_error: Some(0.015), ..Options::default() }).unwrap();
    let (loose, _) = g.quantize(&Options { max_error: Some(0.5), ..Options::default() }).unwrap();
    assert!(tight.error.unwrap() <= 0.015 && tight.quantized_bytes > loose.quantized_bytes);
    assert!(loose.tensors.iter().all(|tensor| tensor.weight.format == "q4_0"));

    let max_size = Some(loose.quantized_bytes + 14_000);
    let (roomy, bytes) = g.quantize(&Options { max_size, ..Options::default() }).unwrap();
    assert!(Some(bytes.len()) <= max_size && roomy.error < loose.error);

    let refusal = |options| format!("{:#}", g.quantize(&options).unwrap_err());
    assert!(refusal(Options { max_size: Some(1000), ..Options::default() }).contains("the smallest that can is"));
    assert!(
        refusal(Options { max_size, max_error: Some(1e-4), ..Options::default() }).contains("the least that can is")
    );
    assert!(refusal(Options { max_error: Some(0.1), ..plain(Format::Q4_0) }).contains("no model was run"));
}

#[test]
fn a_model_that_cannot_run_gets_eight_bits_and_the_reason() {
    let mut g = Graph::new(1);
    let x = g.input(&[1, 64], &[]);
    let product = g.with_weight("MatMul", &x, &[64, 64]);
    let y = g.op("NoSuchOp", &[&product]);
    let (report, _) = g.output(&y).quantize(&Options::default()).unwrap();
    assert_eq!((&*report.tensors[0].weight.format, report.error), ("q8_0", None));
    assert!(report.verdict.contains("NoSuchOp") && report.problem.unwrap().contains(&y));
}

#[test]
fn calibration_scales_itself_down_to_the_memory_it_has() {
    let g = perceptron(64, 2);
    let within =
        |megabytes: usize| g.quantize(&Options { max_memory: Some(megabytes << 20), ..Options::default() }).unwrap().0;
    let (ample, tight, starved) = (within(8000), within(300), within(50));
    assert!(ample.notes.is_empty() && tight.notes[0].contains("To fit in memory"), "{:?}", tight.notes);
    assert!(tight.error.unwrap() < 1.2 * ample.error.unwrap());
    assert!(starved.error.is_none() && starved.verdict.contains("MB of memory"));
    assert!(starved.tensors.iter().all(|tensor| tensor.weight.format != "q4_0"));
}
