//! Writing files so that a failed or killed run leaves the old ones whole.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use tract_core::internal::*;

/// Files that are written into a hidden folder, under their final names, and then moved out together.
pub(crate) struct Staging {
    hidden: TempDir,
    names: Vec<PathBuf>,
    /// Locked for as long as this process lives.
    _alive: File,
}

const HIDDEN: &str = ".tract-quant-";
const ALIVE: &str = ".alive";

/// The folder that `path` is in.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses an output that is one of `inputs`, or that cannot be written. Returns its file name.
pub fn check_target<'a, 'b>(path: &'a Path, inputs: impl IntoIterator<Item = &'b Path>) -> TractResult<&'a OsStr> {
    let folder = folder_of(path);
    ensure!(folder.is_dir(), "cannot write {}: the folder {} does not exist", path.display(), folder.display());
    ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
    ensure!(!path.exists() || path.is_file(), "cannot write {}: it is not an ordinary file", path.display());
    let real = path.canonicalize().ok();
    if let Some(input) = inputs.into_iter().find(|input| real.is_some() && input.canonicalize().ok() == real) {
        bail!("the output {} would replace the input {}", path.display(), input.display());
    }
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    path.file_name().with_context(|| format!("{} has no file name", path.display()))
}

impl Staging {
    /// `folder` must be on the file system that the files are going to.
    pub fn new(folder: &Path) -> TractResult<Staging> {
        sweep(folder);
        let start = || -> std::io::Result<Staging> {
            let hidden = tempfile::Builder::new().prefix(HIDDEN).tempdir_in(folder)?;
            let mut alive = File::create(hidden.path().join(ALIVE))?;
            // Where the file system has no locks, the file stays empty and the folder is never swept.
            if alive.try_lock().is_ok() {
                alive.write_all(b"locked while in use")?;
            }
            Ok(Staging { hidden, names: vec![], _alive: alive })
        };
        start().with_context(|| format!("cannot write in {}", folder.display()))
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.hidden.path().join(name)
    }

    /// Files are moved out in the order in which they were created.
    pub fn create(&mut self, name: impl AsRef<Path>) -> TractResult<BufWriter<File>> {
        self.names.push(name.as_ref().to_owned());
        Ok(BufWriter::with_capacity(1 << 18, File::create(self.path(name))?))
    }

    pub fn commit(self, folder: &Path) -> TractResult<Vec<PathBuf>> {
        // Freeing a large file's space takes long, and must not come between a model's renames and its data's.
        let _replaced: Vec<_> =
            self.names.iter().take(4).filter(|_| cfg!(unix)).map(|name| File::open(folder.join(name))).collect();
        let place = |name: &PathBuf| {
            let path = if folder == Path::new(".") { name.clone() } else { folder.join(name) };
            std::fs::rename(self.path(name), &path).with_context(|| format!("cannot write {}", path.display()))?;
            Ok(path)
        };
        self.names.iter().map(place).collect()
    }
}

/// Removes the hidden folders that killed runs have left.
fn sweep(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let abandoned = |alive: File| alive.metadata().is_ok_and(|file| file.len() > 0) && alive.try_lock().is_ok();
        if entry.file_name().as_encoded_bytes().starts_with(HIDDEN.as_bytes())
            && File::open(entry.path().join(ALIVE)).is_ok_and(abandoned)
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// Writes one whole file, or nothing.
pub fn write_file(path: &Path, bytes: &[u8]) -> TractResult<()> {
    let (name, mut staging) = (check_target(path, [])?, Staging::new(folder_of(path))?);
    let mut file = staging.create(name)?;
    file.write_all(bytes).and_then(|()| file.flush()).with_context(|| format!("cannot write {}", path.display()))?;
    staging.commit(folder_of(path)).map(drop)
}
