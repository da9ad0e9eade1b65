//! Pairing the rows of two outputs that differ in length or order, such as a detector's boxes or a voice's sound.

use crate::ops::floats;
use crate::samples::synthetic::magnitudes;
use tract_core::internal::*;

/// More rows than this are a signal in time. Fewer are a list.
const LONGEST_LIST: usize = 1024;
/// The most values that are looked at to pair a list. Past it, it is paired as a signal is.
const MOST_WORK: usize = 1 << 28;
/// How many frames a signal may run ahead or behind, besides the difference in length.
const SLACK: usize = 8;

/// Rows that stand for each other, one list after the other.
pub struct Pairs {
    pub reference: Vec<f32>,
    pub other: Vec<f32>,
    pub width: usize,
    /// Whether the rows are the spectra of a waveform's frames.
    pub spectral: bool,
    /// The rows of the longer output, and how many more that is than the shorter has.
    pub rows: usize,
    pub unpaired: usize,
}

/// Pairs the rows along `axis`. The outputs have the same length on every other.
pub fn pair(reference: &Tensor, other: &Tensor, axis: usize) -> TractResult<Pairs> {
    let counts = [reference, other].map(|tensor| tensor.shape()[axis]);
    let mut width: usize =
        reference.shape().iter().enumerate().filter(|&(at, _)| at != axis).map(|(_, len)| len).product();
    let rows = |tensor: &Tensor| Ok(floats(&tensor.cast_to::<f32>()?.into_owned().move_axis(axis, 0)?)?.to_vec());
    let [a, b]: [TractResult<Vec<f32>>; 2] = [reference, other].map(rows);
    let (mut a, mut b, longest) = (a?, b?, counts[0].max(counts[1]));
    let is_list = longest <= LONGEST_LIST && longest * longest * width <= MOST_WORK;
    let spectral = !is_list && width == 1 && reference.datum_type().is_float();
    if spectral {
        // Two takes of one sound share their spectra, and not their phases.
        let spectra = [magnitudes(&a), magnitudes(&b)];
        width = spectra.iter().flatten().next().map_or(1, |frame| frame.len());
        [a, b] = spectra.map(Vec::into_flattened);
    }
    let [a, b]: [Vec<&[f32]>; 2] = [&a, &b].map(|values| values.chunks(width.max(1)).collect());
    let pairs = if is_list { nearest_first(&a, &b) } else { nearest_in_time(&a, &b) };
    Ok(Pairs {
        reference: pairs.iter().flat_map(|pair| a[pair.0]).copied().collect(),
        other: pairs.iter().flat_map(|pair| b[pair.1]).copied().collect(),
        width,
        spectral,
        rows: longest,
        unpaired: counts[0].abs_diff(counts[1]),
    })
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

/// Takes the closest pairs first, and each row once.
fn nearest_first(a: &[&[f32]], b: &[&[f32]]) -> Vec<(usize, usize)> {
    let mut all: Vec<(f32, usize, usize)> =
        (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (distance(a[i], b[j]), i, j))).collect();
    all.sort_by(|x, y| x.0.total_cmp(&y.0));
    let mut taken = [vec![false; a.len()], vec![false; b.len()]];
    let mut take = |i: usize, j: usize| {
        let free = !taken[0][i] && !taken[1][j];
        (taken[0][i], taken[1][j]) = (taken[0][i] || free, taken[1][j] || free);
        free
    };
    all.into_iter().filter(|&(_, i, j)| take(i, j)).map(|(_, i, j)| (i, j)).collect()
}

/// Gives each row of `a` the closest of `b` from about the same time.
fn nearest_in_time(a: &[&[f32]], b: &[&[f32]]) -> Vec<(usize, usize)> {
    let reach = SLACK + a.len().abs_diff(b.len()).min(8 * SLACK);
    let nearest = |i: usize| {
        let centre = i * b.len() / a.len();
        let near = (centre.saturating_sub(reach)..b.len().min(centre + reach + 1)).map(|j| (distance(a[i], b[j]), j));
        Some((i, near.min_by(|x, y| x.0.total_cmp(&y.0))?.1))
    };
    (0..a.len()).filter_map(nearest).collect()
}
