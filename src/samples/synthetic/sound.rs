//! Speech-like babble from a formant synthesizer, and simple music. Both have a root mean square of about 1 while they sound.

use super::{log_uniform, normal, pick, uniform};
use fastrand::Rng;
use std::f32::consts::{PI, TAU};

/// Samples a second.
pub const RATE: f32 = 16_000.0;

/// What the voice aims for during one speech sound.
#[derive(Clone, Copy)]
struct Phone {
    /// The first three resonances of the vocal tract, in Hz.
    formants: [f32; 3],
    voicing: f32,
    /// The strength of the hiss, and its centre in Hz.
    hiss: [f32; 2],
    seconds: f32,
}

const fn voiced(formants: [f32; 3], voicing: f32, seconds: f32) -> Phone {
    Phone { formants, voicing, hiss: [0.0, 3000.0], seconds }
}

const fn hissed(second_formant: f32, voicing: f32, hiss: [f32; 2], seconds: f32) -> Phone {
    Phone { formants: [300.0, second_formant, 2550.0], voicing, hiss, seconds }
}

const VOWELS: [[f32; 3]; 10] = [
    [280.0, 2250.0, 2950.0],
    [400.0, 1950.0, 2550.0],
    [540.0, 1800.0, 2480.0],
    [680.0, 1680.0, 2420.0],
    [720.0, 1100.0, 2450.0],
    [560.0, 860.0, 2420.0],
    [440.0, 1030.0, 2280.0],
    [310.0, 900.0, 2250.0],
    [500.0, 1450.0, 2450.0],
    [480.0, 1350.0, 1700.0],
];

/// Nasals, liquids and glides, then fricatives, then stops, which are a closure and a burst.
const CONSONANTS: [&[Phone]; 16] = [
    &[voiced([260.0, 1000.0, 2200.0], 0.45, 0.075)],
    &[voiced([260.0, 1500.0, 2600.0], 0.45, 0.07)],
    &[voiced([350.0, 1100.0, 2800.0], 0.7, 0.065)],
    &[voiced([340.0, 1100.0, 1450.0], 0.7, 0.07)],
    &[voiced([300.0, 650.0, 2200.0], 0.7, 0.07)],
    &[hissed(1500.0, 0.0, [0.3, 6000.0], 0.11)],
    &[hissed(1800.0, 0.0, [0.35, 3200.0], 0.11)],
    &[hissed(1100.0, 0.0, [0.08, 4500.0], 0.09)],
    &[hissed(1500.0, 0.3, [0.18, 5600.0], 0.075)],
    &[hissed(1400.0, 0.4, [0.05, 4000.0], 0.05)],
    &[hissed(900.0, 0.0, [0.0, 1000.0], 0.06), hissed(1000.0, 0.0, [0.2, 1100.0], 0.035)],
    &[hissed(1700.0, 0.0, [0.0, 4200.0], 0.05), hissed(1700.0, 0.0, [0.35, 4200.0], 0.045)],
    &[hissed(2000.0, 0.0, [0.0, 2200.0], 0.055), hissed(2000.0, 0.0, [0.3, 2200.0], 0.045)],
    &[hissed(900.0, 0.12, [0.0, 1000.0], 0.06), hissed(1000.0, 0.4, [0.15, 1100.0], 0.012)],
    &[hissed(1700.0, 0.12, [0.0, 3800.0], 0.05), hissed(1700.0, 0.4, [0.25, 3800.0], 0.015)],
    &[hissed(2000.0, 0.12, [0.0, 2200.0], 0.055), hissed(2000.0, 0.4, [0.2, 2200.0], 0.02)],
];

/// The voice's settings change once in this many samples.
const CONTROL: usize = 32;

/// A two-pole filter with a gain of 1 at 0 Hz.
#[derive(Clone, Copy, Default)]
struct Resonator {
    feedback: [f32; 2],
    past: [f32; 2],
}

impl Resonator {
    fn tune(&mut self, frequency: f32, bandwidth: f32) {
        let radius = (-PI * bandwidth / RATE).exp();
        self.feedback = [2.0 * radius * (TAU * frequency / RATE).cos(), -radius * radius];
    }

    fn filter(&mut self, x: f32) -> f32 {
        let [a, b] = self.feedback;
        // The offset keeps a dying ring from reaching the slow subnormal numbers.
        let y = (1.0 - a - b) * x + a * self.past[0] + b * self.past[1] + 1e-20;
        self.past = [y, self.past[0]];
        y
    }
}

/// A phrase and the pause after it: each sound with its pitch, as a multiple of the speaker's.
fn phrase(rng: &mut Rng) -> Vec<(Phone, f32)> {
    let (mut phones, syllables) = (Vec::new(), rng.u8(3..14));
    for syllable in 0..syllables {
        let stress = if rng.u8(..3) == 0 { uniform(rng, 0.6, 1.0) } else { uniform(rng, 0.0, 0.4) };
        let pitch = 1.1 - 0.3 * f32::from(syllable) / f32::from(syllables) + 0.25 * stress;
        let consonant = |rng: &mut Rng, chance: f32| if rng.f32() < chance { *pick(rng, &CONSONANTS) } else { &[] };
        let (onset, coda) = (consonant(rng, 0.9), consonant(rng, 0.4));
        let vowels = (0..1 + u8::from(stress > 0.8))
            .map(|_| voiced(*pick(rng, &VOWELS), 0.7 + 0.5 * stress, 0.07 + 0.07 * stress));
        phones.extend(onset.iter().copied().chain(vowels).chain(coda.iter().copied()).map(|phone| (phone, pitch)));
    }
    phones.push((voiced(VOWELS[8], 0.0, log_uniform(rng, 0.1, 0.7)), 0.8));
    phones
}

