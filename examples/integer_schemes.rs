//! A tour of the integer schemes: `cargo run --example integer_schemes`.

use tract_quant::encode::{self, Granularity, Scheme};
use tract_quant::kernels::Bits;
use tract_quant::lab::Distribution;
use tract_quant::prelude::TractResult;

fn main() -> TractResult<()> {
    // Weights off centre, with one outlier: the first wants a zero point, and the second a percentile or blocks.
    let mut weights = Distribution::Offset.matrix(64, 256, 1);
    weights.values[7] = 40.0;
    let weights = weights.to_float_matrix();
    for bits in [Bits::Eight, Bits::Four] {
        for granularity in [Granularity::Tensor, Granularity::Channel, Granularity::Block(32)] {
            for (symmetric, percentile) in [(true, None), (false, None), (false, Some(99.9))] {
                let scheme = Scheme { bits, granularity, symmetric, percentile };
                let integers = scheme.quantize(&weights)?;
                println!(
                    "{:24} {:3} scales, the first {:.4} at zero point {:3}; {:5} bytes, {:.2}x smaller; RMSE {:.4}",
                    scheme.to_string(),
                    integers.scales().len(),
                    integers.scales()[0],
                    integers.zero_points().first().unwrap_or(&0),
                    integers.bytes(),
                    integers.compression_ratio(),
                    integers.rmse(),
                );
            }
        }
    }

    let activations = encode::dynamic(&[-1.0, 0.0, 0.5, 3.0])?;
    println!("\nactivations become {:?}, which stand for {:?}", activations.packed(), activations.dequantize());
    Ok(())
}
