//! A file, its sites, and how its nodes use them.

use super::File;
use crate::site::Site;
use std::collections::HashMap;

/// A file with its sites found.
pub struct Document {
    pub file: File,
    pub sites: Vec<Site>,
    /// By the position of the node, counting through subgraphs before the node that holds them.
    pub(super) uses: HashMap<usize, Use>,
}

/// How one node uses a site.
#[derive(Clone)]
pub struct Use {
    pub site: usize,
    pub form: Form,
    /// The node's input that is the weight.
    pub input: usize,
    /// The element type that the node computes in.
    pub data_type: i32,
    /// The stored tensor behind the weight.
    pub source: String,
}

#[derive(Clone)]
pub enum Form {
    MatMul,
    Gemm,
    /// With the shape of its window.
    Conv(Vec<usize>),
    Gather {
        columns: bool,
    },
    MatMulNBits,
    /// Between a `DynamicQuantizeLinear` and a cast to float, which lets it compute on that node's
    /// unrounded `input`, in units of its `scale`.
    MatMulInteger {
        input: String,
        scale: String,
    },
    /// With the length of the rows that it gives, which may include padding.
    GatherBlockQuantized(usize),
}
