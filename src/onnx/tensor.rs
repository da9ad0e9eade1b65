//! The element types of ONNX tensors, their data, and the declared types of inputs and outputs.

use super::proto::{SparseTensor, Tensor, ValueInfo};
use crate::graph::Signature;
use bytes::Bytes;
use prost::Message;
use std::fmt;
use tract_core::internal::*;
use tract_onnx::pb;
use tract_quant_kernels::{Bits, FloatType};

pub const FLOAT: i32 = 1;
pub const UINT8: i32 = 2;
pub const INT8: i32 = 3;
pub const INT32: i32 = 6;
pub const INT64: i32 = 7;
pub const FLOAT16: i32 = 10;
pub const BFLOAT16: i32 = 16;
const UINT4: i32 = 21;
const INT4: i32 = 22;

/// By type code: the name and the bits of an element. Strings have no fixed size.
const TYPES: [(&str, usize); 25] = [
    ("?", 0),
    ("f32", 32),
    ("u8", 8),
    ("i8", 8),
    ("u16", 16),
    ("i16", 16),
    ("i32", 32),
    ("i64", 64),
    ("string", 0),
    ("bool", 8),
    ("f16", 16),
    ("f64", 64),
    ("u32", 32),
    ("u64", 64),
    ("c64", 64),
    ("c128", 128),
    ("bf16", 16),
    ("f8", 8),
    ("f8", 8),
    ("f8", 8),
    ("f8", 8),
    ("u4", 4),
    ("i4", 4),
    ("f4", 4),
    ("f8", 8),
];

fn describe(code: i32) -> (&'static str, usize) {
    TYPES.get(code as usize).copied().unwrap_or(TYPES[0])
}

pub fn float_type(code: i32) -> Option<FloatType> {
    match code {
        FLOAT => Some(FloatType::F32),
        FLOAT16 => Some(FloatType::F16),
        BFLOAT16 => Some(FloatType::Bf16),
        _ => None,
    }
}

/// An error that no sizes of the inputs would cure, so that the model is refused when it is loaded.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "not supported: {}", self.0)
    }
}

impl std::error::Error for Unsupported {}

pub fn type_name(code: i32) -> String {
    format!("element type {} ({code})", describe(code).0)
}

pub fn datum_type(code: i32) -> TractResult<DatumType> {
    let known = pb::tensor_proto::DataType::try_from(code).ok().and_then(|kind| kind.try_into().ok());
    known.ok_or_else(|| Unsupported(type_name(code)).into())
}

pub fn is_nibbles(code: i32) -> bool {
    matches!(code, UINT4 | INT4)
}

/// The elements of a tensor of 4-bit or 8-bit integers.
#[derive(Clone, Copy)]
pub struct Integers<'a> {
    pub bits: Bits,
    signed: bool,
    bytes: &'a [u8],
}

impl<'a> Integers<'a> {
    pub fn new(code: i32, bytes: &'a [u8]) -> Option<Integers<'a>> {
        let bits = if is_nibbles(code) { Bits::Four } else { Bits::Eight };
        matches!(code, UINT8 | INT8 | UINT4 | INT4).then_some(Integers {
            bits,
            signed: matches!(code, INT8 | INT4),
            bytes,
        })
    }

    /// An element, with the middle code added if it is signed.
    pub fn code(self, index: usize) -> u8 {
        self.bits.code(self.bytes, index) ^ (self.bits.middle() * u8::from(self.signed))
    }

    /// The first `len` elements as bytes, and their type.
    pub fn widened(self, len: usize) -> (i32, Vec<u8>) {
        let bytes = (0..len).map(|index| self.code(index).wrapping_sub(self.bits.middle() * u8::from(self.signed)));
        (if self.signed { INT8 } else { UINT8 }, bytes.collect())
    }
}

impl Tensor {
    pub fn new(name: &str, data_type: i32, dims: &[usize], data: Option<Bytes>) -> Tensor {
        let dims = dims.iter().map(|&dim| dim as i64).collect();
        Tensor { name: name.into(), data_type, dims, raw_data: data, ..Tensor::default() }
    }

    /// The bytes that the dimensions call for, if elements have a known size.
    pub fn expected_bytes(&self) -> TractResult<Option<usize>> {
        let bits = describe(self.data_type).1;
        let total = self.dims.iter().try_fold(bits.max(1), |total, &dim| total.checked_mul(usize::try_from(dim).ok()?));
        let total =
            total.with_context(|| format!("tensor {:?} has impossible dimensions {:?}", self.name, self.dims))?;
        Ok((bits > 0).then_some(total.div_ceil(8)))
    }

