//! The formats that a weight can be stored in.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use tract_quant_kernels::{BLOCK, Bits};

/// How `quantize` stores a weight, from smallest to largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Format {
    /// Blocks of 32 weights in 18 bytes.
    Q4_0,
    /// Blocks of 32 weights in 34 bytes.
    Q8_0,
    /// As it came.
    Float,
}

impl Format {
    pub(crate) fn bits(self) -> Option<Bits> {
        match self {
            Format::Q4_0 => Some(Bits::Four),
            Format::Q8_0 => Some(Bits::Eight),
            Format::Float => None,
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
            _ => Err(format!("unknown format {name:?}; use q4_0, q8_0 or f32")),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Q4_0 => "q4_0",
            Format::Q8_0 => "q8_0",
            Format::Float => "f32",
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
