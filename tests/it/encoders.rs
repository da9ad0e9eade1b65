//! The encoders against the `gguf` package and tract's decoder.

use crate::{config, read_array, values};
use proptest::prelude::*;
use tract_quant::encode;
use tract_quant::kernels::{Bits, FloatMatrix};
use tract_quant::tract_linalg::block_quant::{BlockQuant, Q4_0, Q8_0};

#[test]
fn plain_rounding_gives_the_bytes_of_the_gguf_package() {
    const BLOCKS: &str = "tests/data/gguf_blocks.npz";
    let matrix = FloatMatrix::from_rows(&values(&read_array(BLOCKS, "weights")), 64);
    for (bits, key) in [(Bits::Four, "q4_0"), (Bits::Eight, "q8_0")] {
        assert_eq!(encode::to_ggml(&encode::round(&matrix, bits).matrix).unwrap(), read_array(BLOCKS, key).as_bytes());
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn scale_search_beats_plain_rounding_in_ordinary_blocks(seed: u64, cols in 20..100usize, power in -4..5i32, four: bool) {
        let weights = values(&crate::graph::Graph::new(seed).noise(&[40, cols], 10f32.powi(power)));
        let (bits, format): (Bits, &dyn BlockQuant) = if four { (Bits::Four, &Q4_0) } else { (Bits::Eight, &Q8_0) };
        let matrix = FloatMatrix::from_rows(&weights, cols);
        let searched = encode::search(&matrix, bits);
        prop_assert!(searched.mse < encode::round(&matrix, bits).mse);

        let bytes = encode::to_ggml(&searched.matrix).unwrap();
        let decoded = values(&format.dequant_f32(&bytes).unwrap());
        let rows = decoded.chunks(cols.next_multiple_of(32)).flat_map(|row| &row[..cols]);
        let mse = rows.zip(&weights).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / weights.len() as f64;
        prop_assert!((mse / searched.mse - 1.0).abs() < 1e-3);
        prop_assert_eq!(encode::from_ggml(&bytes, bits, 40, cols), Some(searched.matrix));
    }
}