    /// Its value, if it holds one integer of 32 or 64 bits.
    pub fn lone_integer(&self) -> Option<i64> {
        let bytes = self.raw_data.as_deref()?;
        match self.data_type {
            INT32 => bytes.try_into().ok().map(|bytes| i32::from_le_bytes(bytes).into()),
            INT64 => bytes.try_into().ok().map(i64::from_le_bytes),
            _ => None,
        }
    }

    /// Moves the values into `raw_data`, wherever they were, and checks that they fill the shape.
    pub fn normalize(&mut self) -> TractResult<()> {
        let Some(expected) = self.expected_bytes()? else { return Ok(()) };
        if self.raw_data.as_ref().is_none_or(Bytes::is_empty) {
            let size = describe(self.data_type).1.div_ceil(8);
            let narrow = |value: u64| value.to_le_bytes().into_iter().take(size);
            let mut bytes: Vec<u8> =
                std::mem::take(&mut self.float_data).into_iter().flat_map(f32::to_le_bytes).collect();
            bytes.extend(std::mem::take(&mut self.double_data).into_iter().flat_map(f64::to_le_bytes));
            bytes.extend(std::mem::take(&mut self.int32_data).into_iter().flat_map(|value| narrow(value as u64)));
            bytes.extend(std::mem::take(&mut self.int64_data).into_iter().flat_map(i64::to_le_bytes));
            bytes.extend(std::mem::take(&mut self.uint64_data).into_iter().flat_map(narrow));
            self.raw_data = Some(bytes.into());
        }
        let found = self.raw_data.as_ref().map_or(0, Bytes::len);
        ensure!(
            found == expected,
            "tensor {:?} has dimensions {:?}, which need {expected} bytes, but holds {found}",
            self.name,
            self.dims
        );
        Ok(())
    }
}

impl SparseTensor {
    /// The same tensor with its zeros filled in.
    pub fn dense(&self) -> TractResult<Tensor> {
        let (mut values, mut indices) = (self.values.clone(), self.indices.clone());
        values.normalize().and_then(|()| indices.normalize())?;
        let mut dense = Tensor { dims: self.dims.clone(), ..values };
        let (size, len) = (describe(dense.data_type).1 / 8, dense.expected_bytes()?.unwrap_or(0));
        ensure!(size > 0 && indices.data_type == INT64, "a sparse tensor must hold whole bytes, at indices of 64 bits");
        ensure!(len <= 1 << 31, "a sparse tensor of shape {:?} would take more than 2 GB", self.dims);
        let (values, indices) = (dense.raw_data.take().unwrap_or_default(), indices.raw_data.unwrap_or_default());
        // An index is either a place among all the elements, or one along each axis.
        let extents = if self.indices.dims.len() == 2 { self.dims.clone() } else { vec![(len / size) as i64] };
        ensure!(
            !extents.is_empty() && indices.len() / 8 == values.len() / size * extents.len(),
            "its indices and values differ in number"
        );
        let mut bytes = vec![0; len];
        for (value, index) in values.chunks(size).zip(indices.chunks(8 * extents.len())) {
            let mut along = index.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).zip(&extents);
            let place = along.try_fold(0, |place, (at, &len)| (0..len).contains(&at).then(|| place * len + at));
            bytes[place.context("one of its indices is out of range")? as usize * size..][..size]
                .copy_from_slice(value);
        }
        Ok(Tensor { raw_data: Some(bytes.into()), ..dense })
    }
}

impl ValueInfo {
    pub fn tensor_type(&self) -> Option<pb::type_proto::Tensor> {
        let pb::type_proto::Value::TensorType(tensor) = pb::TypeProto::decode(self.kind.clone()?).ok()?.value?;
        Some(tensor)
    }

    pub fn signature(&self) -> Signature {
        use pb::tensor_shape_proto::dimension::Value;
        let tensor = self.tensor_type().unwrap_or_default();
        let dims = tensor.shape.unwrap_or_default().dim.into_iter().map(|dim| match dim.value {
            Some(Value::DimValue(size)) => size.into(),
            Some(Value::DimParam(name)) => name.into(),
            None => "?".into(),
        });
        Signature { name: self.name.clone(), element_type: describe(tensor.elem_type).0.into(), shape: dims.collect() }
    }
}
