//! Weights that other tools store as a tensor of integers, with scales and zero points beside it.

use super::constant::{Constant, Data, Dequantized, Scope, Stored};
use super::proto::Node;
use super::tensor::{FLOAT, Integers};
use crate::encode::pack_codes;
use tract_quant_kernels::{BLOCK, HALF_BLOCK, Precision, QuantizedMatrix, Scales};

impl Dequantized {
    /// The float tensor that the named codes, scales and zero points stand for.
    pub fn constant(scope: &Scope, [codes, scales, zeros]: [&str; 3], axis: i64, block: i64) -> Option<Constant> {
        let optional = |name: &str| if name.is_empty() { Some(None) } else { scope.get(name).cloned().map(Some) };
        let (codes, scales, zeros) = (scope.get(codes)?.clone(), optional(scales)?, optional(zeros)?);
        let (data_type, shape) = (codes.plain()?.0, codes.shape());
        Integers::new(data_type, &[])?;
        let (name, float) = (codes.stored.name.clone(), scales.as_ref().map_or(FLOAT, |scales| scales.data_type));
        let (axis, block) = (axis.checked_rem_euclid(shape.len() as i64)? as usize, block.try_into().ok()?);
        let data = Data::Dequantized(Box::new(Dequantized { codes, scales, zeros, axis, block }));
        Some(Constant::new(Stored { name, shape, data, overridable: false }, float))
    }

    /// The output of a `DequantizeLinear` of constants.
    pub fn of_node(node: &Node, scope: &Scope) -> Option<Constant> {
        let plain = node.standard_op() == "DequantizeLinear" && node.int("output_dtype", 0) == 0;
        let inputs = plain.then(|| [0, 1, 2].map(|input| node.input(input)))?;
        Dequantized::constant(scope, inputs, node.int("axis", 1), node.int("block_size", 0))
    }

    /// The index among `count` scales of the code at `offset`, if the count is one that can be.
    fn parameter(&self, count: usize, offset: usize) -> Option<usize> {
        let (len, inner) = self.codes.axes[self.axis];
        let (outer, along) = (offset / inner / len, offset / inner % len);
        match self.block {
            _ if count == 1 => Some(0),
            0 => (count == len).then_some(along),
            block => (count == self.codes.len() / len * len.div_ceil(block))
                .then(|| (outer * len.div_ceil(block) + along / block) * inner + offset % inner),
        }
    }

    /// The matrix whose rows run over the axes `rows` of `view`, if runs of its columns share their scales.
    pub fn matrix(&self, view: &Constant, rows: &[usize], cols: &[usize]) -> Option<QuantizedMatrix> {
        if view.len() == 0 || !view.axes.iter().all(|axis| axis.0 == 1 || self.codes.axes.contains(axis)) {
            return None;
        }
        let (starts, offsets) = (view.offsets(rows), view.offsets(cols));
        let rows = starts.len();
        let (data_type, bytes) = self.codes.plain()?;
        let integers = Integers::new(data_type, bytes)?;
        let scales = self.scales.as_ref().map_or(Some(Scales::F32(vec![1.0])), Constant::floats)?;
        let zeros = match &self.zeros {
            Some(zeros) => zeros
                .plain()
                .filter(|zeros| zeros.0 == data_type)
                .and_then(|(_, bytes)| Integers::new(data_type, bytes)),
            None => Integers::new(data_type, &[0]),
        }?;
        let [scale_count, zero_count] = [&self.scales, &self.zeros].map(|part| part.as_ref().map_or(1, Constant::len));
        let block = if self.block > 0 {
            self.block.min(offsets.len().next_multiple_of(BLOCK))
        } else {
            offsets.len().next_multiple_of(BLOCK)
        };
        let shared =
            |run: &[usize], count| run.iter().all(|&at| self.parameter(count, at) == self.parameter(count, run[0]));
        if !block.is_multiple_of(HALF_BLOCK)
            || !offsets.chunks(block).all(|run| shared(run, scale_count) && shared(run, zero_count))
        {
            return None;
        }

        let (bits, width) = (integers.bits, offsets.len().next_multiple_of(block));
        let (mut codes, mut wide) = (vec![0; rows * bits.bytes(width)], vec![bits.middle(); width]);
        let (mut steps, mut points) = (Vec::new(), Vec::new());
        for (start, packed) in starts.iter().zip(codes.chunks_mut(bits.bytes(width))) {
            wide.iter_mut().zip(&offsets).for_each(|(code, offset)| *code = integers.code(start + offset));
            pack_codes(bits, &wide, packed);
            for first in offsets.iter().step_by(block).map(|offset| start + offset) {
                steps.push(scales.get(self.parameter(scale_count, first)?));
                points.push(f32::from(zeros.code(self.parameter(zero_count, first)?)));
            }
        }
        let zero_points = points.iter().any(|&point| point != f32::from(bits.middle())).then_some(points);
        let (cols, codes, scales) = (offsets.len(), codes.into(), Scales::F32(steps));
        Some(QuantizedMatrix { rows, cols, bits, block, codes, scales, zero_points, activations: Precision::Per32 })
    }
}
