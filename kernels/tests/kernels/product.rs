use crate::{assert_close, config, noise, patches, random_window, team_of_three};
use half::f16;
use proptest::prelude::*;
use tract_quant_kernels::*;

const PRECISIONS: [Precision; 3] = [Precision::Float, Precision::Per32, Precision::Per128];

fn random_matrix(rng: &mut fastrand::Rng, rows: usize, cols: usize, activations: Precision) -> QuantizedMatrix {
    let bits = if rng.bool() { Bits::Four } else { Bits::Eight };
    let foldable = activations == Precision::Per128;
    let block = if foldable || rng.bool() { 32 } else { 16 * rng.usize(1..=16) };
    let per_row = cols.div_ceil(block);
    let mut scales = Vec::new();
    for _ in 0..rows {
        let mut unit = 0.0;
        for index in 0..per_row {
            if index % 4 == 0 || !foldable {
                unit = f32::from(rng.i8(-127..=127)) / 1024.0 / f32::from(bits.middle());
            }
            scales.push(unit * if bits == Bits::Four { f32::from(rng.i8(-15..=15)) } else { 8.0 });
        }
    }
    let zero_points =
        (!foldable && rng.bool()).then(|| scales.iter().map(|_| rng.u8(..=bits.middle()).into()).collect());
    let scales =
        if rng.bool() { Scales::F32(scales) } else { Scales::F16(scales.into_iter().map(f16::from_f32).collect()) };
    let codes: Vec<u8> = (0..rows * per_row * bits.bytes(block)).map(|_| rng.u8(..)).collect();
    QuantizedMatrix { rows, cols, bits, block, codes: codes.into(), scales, zero_points, activations }
}

/// Decodes from the format's definition, with none of the crate's code.
fn expand(matrix: &QuantizedMatrix) -> Vec<f32> {
    let per_row = matrix.cols.div_ceil(matrix.block);
    let weight = |row: usize, col: usize| {
        let (at, block) = (row * per_row * matrix.block + col, row * per_row + col / matrix.block);
        let (code, middle) = match matrix.bits {
            Bits::Four => (if at % 2 == 0 { matrix.codes[at / 2] % 16 } else { matrix.codes[at / 2] / 16 }, 8.0),
            Bits::Eight => (matrix.codes[at], 128.0),
        };
        (f32::from(code) - matrix.zero_points.as_ref().map_or(middle, |z| z[block])) * matrix.scales.get(block)
    };
    (0..matrix.rows * matrix.cols).map(|at| weight(at / matrix.cols, at % matrix.cols)).collect()
}

/// The values that share a scale when activations meet `packed`. With none, they stay float.
fn span(packed: &Packed, matrix: &QuantizedMatrix) -> Option<usize> {
    match packed.activations() {
        Precision::Float => None,
        Precision::Per32 => Some(if matrix.block.is_multiple_of(32) { 32 } else { 16 }),
        Precision::Per128 => Some(128),
    }
}

fn round_row(row: &[f32], span: Option<usize>) -> Vec<f32> {
    let Some(span) = span else { return row.to_vec() };
    let round = |step: &[f32]| {
        let largest = step.iter().fold(1e-30f32, |max, x| max.max(x.abs()));
        step.iter().map(|x| (x * (127.0 / largest)).round_ties_even() * (largest / 127.0)).collect::<Vec<_>>()
    };
    row.chunks(span).flat_map(round).collect()
}

fn reference(x: &[f32], weights: &[f32], cols: usize, span: Option<usize>) -> Vec<f64> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
    let row = |x| weights.chunks(cols).map(|w| dot(x, w)).collect::<Vec<f64>>();
    x.chunks(cols).map(|x| round_row(x, span)).collect::<Vec<_>>().iter().flat_map(|x| row(x)).collect()
}

fn run(team: &Team, input: &Input, product: Product) -> Vec<f32> {
    let mut out = vec![f32::NAN; input.rows() * product.out_stride];
    multiply(team, input, &[product], &mut [&mut out]);
    out
}

fn pack(kernel: Kernel, matrix: &QuantizedMatrix) -> Packed {
    Packed::quantized(kernel, matrix, 0..matrix.rows, matrix.activations)
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Clamp(low, high) => x.clamp(low.into(), high.into()),
        Activation::Gelu => {
            // The normal distribution function, by its power series.
            let t = x.clamp(-7.0, 7.0);
            let terms = (1..200).scan(t, |term, n| Some(std::mem::replace(term, *term * t * t / f64::from(2 * n + 1))));
            x * (0.5 + terms.sum::<f64>() * (-t * t / 2.0).exp() / std::f64::consts::TAU.sqrt())
        }
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
    }
}

