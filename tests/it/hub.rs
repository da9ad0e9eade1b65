//! `hf://` models, from a stand-in for the hub on the loopback address.

use crate::graph::perceptron;
use crate::{Folder, command};
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use tract_quant::tract_onnx::pb::StringStringEntryProto;

const OLD: &str = "1111111111111111111111111111111111111111";
const NEW: &str = "2222222222222222222222222222222222222222";

/// What happens to one download.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Busy,
    Cut,
    Stall,
    Page,
    Garble,
    /// The branch moves on to `NEW` while the file is sent.
    Push,
}

#[derive(Default)]
struct State {
    /// By commit and escaped path.
    files: BTreeMap<(&'static str, &'static str), Vec<u8>>,
    main: &'static str,
    faults: VecDeque<Fault>,
    down: bool,
    token: Option<&'static str>,
    /// The host that downloads are redirected to.
    storage: Option<&'static str>,
    /// Each request's lines, in lower case.
    requests: Vec<String>,
}

struct Hub {
    state: Arc<Mutex<State>>,
    address: String,
    home: Folder,
    work: Folder,
}

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A response's status, headers and body, and what goes wrong in sending it.
fn answer(state: &mut State, request: &str, path: &str, port: u16) -> (u16, String, Vec<u8>, Option<Fault>) {
    let bare = |status, headers: String| (status, headers, vec![], None);
    let (is_get, stored) = (request.starts_with("get"), path.strip_prefix("/storage"));
    if state.down {
        return bare(503, String::new());
    }
    let needs_token = stored.is_none() || state.storage == Some("127.0.0.1");
    if needs_token && state.token.is_some_and(|token| !request.contains(&format!("authorization: bearer {token}\n"))) {
        return bare(401, String::new());
    }
    if let Some(rest) = path.strip_prefix("/owner/renamed") {
        return bare(307, format!("Location: /owner/repo{rest}\r\n"));
    }
    let (revision, file) = stored.unwrap_or(path).trim_start_matches("/owner/repo/resolve/").split_once('/').unwrap();
    let commit = match revision {
        "main" => state.main,
        "v1" | "refs%2Fpr%2F3" => OLD,
        commit => commit,
    };
    let Some((_, body)) = state.files.iter().find(|(key, _)| **key == (commit, file)) else {
        return bare(404, String::new());
    };
    let (mut body, etag) = (body.clone(), sha256(body));
    if let (Some(host), None) = (state.storage, stored) {
        let listed =
            format!("X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}\r\n", body.len());
        return bare(302, format!("{listed}Location: http://{host}:{port}/storage{path}\r\n"));
    }
    let fault = if is_get { state.faults.pop_front() } else { None };
    let from = request.split_once("range: bytes=").map(|(_, range)| range.split_once('-').unwrap().0.parse().unwrap());
    match fault {
        Some(Fault::Busy) => return bare(429, String::new()),
        Some(Fault::Page) => body = b"\n<!DOCTYPE html><p>Sign in".into(),
        Some(Fault::Garble) => body[40] ^= 1,
        Some(Fault::Push) => state.main = NEW,
        _ => {}
    }
    let headers = format!("X-Repo-Commit: {commit}\r\nETag: \"{etag}\"\r\n");
    (if from.is_some() { 206 } else { 200 }, headers, body.split_off(from.unwrap_or(0)), fault)
}

fn respond(state: &Mutex<State>, mut stream: TcpStream) -> std::io::Result<()> {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (request, path) = (lines.join("\n").to_ascii_lowercase() + "\n", lines[0].split(' ').nth(1).unwrap());
    state.lock().unwrap().requests.push(request.clone());
    let (status, headers, body, fault) =
        answer(&mut state.lock().unwrap(), &request, path, stream.local_addr()?.port());
    write!(stream, "HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    let sent = if matches!(fault, Some(Fault::Cut | Fault::Stall)) { body.len() / 2 } else { body.len() };
    stream.write_all(&body[..if request.starts_with("get") { sent } else { 0 }])?;
    if fault == Some(Fault::Stall) {
        // Until the client gives up.
        stream.read_to_end(&mut vec![])?;
    }
    Ok(())
}

impl Hub {
    fn new() -> Hub {
        let files = [
            ((OLD, "model.onnx"), perceptron(32, 1).bytes()),
            ((NEW, "model.onnx"), perceptron(32, 2).bytes()),
            ((OLD, "onnx/my%20model.onnx"), perceptron(32, 1).bytes()),
            ((OLD, "tokenizer.json"), b"{}".into()),
        ];
        let state = Arc::new(Mutex::new(State { files: files.into(), main: OLD, ..State::default() }));
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                std::thread::spawn(move || respond(&state, stream));
            }
        });
        Hub { state, address, home: Folder::new(), work: Folder::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn downloads(&self) -> Vec<String> {
        self.state().requests.iter().filter(|request| request.starts_with("get")).cloned().collect()
    }

    fn run(&self, args: &[&str], variables: &[(&str, &str)]) -> Result<serde_json::Value, String> {
        let mut command = command(args);
        command.arg("--json").env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path(""));
        let output = command.envs(variables.iter().copied()).current_dir(self.work.path("")).output().unwrap();
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
    }

    /// The number of weights of a model, which tells the commits apart.
    fn weights(&self, name: &str, variables: &[(&str, &str)]) -> Result<usize, String> {
        let inspection = self.run(&["inspect", &format!("hf://owner/{name}")], variables)?;
        Ok(inspection["tensors"].as_array().unwrap().len())
    }

    fn cached(&self, path: &str) -> String {
        self.home.path(&format!("hub/models--owner--repo/{path}"))
    }
}

