//! The first entry of the archive: what NNEF has no place for, and what loading the weights needs.

use crate::graph::Signature;
use crate::site::Reason;
use serde::{Deserialize, Serialize};
use tract_core::internal::*;

pub const NAME: &str = "tract_quant.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    /// The entries that follow this one, and a checksum of all but the weights among them, which have their own.
    pub entries: usize,
    pub crc32: u32,
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    pub metadata: Vec<(String, String)>,
    /// The graph calls each by [`label`].
    pub weights: Vec<Entry>,
    /// What the graph needs of the sizes of its inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<super::conditions::Stored>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub ops: Vec<String>,
    pub columns: usize,
    pub groups: usize,
    /// Absent for floats.
    pub bits: Option<u8>,
    pub activations: String,
    /// Of its files, one after the other. The first release wrote none.
    pub crc32: Option<u32>,
}

pub fn label(site: usize) -> String {
    format!("weights/{site}")
}

impl Manifest {
    pub fn parse(json: &[u8]) -> TractResult<Manifest> {
        let value: serde_json::Value =
            serde_json::from_slice(json).with_context(|| format!("its {NAME} is damaged"))?;
        crate::format::check_version(&value["format_version"].to_string())?;
        serde_json::from_value(value).with_context(|| format!("its {NAME} is damaged"))
    }
}

impl Entry {
    pub fn reason(&self) -> Option<Reason> {
        self.bits.map(|_| Reason::AlreadyQuantized)
    }

    pub fn has(&self, op: &str) -> bool {
        self.ops.iter().any(|own| own == op)
    }
}
