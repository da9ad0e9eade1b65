"""Models and files as people really have them, where the judge or the tools are Python's."""

import os
import resource
import signal
import subprocess
import time

import ml_dtypes
import numpy as np
import pytest
from graphs import check, node, noise, save
from onnx.helper import make_node, make_tensor_value_info

import onnx


def test_bfloat16(judge):
    x, w = noise(3, 64), noise(64, 9).astype(ml_dtypes.bfloat16)
    nodes = [make_node("Cast", ["x"], ["h"], to=16), make_node("MatMul", ["h", "w"], ["p"]), *node("Cast", "p", to=1)]
    report = judge.command("quantize", save(judge, nodes, {"x": x}, {"w": w}), "--type", "q8_0")
    expected = {"y": x @ w.astype(np.float32)}
    assert report["tensors"][0]["format"] == "q8_0"
    assert judge.error(expected, judge.ours(judge.folder / "model.q8.onnx", {"x": x})) < 0.02


def test_two_names_for_one_dimension_and_stale_shapes(judge):
    nodes = [make_node("Add", ["a", "b"], ["s"]), make_node("MatMul", ["s", "w"], ["p"]), *node("Add", "p a")]
    feed = {"a": noise(3, 5, 32), "b": noise(3, 5, 32) + 1}
    model = onnx.load(path := save(judge, nodes, feed, {"w": noise(32, 32)}))
    for value, names in zip(model.graph.input, [["batch", "seq len"], ["N", "?"]], strict=True):
        for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            dim.dim_param = name
    onnx.save(model, path)
    check(judge, path, feed, flags=())
    longer = {name: noise(1, 11, 32) for name in feed}
    expected = judge.theirs(path, longer)
    model.graph.value_info.append(make_tensor_value_info("p", 1, [1, 7, 32]))
    onnx.save(model, path)
    assert judge.error(expected, judge.ours(path, longer)) < 1e-5


def test_computed_constants_do_not_harm_the_output(judge):
    angles = np.outer(np.arange(64), np.arange(33)) * 2 * np.pi / 64
    mel = np.maximum(0, 1 - np.abs(np.arange(33)[:, None] - np.linspace(1, 31, 12)) / 2.5) * 0.03
    nodes = [
        make_node("MatMul", ["x", "dft"], ["f"]),
        make_node("Mul", ["f", "f"], ["power"]),
        make_node("MatMul", ["power", "mel"], ["bands"]),
        *node("Log", "bands"),
    ]
    feed, weights = {"x": noise(9, 64)}, {"dft": np.cos(angles).astype(np.float32), "mel": mel.astype(np.float32)}
    judge.command("quantize", model := save(judge, nodes, feed, weights))
    assert judge.error(judge.theirs(model, feed), judge.ours(judge.folder / "model.q4.onnx", feed)) < 1e-4


def test_external_data_in_several_files_and_past_four_gigabytes(judge):
    feed, weights = {"x": noise(3, 64)}, {"a": noise(64, 32), "b": noise(32, 9)}
    path = save(judge, [make_node("MatMul", ["x", "a"], ["h"]), *node("MatMul", "h b")], feed, weights)
    expected, model = judge.theirs(path, feed), onnx.load(path)
    for tensor, offset in zip(model.graph.initializer, [(1 << 32) + 4096, 3], strict=True):
        with (judge.folder / f"{tensor.name}.bin").open("wb") as file:
            file.seek(offset)
            file.write(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, f"{tensor.name}.bin", offset, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    assert judge.command("quantize", path, "--type", "q8_0")["peak_rss_bytes"] < 200e6
    assert judge.error(expected, judge.ours(judge.folder / "model.q8.onnx", feed)) < 0.02


@pytest.fixture
def large(judge):
    """A command that takes a while, and an earlier output in its way."""
    nodes = [make_node("MatMul", [f"h{n}" if n else "x", f"w{n}"], [f"h{n + 1}"]) for n in range(8)]
    weights = {f"w{n}": noise(1024, 1024) + n for n in range(8)}
    model = save(judge, [*nodes, *node("Identity", "h8")], {"x": noise(1, 1024)}, weights)
    (judge.folder / "model.q4.onnx").write_bytes(b"earlier")
    return [os.environ["TRACT_QUANT"], "quantize", model, "--calibrate", "none"]


def test_a_killed_run_leaves_the_old_output_or_the_whole_new_one(judge, large):
    output, start = judge.folder / "model.q4.onnx", time.monotonic()
    subprocess.run(large, check=True, capture_output=True)
    whole, duration = output.read_bytes(), time.monotonic() - start
    for moment in np.random.default_rng(0).uniform(0, duration, 10):
        output.write_bytes(b"earlier")
        with subprocess.Popen(large, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(moment)
            process.kill()
        assert output.read_bytes() in (b"earlier", whole)
    subprocess.run(large, check=True, capture_output=True)
    assert sorted(path.name for path in judge.folder.rglob("*.onnx")) == ["model.onnx", "model.q4.onnx"]


@pytest.mark.parametrize("name", ["model.q4.onnx", "model.nnef.tar"])
def test_running_out_of_space_leaves_every_file_as_it_was(judge, large, name):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    before = {path: path.read_bytes() for path in judge.folder.iterdir()}
    done = subprocess.run([*large, "-o", judge.folder / name], capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1 and "cannot write" in done.stderr
    assert {path: path.read_bytes() for path in judge.folder.iterdir()} == before


def test_the_threads_are_those_that_the_process_may_use(large):
    command = [large[0], "bench", large[2], "--runs", "1", "--json"]
    one = {min(os.sched_getaffinity(0))}
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert '"threads":1' in done.stdout
