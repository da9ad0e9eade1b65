//! Random images with the statistics of photographs.

use super::{log_uniform, normal};
use fastrand::Rng;

/// Noise of unit variance whose amplitude falls as `1 / frequency^(1 + slope)`.
fn clouds(rng: &mut Rng, height: usize, width: usize, slope: f32) -> Vec<f32> {
    let mut plane = vec![0.0; height * width];
    for cell in (0..).map(|octave| 1usize << octave).take_while(|&cell| cell <= height.max(width).min(256)) {
        let (stride, gain) = (width / cell + 3, (cell as f32).powf(slope));
        let knots: Vec<f32> = (0..(height / cell + 3) * stride).map(|_| normal(rng) * gain).collect();
        let (top, left) = (rng.usize(..cell), rng.usize(..cell));
        let blend = |a: f32, b: f32, at: usize| a + (b - a) * (at & (cell - 1)) as f32 / cell as f32;
        for (y, row) in (top..).zip(plane.chunks_mut(width)) {
            let line: Vec<f32> =
                (y / cell * stride..).take(stride).map(|at| blend(knots[at], knots[at + stride], y)).collect();
            for (x, value) in (left..).zip(row) {
                let knot = x >> cell.trailing_zeros();
                *value += blend(line[knot], line[knot + 1], x);
            }
        }
    }
    let deviation = (plane.iter().map(|value| value * value).sum::<f32>() / plane.len() as f32).sqrt().max(1e-6);
    plane.iter_mut().for_each(|value| *value /= deviation);
    plane
}

/// A colour in [0, 1] whose channels mostly agree.
pub(super) fn colour(rng: &mut Rng, saturation: f32) -> [f32; 4] {
    let grey = 0.05 + 0.85 * rng.f32();
    [(); 4].map(|()| grey + saturation * normal(rng))
}

/// Channels-last pixels in [0, 1]: textured shapes of every size, which hide each other as objects
/// do. With no `shapes`, it is only texture.
pub fn photograph(rng: &mut Rng, height: usize, width: usize, channels: usize, shapes: bool) -> Vec<f32> {
    let slopes = [rng.f32() * 0.6, rng.f32() * 0.6 - 0.5, 0.6];
    let textures = slopes.map(|slope| clouds(rng, height, width, slope));
    let (side, saturation) = (height.max(width) as f32, log_uniform(rng, 0.03, 0.2));
    let palette: Vec<[f32; 4]> = (0..rng.usize(2..12)).map(|_| colour(rng, saturation)).collect();
    let mut pixels = vec![0.0; height * width * channels];
    let count = if shapes { log_uniform(rng, 10.0, 600.0) as usize } else { 0 };
    for shape in 0..=count {
        // The first shape is the background. The rest shrink, so that each size covers a like area.
        let radius = if shape == 0 { 1e3 * side } else { side * log_uniform(rng, 0.2, 0.7) / (shape as f32).sqrt() };
        let (centre, thin) = ([rng.f32() * height as f32, rng.f32() * width as f32], log_uniform(rng, 1.0, 8.0));
        let angle = if rng.u8(..4) == 0 { f32::from(rng.u8(..2)) * 0.5 } else { rng.f32() } * std::f32::consts::PI;
        let ((sin, cos), square, ragged) = (angle.sin_cos(), rng.u8(..3) == 0, rng.f32().powi(2) * 0.3);
        let (base, shade) = (palette[rng.usize(..palette.len())], 0.08 * normal(rng));
        let tint = [(); 4].map(|()| saturation * 0.4 * normal(rng));
        let (texture, grain) = (&textures[rng.usize(..2)], log_uniform(rng, if shapes { 0.01 } else { 0.1 }, 0.22));
        let (stripes, frequency) = (if rng.u8(..5) == 0 { 0.2 * rng.f32() } else { 0.0 }, log_uniform(rng, 0.2, 2.0));
        let (softness, shift) = (log_uniform(rng, 0.8, 5.0), rng.usize(..height * width));
        let span = |axis: usize, len: usize| {
            (centre[axis] - 1.6 * radius).max(0.0) as usize..len.min((centre[axis] + 1.6 * radius) as usize + 1)
        };
        for y in span(0, height) {
            for x in span(1, width) {
                let (dy, dx, at) = (y as f32 - centre[0], x as f32 - centre[1], y * width + x);
                let (along, across) = (dx * cos + dy * sin, (dy * cos - dx * sin) * thin);
                let distance =
                    if square { along.abs().max(across.abs()) } else { (along * along + across * across).sqrt() };
                let cover =
                    ((radius * (1.0 + ragged * textures[0][at]) - distance) / (softness * thin.sqrt())).min(1.0);
                if cover <= 0.0 && shape > 0 {
                    continue;
                }
                let cover = if shape == 0 { 1.0 } else { cover };
                let stripe =
                    if stripes > 0.0 { stripes * (frequency * across / thin + textures[2][at]).sin() } else { 0.0 };
                let light = shade + stripe + grain * texture[(at + shift / width * width) % texture.len()];
                for (channel, pixel) in pixels[at * channels..][..channels].iter_mut().enumerate() {
                    *pixel +=
                        cover * ((base[channel] + light + tint[channel] * textures[2][at]).clamp(0.0, 1.0) - *pixel);
                }
            }
        }
    }
    pixels
}