#[test]
fn a_model_goes_into_the_standard_cache_and_its_output_into_the_working_folder() {
    let hub = Hub::new();
    for _ in 0..2 {
        hub.run(&["quantize", "hf://owner/repo/onnx/my model.onnx", "--calibrate", "none"], &[]).unwrap();
    }
    assert_eq!(hub.downloads().len(), 2);
    assert!(tract_quant::load(hub.work.path("my model.q4.onnx")).is_ok());
    assert_eq!(std::fs::read(hub.work.path("tokenizer.json")).unwrap(), b"{}");
    assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), OLD);
    let bytes = std::fs::read(hub.cached(&format!("snapshots/{OLD}/onnx/my model.onnx"))).unwrap();
    assert_eq!(std::fs::read(hub.cached(&format!("blobs/{}", sha256(&bytes)))).unwrap(), perceptron(32, 1).bytes());
    assert!(!Path::new(&hub.cached(&format!("snapshots/{OLD}/onnx/tokenizer.json"))).exists());

    let elsewhere = hub.work.path("cache");
    assert_eq!(hub.weights("repo/model.onnx", &[("HF_HUB_CACHE", &elsewhere)]), Ok(2));
    assert!(Path::new(&elsewhere).join("models--owner--repo/refs/main").is_file());
}

#[test]
fn a_revision_picks_the_commit_and_a_branch_is_followed() {
    let hub = Hub::new();
    assert_eq!(hub.weights("repo/model.onnx", &[]), Ok(2));
    hub.state().main = NEW;
    assert_eq!(hub.weights("repo/model.onnx", &[]), Ok(3));
    for revision in ["v1", OLD, "refs/pr/3", "refs%2Fpr%2F3"] {
        assert_eq!(hub.weights(&format!("repo@{revision}/model.onnx"), &[]), Ok(2));
    }
    assert_eq!(hub.downloads().len(), 2);
}

#[test]
fn a_graph_and_its_data_come_from_one_commit() {
    let (hub, mut g) = (Hub::new(), perceptron(32, 1));
    let tensor = &mut g.proto.initializer[0];
    tensor.external_data.push(StringStringEntryProto { key: "location".into(), value: "data".into() });
    tensor.data_location = Some(1);
    let data = std::mem::take(&mut tensor.raw_data);
    hub.state().files.extend([
        ((OLD, "split.onnx"), g.bytes()),
        ((OLD, "data"), data.clone()),
        ((NEW, "data"), vec![0; 1024]),
    ]);
    hub.state().faults.push_back(Fault::Push);
    assert_eq!(hub.weights("repo/split.onnx", &[]), Ok(2));
    assert_eq!(hub.state().main, NEW);
    assert_eq!(std::fs::read(hub.cached(&format!("snapshots/{OLD}/data"))).unwrap(), data);
}

#[test]
fn the_cache_serves_when_the_hub_is_down_or_not_to_be_asked() {
    let (hub, offline) = (Hub::new(), [("HF_HUB_OFFLINE", "1")]);
    assert!(hub.weights("repo/model.onnx", &offline).unwrap_err().contains("HF_HUB_OFFLINE"));
    assert!(hub.state().requests.is_empty());
    assert_eq!(hub.weights("repo/model.onnx", &[]), Ok(2));
    hub.state().requests.clear();
    assert_eq!(hub.weights("repo/model.onnx", &offline), Ok(2));
    assert!(hub.state().requests.is_empty());
    hub.state().down = true;
    // This asks for companions too, of which the cache knows nothing.
    hub.run(&["quantize", "hf://owner/repo/model.onnx", "--calibrate", "none"], &[]).unwrap();
}

#[test]
fn the_token_follows_redirects_only_within_the_host() {
    let hub = Hub::new();
    hub.state().token = Some("made-up");
    hub.state().storage = Some("127.0.0.1");
    assert!(hub.weights("repo/model.onnx", &[]).unwrap_err().contains("token"));
    assert_eq!(hub.weights("renamed/model.onnx", &[("HF_TOKEN", "made-up")]), Ok(2));

    hub.home.write("token", "made-up\n");
    hub.state().storage = Some("localhost");
    assert_eq!(hub.weights("repo/model.onnx", &[]), Ok(2));
    let last = hub.downloads().pop().unwrap();
    assert!(last.contains("host: localhost") && !last.contains("made-up"), "{last}");
}

#[test]
fn a_download_is_retried_and_resumed() {
    let hub = Hub::new();
    hub.state().faults = [Fault::Busy, Fault::Cut, Fault::Stall].into();
    assert_eq!(hub.weights("repo/model.onnx", &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]), Ok(2));
    let resumed: Vec<bool> = hub.downloads().iter().map(|request| request.contains("range: ")).collect();
    assert_eq!(resumed, [false, false, true, true]);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::new();
    hub.state().faults = [Fault::Garble, Fault::Page, Fault::Page, Fault::Page].into();
    assert!(hub.weights("repo/model.onnx", &[]).unwrap_err().contains("web page"));
    assert_eq!(Path::new(&hub.cached("blobs")).read_dir().unwrap().count(), 0);
    assert_eq!(hub.weights("repo/model.onnx", &[]), Ok(2));
}

#[test]
fn names_that_lead_nowhere() {
    let hub = Hub::new();
    assert!(hub.weights("repo/absent.onnx", &[]).unwrap_err().contains("does not exist"));
    for name in ["repo/../x.onnx", "repo", "repo@/x.onnx", "repo@..%2F../x.onnx"] {
        assert!(hub.weights(name, &[]).unwrap_err().contains("not of the form"));
    }
    assert!(hub.work.contents().is_empty());
}
