//! Models named `hf://OWNER/REPO/PATH`, fetched from huggingface.co into a cache.
//!
//! `HF_ENDPOINT` replaces the host, `HF_TOKEN` is sent to it, and the cache is the folder
//! `tract-quant` in `HF_HOME`. A file is fetched once; delete it from the cache to fetch it again.

use crate::onnx::File;
use crate::progress::Progress;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tract_core::internal::*;
use ureq::tls::{RootCerts, TlsConfig};

pub const SCHEME: &str = "hf://";

/// Fetches the model at `name` and its external data, and returns its path.
///
/// Each of `companions`, such as `tokenizer.json`, is put beside it if the repository has that file
/// beside the model or at its top.
pub fn fetch(name: &str, companions: &[&str], progress: &dyn Progress) -> TractResult<PathBuf> {
    let parts: Vec<&str> = name.strip_prefix(SCHEME).unwrap_or_default().split('/').collect();
    let plain = |part: &&str| !matches!(*part, "" | "." | "..") && !part.contains(['\\', ':']);
    ensure!(parts.len() >= 3 && parts.iter().all(plain), "{name:?} is not of the form hf://OWNER/REPO/PATH");
    let (repository, file) = (Repository::new(&parts[..2], progress)?, parts[2..].join("/"));
    let path = repository.folder.join(&file);
    let beside = |name: &str| [&parts[2..parts.len() - 1], &[name]].concat().join("/");
    ensure!(repository.download(&file, &path)?, "{name} does not exist, or needs an HF_TOKEN that grants access to it");
    let parts_of_it = if file.ends_with(".index.json") { shards(&path)? } else { File::external_locations(&path)? };
    for data in parts_of_it {
        ensure!(
            repository.download(&beside(&data), &path.with_file_name(&data))?,
            "{name} needs {data:?}, which its repository lacks"
        );
    }
    for companion in companions {
        let target = path.with_file_name(companion);
        let _found = repository.download(&beside(companion), &target)? || repository.download(companion, &target)?;
    }
    Ok(path)
}

/// The files that a safetensors index lists beside itself.
fn shards(index: &Path) -> TractResult<std::collections::BTreeSet<String>> {
    let index: serde_json::Value =
        serde_json::from_slice(&std::fs::read(index)?).with_context(|| format!("{} is not JSON", index.display()))?;
    let names =
        index["weight_map"].as_object().into_iter().flat_map(|map| map.values().filter_map(|shard| shard.as_str()));
    Ok(names.filter(|name| Path::new(name).file_name().is_some_and(|last| last == *name)).map(Into::into).collect())
}

struct Repository<'a> {
    agent: ureq::Agent,
    url: String,
    folder: PathBuf,
    progress: &'a dyn Progress,
}

impl<'a> Repository<'a> {
    fn new(name: &[&str], progress: &'a dyn Progress) -> TractResult<Repository<'a>> {
        let home = std::env::var_os("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
        let folder = home
            .context("there is no home folder to cache downloads in; set HF_HOME")?
            .join("tract-quant")
            .join(name.join("/"));
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        #[allow(deprecated, reason = "the other provider needs minutes more of C to be compiled")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider)
            .build();
        let agent =
            ureq::Agent::config_builder().tls_config(tls).timeout_connect(Some(Duration::from_secs(30))).build().into();
        Ok(Repository {
            agent,
            url: format!("{}/{}/resolve/main", endpoint.trim_end_matches('/'), escape(&name.join("/"))),
            folder,
            progress,
        })
    }

    /// Says whether the file is now at `target`.
    fn download(&self, file: &str, target: &Path) -> TractResult<bool> {
        if target.is_file() {
            return Ok(true);
        }
        let url = format!("{}/{}", self.url, escape(file));
        // ureq drops this header on a redirect, so the token goes to no other host.
        let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty());
        let request = token
            .iter()
            .fold(self.agent.get(&url), |get, token| get.header("Authorization", format!("Bearer {token}")));
        let body = match request.call() {
            Err(ureq::Error::StatusCode(401 | 403 | 404)) => return Ok(false),
            response => response.with_context(|| format!("cannot download {url}"))?.into_body(),
        };
        self.save(body, target).with_context(|| format!("cannot download {url} to {}", target.display()))?;
        Ok(true)
    }

    fn save(&self, body: ureq::Body, target: &Path) -> TractResult<()> {
        let folder = target.parent().context("a cached file has a folder")?;
        std::fs::create_dir_all(folder)?;
        self.progress.stage("downloading", body.content_length().unwrap_or(0));
        let (mut reader, mut partial, mut buffer) =
            (body.into_reader(), tempfile::NamedTempFile::new_in(folder)?, vec![0; 1 << 16]);
        while let len @ 1.. = reader.read(&mut buffer)? {
            partial.write_all(&buffer[..len])?;
            self.progress.advance(len as u64);
        }
        partial.persist(target)?;
        Ok(())
    }
}

fn escape(path: &str) -> String {
    let byte = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            char::from(byte).into()
        } else {
            format!("%{byte:02X}")
        }
    };
    path.bytes().map(byte).collect()
}
