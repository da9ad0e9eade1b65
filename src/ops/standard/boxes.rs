//! `NonMaxSuppression`.

use super::tensors::{Number, dims, scalar, values};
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
