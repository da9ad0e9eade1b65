//! Writing files so that a failed or killed run leaves the old ones whole, and no input is replaced.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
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

/// The files beside a model that say how to use it.
pub const COMPANIONS: &[&str] =
    &["tokenizer.json", "preprocessor_config.json", "processor_config.json", "generation_config.json", "config.json"];

pub(crate) fn is_companion(path: &Path) -> bool {
    COMPANIONS.iter().any(|name| path.ends_with(name))
}

/// `None` if there is no such file.
pub(crate) fn read_json(path: &Path) -> TractResult<Option<serde_json::Value>> {
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map(Some)
        .with_context(|| format!("{} is not JSON", path.display()))
}

/// The file at `path`, or the files in that folder and its subfolders, by name. Hidden ones, such as
/// the `._` files that macOS leaves in archives, are left out.
pub(crate) fn files_under(path: &Path) -> TractResult<Vec<PathBuf>> {
    let (mut files, mut todo, mut seen) = (vec![], vec![path.to_owned()], HashSet::new());
    while let Some(path) = todo.pop() {
        let unreadable = || format!("cannot read {}", path.display());
        if !path.metadata().with_context(unreadable)?.is_dir() {
            files.push(path);
        } else if seen.insert(path.canonicalize().with_context(unreadable)?) {
            for entry in path.read_dir().with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                todo.extend((!entry.file_name().as_encoded_bytes().starts_with(b".")).then(|| entry.path()));
            }
        }
    }
    files.sort();
    Ok(files)
}

/// `folder`, or the nearest above it that exists.
fn existing(folder: &Path) -> &Path {
    folder.ancestors().find(|above| above.symlink_metadata().is_ok()).unwrap_or(Path::new("."))
}

/// The file that writing to `path` changes, which need not exist.
fn through_links(path: &Path) -> TractResult<PathBuf> {
    let mut chain =
        std::iter::successors(Some(path.to_owned()), |link| Some(folder_of(link).join(link.read_link().ok()?)));
    chain.by_ref().take(40).last().filter(|_| chain.next().is_none()).context("its links go round in a circle")
}

/// Refuses an output that cannot be written, or that would replace a model's companion or one of
/// `inputs`. An input that is a folder stands for the samples in it. Returns the output's file name.
pub fn check_target<'a, 'b>(path: &'a Path, inputs: impl IntoIterator<Item = &'b Path>) -> TractResult<&'a OsStr> {
    let (shown, folder) = (path.display(), existing(folder_of(path)));
    ensure!(folder.is_dir(), "cannot write {shown}: {} is not a folder", folder.display());
    let ends_as_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(!path.is_dir() && !ends_as_folder, "cannot write {shown}: it is a folder");
    ensure!(!path.exists() || path.is_file(), "cannot write {shown}: it is not an ordinary file");
    through_links(path).with_context(|| format!("cannot write {shown}"))?;
    if let Ok(real) = path.canonicalize() {
        ensure!(
            !is_companion(path) && !is_companion(&real),
            "the output {shown} would replace a model's companion file"
        );
        // No sample has these extensions, so an earlier output among samples may be replaced.
        let written = ["onnx", "data", "tar", "gguf", "html", "svg"];
        let is_sample = |file: &PathBuf| !written.iter().any(|own| file.extension().is_some_and(|found| found == *own));
        for input in inputs {
            let files = match input.is_dir() {
                true => files_under(input)?.into_iter().filter(is_sample).collect(),
                false => vec![input.to_owned()],
            };
            if let Some(file) = files.iter().find(|file| file.canonicalize().is_ok_and(|file| file == real)) {
                bail!("the output {shown} would replace the input {}", file.display());
            }
        }
    }
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    path.file_name().with_context(|| format!("{shown} has no file name"))
}

impl Staging {
    /// `folder` is where the files are going. If it does not exist, [`Staging::commit`] creates it.
    pub fn new(folder: &Path) -> TractResult<Staging> {
        let folder = existing(folder);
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
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        // Freeing a large file's space takes long, and must not come between a model's renames and its data's.
        let _replaced: Vec<_> =
            self.names.iter().take(4).filter(|_| cfg!(unix)).map(|name| File::open(folder.join(name))).collect();
        let place = |name: &PathBuf| {
            let path = if folder == Path::new(".") { name.clone() } else { folder.join(name) };
            replace(&self.path(name), &path).with_context(|| format!("cannot write {}", path.display()))?;
            Ok(path)
        };
        self.names.iter().map(place).collect()
    }
}

/// Moves `new` to `path`, or to where a link there points. A file that it replaces passes on its permissions.
fn replace(new: &Path, path: &Path) -> TractResult<()> {
    let target = through_links(path)?;
    let rename = |new: &Path| {
        if let Ok(old) = target.metadata() {
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, chown};
                // Only a privileged user can give a file away.
                let _ = chown(new, Some(old.uid()), Some(old.gid())).or_else(|_| chown(new, None, Some(old.gid())));
            }
            std::fs::set_permissions(new, old.permissions())?;
        }
        std::fs::rename(new, &target)
    };
    match rename(new) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            let there = Staging::new(folder_of(&target))?;
            std::fs::copy(new, there.path("copy"))?;
            Ok(rename(&there.path("copy"))?)
        }
        result => Ok(result?),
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
