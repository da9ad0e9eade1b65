//! The formats that a weight can be stored in.

use crate::encode::{self, Encoded, Scheme};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use tract_core::internal::*;
use tract_quant_kernels::{BLOCK, Bits, FloatMatrix, Precision};

/// The version of the files that this crate writes, and the keys that it adds to a model's metadata.
pub(crate) const FORMAT_VERSION: u32 = 1;
pub(crate) const VERSION_KEY: &str = "tract_quant.format_version";
pub(crate) const OPTIONS_KEY: &str = "tract_quant.options";

pub(crate) fn check_version(version: &str) -> TractResult<()> {
    ensure!(
        version.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION),
        "it has format version {version:?}, and this tract-quant reads up to {FORMAT_VERSION}; upgrade it"
    );
    Ok(())
}

/// A file's word for each [`Precision`].
const PRECISIONS: [(Precision, &str); 3] =
    [(Precision::Float, "f32"), (Precision::Per32, "int8/32"), (Precision::Per128, "int8/128")];

pub(crate) fn precision_name(precision: Precision) -> &'static str {
    PRECISIONS[precision as usize].1
}

pub(crate) fn parse_precision(word: &str) -> TractResult<Precision> {
    PRECISIONS
        .iter()
        .find(|known| known.1 == word)
        .map(|known| known.0)
        .with_context(|| format!("the activation choice {word:?} is unknown"))
}

/// How `quantize` stores a weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Format {
    /// Blocks of 32 weights in 18 bytes.
    Q4_0,
    /// Blocks of 32 weights in 34 bytes.
    Q8_0,
    /// As it came.
    Float,
    /// Rounded exactly as the scheme says, which calibration leaves alone.
    Integer(Scheme),
}

impl Format {
    pub(crate) fn bits(self) -> Option<Bits> {
        match self {
            Format::Q4_0 => Some(Bits::Four),
            Format::Q8_0 => Some(Bits::Eight),
            Format::Integer(scheme) => Some(scheme.bits),
            Format::Float => None,
        }
    }

    /// 0 for four bits, 1 for eight, and 2 for floats.
    pub(crate) fn rung(self) -> usize {
        self.bits().map_or(2, |bits| bits as usize / 8)
    }

    /// A matrix in it with no data to learn from: by scale search, or as its scheme says.
    pub(crate) fn encode(self, matrix: &FloatMatrix) -> TractResult<Option<Encoded>> {
        match self {
            Format::Integer(scheme) => Ok(Some(scheme.quantize(matrix)?.encoded)),
            _ => Ok(self.bits().map(|bits| encode::search(matrix, bits))),
        }
    }

    /// What a matrix takes in it.
    pub(crate) fn bytes(self, rows: usize, cols: usize) -> usize {
        match self {
            Format::Integer(scheme) => scheme.bytes(rows, cols),
            _ => self.bits().map_or(4 * rows * cols, |bits| block_bytes(bits, rows, cols)),
        }
    }
}

/// The bytes of a matrix in Q4_0 or Q8_0 blocks.
pub(crate) fn block_bytes(bits: Bits, rows: usize, cols: usize) -> usize {
    rows * cols.div_ceil(BLOCK) * (bits.bytes(BLOCK) + 2)
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Format, String> {
        match name.to_ascii_lowercase().as_str() {
            "q4_0" | "q4" => Ok(Format::Q4_0),
            "q8_0" | "q8" => Ok(Format::Q8_0),
            "f32" => Ok(Format::Float),
            integer if integer.starts_with("int") => name.parse().map(Format::Integer),
            _ => Err(format!("unknown format {name:?}; use q4_0, q8_0, f32, or an integer scheme such as int8")),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Q4_0 => "q4_0",
            Format::Q8_0 => "q8_0",
            Format::Float => "f32",
            Format::Integer(scheme) => return scheme.fmt(f),
        })
    }
}

impl TryFrom<String> for Format {
    type Error = String;

    fn try_from(name: String) -> Result<Format, String> {
        name.parse()
    }
}

impl From<Format> for String {
    fn from(format: Format) -> String {
        format.to_string()
    }
}