/// One speaker's phrases, which may start in the middle, over a little noise.
pub fn speech(rng: &mut Rng, len: usize) -> Vec<f32> {
    let (pitch, tempo) = (log_uniform(rng, 85.0, 240.0), log_uniform(rng, 0.85, 1.3));
    let (tract, tilt) = ((pitch / 110.0).powf(0.2) * uniform(rng, 0.96, 1.04), uniform(rng, 0.2, 0.7));
    let (mut now, mut now_pitch, mut phase, mut source) = (voiced(VOWELS[8], 0.0, 0.0), 1.0, 0.0, 0.0);
    let (mut formants, mut band) = ([Resonator::default(); 5], Resonator::default());
    formants[3].tune(3400.0 * tract, 250.0);
    formants[4].tune(4400.0 * tract, 400.0);
    let (skipped, mut parts) = (rng.u32(..4000) as usize, [Vec::new(), Vec::new()]);
    while parts[0].len() < len + skipped {
        for (phone, target_pitch) in phrase(rng) {
            for _ in 0..(phone.seconds * tempo * uniform(rng, 0.8, 1.25) * RATE) as usize / CONTROL {
                let glide = |value: &mut f32, target: f32, rate: f32| *value += rate * (target - *value);
                for (index, bandwidth) in [80.0, 100.0, 150.0].into_iter().enumerate() {
                    glide(&mut now.formants[index], phone.formants[index], 0.09);
                    formants[index].tune(now.formants[index] * tract, bandwidth);
                }
                glide(&mut now.voicing, phone.voicing + 1e-6, 0.2);
                glide(&mut now.hiss[0], phone.hiss[0] + 1e-6, 0.3);
                glide(&mut now_pitch, target_pitch + 0.08 * normal(rng), 0.025);
                band.tune(phone.hiss[1], 0.35 * phone.hiss[1]);
                for _ in 0..CONTROL {
                    phase = (phase + pitch * now_pitch / RATE).fract();
                    // The glottis is open for 60% of a period, and this is the slope of the air flow through it.
                    let open = phase / 0.6;
                    let pulse = if open < 1.0 { 2.0 * open - 3.0 * open * open + 0.03 * normal(rng) } else { 0.0 };
                    glide(&mut source, pulse * now.voicing, 1.0 - tilt);
                    parts[0].push(formants.iter_mut().fold(source, |x, formant| formant.filter(x)));
                    let before = band.past[1];
                    let gain = 1.0 - band.feedback[0] - band.feedback[1];
                    parts[1].push((band.filter(normal(rng) / gain) - before) * now.hiss[0] * 0.4);
                }
            }
        }
    }
    let ([voice, hiss], floor) = (parts, log_uniform(rng, 1e-4, 0.05));
    let gain = root_mean_square(&voice).recip();
    voice
        .iter()
        .zip(hiss)
        .skip(skipped)
        .take(len)
        .map(|(voice, hiss)| gain * voice + hiss + floor * normal(rng))
        .collect()
}

/// A few instruments that play notes of a major scale to one beat, with a drum.
pub fn music(rng: &mut Rng, len: usize) -> Vec<f32> {
    const SCALE: [f32; 7] = [0.0, 2.0, 4.0, 5.0, 7.0, 9.0, 11.0];
    let (beat, key, mut mix) =
        ((log_uniform(rng, 0.12, 0.4) * RATE) as usize, log_uniform(rng, 55.0, 110.0), vec![0.0; len]);
    for octave in 0..rng.u8(2..5) {
        let (brightness, decay, held) = (uniform(rng, 0.3, 0.85), log_uniform(rng, 0.1, 2.0) * RATE, 1 << rng.u8(..3));
        // One period of the instrument's sound, with the harmonics that stay under half the rate.
        let harmonics = 1..=(3900.0 / key / 2f32.powi(octave.into())).min(12.0) as i32;
        let at = |step: u16| {
            harmonics.clone().map(|n| brightness.powi(n) * (TAU * n as f32 * f32::from(step) / 2048.0).sin()).sum()
        };
        let period: Vec<f32> = (0..2048).map(at).collect();
        for note in mix.chunks_mut(beat * held) {
            let (frequency, mut level) =
                (key * (f32::from(octave) + pick(rng, &SCALE) / 12.0).exp2(), uniform(rng, 0.4, 1.0));
            let end = note.len();
            for (time, out) in note.iter_mut().enumerate() {
                let edges = (time.min(end - time) as f32 / 160.0).min(1.0);
                *out += level * edges * period[(time as f32 * frequency / RATE * 2048.0) as usize % 2048];
                level *= 1.0 - decay.recip();
            }
        }
    }
    let drum = uniform(rng, 0.0, 0.5);
    for bar in mix.chunks_mut(2 * beat) {
        bar.iter_mut()
            .take(2000)
            .enumerate()
            .for_each(|(time, out)| *out += drum * (time as f32 / -400.0).exp() * normal(rng));
    }
    let gain = root_mean_square(&mix).recip();
    mix.into_iter().map(|value| gain * value + 0.003 * normal(rng)).collect()
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt().max(1e-6)
}
