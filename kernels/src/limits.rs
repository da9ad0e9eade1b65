//! Measurements of what one core can do, to hold a kernel's speed against.

use crate::Kernel;
use crate::simd::{Job, Simd, prefetch};
use crate::storage::Storage;
use std::hint::black_box;
use std::time::Instant;

/// Int8 multiply-adds a second, of the multiplying instruction alone, with no load and no rescaling.
///
/// That instruction is `vpdpbusd` with VNNI. On AVX2 it is `vpmaddubsw` with one 16-bit addition,
/// which is twice the rate of a dot product into 32 bits.
pub fn peak_macs(kernel: Kernel) -> f64 {
    best_rate(20, || kernel.run(Multiply))
}

/// Bytes a second that one thread reads from a buffer of `len` bytes, by the better of one stream
/// and four.
pub fn read_bandwidth(kernel: Kernel, len: usize) -> f64 {
    let mut storage = Storage::zeroed(len);
    storage.bytes_mut().fill(1);
    let bytes = storage.bytes();
    best_rate(4, || kernel.run(Read::<1>(bytes))).max(best_rate(4, || kernel.run(Read::<4>(bytes))))
}

fn best_rate(rounds: usize, work: impl Fn() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64()
    };
    (0..rounds).map(rate).fold(0.0, f64::max)
}

struct Multiply;

impl Job for Multiply {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        const ROUNDS: usize = 200_000;
        let x = black_box(s.isplat(3));
        let mut sums = black_box([x; 12]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                // Where the product and the sum are two instructions, the sum is also an operand, or
                // the product would be computed once.
                *sum = s.short_dot(*sum, if S::SATURATES { *sum } else { x }, x);
            }
        }
        black_box(sums);
        ROUNDS * sums.len() * S::BYTES
    }
}

struct Read<'a, const STREAMS: usize>(&'a [u8]);

impl<const STREAMS: usize> Job for Read<'_, STREAMS> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        let len = self.0.len() / STREAMS / 64 * 64;
        let mut sum = s.isplat(0);
        for at in (0..len).step_by(64) {
            for stream in 0..STREAMS {
                let line = &self.0[stream * len + at..][..64];
                prefetch(line.as_ptr().wrapping_add(2048));
                for vector in line.chunks_exact(S::BYTES) {
                    // SAFETY: the chunk is a vector long.
                    sum = s.xor(sum, unsafe { s.iload(vector.as_ptr()) });
                }
            }
        }
        black_box(sum);
        len * STREAMS
    }
}
