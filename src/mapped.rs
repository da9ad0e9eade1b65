//! A file that is read by mapping it.

use bytes::Bytes;
use memmap2::Mmap;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

#[derive(Clone)]
pub struct Mapped {
    pub path: PathBuf,
    map: Arc<Mmap>,
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Mapped {
    pub fn open(path: &Path) -> TractResult<Mapped> {
        ensure!(!path.is_dir(), "{} is a folder, not a file", path.display());
        // SAFETY: this crate replaces files by renaming and never writes into one. That no other
        // program does while a model is open is a stated limit.
        let map = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        Ok(Mapped {
            path: path.to_owned(),
            map: Arc::new(map.with_context(|| format!("cannot read {}", path.display()))?),
        })
    }

    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// Takes the pages read so far out of this process's memory. They come back when next read.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        // SAFETY: the map is a read-only view of a file, so its pages come back unchanged.
        let _ = unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
