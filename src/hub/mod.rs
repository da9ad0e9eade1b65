//! Models named `hf://OWNER/REPO[@REVISION]/PATH`, fetched from huggingface.co into the cache that
//! Hugging Face's own libraries use. `docs/hub.md` lists the environment variables.

mod cache;
mod client;

use crate::onnx::File;
use crate::progress::Progress;
use cache::Cache;
use client::{Client, Remote};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use tract_core::internal::*;

pub const SCHEME: &str = "hf://";

/// Fetches the model at `name` and its external data, all from one commit, and returns its path.
/// If the hub cannot be asked, the commit that was last fetched serves.
///
/// Each of `companions`, such as `tokenizer.json`, is put beside it if the repository has that file
/// beside the model or at its top.
pub fn fetch(name: &str, companions: &[&str], progress: &dyn Progress) -> TractResult<PathBuf> {
    let model = Name::parse(name).with_context(|| {
        format!("{name:?} is not of the form hf://OWNER/REPO/PATH or hf://OWNER/REPO@REVISION/PATH")
    })?;
    let (cache, client) = (Cache::new(&model.repository)?, Client::new(&model.repository, progress)?);
    let cached = cache.commit_of(&model.revision).filter(|commit| cache.file(commit, &model.file).is_file());
    let asked = match client::is_offline() {
        true => Err(anyhow!("HF_HUB_OFFLINE is set")),
        // With a copy at hand, waiting for the hub to come back is not worth it.
        false => client.describe(&model.revision, &model.file, cached.is_none()),
    };
    let snapshot = |commit, client| Snapshot { cache: &cache, commit, client };
    match (asked, cached) {
        (Ok(Some(remote)), cached) => {
            let latest = snapshot(remote.commit.clone(), Some(&client));
            let fetched = latest.store(&model.file, &remote).and_then(|()| latest.gather(&model, companions));
            match (fetched, cached) {
                (Ok(path), _) => {
                    // A cache that is read-only still serves.
                    let _ = cache.set_commit(&model.revision, &remote.commit);
                    Ok(path)
                }
                (Err(error), Some(commit)) => snapshot(commit, None).gather(&model, companions).or(Err(error)),
                (error, None) => error,
            }
        }
        (_, Some(commit)) => snapshot(commit, None).gather(&model, companions),
        (Ok(None), None) => bail!("{name} does not exist, or needs a token that grants access to it"),
        (Err(error), None) => Err(error.context("it is not in the cache")),
    }
    .with_context(|| format!("cannot download {name}"))
}

struct Name {
    /// `OWNER/REPO`.
    repository: String,
    revision: String,
    file: String,
}

impl Name {
    fn parse(name: &str) -> Option<Name> {
        let (owner, rest) = name.strip_prefix(SCHEME)?.split_once('/')?;
        let (repository, file) = rest.split_once('/')?;
        let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
        let (revision, file) = match file.strip_prefix("pr/").and_then(|rest| rest.split_once('/')) {
            Some((number, file)) if revision == "refs" => (format!("refs/pr/{number}"), file),
            _ => (percent_encoding::percent_decode_str(revision).decode_utf8().ok()?.into_owned(), file),
        };
        let name = Name { repository: format!("{owner}/{repository}"), revision, file: file.into() };
        (is_plain(&name.repository) && is_plain(&name.revision) && is_plain(&name.file)).then_some(name)
    }

    /// The path in the repository of a file beside the model.
    fn beside(&self, name: &str) -> String {
        let folders = self.file.rsplit_once('/').into_iter().map(|(folder, _)| folder);
        folders.chain(name.split('/').filter(|part| !matches!(*part, "" | "."))).collect::<Vec<_>>().join("/")
    }
}

/// Whether a path stays within the folder that it is joined to, on every system.
fn is_plain(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
}

/// The files of one commit. Without a client, only those that are in the cache.
struct Snapshot<'a> {
    cache: &'a Cache,
    commit: String,
    client: Option<&'a Client<'a>>,
}

impl Snapshot<'_> {
    /// Fetches what goes with a model that is in the cache, and returns the path to open it by.
    fn gather(&self, model: &Name, companions: &[&str]) -> TractResult<PathBuf> {
        let path = self.cache.file(&self.commit, &model.file);
        let parts = if model.file.ends_with(".index.json") { shards(&path)? } else { File::external_locations(&path)? };
        // Each file's path in the repository, and the path that the model expects it at.
        let mut files = vec![(model.file.clone(), model.file.clone())];
        for part in parts.iter().map(|part| model.beside(part)) {
            let place = if self.client.is_some() { "its repository" } else { "the cache" };
            ensure!(self.fetch(&part)?, "it needs {part:?}, which {place} lacks");
            files.push((part.clone(), part));
        }
        for &companion in companions {
            let beside = model.beside(companion);
            if self.fetch(&beside)? {
                files.push((beside.clone(), beside));
            } else if beside != companion && self.fetch(companion)? {
                files.push((companion.into(), beside));
            }
        }
        if files.iter().all(|(file, expected)| file == expected) {
            return Ok(path);
        }
        Ok(self.cache.arrange(&self.commit, &files)?.join(&model.file))
    }

    /// Says whether the file is now in the cache.
    fn fetch(&self, file: &str) -> TractResult<bool> {
        ensure!(is_plain(file), "{file:?} is not a path within the repository");
        if self.cache.file(&self.commit, file).is_file() {
            return Ok(true);
        }
        let Some(client) = self.client.filter(|_| !self.cache.is_known_absent(&self.commit, file)) else {
            return Ok(false);
        };
        match client.describe(&self.commit, file, true)? {
            Some(remote) => self.store(file, &remote).map(|()| true),
            None => {
                // This only saves asking again.
                let _ = self.cache.set_absent(&self.commit, file);
                Ok(false)
            }
        }
    }

    fn store(&self, file: &str, remote: &Remote) -> TractResult<()> {
        ensure!(remote.commit == self.commit, "the hub gave {file:?} of commit {}, not {}", remote.commit, self.commit);
        let client = self.client.context("the hub is not being asked")?;
        self.cache.store(&self.commit, file, &remote.etag, &|partial| client.download(file, remote, partial))
    }
}

/// The files that a safetensors index lists beside itself.
fn shards(index: &Path) -> TractResult<BTreeSet<String>> {
    let index: serde_json::Value =
        serde_json::from_slice(&std::fs::read(index)?).with_context(|| format!("{} is not JSON", index.display()))?;
    let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    Ok(names.filter_map(|shard| shard.as_str()).map(Into::into).collect())
}
