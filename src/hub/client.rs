//! Asking the hub about a file, and downloading it.
//!
//! The `hf-hub` crate is not used. Its `ureq` client (0.4) has no read timeout and no way to set one,
//! retries neither its first request nor a download that ends early, and caches whatever bytes
//! arrive. Its later versions need an async runtime.

use super::cache::{home, is_commit, variable};
use crate::progress::Progress;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tract_core::internal::*;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

/// The waits between the attempts at one request.
const PAUSES_MS: [u64; 3] = [250, 1000, 3000];
const MAX_REDIRECTS: usize = 10;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

pub fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_ascii_lowercase()))
}

/// What the hub says of a file.
pub struct Remote {
    pub commit: String,
    /// Names the bytes. For a large file it is their SHA-256.
    pub etag: String,
    len: Option<u64>,
}

pub struct Client<'a> {
    agent: Agent,
    endpoint: String,
    repository: &'a str,
    token: Option<String>,
    progress: &'a dyn Progress,
}

/// Marks an error that another attempt would only repeat.
#[derive(Debug)]
struct Refused(StatusCode);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the hub answered {}", self.0)
    }
}

impl std::error::Error for Refused {}

impl<'a> Client<'a> {
    pub fn new(repository: &'a str, progress: &'a dyn Progress) -> TractResult<Client<'a>> {
        #[allow(deprecated, reason = "the other provider needs minutes more of C to be compiled")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider)
            .build();
        let patience = timeout("HF_HUB_DOWNLOAD_TIMEOUT", 30.0)?;
        let config = Agent::config_builder()
            .tls_config(tls)
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(patience)
            .timeout_per_read(patience);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let login =
            || fs::read_to_string(variable("HF_TOKEN_PATH").map(PathBuf::from).or(Some(home()?.join("token")))?).ok();
        let token =
            variable("HF_TOKEN").or_else(login).map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        Ok(Client {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository,
            token,
            progress,
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let [repository, file] = [self.repository, file].map(|path| utf8_percent_encode(path, ESCAPED_IN_PATH));
        format!("{}/{repository}/resolve/{}/{file}", self.endpoint, utf8_percent_encode(revision, ESCAPED))
    }

    fn authorized<T>(&self, request: RequestBuilder<T>) -> RequestBuilder<T> {
        self.token.iter().fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")))
    }

    /// `None` if the file does not exist, or is hidden from this user.
    pub fn describe(&self, revision: &str, file: &str, retry: bool) -> TractResult<Option<Remote>> {
        let (url, patience) = (self.url(revision, file), timeout("HF_HUB_ETAG_TIMEOUT", 10.0)?);
        let attempt = || {
            let mut url = url.clone();
            // The hub's own answer has the headers, and the storage that it may redirect to has not.
            for _ in 0..MAX_REDIRECTS {
                let request = self.agent.head(&url).config().max_redirects(0).timeout_global(patience).build();
                let response = self.authorized(request).call()?;
                if matches!(response.status().as_u16(), 401 | 403 | 404) {
                    return Ok(None);
                }
                if let Some(remote) = Remote::of(checked(&response)?) {
                    return Ok(Some(remote));
                }
                let next = header(&response, "location").and_then(|location| self.on_this_host(location));
                url = next.context("the answer names no commit, so it may be a proxy's or a login page")?;
            }
            bail!("it redirects more than {MAX_REDIRECTS} times")
        };
        with_retries(if retry { &PAUSES_MS } else { &[] }, attempt).with_context(|| format!("cannot reach {url}"))
    }

    fn on_this_host(&self, location: &str) -> Option<String> {
        let origin = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let path = location.strip_prefix(&origin).unwrap_or(location);
        (path.starts_with('/') && !path.starts_with("//")).then(|| origin + path)
    }

    /// Completes the file at `partial`, which may hold the start of it. Bytes that prove wrong are removed.
    pub fn download(&self, file: &str, remote: &Remote, partial: &Path) -> TractResult<()> {
        let url = self.url(&remote.commit, file);
        let attempt = || {
            self.append(&url, remote, partial)?;
            remote.verify(partial).inspect_err(|_| _ = fs::remove_file(partial))
        };
        with_retries(&PAUSES_MS, attempt).with_context(|| format!("cannot fetch {url}"))
    }

    fn append(&self, url: &str, remote: &Remote, partial: &Path) -> TractResult<()> {
        let held = partial.metadata().map_or(0, |file| file.len());
        let mut request = self.authorized(self.agent.get(url));
        if held > 0 && remote.len.is_some_and(|len| held < len) {
            request = request.header("Range", format!("bytes={held}-"));
        }
        let response = request.call()?;
        let resumes = checked(&response)?.status() == StatusCode::PARTIAL_CONTENT;
        let mut out = if resumes { File::options().append(true).open(partial) } else { File::create(partial) }?;
        self.progress.stage("downloading", response.body().content_length().unwrap_or(0));
        let mut reader =
            response.into_body().into_reader().take(remote.len.map_or(u64::MAX, |len| len.saturating_add(1)));
        each_chunk(&mut reader, |chunk| {
            self.progress.advance(chunk.len() as u64);
            out.write_all(chunk)
        })
    }
}

impl Remote {
    fn of(response: &Response<Body>) -> Option<Remote> {
        let commit = header(response, "x-repo-commit").filter(|commit| is_commit(commit))?;
        let own = |name| header(response, name).filter(|_| response.status().is_success());
        let etag = header(response, "x-linked-etag").or(own("etag"))?.trim_start_matches("W/").trim_matches('"');
        let len = header(response, "x-linked-size").or(own("content-length")).and_then(|len| len.parse().ok());
        // It becomes a file's name.
        let plain = !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        plain.then(|| Remote { commit: commit.into(), etag: etag.into(), len })
    }

