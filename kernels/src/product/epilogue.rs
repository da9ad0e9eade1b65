//! What happens to a product's sums on their way to the output.

use super::{Affine, Product, WIDTH};
use crate::Activation;
use crate::buffer::Disjoint;
use crate::simd::{Job, Simd};
use std::ops::Range;

/// Finishes one task's sums, which lie in rows of [`WIDTH`].
pub struct Epilogue<'a> {
    pub product: &'a Product<'a>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub sums: &'a mut [f32],
    pub gate_sums: &'a mut [f32],
    /// The caller must hold these rows and columns of it alone.
    pub out: &'a Disjoint<'a, f32>,
}

impl Job for Epilogue<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Epilogue { product, rows, cols, sums, gate_sums, out } = self;
        let sums = &mut sums[..rows.len() * WIDTH];
        scale(s, &product.main, &cols, sums);
        let mut bias = load(s, product.main.bias, &cols);
        if product.main.activation != Activation::Identity || product.gate.is_some() {
            activate(s, product.main.activation, &bias, sums);
            bias = [0.0; WIDTH];
        }
        if let Some(gate) = &product.gate {
            scale(s, gate, &cols, &mut gate_sums[..sums.len()]);
            activate(s, gate.activation, &load(s, gate.bias, &cols), &mut gate_sums[..sums.len()]);
            for (sums, gates) in sums.as_chunks_mut::<WIDTH>().0.iter_mut().zip(gate_sums.as_chunks::<WIDTH>().0) {
                for at in (0..WIDTH).step_by(S::LANES) {
                    let gated = s.read(sums, at) * s.read(gates, at);
                    s.write(sums, at, gated);
                }
            }
        }
        let floor = s.splat(if product.rectify { 0.0 } else { f32::NEG_INFINITY });
        for (row, sums) in rows.zip(sums.as_chunks::<WIDTH>().0) {
            let start = row * product.out_stride + product.out_offset;
            // SAFETY: the caller holds this part alone.
            let out = unsafe { out.part(start + cols.start..start + cols.end) };
            match out.as_mut_array::<WIDTH>() {
                // The same call, but here the compiler knows the length.
                Some(out) => store(s, sums, &bias, product.residual, floor, out),
                None => store(s, sums, &bias, product.residual, floor, out),
            }
        }
    }
}

#[inline(always)]
fn store<S: Simd>(s: S, sums: &[f32; WIDTH], bias: &[f32; WIDTH], residual: bool, floor: S::F, out: &mut [f32]) {
    for at in (0..out.len()).step_by(S::LANES) {
        let mut y = s.read(sums, at) + s.read(bias, at);
        if residual {
            y = y + s.read(out, at);
        }
        s.write(out, at, s.max(floor, y));
    }
}

#[inline(always)]
fn load<S: Simd>(s: S, by_column: Option<&[f32]>, cols: &Range<usize>) -> [f32; WIDTH] {
    let mut padded = [0.0; WIDTH];
    if let Some(values) = by_column {
        for at in (0..cols.len()).step_by(S::LANES) {
            s.write(&mut padded, at, s.read(values, cols.start + at));
        }
    }
    padded
}

#[inline(always)]
fn scale<S: Simd>(s: S, affine: &Affine, cols: &Range<usize>, sums: &mut [f32]) {
    if affine.factors.is_some() {
        let factors = load(s, affine.factors, cols);
        for sums in sums.as_chunks_mut::<WIDTH>().0 {
            for at in (0..WIDTH).step_by(S::LANES) {
                let y = s.read(sums, at) * s.read(&factors, at);
                s.write(sums, at, y);
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, bias: &[f32; WIDTH], sums: &mut [f32]) {
    for sums in sums.as_chunks_mut::<WIDTH>().0 {
        for at in (0..WIDTH).step_by(S::LANES) {
            let y = activation.apply(s, s.read(sums, at) + s.read(bias, at));
            s.write(sums, at, y);
        }
    }
}
