//! Reading a channels-first image between its pixels. The taps are found once, and serve every channel.

use super::pool::Window;
use super::taps::Taps;
use super::tensors::{dims, position, slice_mut, values, volume, zeros};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;
use tract_core::ops::nn::resize::cubic_kernel;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sampling {
    Nearest,
    Linear,
    Cubic,
}

/// What lies outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Border {
    Zeros,
    Edge,
    Reflection,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GridSample {
    pub sampling: Sampling,
    pub border: Border,
    pub align_corners: bool,
}

/// The taps of one point, built up an axis at a time.
#[derive(Default)]
struct Point {
    taps: Vec<(usize, f32)>,
    spare: Vec<(usize, f32)>,
}

impl Point {
    fn start(&mut self, weight: f32) {
        self.taps.clear();
        self.taps.push((0, weight));
    }

    /// Adds an axis of this length, along which the point lies at `at`, in pixels.
    fn locate(&mut self, mode: GridSample, at: f32, len: usize) {
        let at = at.clamp(-1e9, 1e9);
        let (first, count) = match mode.sampling {
            Sampling::Nearest => (at.round_ties_even(), 1),
            Sampling::Linear => (at.floor(), 2),
            Sampling::Cubic => (at.floor() - 1.0, 4),
        };
        self.spare.clear();
        for tap in 0..count {
            let distance = (at - first - tap as f32).abs();
            let weight = match mode.sampling {
                Sampling::Nearest => 1.0,
                Sampling::Linear => 1.0 - distance,
                Sampling::Cubic => cubic_kernel(distance, -0.75),
            };
            if let Some(pixel) = mode.pixel(first as i64 + tap, len as i64) {
                self.spare.extend(self.taps.iter().map(|&(outer, share)| (outer * len + pixel, share * weight)));
            }
        }
        std::mem::swap(&mut self.taps, &mut self.spare);
    }
}

impl GridSample {
    fn pixel(self, at: i64, len: i64) -> Option<usize> {
        let pixel = match self.border {
            _ if (0..len).contains(&at) => at,
            _ if len == 0 => return None,
            Border::Zeros => return None,
            Border::Edge => at.clamp(0, len - 1),
            Border::Reflection => {
                // The mirror stands on the outer pixels' centres, or on their outer edges.
                let (period, turn) = if self.align_corners { (2 * len - 2, 0) } else { (2 * len, 1) };
                let at = at.rem_euclid(period.max(1));
                if at < len { at } else { period - turn - at }
            }
        };
        Some(pixel as usize)
    }

    pub(super) fn run(self, x: &Tensor, grid: &Tensor) -> TractResult<Tensor> {
        let (&[batch, channels, ref image @ ..], &[grids, ref points @ .., axes]) = (x.shape(), grid.shape()) else {
            bail!("its image and its grid have too few dimensions")
        };
        let fits = batch == grids && axes == image.len() && axes > 0;
        ensure!(fits, "a grid of shape {:?} does not fit an image of {:?}", grid.shape(), x.shape());
        let mut y = zeros(DatumType::F32, &[&[batch, channels], points].concat())?;
        let (plane, count) = (image.iter().product::<usize>(), points.iter().product::<usize>());
        let (x, grid, mut taps, mut point) =
            (values::<f32>(x)?, values::<f32>(grid)?, Taps::default(), Point::default());
        for (index, out) in slice_mut(&mut y).chunks_exact_mut((channels * count).max(1)).enumerate() {
            taps.clear();
            for coordinates in grid[index * count * axes..][..count * axes].chunks_exact(axes) {
                point.start(1.0);
                // A grid lists the innermost axis first.
                for (&at, &len) in coordinates.iter().rev().zip(image) {
                    let (at, size) = (at + 1.0, len as f32);
                    let at = if self.align_corners { at / 2.0 * (size - 1.0) } else { (at * size - 1.0) / 2.0 };
                    point.locate(self, at, len);
                }
                taps.push(point.taps.iter().copied());
            }
            taps.run(&x[index * channels * plane..], plane, 1, out);
        }
        Ok(y)
    }
}

