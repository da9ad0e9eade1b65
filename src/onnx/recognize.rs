//! Reading weights that are already in blocks: those of `forms.rs`, and other tools' like them.

use super::constant::{Constant, Data, Dequantized, Scope, Stored, listed_ints};
use super::forms::{Decoder, site_name};
use super::proto::Node;
use super::tensor::{FLOAT, UINT8, is_nibbles};
use super::{DOMAIN, MICROSOFT};
use crate::encode::pack_codes;
use bytes::Bytes;
use tract_quant_kernels::{Bits, HALF_BLOCK, Precision, QuantizedMatrix};

/// Short rows are not padded to a larger block than this.
const MAX_PADDED_BLOCK: usize = 256;

/// A node's weight, under the name of its site, and the type that the node computes in.
pub struct Blocks {
    pub name: String,
    pub matrix: QuantizedMatrix,
    pub data_type: i32,
}

/// The weight of a `MatMulNBits` node, if its form is one that this crate's ops can take. With it comes the
/// input's column for each of its own, if those differ.
pub fn product(node: &Node, scope: &Scope) -> Option<(Blocks, Option<Vec<i64>>)> {
    // Prepacked codes are in the order of one GPU kernel.
    if (node.domain.as_str(), node.op_type.as_str(), node.int("weight_prepacked", 0)) != (MICROSOFT, "MatMulNBits", 0) {
        return None;
    }
    let size = |name| usize::try_from(node.int(name, 0)).ok();
    let inputs = [0, 1, 2].map(|input| node.input(input + 1));
    let mut blocks = read(scope, inputs, bits(node)?, size("block_size")?, size("N")?, size("K")?)?;
    if node.input(4).is_empty() {
        return Some((blocks, None));
    }
    // `g_idx` gives each column its scale. Sorted by that, the columns fall into ordinary blocks.
    let (groups, matrix) = (scope.get(node.input(4))?.ints()?, &mut blocks.matrix);
    let mut order: Vec<usize> = (0..groups.get(..matrix.cols)?.len()).collect();
    order.sort_by_key(|&col| groups[col]);
    if order.iter().enumerate().any(|(at, &col)| groups[col] != (at / matrix.block) as i64) {
        return None;
    }
    if order.is_sorted() {
        return Some((blocks, None));
    }
    matrix.codes = repack(&matrix.codes, matrix.rows, matrix.bits, matrix.block, &order);
    Some((blocks, Some(order.into_iter().map(|col| col as i64).collect())))
}

/// These columns of each row of codes, padded to whole blocks.
fn repack(codes: &[u8], rows: usize, bits: Bits, block: usize, cols: &[usize]) -> Bytes {
    let mut wide = vec![bits.middle(); cols.len().next_multiple_of(block)];
    let mut packed = vec![0; rows * bits.bytes(wide.len())];
    for (row, out) in codes.chunks(codes.len() / rows).zip(packed.chunks_mut(bits.bytes(wide.len()))) {
        wide.iter_mut().zip(cols).for_each(|(code, &col)| *code = bits.code(row, col));
        pack_codes(bits, &wide, out);
    }
    packed.into()
}

/// The table of a `GatherBlockQuantized` node that picks whole rows.
pub fn table(node: &Node, scope: &Scope) -> Option<Blocks> {
    let rows = node.int("gather_axis", 0) == 0 && matches!(node.int("quantize_axis", 1), 1 | -1);
    if (node.domain.as_str(), node.op_type.as_str(), rows) != (MICROSOFT, "GatherBlockQuantized", true) {
        return None;
    }
    let (bits, block) = (bits(node)?, usize::try_from(node.int("block_size", 128)).ok()?);
    let (codes, inputs) = (scope.get(node.input(0))?, [0, 2, 3].map(|input| node.input(input)));
    let [(rows, _), (len, _)] = codes.axes[..] else { return None };
    if is_nibbles(codes.data_type) {
        return matrix_of(&Dequantized::constant(scope, inputs, 1, block as i64)?, 0);
    }
    read(scope, inputs, bits, block, rows, len * 8 / bits as usize)
}

/// The weight of a `MatMulInteger` node, with its zero points and no scale.
pub fn integer_product(node: &Node, scope: &Scope) -> Option<Blocks> {
    let inputs = (node.standard_op() == "MatMulInteger").then(|| [node.input(1), "", node.input(3)])?;
    matrix_of(&Dequantized::constant(scope, inputs, 1, 0)?, 1)
}

fn matrix_of(constant: &Constant, row: usize) -> Option<Blocks> {
    let (Data::Dequantized(weight), 2) = (&constant.stored.data, constant.axes.len()) else { return None };
    let (name, matrix) = (constant.stored.name.clone(), weight.matrix(constant, &[row], &[1 - row])?);
    Some(Blocks { name, matrix, data_type: constant.data_type })
}

