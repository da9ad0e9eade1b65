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
}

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
        let hidden = tempfile::Builder::new().prefix(".tract-quant-").tempdir_in(folder);
        Ok(Staging { hidden: hidden.with_context(|| format!("cannot write in {}", folder.display()))?, names: vec![] })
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
        let place = |name: &PathBuf| {
            let path = if folder == Path::new(".") { name.clone() } else { folder.join(name) };
            std::fs::rename(self.path(name), &path).with_context(|| format!("cannot write {}", path.display()))?;
            Ok(path)
        };
        self.names.iter().map(place).collect()
    }
}

/// Writes one whole file, or nothing.
pub fn write_file(path: &Path, bytes: &[u8]) -> TractResult<()> {
    let (name, mut staging) = (check_target(path, [])?, Staging::new(folder_of(path))?);
    let mut file = staging.create(name)?;
    file.write_all(bytes).and_then(|()| file.flush()).with_context(|| format!("cannot write {}", path.display()))?;
    staging.commit(folder_of(path)).map(drop)
}
