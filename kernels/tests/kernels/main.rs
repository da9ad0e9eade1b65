//! Every kernel that this processor has, against one plain reference in `f64`.

mod attention;
mod product;
mod rows;

use proptest::test_runner::{Config, RngSeed};
use std::sync::{Arc, LazyLock};
use tract_quant_kernels::{Axis, Team, Window};

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn team_of_three() -> Team {
    static POOL: LazyLock<Arc<rayon::ThreadPool>> =
        LazyLock::new(|| Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap()));
    if cfg!(target_family = "wasm") { Team::default() } else { Team::new(POOL.clone()) }
}

/// CI names the kernel for each processor that it emulates.
#[test]
fn the_best_kernel_is_picked() {
    let built = if cfg!(target_feature = "relaxed-simd") { "wasm-relaxed" } else { "wasm-simd" };
    let expected =
        if cfg!(target_feature = "simd128") { Some(built.into()) } else { std::env::var("EXPECTED_KERNEL").ok() };
    assert!(expected.is_none_or(|name| name == tract_quant_kernels::Kernel::best().name()));
    assert_eq!(tract_quant_kernels::Kernel::available().pop(), "portable".parse().ok());
}

fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

fn random_window(rng: &mut fastrand::Rng) -> Window {
    let rank = rng.usize(1..=3);
    Window(std::array::from_fn(|index| {
        if index + rank < 3 {
            return Axis::UNIT;
        }
        let (taps, stride, dilation) = (rng.usize(1..=3), rng.usize(1..=2), rng.usize(1..=2));
        let (reach, pad, after) = ((taps - 1) * dilation + 1, rng.usize(0..taps), rng.usize(0..taps));
        let input = reach + rng.usize(0..4);
        Axis { input, output: (input + pad + after - reach) / stride + 1, taps, stride, dilation, pad }
    }))
}

/// For each output pixel, the input pixel under each tap.
fn patches(window: &Window, images: usize) -> Vec<Vec<Option<usize>>> {
    let mut patches: Vec<Vec<Option<usize>>> = (0..images).map(|image| vec![Some(image)]).collect();
    for axis in window.0 {
        let extend = |patch: &Vec<Option<usize>>, output: usize| {
            let inputs =
                (0..axis.taps).map(move |tap| (output * axis.stride + tap * axis.dilation).checked_sub(axis.pad));
            let pixel = move |outer: Option<usize>, at: Option<usize>| {
                Some(outer? * axis.input + at.filter(|&at| at < axis.input)?)
            };
            patch.iter().flat_map(|&outer| inputs.clone().map(move |at| pixel(outer, at))).collect()
        };
        patches = patches.iter().flat_map(|patch| (0..axis.output).map(|output| extend(patch, output))).collect();
    }
    patches
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], tolerance: f64, what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let close = (f64::from(found) - expected).abs() <= tolerance || f64::from(found) == expected;
        assert!(close || (found.is_nan() && expected.is_nan()), "{what:?}: [{index}] is {found}, not {expected}");
    }
}
