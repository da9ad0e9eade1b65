//! A weight as NNEF tensor files. Q4_0, Q8_0 and floats are one file each, as stock tract reads them.
//! Other blocks are a file of codes, one of scales and perhaps one of zero points.

use super::manifest::Entry;
use crate::encode::{from_ggml, to_ggml};
use crate::format::parse_precision;
use crate::weight::Values;
use bytes::Bytes;
use tract_linalg::block_quant::{BlockQuant, BlockQuantStorage, Q4_0, Q8_0};
use tract_nnef::internal::*;
use tract_nnef::tensors::read_tensor;
use tract_quant_kernels::{BLOCK, Bits, FloatMatrix, FloatType, HALF_BLOCK, QuantizedMatrix, Scales};

/// What follows a weight's label in the names of its files.
pub const PARTS: [&str; 3] = [".dat", ".scales.dat", ".zeros.dat"];

/// The tensors of a weight, in the order of [`PARTS`].
pub fn store(values: &Values) -> TractResult<Vec<Tensor>> {
    let matrix = match values {
        Values::Blocks(matrix) => matrix,
        Values::Packed(_) => bail!("its weights are packed for one processor already"),
        Values::Float(matrix) => {
            let mut floats = vec![0.0f32; matrix.rows() * matrix.cols()];
            matrix.read_rows(0..matrix.rows(), &mut floats);
            return Ok(vec![Tensor::from_shape(&[matrix.rows(), matrix.cols()], &floats)?]);
        }
    };
    let (rows, blocks) = (matrix.rows, matrix.blocks_per_row());
    if let Some(bytes) = to_ggml(matrix) {
        let format: Box<dyn BlockQuant> = if matrix.bits == Bits::Four { Box::new(Q4_0) } else { Box::new(Q8_0) };
        let storage =
            BlockQuantStorage::new(format, rows, blocks * BLOCK, Blob::from_bytes_alignment(&bytes, 128)?.into())?;
        return Ok(vec![storage.into_tensor_with_shape(DatumType::F32, &[rows, blocks * BLOCK])]);
    }
    let codes = Tensor::from_shape(&[rows, blocks, matrix.bits.bytes(matrix.block)], &matrix.codes)?;
    let scales = match &matrix.scales {
        Scales::F16(scales) => Tensor::from_shape(&[rows, blocks], scales)?,
        Scales::F32(scales) => Tensor::from_shape(&[rows, blocks], scales)?,
    };
    let zeros = matrix.zero_points.as_ref().map(|zeros| Tensor::from_shape(&[rows, blocks], zeros)).transpose()?;
    Ok([codes, scales].into_iter().chain(zeros).collect())
}

/// One tensor file, unread.
pub struct Dat {
    pub dims: Vec<usize>,
    data: Bytes,
}

impl Dat {
    const HEADER: usize = 128;

    /// tract's reader would allocate whatever a header claims, so every file is checked here first.
    pub fn new(file: &Bytes) -> TractResult<Dat> {
        let words: Vec<usize> =
            file.as_chunks().0.iter().take(13).map(|&word| u32::from_le_bytes(word) as usize).collect();
        // The length that tract gives for strings is not the file's.
        let sized = || words[1] == file.len() - Dat::HEADER || words[12] as u16 == 0x1000;
        let whole = file.starts_with(&[0x4e, 0xef]) && file.len() >= Dat::HEADER && sized() && words[2] <= 8;
        ensure!(whole, "its header disagrees with its length");
        let dims = words[3..3 + words[2]].to_vec();
        ensure!(
            dims.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim)).is_some_and(|len| len / 8 <= file.len()),
            "its shape disagrees with its length"
        );
        Ok(Dat { dims, data: file.slice(Dat::HEADER..) })
    }
}

/// A weight's files, in the order of [`PARTS`].
pub fn load(entry: &Entry, [first, scales, zeros]: &[Option<&Bytes>; 3]) -> TractResult<Values> {
    let Dat { dims, data } = Dat::new(first.context("it is missing")?)?;
    let (rows, cols) = (dims.first().copied().unwrap_or(0), entry.columns);
    let damaged = "its size disagrees with its shape";
    ensure!(
        rows > 0
            && (1..=2 * data.len() / rows).contains(&cols)
            && entry.groups > 0
            && rows.is_multiple_of(entry.groups),
        damaged
    );
    let Some(bits) = entry.bits else {
        ensure!(data.len() == rows * cols * 4, damaged);
        return Ok(Values::Float(FloatMatrix::new(data, FloatType::F32, &[(rows, cols)], &[(cols, 1)])));
    };
    let bits = [Bits::Four, Bits::Eight]
        .into_iter()
        .find(|&known| known as u8 == bits)
        .context("it has neither 4 bits nor 8")?;
    let activations = parse_precision(&entry.activations)?;
    let Some(scales) = scales else {
        return Ok(Values::Blocks(QuantizedMatrix {
            activations,
            ..from_ggml(&data, bits, rows, cols).context(damaged)?
        }));
    };
    let block = dims.get(2).map_or(0, |bytes| bytes * 8 / bits as usize);
    ensure!(
        block > 0
            && block.is_multiple_of(HALF_BLOCK)
            && dims[1] == cols.div_ceil(block)
            && data.len() == rows * dims[1] * dims[2],
        damaged
    );
    let read = |file: &Bytes| {
        ensure!(Dat::new(file)?.dims == dims[..2], damaged);
        read_tensor(&file[..])
    };
    let floats = |tensor: &Tensor| crate::ops::floats(tensor).map(Vec::from);
    let (scales, zero_points) = (read(scales)?, zeros.map(|file| floats(&read(file)?)).transpose()?);
    let scales = scales
        .try_as_plain_ram()?
        .as_slice()
        .map(|halves: &[f16]| Scales::F16(halves.into()))
        .or_else(|_| floats(&scales).map(Scales::F32))?;
    Ok(Values::Blocks(QuantizedMatrix { rows, cols, bits, block, codes: data, scales, zero_points, activations }))
}