pub const ACTIVATIONS: [Activation; 6] = [
    Activation::Identity,
    Activation::Clamp(0.0, 6.0),
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Silu,
    Activation::HardSwish,
];

proptest! {
    #![proptest_config(config(120))]

    #[test]
    fn products_match_the_reference(
        seed: u64,
        rows in prop_oneof![0..8usize, 8..160usize],
        outputs in 1..100usize,
        cols in prop_oneof![1..140usize, 760..900usize],
        precision in 0..3usize,
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let matrix = random_matrix(rng, outputs, cols, PRECISIONS[precision]);
        let (x, weights) = (noise(rng, rows * cols), expand(&matrix));
        let mut decoded = vec![0.0; weights.len()];
        matrix.read_rows(0..outputs, &mut decoded);
        prop_assert_eq!(&decoded, &weights);
        for kernel in Kernel::available().into_iter().flat_map(|kernel| [kernel, kernel.always_folding()]) {
            prop_assert!(kernel.always_folding().folds());
            let packed = pack(kernel, &matrix);
            let folds = matrix.activations == Precision::Per128 && kernel.folds();
            prop_assert_eq!(packed.activations() == Precision::Per128, folds);
            let input = Input::matrix(&x, cols);
            let found = run(&Team::default(), &input, Product::plain(&packed));
            assert_close(&found, &reference(&x, &weights, cols, span(&packed, &matrix)), 3e-4, (kernel, &matrix));
            prop_assert_eq!(&found, &run(&team_of_three(), &input, Product::plain(&packed)));

            let dense = Packed::float(kernel, &FloatMatrix::from_rows(&weights, cols), 0..outputs);
            let found = run(&Team::default(), &input, Product::plain(&dense));
            assert_close(&found, &reference(&x, &weights, cols, None), 3e-4, kernel);
            for packed in [&packed, &dense] {
                decoded.chunks_mut(cols).enumerate().for_each(|(row, out)| packed.read_row(row, out));
                assert_close(&decoded, &weights.iter().map(|&w| w.into()).collect::<Vec<_>>(), 1e-6, kernel);
            }
        }
    }

    #[test]
    fn convolutions_match_the_reference(
        seed: u64,
        used in prop::sample::select(vec![1usize, 3, 20, 32, 64, 128]),
        precision in 0..3usize,
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (window, images, first) = (random_window(rng), rng.usize(1..3), rng.usize(0..2) * used);
        let (channels, cols) = (first + used, window.taps() * used);
        let x = noise(rng, images * window.0.iter().map(|axis| axis.input).product::<usize>() * channels);
        let matrix = random_matrix(rng, 19, cols, PRECISIONS[precision]);
        let pixel = |source: Option<usize>| source.map_or(vec![0.0; used], |p| x[p * channels + first..][..used].to_vec());
        let rows: Vec<f32> = patches(&window, images).into_iter().flatten().flat_map(pixel).collect();
        for kernel in Kernel::available() {
            let packed = pack(kernel, &matrix);
            let input = Input { values: &x, channels, used: first..channels, window, norm: None };
            let found = run(&team_of_three(), &input, Product::plain(&packed));
            assert_close(&found, &reference(&rows, &expand(&matrix), cols, span(&packed, &matrix)), 1e-3, (kernel, window));
        }
    }

    #[test]
    fn epilogues_match_the_reference(seed: u64, rows in 1..20usize, outputs in 1..150usize, gated: bool, rectify: bool) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (x, residual, factors) = (noise(rng, rows * 40), noise(rng, rows * outputs), noise(rng, outputs));
        let parts = [(); 2].map(|()| {
            let precision = PRECISIONS[rng.usize(..3)];
            (random_matrix(rng, outputs, 40, precision), noise(rng, outputs), ACTIVATIONS[rng.usize(..6)])
        });
        for kernel in Kernel::available() {
            let packed = parts.each_ref().map(|part| pack(kernel, &part.0));
            let [main, gate] = [0, 1].map(|i| Affine { weights: &packed[i], factors: Some(&factors), bias: Some(&parts[i].1), activation: parts[i].2 });
            let sums = [0, 1].map(|i| reference(&x, &expand(&parts[i].0), 40, span(&packed[i], &parts[i].0)));
            let value = |i: usize, at: usize| activate(parts[i].2, sums[i][at] * f64::from(factors[at % outputs]) + f64::from(parts[i].1[at % outputs]));
            let expected: Vec<f64> = (0..rows * outputs)
                .map(|at| value(0, at) * if gated { value(1, at) } else { 1.0 } + f64::from(residual[at]))
                .map(|y| if rectify { y.max(0.0) } else { y })
                .collect();
            let plain = Product::plain(&packed[1]);
            let fused = Product { main, gate: gated.then_some(gate), residual: true, rectify, ..plain };
            let (mut first, mut second) = (residual.clone(), vec![0.0; expected.len()]);
            multiply(&Team::default(), &Input::matrix(&x, 40), &[fused, plain], &mut [&mut first, &mut second]);
            assert_close(&first, &expected, 3e-4, kernel);
            assert_close(&second, &sums[1], 3e-4, kernel);
        }
    }

    #[test]
    fn a_norm_on_the_way_in_equals_one_before(seed: u64, rows in 1..20usize, cols in 1..200usize, centred: bool, precision in 0..3usize) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (matrix, x) = (random_matrix(rng, 21, cols, PRECISIONS[precision]), noise(rng, rows * cols));
        let norm = rows::Norm { centred, epsilon: 1e-3, scale: &noise(rng, cols), bias: &noise(rng, cols) };
        for kernel in Kernel::available() {
            let (packed, mut normed) = (pack(kernel, &matrix), x.clone());
            norm.run(kernel, &Team::default(), &x, &mut normed);
            let inputs = [Input { norm: Some(norm), ..Input::matrix(&x, cols) }, Input::matrix(&normed, cols)];
            let [fused, apart] = inputs.map(|input| run(&Team::default(), &input, Product::plain(&packed)));
            prop_assert_eq!(fused, apart);
        }
    }

    #[test]
    fn a_row_gives_the_same_alone_and_in_a_batch(seed: u64, precision in 0..3usize) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (matrix, x) = (random_matrix(rng, 33, 800, PRECISIONS[precision]), noise(rng, 20 * 800));
        for kernel in Kernel::available() {
            let packed = pack(kernel, &matrix);
            let product = |x| run(&Team::default(), &Input::matrix(x, 800), Product::plain(&packed));
            prop_assert_eq!(&product(&x)[..33], &product(&x[..800])[..]);
        }
    }
}