    fn verify(&self, path: &Path) -> TractResult<()> {
        let (mut start, mut len, mut digest) = (vec![], 0, ring::digest::Context::new(&ring::digest::SHA256));
        each_chunk(&mut File::open(path)?, |chunk| {
            start.extend(chunk.iter().take(256 - start.len()).map(u8::to_ascii_lowercase));
            len += chunk.len() as u64;
            digest.update(chunk);
            Ok(())
        })?;
        let is_page =
            ["<!doctype html", "<html"].iter().any(|tag| start.trim_ascii_start().starts_with(tag.as_bytes()));
        ensure!(!is_page, "a web page came in its place, perhaps from a proxy");
        ensure!(self.len.is_none_or(|listed| listed == len), "it has {len} bytes, and the hub lists another size");
        let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(self.etag.len() != found.len() || self.etag == found, "its SHA-256 is not the one that the hub lists");
        Ok(())
    }
}

fn timeout(name: &str, default: f64) -> TractResult<Option<Duration>> {
    let seconds = variable(name).map_or(Some(default), |text| text.trim().parse().ok());
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.map(Some).with_context(|| format!("{name} is not a number of seconds"))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn checked(response: &Response<Body>) -> TractResult<&Response<Body>> {
    match response.status().as_u16() {
        408 | 429 | 500.. => bail!("the hub answered {}", response.status()),
        400.. => Err(Refused(response.status()).into()),
        _ => Ok(response),
    }
}

fn with_retries<T>(pauses_ms: &[u64], attempt: impl Fn() -> TractResult<T>) -> TractResult<T> {
    for &pause in pauses_ms {
        match attempt() {
            Err(error) if !error.is::<Refused>() => std::thread::sleep(Duration::from_millis(pause)),
            result => return result,
        }
    }
    attempt()
}

fn each_chunk(reader: &mut dyn Read, mut take: impl FnMut(&[u8]) -> std::io::Result<()>) -> TractResult<()> {
    let mut buffer = vec![0; 1 << 16];
    while let len @ 1.. = reader.read(&mut buffer)? {
        take(&buffer[..len])?;
    }
    Ok(())
}
