//! Reading a tensor in place through the moves, broadcasts and merges that the graph had before it.

use tract_core::internal::*;
use tract_core::ops::array::MultiBroadcastTo;

/// A tensor seen as a sequence of matrices, each with contiguous rows.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The lengths that the sequence is counted by, slowest first, and the axis that each moves
    /// along. Without one, or along an axis of length 1, the matrix is repeated.
    pub outer: Vec<(TDim, Option<usize>)>,
    pub row: Option<usize>,
    pub col: usize,
    /// If set, the tensor's last axis counts as two, of which the second has this length.
    pub split: Option<usize>,
}

impl View {
    /// The rows of a tensor that broadcasts to `shape`, each as a matrix of its own.
    pub fn rows(shape: &[TDim]) -> View {
        let col = shape.len() - 1;
        View { outer: (0..col).map(|axis| (shape[axis].clone(), Some(axis))).collect(), row: None, col, split: None }
    }

    /// The same view of the input of `node`, if all that the node does is rearrange it.
    pub fn before(&self, model: &TypedModel, node: &TypedNode) -> Option<View> {
        let input = &model.outlet_fact(*node.inputs.first().filter(|_| self.split.is_none())?).ok()?.shape;
        let view = match node.op_as::<AxisOp>() {
            None => {
                let output = &node.op_as::<MultiBroadcastTo>()?.shape;
                (input.rank() == output.rank() && input[self.col] == output[self.col]).then(|| self.clone())?
            }
            Some(AxisOp::Reshape(at, from, to))
                if (from.len(), to.len(), at + 1, self.col) == (1, 2, input.rank(), at + 1) =>
            {
                return Some(View { split: Some(to[1].to_usize().ok().filter(|&len| len > 0)?), ..self.clone() });
            }
            Some(AxisOp::Reshape(at, whole, parts)) if whole.len() == 1 && parts.len() > 1 => {
                self.unsplit(*at, &whole[0], parts)?
            }
            Some(AxisOp::Reshape(at, parts, whole)) => self.unmerged(*at, parts, whole)?,
            Some(op) => {
                let back = |axis: usize| op.recip().transform_axis(axis);
                let outer = self.outer.iter().map(|(len, axis)| (len.clone(), axis.and_then(back))).collect();
                View { outer, row: self.row.and_then(back), col: back(self.col)?, split: None }
            }
        };
        (view.col + 1 == input.rank()).then_some(view)
    }

    fn unsplit(&self, at: usize, whole: &TDim, parts: &[TDim]) -> Option<View> {
        let run: Vec<_> = parts.iter().cloned().zip((at..).map(Some)).collect();
        let index = self.outer.windows(run.len()).position(|window| window == run)?;
        let shift = |axis: usize| if axis > at { axis + 1 - parts.len() } else { axis };
        let mut outer = self.outer.clone();
        outer.splice(index..index + run.len(), [(whole.clone(), Some(at))]);
        let outer = outer.into_iter().map(|(len, axis)| (len, axis.map(shift))).collect();
        Some(View { outer, row: self.row.map(shift), col: shift(self.col), split: None })
    }

    fn unmerged(&self, at: usize, parts: &[TDim], whole: &[TDim]) -> Option<View> {
        let index =
            self.outer.iter().position(|(len, axis)| *axis == Some(at) && std::slice::from_ref(len) == whole)?;
        let shift = |axis: usize| if axis > at { axis + parts.len() - 1 } else { axis };
        let mut outer: Vec<_> = self.outer.iter().map(|(len, axis)| (len.clone(), axis.map(shift))).collect();
        outer.splice(index..=index, parts.iter().cloned().zip((at..).map(Some)));
        Some(View { outer, row: self.row.map(shift), col: shift(self.col), split: None })
    }

    /// The number of rows in the matrices of a tensor of this shape, and their stride. One row has a stride of 0.
    pub fn row_axis(&self, shape: &[usize]) -> (usize, usize) {
        self.axis(shape, self.row)
    }

    pub fn cols(&self, shape: &[usize]) -> usize {
        self.axis(shape, Some(self.col)).0
    }

    /// The length and stride of an axis. A length of 1 has a stride of 0.
    fn axis(&self, shape: &[usize], axis: Option<usize>) -> (usize, usize) {
        let (len, stride) = match (axis, self.split) {
            (None, _) => (1, 0),
            (Some(axis), Some(cols)) if axis == self.col => (cols, 1),
            (Some(axis), Some(cols)) if axis + 1 == self.col => (shape[axis] / cols, cols),
            (Some(axis), _) => (shape[axis], shape[axis + 1..].iter().product()),
        };
        (len, if len == 1 { 0 } else { stride })
    }

    /// Where each matrix starts.
    pub fn starts(&self, shape: &[usize], symbols: &SymbolValues) -> TractResult<Starts> {
        let axis = |(len, axis): &(TDim, Option<usize>)| {
            let (len, (found, stride)) = (usize::try_from(len.eval_to_i64(symbols)?)?, self.axis(shape, *axis));
            ensure!(found == 1 || found == len, "shape {shape:?} has a length of {found} where {len} is needed");
            Ok(Dial { len, stride, index: 0 })
        };
        let dials: TVec<Dial> = self.outer.iter().rev().map(axis).collect::<TractResult<_>>()?;
        Ok(Starts { left: dials.iter().map(|dial| dial.len).product(), dials, next: 0 })
    }
}

/// An odometer over a view's outer axes, the fastest first.
pub struct Starts {
    dials: TVec<Dial>,
    next: usize,
    left: usize,
}

struct Dial {
    len: usize,
    stride: usize,
    index: usize,
}

impl Starts {
    /// The length and stride of each.
    pub fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.dials.iter().map(|dial| (dial.len, dial.stride))
    }
    /// The starts from matrix `first` on, of a sequence that has not been begun.
    pub fn after(&self, first: usize) -> Starts {
        let mut rest = first;
        let turn = |dial: &Dial| {
            let index = rest % dial.len;
            rest /= dial.len;
            Dial { index, ..*dial }
        };
        let dials: TVec<Dial> = self.dials.iter().map(turn).collect();
        Starts { next: dials.iter().map(|dial| dial.index * dial.stride).sum(), dials, left: self.left - first }
    }
}

impl Iterator for Starts {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let start = self.next;
        self.left = self.left.checked_sub(1)?;
        for dial in &mut self.dials {
            (dial.index, self.next) = (dial.index + 1, self.next + dial.stride);
            if dial.index < dial.len {
                break;
            }
            (dial.index, self.next) = (0, self.next - dial.len * dial.stride);
        }
        Some(start)
    }
}
