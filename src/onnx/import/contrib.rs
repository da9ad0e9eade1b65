//! ONNX Runtime's own products and tables, in the forms that do not become sites.
//!
//! Blocks that no kernel reads are expanded to floats when the model is loaded.

use super::entry::{Entry, op};
use super::wiring::{Wiring, axis, unsupported};
use crate::onnx::proto::Attribute;
use tract_core::internal::*;
use tract_ndarray::{ArrayD, Axis, IxDyn};

pub const OPS: &[Entry] = &[
    op("FusedConv", unknown_activation).microsoft().inputs(2, 4).attributes(&[
        "activation=Clip|HardSigmoid|HardSwish|LeakyRelu|Relu|Sigmoid|Tanh",
        "activation_params",
        "auto_pad",
        "dilations",
        "group",
        "kernel_shape",
        "pads",
        "strides",
    ]),
    op("FusedGemm", unknown_activation).microsoft().inputs(2, 3).attributes(&[
        "activation=Elu|HardSigmoid|LeakyRelu|Relu|Selu|Sigmoid|Softplus|Softsign|Tanh|ThresholdedRelu",
        "activation_alpha",
        "activation_beta",
        "activation_gamma",
        "alpha",
        "beta",
        "transA",
        "transB",
    ]),
    op("FusedMatMul", fused_matmul).microsoft().inputs(2, 2).attributes(&[
        "alpha",
        "transA",
        "transB",
        "transBatchA",
        "transBatchB",
    ]),
    op("GatherBlockQuantized", gather_blocks).microsoft().inputs(3, 4).attributes(&[
        "bits=2|4|8",
        "block_size",
        "gather_axis",
        "quantize_axis",
    ]),
    op("MatMulNBits", matmul_blocks).microsoft().inputs(3, 6).attributes(&[
        "K",
        "N",
        "accuracy_level",
        "bits=2|4|8",
        "block_size",
        "weight_prepacked=0",
    ]),
];

/// All others were taken apart when the file was opened.
fn unknown_activation(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    unsupported(format!("{} with these parameters of its activation", wiring.node.op_type))
}

fn fused_matmul(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (node, mut operands) = (wiring.node, [wiring.input(0)?, wiring.input(1)?]);
    for (x, side) in operands.iter_mut().zip(["A", "B"]) {
        let rank = wiring.fact(*x).rank();
        if rank > 2 && node.int(&format!("transBatch{side}"), 0) != 0 {
            *x = wiring.op(AxisOp::Move(0, rank - 2), &[*x])?;
        }
        if rank > 1 && node.int(&format!("trans{side}"), 0) != 0 {
            *x = wiring.op(AxisOp::Move(rank - 2, rank - 1), &[*x])?;
        }
    }
    let y = wiring.onnx("MatMul", &operands, vec![])?;
    let alpha =
        wiring.constant(tensor0(node.float("alpha", 1.0)).cast_to_dt(wiring.fact(y).datum_type)?.into_owned())?;
    Ok(tvec!(wiring.onnx("Mul", &[y, alpha], vec![])?))
}

/// A constant of integers as floats. Bytes hold several of `bits` each, low bits first, which lengthen the last axis.
fn unpacked(wiring: &Wiring, input: usize, bits: usize) -> TractResult<ArrayD<f32>> {
    let tensor = wiring.known(input)?;
    if tensor.datum_type() != DatumType::U8 || wiring.nibbles[input] {
        return Ok(tensor.cast_to::<f32>()?.to_plain_array_view::<f32>()?.to_owned());
    }
    let mut shape = tensor.shape().to_vec();
    *shape.last_mut().context("its packed integers have no axis")? *= 8 / bits;
    let codes =
        |&byte: &u8| (0..8).step_by(bits).map(move |shift| f32::from((u16::from(byte) >> shift) & ((1 << bits) - 1)));
    Ok(ArrayD::from_shape_vec(shape, tensor.as_bytes().iter().flat_map(codes).collect())?)
}

