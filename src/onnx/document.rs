//! A file, its sites, and how its nodes use them.

use super::File;
use super::uses::Use;
use crate::site::Site;
use std::collections::HashMap;

/// A file with its sites found.
pub struct Document {
    pub file: File,
    pub sites: Vec<Site>,
    /// By the position of the node, counting through subgraphs before the node that holds them.
    pub(super) uses: HashMap<usize, Vec<Use>>,
}
