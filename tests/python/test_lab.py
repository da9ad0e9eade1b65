"""The laboratory against NumPy and the gguf package."""

import struct
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from graphs import node, noise, save
from onnx.helper import make_node
from safetensors.numpy import save_file

W = noise(24, 96)
X = (noise(400, 12) @ noise(12, 96) + noise(400, 96) / 20) * np.geomspace(0.1, 10, 96, dtype=np.float32)


def f32bin(path, array):
    path.write_bytes(struct.pack("<2q", *array.shape) + array.tobytes())
    return path


def scores(judge, *flags):
    return {row["name"]: row for row in judge.command("lab", "compare", *flags)["approaches"]}


@pytest.fixture
def files(judge):
    np.save(judge.folder / "x.npy", X)
    return "--weights", f32bin(judge.folder / "w.f32bin", W), "--inputs", judge.folder / "x.npy"


def test_plain_rounding_is_the_gguf_packages(judge, files):
    rows = scores(judge, *files)
    for name, kind, bits in [
        ("q4_0", gguf.GGMLQuantizationType.Q4_0, 4.5),
        ("q8_0", gguf.GGMLQuantizationType.Q8_0, 8.5),
    ]:
        change = gguf.dequantize(gguf.quantize(W, kind), kind).astype(np.float64) - W
        expected = [bits, np.sqrt(np.mean(change**2)), np.sqrt(np.mean((X @ change.T) ** 2))]
        assert [rows[name][key] for key in ("bpw", "rmse", "matmul_error")] == pytest.approx(expected, rel=1e-9)
    ladder = [rows[name]["ratio"] for name in ("q4_0", "q4_0-search", "q4_0-importance", "q4_0-feedback", "q8_0")]
    assert ladder[0] == 1 > max(ladder[1:3]) and min(ladder[1:3]) > 1.5 * ladder[3] > ladder[4]
    assert [name for name, row in rows.items() if row["held_out"]] == ["q4_0-importance", "q4_0-feedback"]
    assert rows["q6_k"]["rmse"] < rows["q5_k"]["rmse"] < rows["q4_k"]["rmse"]


def test_a_learner_is_scored_on_rows_that_it_did_not_see(judge, files):
    np.save(judge.folder / "x.npy", np.concatenate([X[:300], np.zeros((100, 96))]))
    rows = scores(judge, *files, "--approach", "q4_0-search,q4_0-feedback")
    assert rows["q4_0-feedback"]["matmul_error"] == 0 < rows["q4_0-search"]["matmul_error"]


def test_importance_from_each_kind_of_file(judge, files):
    sums, flat, old, new = (X**2).sum(0), judge.folder / "flat", judge.folder / "old", judge.folder / "new"
    flat.write_bytes(sums.tobytes())
    entries = [
        struct.pack("<i", 1) + name + struct.pack("<2i", 7, 96) + v.tobytes()
        for name, v in [(b"v", sums[::-1]), (b"w", sums)]
    ]
    old.write_bytes(struct.pack("<i", 2) + b"".join(entries))
    writer = gguf.GGUFWriter(new, "imatrix")
    writer.add_array("imatrix.datasets", ["a", "b"])
    for name, array in [("v.in_sum2", sums[::-1].copy()), ("w.counts", np.ones(1, np.float32)), ("w.in_sum2", sums)]:
        writer.add_tensor(name, array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    rows = [scores(judge, *files, "--importance", path)["q4_0-importance"] for path in (flat, old, new)]
    assert rows[0] == rows[1] == rows[2] and not rows[0]["held_out"]
    assert (
        scores(judge, *files, "--importance", new, "--importance-entry", "v")["q4_0-importance"]["ratio"]
        > rows[0]["ratio"]
    )
    flat.write_bytes(sums[:90].tobytes())
    judge.refuses(["lab", "compare", *files, "--importance", flat], "flat", "90 columns")


def test_every_source_of_a_weight_gives_the_same_row(judge, files):
    expected, inputs = scores(judge, *files)["int4-channel"], files[2:]
    (judge.folder / "set").mkdir()
    np.save(judge.folder / "set/w.npy", np.asfortranarray(W.astype(">f8")))
    save_file({"layer.w": W, "other": noise(3, 96)}, judge.folder / "m.safetensors")
    nodes = [make_node("Neg", ["x"], ["n"]), *node("MatMul", "n w")]
    model = save(judge, nodes, {"x": X}, {"w": W.T})
    np.savez(judge.folder / "sample.npz", x=-X)
    for flags in [
        (judge.folder / "set", *inputs),
        (judge.folder / "m.safetensors", "--tensor", "*.w", *inputs),
        (model, "--tensor", "w", "--samples", judge.folder / "sample.npz"),
    ]:
        assert scores(judge, "--weights", *flags)["int4-channel"] == expected
    judge.refuses(["lab", "compare", "--weights", model, "--tensor", "nothing"], "model.onnx", "matches no")
    (judge.folder / "w.f32bin").write_bytes(files[1].read_bytes()[:-4])
    judge.refuses(["lab", "compare", *files], "w.f32bin", "disagrees")


def test_generators_are_seeded_and_the_plot_is_a_picture(judge):
    small, plot = ("--rows", 32, "--cols", 256, "--input-rows", 64), judge.folder / "plot.svg"
    rows = {name: scores(judge, "--weights", name, *small) for name in ("gaussian", "laplace", "uniform", "offset")}
    assert rows["uniform"]["q4_0"]["rmse"] < rows["gaussian"]["q4_0"]["rmse"] < rows["laplace"]["q4_0"]["rmse"]
    assert rows["offset"]["int4-block32-asym"]["ratio"] < 0.7
    assert rows["gaussian"] == scores(judge, *small, "--plot", plot) != scores(judge, *small, "--seed", 1)
    assert set(rows["gaussian"]) <= {element.text for element in ElementTree.parse(plot).iter()}


def test_matvec(judge):
    results = judge.command("lab", "matvec", "--rows", 1000, "--cols", 1000)["results"]
    assert [result["backend"] for result in results] == ["f32", "cpu"] and 0 < results[1]["relative_error"] < 0.02
