//! How much memory calibrating may take.

use crate::site::Site;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// What samples, their values at one node and one site's moments take at full size.
const WORKING: f64 = 2.6e9;
/// With less than this part of that, samples are too few to learn from.
const LEAST: f64 = 0.06;
/// Bytes for each weight: its blocks by scale search and as calibrated, and their panels.
const BLOCKS: f64 = 2.4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// The part of the usual samples and rows that is used.
    pub share: f64,
    /// Whether a float weight is read from its file each time that it is needed.
    pub frugal: bool,
}

impl Room {
    pub const AMPLE: Room = Room { share: 1.0, frugal: false };

    /// The room that `limit` bytes leave for these sites, or else the bytes that they need.
    pub fn within(limit: usize, sites: &[Site]) -> Result<Room, usize> {
        let sizes = sites.iter().filter_map(Site::as_float).map(|matrix| (matrix.rows() * matrix.cols()) as f64);
        let (all, largest) = (sizes.clone().sum::<f64>(), sizes.fold(0.0, f64::max));
        // Each thread may hold the float panels of the largest weight.
        let least = BLOCKS * all + 4.0 * (largest * rayon::current_num_threads().max(3) as f64).min(3.0 * all);
        let (frugal, left) = match limit as f64 - least {
            left if left - 4.0 * all >= WORKING / 2.0 => (false, left - 4.0 * all),
            left => (true, left),
        };
        let share = (left / WORKING).min(1.0);
        if share >= LEAST { Ok(Room { share, frugal }) } else { Err((least + LEAST * WORKING) as usize) }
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
