//! Each kernel on one thread, beside the processor's limits as measured in the same run.
//!
//! `cargo bench -p tract-quant-kernels [-- KERNEL...]`. Times include quantizing the activations.

use half::f16;
use std::time::Instant;
use tract_quant_kernels::*;

/// Outputs by inputs: the weights of MiniLM, BERT, ViT, SmolLM2, Whisper and ResNet-50.
const SHAPES: [(usize, usize); 9] =
    [(384, 384), (1536, 384), (384, 1536), (768, 768), (3072, 768), (768, 3072), (1536, 576), (576, 1536), (256, 2304)];

/// Far more than any cache.
const STREAM_BYTES: usize = 768 << 20;

fn weights(rows: usize, cols: usize, bits: Bits) -> QuantizedMatrix {
    let mut codes = vec![0; bits.bytes(rows * cols)];
    fastrand::Rng::with_seed(1).fill(&mut codes);
    let scales = Scales::F16(vec![f16::ONE; rows * cols / BLOCK]);
    let activations = Precision::Per32;
    QuantizedMatrix { rows, cols, bits, block: BLOCK, codes: codes.into(), scales, zero_points: None, activations }
}

/// The shortest time, in seconds, to run `rows` rows over every matrix.
fn time(matrices: &[Packed], rows: usize, rounds: usize) -> f64 {
    let cols = matrices[0].cols();
    let x: Vec<f32> = (0..rows * cols).map(|_| fastrand::f32() - 0.5).collect();
    let mut out = vec![0.0; rows * matrices[0].rows()];
    let mut round = || {
        let start = Instant::now();
        for packed in matrices {
            multiply(&Team::default(), &Input::matrix(&x, cols), &[Product::plain(packed)], &mut [&mut out]);
        }
        start.elapsed().as_secs_f64()
    };
    (0..rounds).map(|_| round()).fold(f64::INFINITY, f64::min)
}

fn report(kernel: Kernel) {
    let (peak, bandwidth) = (limits::peak_macs(kernel), limits::read_bandwidth(kernel, STREAM_BYTES));
    println!("\n{kernel}: peak {:.0} GMAC/s, memory {:.1} GB/s", peak / 1e9, bandwidth / 1e9);
    let precisions = &[Precision::Per32, Precision::Per128][..1 + usize::from(kernel.folds())];
    for (bits, &precision) in [Bits::Four, Bits::Eight].into_iter().flat_map(|b| precisions.iter().map(move |p| (b, p)))
    {
        println!("  {} bits, {precision:?}", bits as u8);
        for (rows, cols) in SHAPES {
            let packed = Packed::quantized(kernel, &weights(rows, cols, bits), 0..rows, precision);
            let rate = (128 * rows * cols) as f64 / time(&[packed], 128, 40);
            println!(
                "    128 rows x [{rows:>5}, {cols:>4}] {:6.1} GMAC/s {:3.0}% of peak",
                rate / 1e9,
                100.0 * rate / peak
            );
        }
        for (rows, cols) in [(1536, 576), (3072, 768), (10240, 2560)] {
            let matrix = weights(rows, cols, bits);
            let copies = (0..STREAM_BYTES / matrix.stored_bytes())
                .map(|_| Packed::quantized(kernel, &matrix, 0..rows, precision));
            let copies: Vec<Packed> = copies.collect();
            let rate = copies.iter().map(Packed::byte_len).sum::<usize>() as f64 / time(&copies, 1, 4);
            println!(
                "      1 row  x [{rows:>5}, {cols:>4}] {:6.1} GB/s   {:3.0}% of memory",
                rate / 1e9,
                100.0 * rate / bandwidth
            );
        }
    }
}

fn main() -> Result<(), String> {
    let names = std::env::args().skip(1).filter(|arg| !arg.starts_with('-'));
    let mut kernels: Vec<Kernel> = names.map(|name| name.parse()).collect::<Result<_, _>>()?;
    if kernels.is_empty() {
        kernels = Kernel::available().into_iter().filter(|&k| k.name() != "portable" || k == Kernel::best()).collect();
    }
    kernels.into_iter().for_each(report);
    Ok(())
}
