//! `NonMaxSuppression` and `MaxRoiPool`.

use super::tensors::{Number, dims, position, scalar, slice_mut, values, zeros};
use tract_core::internal::*;

/// The least and the greatest coordinate along each axis.
#[derive(Clone, Copy)]
struct Bounds([[f32; 2]; 2]);

impl Bounds {
    fn new([a, b, c, d]: [f32; 4], centred: bool) -> Bounds {
        let span = |(p, q): (f32, f32)| if centred { [p - q / 2.0, p + q / 2.0] } else { [p.min(q), p.max(q)] };
        Bounds([(a, c), (b, d)].map(span))
    }

    fn area(self) -> f32 {
        self.0.iter().map(|[low, high]| high - low).product()
    }

    /// Whether their intersection is more than that share of their union.
    fn overlaps(self, other: Bounds, share: f32) -> bool {
        let side = |axis: usize| self.0[axis][1].min(other.0[axis][1]) - self.0[axis][0].max(other.0[axis][0]);
        let common = side(0) * side(1);
        side(0) > 0.0 && side(1) > 0.0 && common / (self.area() + other.area() - common) > share
    }
}

/// The image, the class and the box of each that is kept.
pub fn suppress(
    boxes: &Tensor,
    scores: &Tensor,
    most: &Tensor,
    overlap: &Tensor,
    least_score: Option<&Tensor>,
    centred: bool,
) -> TractResult<Tensor> {
    let [images, classes, count] = dims(scores, "scores")?;
    ensure!(
        boxes.shape() == [images, count, 4],
        "boxes of {:?} do not fit scores of {:?}",
        boxes.shape(),
        scores.shape()
    );
    let (most, overlap) = (scalar::<i64>(most)?, scalar::<f32>(overlap)?);
    ensure!((0.0..=1.0).contains(&overlap), "its iou_threshold is {overlap}, which is not between 0 and 1");
    let least_score = least_score.map(scalar::<f32>).transpose()?;
    let boxes: Vec<Bounds> = values(boxes)?.as_chunks().0.iter().map(|&four| Bounds::new(four, centred)).collect();
    let (mut chosen, mut candidates, mut kept) = (vec![], vec![], Vec::<Bounds>::new());
    for (row, scores) in values::<f32>(scores)?.chunks_exact(count.max(1)).enumerate() {
        let (image, class) = (row / classes, row % classes);
        candidates.clear();
        candidates.extend((0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least)));
        candidates.sort_by(|&a, &b| scores[b].order(scores[a]));
        kept.clear();
        for &at in &candidates {
            let bounds = boxes[image * count + at];
            if kept.len() as i64 >= most {
                break;
            } else if !kept.iter().any(|other| other.overlaps(bounds, overlap)) {
                kept.push(bounds);
                chosen.extend([image, class, at].map(|index| index as i64));
            }
        }
    }
    Tensor::from_shape(&[chosen.len() / 3, 3], &chosen)
}

/// Each region is an image's index and two corners, which are rounded to pixels and belong to it.
pub fn max_roi_pool(x: &Tensor, regions: &Tensor, bins: [usize; 2], scale: f32) -> TractResult<Tensor> {
    let ([batch, channels, height, width], [count, fields]) = (dims(x, "input")?, dims(regions, "rois")?);
    ensure!(fields == 5, "each of its rois has {fields} values, where it needs 5");
    let mut y = zeros(DatumType::F32, &[count, channels, bins[0], bins[1]])?;
    let (x, regions, area) = (values::<f32>(x)?, values::<f32>(regions)?, bins[0] * bins[1]);
    let pixels = |ends: [f32; 2], bin: usize, bins: usize, len: usize| {
        let [first, last] = ends.map(|end| (end * scale).round());
        let size = (last - first + 1.0).max(1.0) / bins as f32;
        let [start, end] = [(bin as f32 * size).floor(), ((bin + 1) as f32 * size).ceil()];
        ((first + start) as usize).min(len)..((first + end) as usize).min(len)
    };
    let results = slice_mut::<f32>(&mut y).chunks_exact_mut((channels * area).max(1));
    for (out, &[image, left, top, right, bottom]) in results.zip(regions.as_chunks().0) {
        let first = position(image as i64, batch)? * channels;
        for (at, out) in out.iter_mut().enumerate() {
            let rows = pixels([top, bottom], at % area / bins[1], bins[0], height);
            let columns = pixels([left, right], at % bins[1], bins[1], width);
            let row = |row: usize| &x[((first + at / area) * height + row) * width..][columns.clone()];
            *out = rows.flat_map(row).copied().reduce(f32::max).unwrap_or(0.0);
        }
    }
    Ok(y)
}