/// Gives `[batch, channels * taps, windows]`.
pub fn deformed_columns(
    x: &Tensor,
    offsets: &Tensor,
    mask: Option<&Tensor>,
    windows: &[Window],
) -> TractResult<Tensor> {
    let mode = GridSample { sampling: Sampling::Linear, border: Border::Zeros, align_corners: false };
    let &[batch, channels, ref image @ ..] = x.shape() else { bail!("its input has no channels") };
    let slides = windows.iter().zip(image).map(|(window, &len)| window.over(len)).collect::<TractResult<Vec<_>>>()?;
    let sizes: Vec<usize> = windows.iter().map(|window| window.size).collect();
    let outputs: Vec<usize> = slides.iter().map(|slide| slide.outputs).collect();
    let (axes, size, count, plane) = (image.len(), volume(&sizes)?, volume(&outputs)?, volume(image)?);
    let groups = offsets.shape().get(1).map_or(0, |rows| rows / (size * axes).max(1));
    let shape = |rows: usize| [&[batch, groups * size * rows], &outputs[..]].concat();
    ensure!(
        groups > 0
            && channels.is_multiple_of(groups)
            && offsets.shape() == shape(axes)
            && mask.is_none_or(|mask| mask.shape() == shape(1)),
        "its offsets of shape {:?}, or its mask, do not fit {outputs:?} windows of {sizes:?}",
        offsets.shape()
    );
    let (x, offsets, mask) = (values::<f32>(x)?, values::<f32>(offsets)?, mask.map(values::<f32>).transpose()?);
    let coordinate =
        |flat: usize, shape: &[usize], axis: usize| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    let mut y = zeros(DatumType::F32, &[batch, channels * size, count])?;
    let (width, mut taps, mut point) = (channels / groups, Taps::default(), Point::default());
    for (group, out) in slice_mut(&mut y).chunks_exact_mut((width * size * count).max(1)).enumerate() {
        taps.clear();
        for (tap, window) in (0..size).flat_map(|tap| (0..count).map(move |window| (tap, window))) {
            let row = group * size + tap;
            point.start(mask.as_ref().map_or(1.0, |mask| mask[row * count + window]));
            for (axis, slide) in slides.iter().enumerate() {
                let at = slide.position(coordinate(window, &outputs, axis), coordinate(tap, &sizes, axis));
                point.locate(mode, at as f32 + offsets[(row * axes + axis) * count + window], image[axis]);
            }
            taps.push(point.taps.iter().copied());
        }
        taps.run(&x[group * width * plane..], plane, 1, out);
    }
    Ok(y)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoiAlign {
    /// The height and the width of each result.
    pub bins: [usize; 2],
    /// Along each side of a bin. With 0, there is about one for each pixel.
    pub samples: usize,
    pub scale: f32,
    pub half_pixel: bool,
    pub max: bool,
}

/// The most samples that one region may have.
const MAX_SAMPLES: usize = 1 << 24;

impl RoiAlign {
    pub(super) fn run(&self, x: &Tensor, regions: &Tensor, images: &Tensor) -> TractResult<Tensor> {
        let ([batch, channels, height, width], [count]) = (dims(x, "input")?, dims(images, "batch_indices")?);
        ensure!(regions.shape() == [count, 4], "rois of shape {:?} do not fit {count} indices", regions.shape());
        let mut y = zeros(DatumType::F32, &[count, channels, self.bins[0], self.bins[1]])?;
        let (plane, bins, mut taps) = (height * width, self.bins[0] * self.bins[1], Taps::default());
        let (x, regions, images) = (values::<f32>(x)?, values::<f32>(regions)?, values::<i64>(images)?);
        let results = slice_mut::<f32>(&mut y).chunks_exact_mut((channels * bins).max(1));
        for ((out, &region), &image) in results.zip(regions.as_chunks().0).zip(&*images) {
            let x = &x[position(image, batch)? * channels * plane..];
            self.find_taps(region, [height, width], &mut taps)?;
            if !self.max {
                taps.run(x, plane, 1, out);
                continue;
            }
            for (at, out) in out.iter_mut().enumerate() {
                let weighted = taps.of(at % bins).iter().map(|&(pixel, weight)| weight * x[at / bins * plane + pixel]);
                *out = weighted.reduce(f32::max).unwrap_or(0.0);
            }
        }
        Ok(y)
    }

    fn find_taps(&self, [left, top, right, bottom]: [f32; 4], image: [usize; 2], taps: &mut Taps) -> TractResult<()> {
        let (rows, columns) = (self.side(0, [top, bottom], image[0])?, self.side(1, [left, right], image[1])?);
        let samples = |side: &[Vec<(usize, f32)>]| side.first().map_or(0, |taps| taps.len() / 2);
        let count = samples(&rows).saturating_mul(samples(&columns));
        ensure!(count.saturating_mul(rows.len() * columns.len()) <= MAX_SAMPLES, "a region needs too many samples");
        let share = if self.max { 1.0 } else { 1.0 / count.max(1) as f32 };
        taps.clear();
        for (rows, columns) in rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
            let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
            taps.push(pairs.map(|(row, column)| (row.0 * image[1] + column.0, row.1 * column.1 * share)));
        }
        Ok(())
    }

    /// For each bin along an axis, the two taps of each of its samples.
    fn side(&self, axis: usize, ends: [f32; 2], len: usize) -> TractResult<Vec<Vec<(usize, f32)>>> {
        let [start, end] = ends.map(|end| end * self.scale - if self.half_pixel { 0.5 } else { 0.0 });
        let bin = if self.half_pixel { end - start } else { (end - start).max(1.0) } / self.bins[axis] as f32;
        let samples = if self.samples > 0 { self.samples } else { bin.ceil() as usize };
        ensure!(len > 0, "its image is empty");
        ensure!(samples.saturating_mul(self.bins[axis]) <= MAX_SAMPLES, "a region needs too many samples");
        let sample = |index: usize, sample: usize| {
            let at = start + index as f32 * bin + (sample as f32 + 0.5) * bin / samples as f32;
            let inside = f32::from((-1.0..=len as f32).contains(&at));
            let at = at.max(0.0).min((len - 1) as f32);
            [(at as usize, inside * (1.0 - at.fract())), ((at as usize + 1).min(len - 1), inside * at.fract())]
        };
        Ok((0..self.bins[axis]).map(|index| (0..samples).flat_map(|at| sample(index, at)).collect()).collect())
    }
}
