//! `hf://` models, from a stand-in for the hub on the loopback address.

use crate::graph::perceptron;
use crate::{Folder, command};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

/// Serves one model, and another that breaks off. Returns its address.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let (status, body, missing) = match request[0].split(' ').nth(1).unwrap() {
                "/owner/repo/resolve/main/onnx/my%20model.onnx" => (200, perceptron(32, 1).bytes(), 0),
                "/owner/repo/resolve/main/cut.onnx" => (200, vec![8; 50], 50),
                _ => (404, vec![], 0),
            };
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len() + missing
            )
            .unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    address
}

#[test]
fn a_hub_model_is_fetched_and_written_to_the_working_folder() {
    let (address, home, work) = (serve(), Folder::new(), Folder::new());
    let quantize = |name: &str| {
        let mut command = command(&["quantize", name, "--calibrate", "none"]);
        command.env("HF_ENDPOINT", &address).env("HF_HOME", home.path("")).env("NO_PROXY", "*").env_remove("HF_TOKEN");
        let output = command.current_dir(work.path("")).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    assert_eq!(quantize("hf://owner/repo/onnx/my model.onnx").0, 0);
    assert!(tract_quant::load(work.path("my model.q4.onnx")).is_ok());
    let failures = [
        ("absent.onnx", "does not exist"),
        ("cut.onnx", "cannot download"),
        ("cut.onnx", "cannot download"),
        ("../x.onnx", "not of the form"),
    ];
    for (file, cause) in failures {
        let (code, message) = quantize(&format!("hf://owner/repo/{file}"));
        assert!(code == 1 && message.contains(cause), "{message}");
    }
    assert_eq!(work.contents().len(), 1);
}