/// The output of one of this crate's decoding functions, or of the slice that drops its padding.
pub fn decoded(node: &Node, scope: &Scope) -> Option<Constant> {
    let input = scope.get(node.input(0))?;
    let (name, matrix) = if node.domain == DOMAIN {
        let Decoder { bits, zeros } = Decoder::ALL.into_iter().find(|decoder| decoder.name() == node.op_type)?;
        let [(rows, _), (blocks, _), (bytes, _)] = input.axes[..] else { return None };
        let (block, zeros) = (bytes * 8 / bits as usize, if zeros { node.input(2) } else { "" });
        let blocks = read(scope, [node.input(0), node.input(1), zeros], bits, block, rows, blocks * block)?;
        (blocks.name, blocks.matrix)
    } else {
        let Data::Blocks(matrix) = &input.stored.data else { return None };
        let cols = kept_columns(node, scope, matrix)
            .filter(|_| input.axes == [(matrix.rows, matrix.cols), (matrix.cols, 1)])?;
        (input.stored.name.clone(), QuantizedMatrix { cols, ..matrix.clone() })
    };
    let shape = vec![matrix.rows, matrix.cols];
    Some(Constant::new(Stored { name, shape, data: Data::Blocks(matrix), overridable: false }, FLOAT))
}

/// If the node is a `Slice` that only drops the padding of the matrix's rows, what it keeps.
pub fn kept_columns(node: &Node, scope: &Scope, matrix: &QuantizedMatrix) -> Option<usize> {
    let list = |name, input| listed_ints(node, scope, name, input);
    if node.standard_op() != "Slice"
        || !node.input(4).is_empty()
        || list("starts", 1)? != [0]
        || list("axes", 3)? != [-1]
    {
        return None;
    }
    let [end] = list("ends", 2)?[..] else { return None };
    usize::try_from(end).ok().filter(|&end| end <= matrix.cols && end.div_ceil(matrix.block) == matrix.blocks_per_row())
}

fn bits(node: &Node) -> Option<Bits> {
    [Bits::Four, Bits::Eight].into_iter().find(|&bits| bits as i64 == node.int("bits", 4))
}

fn read(
    scope: &Scope,
    [codes, scales, zeros]: [&str; 3],
    bits: Bits,
    mut block: usize,
    rows: usize,
    cols: usize,
) -> Option<Blocks> {
    if block < HALF_BLOCK || !block.is_power_of_two() || rows == 0 || cols == 0 {
        return None;
    }
    let (codes, mut scales, mut per_row) = (scope.get(codes)?, scope.get(scales)?.clone(), cols.div_ceil(block));
    let mut zeros = if zeros.is_empty() { None } else { Some(scope.get(zeros)?.clone()) };
    let (blocks, (UINT8, bytes)) = (rows.checked_mul(per_row)?, codes.plain()?) else { return None };
    let bytes = match bytes.len() {
        _ if scales.len() != blocks => return None,
        len if len == blocks.checked_mul(block / 8 * bits as usize)? => bytes.clone(),
        // A table's rows need not be padded.
        len if len == rows * bits.bytes(cols) && block <= MAX_PADDED_BLOCK => {
            repack(bytes, rows, bits, block, &(0..cols).collect::<Vec<_>>())
        }
        _ => return None,
    };
    // Scales that an `Expand` repeats along a row make the row one block.
    if scales.repeats(0) || scales.repeats(1) {
        let one_point = |zeros: Constant| {
            zeros.column(rows).filter(|column| {
                column.plain().is_some_and(|(kind, bytes)| {
                    kind == UINT8 && bytes.iter().all(|&byte| bits.code(&[byte; 2], 0) == bits.code(&[byte; 2], 1))
                })
            })
        };
        (scales, block, per_row) = (scales.column(rows)?, block * per_row, 1);
        zeros = match zeros {
            Some(zeros) => Some(one_point(zeros)?),
            None => None,
        };
    }
    let zero_points = match zeros {
        Some(zeros) => Some(zero_points(&zeros, bits, rows, per_row)?),
        None => None,
    };
    let (data_type, scales, activations) = (scales.data_type, scales.floats()?, Precision::Per32);
    let matrix = QuantizedMatrix { rows, cols, bits, block, codes: bytes, scales, zero_points, activations };
    Some(Blocks { name: site_name(&codes.stored.name).to_owned(), matrix, data_type })
}

/// Zero points are floats, or codes packed row by row.
fn zero_points(constant: &Constant, bits: Bits, rows: usize, per_row: usize) -> Option<Vec<f32>> {
    if let Some(points) = constant.floats() {
        return (constant.len() == rows * per_row)
            .then(|| (0..constant.len()).map(|index| points.get(index)).collect());
    }
    let (UINT8, bytes) = constant.plain()? else { return None };
    let points =
        bytes.chunks(bits.bytes(per_row)).flat_map(|row| (0..per_row).map(|index| f32::from(bits.code(row, index))));
    (bytes.len() == rows * bits.bytes(per_row)).then(|| points.collect())
}
