//! Short-time spectra of a waveform.

use super::RATE;
use rustfft::FftPlanner;
use rustfft::num_complex::Complex;

/// A frame is 25 ms long, and one starts every 10 ms, as in nearly all speech models.
const WINDOW: usize = 400;
const HOP: usize = 160;
const BINS: usize = WINDOW / 2 + 1;

/// For each frame, the magnitude of each frequency. The last frames are padded with silence.
pub fn magnitudes(samples: &[f32]) -> Vec<[f32; BINS]> {
    let fft = FftPlanner::new().plan_fft_forward(WINDOW);
    let hann: [f32; WINDOW] =
        std::array::from_fn(|at| (std::f32::consts::PI * at as f32 / WINDOW as f32).sin().powi(2));
    let frame = |start: usize| {
        let mut frame: [Complex<f32>; WINDOW] =
            std::array::from_fn(|at| (samples.get(start + at).unwrap_or(&0.0) * hann[at]).into());
        fft.process(&mut frame);
        std::array::from_fn(|bin| frame[bin].norm_sqr().sqrt())
    };
    (0..samples.len()).step_by(HOP).map(frame).collect()
}

/// Rows of `bands` values for `frames` frames: the base-10 logarithm of the power in each mel band, with a floor 80 dB
/// under the peak. `sound` gives a waveform that is at most as long as it is asked to be.
pub fn log_mel(frames: usize, bands: usize, sound: impl FnOnce(usize) -> Vec<f32>) -> Vec<f32> {
    // The mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    let step = 6.4f32.ln() / 27.0;
    let hertz = |mel: f32| if mel < 15.0 { mel * 1000.0 / 15.0 } else { 1000.0 * ((mel - 15.0) * step).exp() };
    let top = 15.0 + (RATE / 2000.0).ln() / step;
    let filter = |band: usize| {
        let [low, centre, high] = [0, 1, 2].map(|edge| hertz(top * (band + edge) as f32 / (bands + 1) as f32));
        let weight = |bin: usize| {
            let frequency = bin as f32 * RATE / WINDOW as f32;
            ((frequency - low) / (centre - low)).min((high - frequency) / (high - centre)) * 2.0 / (high - low)
        };
        (0..BINS).map(|bin| (bin, weight(bin))).filter(|&(_, weight)| weight > 0.0).collect::<Vec<_>>()
    };
    let (filters, mut logs): (Vec<_>, Vec<f32>) = ((0..bands).map(filter).collect(), Vec::new());
    for frame in magnitudes(&sound(frames * HOP)) {
        let power =
            |filter: &Vec<(usize, f32)>| filter.iter().map(|&(bin, weight)| weight * frame[bin].powi(2)).sum::<f32>();
        logs.extend(filters.iter().map(|filter| power(filter).max(1e-10).log10()));
    }
    logs.resize(frames * bands, -10.0);
    let floor = logs.iter().copied().fold(f32::MIN, f32::max) - 8.0;
    logs.into_iter().map(|value| value.max(floor)).collect()
}
