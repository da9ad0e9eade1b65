//! One repository's folder in the standard Hugging Face cache.
//!
//! ```text
//! models--OWNER--REPO/
//!     blobs/ETAG                 a file's bytes
//!     snapshots/COMMIT/PATH      a link to them
//!     refs/REVISION              the commit that a branch or tag was last seen at
//!     .no_exist/COMMIT/PATH      says that the commit has no such file
//!     .tract-quant/COMMIT/PATH   ours alone: links that put a top-level tokenizer beside a model in a subfolder
//! ```

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A variable that is set and not empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn home() -> Option<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Cache {
    pub fn new(repository: &str) -> TractResult<Cache> {
        let root = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let root = root.context("there is no home folder to cache downloads in; set HF_HOME")?;
        let name = format!("models--{}", repository.replace('/', "--"));
        Ok(Cache { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let listed = || fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = if is_commit(revision) { revision.into() } else { listed()?.trim().to_owned() };
        is_commit(&commit).then_some(commit)
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> TractResult<()> {
        if self.commit_of(revision).is_none_or(|known| known != commit) {
            create(&self.folder.join("refs").join(revision))?.write_all(commit.as_bytes())?;
        }
        Ok(())
    }

    pub fn file(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(file).is_file()
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> TractResult<()> {
        create(&self.folder.join(".no_exist").join(commit).join(file)).map(drop)
    }

    /// Puts a file in a snapshot. Unless another commit has the same bytes, `download` completes them at the path it is given.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        download: &dyn Fn(&Path) -> TractResult<()>,
    ) -> TractResult<()> {
        if self.file(commit, file).is_file() {
            return Ok(());
        }
        let lock = create(&self.locks.join(format!("{etag}.lock")))?;
        // Some network file systems have no locks. A download that two programs garble is then caught by its checks.
        let _ = lock.lock();
        let blobs = self.folder.join("blobs");
        if !blobs.join(etag).is_file() {
            let partial = blobs.join(format!("{etag}.incomplete"));
            fs::create_dir_all(&blobs).with_context(|| format!("cannot create {}", blobs.display()))?;
            download(&partial)?;
            fs::rename(partial, blobs.join(etag))?;
        }
        self.link(&format!("blobs/{etag}"), &format!("snapshots/{commit}/{file}"))
    }

    /// A folder in which each of a commit's files is at the second path of its pair. Adding those
    /// paths to the snapshot would tell other programs that the repository has them.
    pub fn arrange(&self, commit: &str, files: &[(String, String)]) -> TractResult<PathBuf> {
        for (file, place) in files {
            self.link(&format!("snapshots/{commit}/{file}"), &format!(".tract-quant/{commit}/{place}"))?;
        }
        Ok(self.folder.join(".tract-quant").join(commit))
    }

    /// Both paths are within the repository's folder.
    fn link(&self, original: &str, link: &str) -> TractResult<()> {
        let path = self.folder.join(link);
        if path.is_file() {
            return Ok(());
        }
        create_parent(&path)?;
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink("../".repeat(link.matches('/').count()) + original, &path);
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.folder.join(original), &path);
        match linked {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked.with_context(|| format!("cannot create {}", path.display())),
        }
    }
}

fn create_parent(path: &Path) -> TractResult<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(|| format!("cannot create {}", path.display()))
}

fn create(path: &Path) -> TractResult<File> {
    create_parent(path)?;
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}
