use crate::product::{ACTIVATIONS, activate};
use crate::{assert_close, config, noise, patches, random_window, team_of_three};
use proptest::prelude::*;
use tract_quant_kernels::rows::{Norm, divergence};
use tract_quant_kernels::{Bits, Filter, Kernel, UNITS, best_multiples, best_scales};

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn norms_match_the_reference(seed: u64, rows in 0..200usize, width in 2..200usize, centred: bool) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (x, scale, bias) = (noise(rng, rows * width), noise(rng, width), noise(rng, width));
        let mut expected = Vec::new();
        for row in x.chunks(width) {
            let mean = if centred { row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64 } else { 0.0 };
            let variance = row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
            let unit = |i: usize| (f64::from(row[i]) - mean) / (variance + 1e-3).sqrt();
            expected.extend((0..width).map(|i| unit(i) * f64::from(scale[i]) + f64::from(bias[i])));
        }
        for kernel in Kernel::available() {
            let mut found = vec![0.0; x.len()];
            Norm { centred, epsilon: 1e-3, scale: &scale, bias: &bias }.run(kernel, &team_of_three(), &x, &mut found);
            assert_close(&found, &expected, 1e-5, kernel);
        }
    }

    #[test]
fn divergence_matches_the_reference(seed: u64, width in 2..700usize, distance in -3..2i32) {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let mut a: Vec<f32> = noise(rng, width).iter().map(|x| 8.0 * x - 100.0).collect();
    a[1] = f32::NEG_INFINITY;
    let b: Vec<f32> = a.iter().zip(noise(rng, width)).map(|(a, x)| a + x * 10f32.powi(distance)).collect();
    let softmax = |x: &[f32]| {
        let total: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
        x.iter().map(|&x| f64::from(x).exp() / total).collect::<Vec<_>>()
    };
    let expected: f64 = softmax(&a).iter().zip(softmax(&b)).filter(|(p, _)| **p > 0.0).map(|(p, q)| p * (p / q).ln()).sum();
    for kernel in Kernel::available() {
        assert_close(&[divergence(kernel, &a, &b) as f32], &[expected], 1e-6 + 1e-5 * expected, kernel);
    }
}

#[test]
fn every_kernel_finds_the_same_scales(seed: u64, four: bool) {
    let (rng, bits) = (&mut fastrand::Rng::with_seed(seed), if four { Bits::Four } else { Bits::Eight });
    let (weights, importance) = (noise(rng, 32), noise(rng, 32).iter().map(|x| x + 1.1).collect::<Vec<_>>());
    let error = |scale: f32| -> f64 {
        let miss = |w: f32| w - (w / scale).round().clamp(bits.range().0, bits.range().1) * scale;
        weights.iter().zip(&importance).map(|(&w, &i)| f64::from(i * miss(w).powi(2))).sum()
    };
    let peak = weights.iter().fold(0.0f32, |peak, &w| if w.abs() > peak.abs() { w } else { peak });
    let errors: Vec<f64> = Kernel::available().into_iter().map(|kernel| {
        let mut scale = [0.0];
        best_scales(kernel, bits, weights.as_chunks().0, importance.as_chunks().0, &mut scale);
        error(scale[0])
    }).collect();
    prop_assert!(errors.iter().all(|found| *found <= error(peak / bits.range().0) * 1.001 && (found / errors[0] - 1.0).abs() < 1e-2));
}

#[test]
fn folded_scales_are_multiples_that_beat_the_nearest(seed: u64, blocks in 1..=4usize) {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let (weights, importance) = (noise(rng, 32 * blocks), noise(rng, 32 * blocks).iter().map(|x| 30f32.powf(*x)).collect::<Vec<_>>());
    let (units, free): ([f32; UNITS], Vec<f32>) =
        (std::array::from_fn(|at| (36 + at) as f32 / 4096.0), noise(rng, blocks).iter().map(|x| x / 30.0 + 0.1f32.copysign(*x)).collect());
    let error = |scales: &[f32]| -> f32 {
        let miss = |at: usize, scale: f32| weights[at] - (weights[at] / scale).round().clamp(-8.0, 7.0) * scale;
        (0..weights.len()).map(|at| importance[at] * miss(at, scales[at / 32]).powi(2)).sum()
    };
    let nearest = |unit: f32| free.iter().map(|scale| (scale / unit).round().clamp(-15.0, 15.0) * unit).collect::<Vec<_>>();
    for kernel in Kernel::available() {
        let mut scales = free.clone();
        best_multiples(kernel, weights.as_chunks().0, importance.as_chunks().0, &units, &mut scales);
        prop_assert!(units.iter().any(|unit| scales.iter().all(|scale| scale % unit == 0.0 && (scale / unit).abs() <= 15.0)));
        prop_assert!(units.iter().all(|&unit| error(&scales) <= error(&nearest(unit)) * 1.001));
    }
}

#[test]
fn filters_match_the_reference(seed: u64, channels in 1..90usize, activation in 0..6usize) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (window, activation) = (random_window(rng), ACTIVATIONS[activation]);
        let mut x = noise(rng, 2 * window.0.iter().map(|axis| axis.input).product::<usize>() * channels);
        x[0] = f32::NAN;
        let (weights, bias) = (noise(rng, window.taps() * channels), noise(rng, channels));
        let (mut maxima, mut sums) = (Vec::new(), Vec::new());
        for patch in patches(&window, 2) {
            for c in 0..channels {
                let taps = patch.iter().enumerate().filter_map(|(tap, &p)| Some((tap, f64::from(x[p? * channels + c]))));
                maxima.push(taps.clone().fold(f64::NEG_INFINITY, |max, (_, x)| if x > max || x.is_nan() { x } else { max }));
                let sum: f64 = taps.map(|(tap, x)| x * f64::from(weights[tap * channels + c])).sum();
                sums.push(activate(activation, sum + f64::from(bias[c])));
            }
        }
        for kernel in Kernel::available() {
            for (filter, expected) in [(Filter::Max, &maxima), (Filter::Depthwise { weights: &weights, bias: &bias, activation }, &sums)] {
                let mut found = vec![0.0; expected.len()];
                filter.run(kernel, &team_of_three(), &window, channels, &x, &mut found);
                assert_close(&found, expected, 1e-5, (kernel, activation));
            }
        }
    }
}