/// `(codes - zeros) * scales`, where `blocks` gives the index of each position's scale along `axis`. The zero
/// points may have padding at the end of their last axis.
fn dequantize(
    mut codes: ArrayD<f32>,
    scales: &ArrayD<f32>,
    zeros: &ArrayD<f32>,
    axis: usize,
    blocks: &[usize],
) -> TractResult<Tensor> {
    let misfit =
        || format!("scales of shape {:?} or zero points of {:?} do not fit its blocks", scales.shape(), zeros.shape());
    let (rank, count) = (codes.ndim(), blocks.iter().max().map_or(0, |last| last + 1));
    let covers =
        |at: usize| if at == axis { scales.shape()[at] >= count } else { scales.shape()[at] == codes.shape()[at] };
    ensure!(scales.ndim() == rank && (0..rank).all(covers), misfit());
    let zeros = match zeros.ndim() == rank && zeros.shape()[rank - 1] >= scales.shape()[rank - 1] {
        true => zeros.slice_axis(Axis(rank - 1), (..scales.shape()[rank - 1]).into()),
        false => zeros.view(),
    };
    let zeros = zeros.broadcast(scales.shape()).with_context(misfit)?;
    for (mut codes, &block) in codes.axis_iter_mut(Axis(axis)).zip(blocks) {
        codes -= &zeros.index_axis(Axis(axis), block);
        codes *= &scales.index_axis(Axis(axis), block);
    }
    Ok(codes.as_standard_layout().into_owned().into_tensor())
}

fn size(wiring: &Wiring, name: &str, default: i64) -> TractResult<usize> {
    let value = wiring.node.int(name, default);
    usize::try_from(value)
        .ok()
        .filter(|size| (1..1 << 31).contains(size))
        .with_context(|| format!("its {name} is {value}"))
}

/// The zero points of input 3, or else the one that the codes of input `codes` have by default.
fn zero_points(wiring: &Wiring, codes: usize, bits: usize) -> TractResult<ArrayD<f32>> {
    let is_packed = wiring.known(codes)?.datum_type() == DatumType::U8 && !wiring.nibbles[codes];
    match wiring.optional(3) {
        Some(_) => unpacked(wiring, 3, bits),
        None => Ok(ArrayD::from_elem(IxDyn(&[]), if is_packed { (1 << (bits - 1)) as f32 } else { 0.0 })),
    }
}

fn gather_blocks(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (bits, block) = (size(wiring, "bits", 4)?, size(wiring, "block_size", 128)?);
    let (codes, scales) = (unpacked(wiring, 0, bits)?, unpacked(wiring, 2, bits)?);
    let along = axis(wiring.node.int("quantize_axis", 1), codes.ndim())?;
    let blocks: Vec<usize> = (0..codes.shape()[along]).map(|at| at / block).collect();
    let table = dequantize(codes, &scales, &zero_points(wiring, 0, bits)?, along, &blocks)?;
    let (table, kind) = (wiring.constant(table)?, wiring.fact(wiring.input(2)?).datum_type);
    let axis = Attribute::int("axis", wiring.node.int("gather_axis", 0));
    let y = wiring.onnx("Gather", &[table, wiring.input(1)?], vec![axis])?;
    Ok(tvec!(wiring.cast(y, kind)?))
}

fn matmul_blocks(wiring: &mut Wiring) -> TractResult<TVec<OutletId>> {
    let (bits, block) = (size(wiring, "bits", 4)?, size(wiring, "block_size", 0)?);
    let (rows, cols) = (size(wiring, "N", 0)?, size(wiring, "K", 0)?);
    let by_row = |values: ArrayD<f32>| match values.ndim() {
        0 => Ok(values),
        _ => values
            .to_shape(IxDyn(&[rows, values.len() / rows]))
            .map(|rows| rows.into_owned())
            .context("its weight does not have N rows"),
    };
    let (codes, scales) = (by_row(unpacked(wiring, 1, bits)?)?, by_row(unpacked(wiring, 2, bits)?)?);
    ensure!(codes.shape().get(1) == Some(&cols.next_multiple_of(block)), "its weight does not have K columns");
    let blocks: Vec<usize> = match wiring.known_ints(4)? {
        Some(groups) => groups
            .into_iter()
            .take(cols)
            .map(usize::try_from)
            .collect::<Result<_, _>>()
            .context("its g_idx is negative")?,
        None => (0..cols).map(|col| col / block).collect(),
    };
    ensure!(blocks.len() == cols, "its g_idx is shorter than K");
    let codes = codes.slice_axis(Axis(1), (..cols).into()).to_owned();
    let weight = dequantize(codes, &scales, &by_row(zero_points(wiring, 1, bits)?)?, 1, &blocks)?.move_axis(0, 1)?;
    let x = wiring.input(0)?;
    let weight = wiring.constant(weight.cast_to_dt(wiring.fact(x).datum_type)?.into_owned())?;
    let y = wiring.onnx("MatMul", &[x, weight], vec![])?;
    Ok(tvec!(wiring.optional(5).map_or(Ok(y), |bias| wiring.onnx("Add", &[y, bias], vec![]))?))
}