fn uniform_matrix(bits: Bits, byte: u8, activations: Precision) -> QuantizedMatrix {
    let (codes, scales) = (vec![byte; bits.bytes(256)].into(), Scales::F32(vec![15.0; 8]));
    QuantizedMatrix { rows: 1, cols: 256, bits, block: 32, codes, scales, zero_points: None, activations }
}

#[test]
fn extreme_codes_do_not_saturate() {
    for kernel in Kernel::available() {
        for (bits, byte, weight) in
            [(Bits::Four, 0, -8.0), (Bits::Four, 255, 7.0), (Bits::Eight, 0, -128.0), (Bits::Eight, 255, 127.0)]
        {
            for (precision, rows, x) in
                PRECISIONS.into_iter().flat_map(|p| [(p, 1, 1.0), (p, 1, -1.0), (p, 9, 1.0), (p, 9, -1.0)])
            {
                let packed = pack(kernel, &uniform_matrix(bits, byte, precision));
                let found = run(&Team::default(), &Input::matrix(&vec![x; rows * 256], 256), Product::plain(&packed));
                assert_close(&found, &vec![f64::from(x) * weight * 15.0 * 256.0; rows], 0.2, (kernel, bits, precision));
            }
        }
    }
}

#[test]
fn odd_activations_behave_as_in_float() {
    for kernel in Kernel::available() {
        for precision in PRECISIONS {
            let packed = pack(kernel, &uniform_matrix(Bits::Four, 0x99, precision));
            let mut x = vec![0.0; 5 * 256];
            (x[256 + 7], x[2 * 256 + 40], x[3 * 256 + 200], x[4 * 256]) = (1e4, 1e30, f32::NAN, 1e-42);
            let product = Product { rectify: true, ..Product::plain(&packed) };
            let found = run(&Team::default(), &Input::matrix(&x, 256), product);
            let relative = [found[0], found[1] / 15e4, found[2] / 15e30, found[3], found[4]];
            assert_close(&relative, &[0.0, 1.0, 1.0, f64::NAN, 0.0], 1e-5, (kernel, precision));
        }
    }
}

#[test]
fn scales_that_do_not_fold_keep_fine_activations() {
    let matrix = QuantizedMatrix {
        scales: Scales::F32(vec![1.0, 0.37, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
        ..uniform_matrix(Bits::Four, 0x99, Precision::Per128)
    };
    assert!(Kernel::available().into_iter().all(|kernel| pack(kernel, &matrix).activations() == Precision::Per32));
}
