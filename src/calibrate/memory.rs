//! How much memory calibrating may take.

use crate::site::Site;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// What samples, their values at one node and one site's moments take with the budgets at full size.
const WORKING: f64 = 3e9;
/// With less than this part of that, samples are too few to learn from.
const LEAST: f64 = 0.025;
/// Bytes for each weight: its blocks by scale search and as calibrated, and their panels.
const BLOCKS: f64 = 2.4;
/// The program itself, and its graphs.
const PROCESS: f64 = 60e6;
/// Bytes for each entry of a site's `xᵀx`: the matrix, its Cholesky factor, and the scratch for that.
const MOMENTS: f64 = 12.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryBudget {
    /// The bytes that are left for samples and their values.
    pub working: f64,
    /// Whether a float weight is read from its file each time that it is needed.
    pub frugal: bool,
}

impl MemoryBudget {
    pub const AMPLE: MemoryBudget = MemoryBudget { working: f64::INFINITY, frugal: false };

    /// What `limit` bytes leave for these sites, or else the bytes that they need.
    pub fn within(limit: usize, sites: &[Site]) -> Result<MemoryBudget, usize> {
        let sizes = sites.iter().filter_map(Site::as_float).map(|matrix| (matrix.rows() * matrix.cols()) as f64);
        let (all, largest) = (sizes.clone().sum::<f64>(), sizes.fold(0.0, f64::max));
        // Each thread may hold the float panels of the largest weight.
        let least =
            PROCESS + BLOCKS * all + 4.0 * (largest * rayon::current_num_threads().max(3) as f64).min(3.0 * all);
        let (left, floats) = (limit as f64 - least, 4.0 * all);
        // The floats are in memory as the file's pages, and again as panels. The system takes the pages back when it
        // is short, so they are the last to be made room for.
        match (left - 2.0 * floats, left - floats) {
            (working, _) if working >= (WORKING / 2.0).min(4.0 * floats).max(LEAST * WORKING) => {
                Ok(MemoryBudget { working, frugal: false })
            }
            (_, working) if working >= LEAST * WORKING => Ok(MemoryBudget { working, frugal: true }),
            _ if left >= LEAST * WORKING => Ok(MemoryBudget { working: left, frugal: true }),
            _ => Err((least + LEAST * WORKING) as usize),
        }
    }

    /// The part of the full budgets for samples and rows that fits.
    pub fn share(&self) -> f64 {
        (self.working / WORKING).min(1.0)
    }

    /// The most columns that a site's moments may have.
    pub fn widest(&self) -> f64 {
        (self.working / 2.0 / MOMENTS).sqrt()
    }

    /// How many runs whose values take `bytes` each may go on at once. A run also needs scratch, and the allocator
    /// keeps some of what it frees.
    pub fn runs_at_once(&self, bytes: f64) -> usize {
        (self.working / 2.0 / (3.0 * bytes)) as usize
    }
}

/// Three quarters of the machine's memory, or of its container's. It is not what happens to be free,
/// so that one machine always writes the same file.
pub fn usual_limit() -> usize {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    match system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) {
        0 => usize::MAX,
        total => (total / 4 * 3).try_into().unwrap_or(usize::MAX),
    }
}
