"""`quantize` on inputs whose scale the graph leaves open, and on samples that do not suit the model."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from graphs import noise, save
from onnx.helper import make_node

import onnx
from onnx import TensorProto, numpy_helper

MODELS = Path(__file__).parents[2] / "models"
DIGITS, IMAGES = MODELS / "digits.onnx", np.load(MODELS / "digits.npz")["image"]


def divergence(a, b):
    p, q = (x.astype(np.float64) - np.logaddexp.reduce(x.astype(np.float64), -1, keepdims=True) for x in (a, b))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def real_error(judge, model, quantized, feed):
    return divergence(judge.theirs(model, feed)["logits"], judge.ours(quantized, feed)["logits"])


def digits_taking(judge, top, folded, dtype):
    """The digits model for pixels from 0 to `top`, which it scales by a node or in its first weights."""
    model = onnx.load(DIGITS)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == first.input[1])
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) / (top if folded else 1), weight.name))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1 if folded else top), "top"))
    model.graph.node.insert(0, make_node("Div", ["floats", "top"], ["image"]))
    model.graph.node.insert(0, make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT))
    model.graph.input[0].name = "pixels"
    model.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    onnx.save(model, judge.folder / "variant.onnx")
    return judge.folder / "variant.onnx"


@pytest.mark.parametrize(
    "top, folded, dtype", [(255, False, np.float32), (255, True, np.float32), (255, False, np.uint8)]
)
def test_a_classifier_comes_out_the_same_whatever_its_pixels(judge, top, folded, dtype):
    usual = judge.command("quantize", DIGITS, "-o", judge.folder / "usual.onnx")
    model, output = digits_taking(judge, top, folded, dtype), judge.folder / "q.onnx"
    report = judge.command("quantize", model, "-o", output)
    error = real_error(judge, model, output, {"pixels": (IMAGES * top).astype(dtype)})
    assert error < min(0.01, 3 * report["error"])
    assert abs(report["quantized_bytes"] / usual["quantized_bytes"] - 1) < 0.1
    assert any("0 to 255" in check["inputs"] for check in report["checks"])
    assert not any("0 to 1" in check["inputs"] and "128" not in check["inputs"] for check in report["checks"])
    assert report["samples"] == sum(check["samples"] for check in report["checks"])
    assert report["error"] == max(check["error"] for check in report["checks"])


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda images: (images * 255).astype(np.uint8), "runs from 0 to 255"),
        (lambda images: images / 255, "look wrong"),
        (lambda images: images * np.nan, "NaN"),
    ],
)
def test_wrong_samples_are_named_and_give_the_file_of_no_flags(judge, spoil, cause):
    np.savez(judge.folder / "wrong.npz", image=spoil(IMAGES))
    judge.command("quantize", DIGITS, "-o", judge.folder / "usual.onnx")
    report = judge.command("quantize", DIGITS, "-o", judge.folder / "q.onnx", "--calibrate", judge.folder / "wrong.npz")
    assert report["inputs"] == "generated" and cause in report["notes"][0] and "wrong.npz" in report["notes"][0]
    usual, found = (onnx.load(judge.folder / name).graph for name in ["usual.onnx", "q.onnx"])
    assert usual == found


def test_one_nan_costs_one_sample(judge):
    images = IMAGES.copy()
    images[7, 0, 3, 3] = np.nan
    np.save(judge.folder / "images.npy", images)
    report = judge.command(
        "quantize", DIGITS, "-o", judge.folder / "q.onnx", "--calibrate", judge.folder / "images.npy"
    )
    assert report["inputs"] == "real" and report["samples"] == 32 and len(report["notes"]) == 1
    assert report["notes"][0].startswith("1 of the samples") and "NaN" in report["notes"][0]
    assert real_error(judge, DIGITS, judge.folder / "q.onnx", {"image": IMAGES}) < 0.01


def test_images_in_subfolders_need_no_configuration_and_other_files_are_named(judge):
    for index, image in enumerate(IMAGES[:80]):
        path = judge.folder / "images" / str(index % 10) / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.repeat((image[0, ::-1] * 255).astype(np.uint8), 3).tobytes()
        header = np.array([54 + len(pixels), 0, 54, 40, 8, 8, 24 << 16 | 1, 0, 0, 0, 0, 0, 0], "<u4")
        path.write_bytes(b"BM" + header.tobytes() + pixels)
    (judge.folder / "images" / "3" / "scan.tiff").write_bytes(b"II*")
    model, output = digits_taking(judge, 255, False, np.float32), judge.folder / "q.onnx"
    report = judge.command("quantize", model, "-o", output, "--calibrate", judge.folder / "images")
    notes = " ".join(report["notes"])
    assert report["inputs"] == "real" and "scan.tiff" in notes and "0 to 255" in notes
    assert real_error(judge, model, output, {"pixels": IMAGES * 255}) < 0.01


def test_a_file_beside_the_model_that_is_not_understood_is_named(judge):
    (judge.folder / "digits.onnx").write_bytes(DIGITS.read_bytes())
    (judge.folder / "preprocessor_config.json").write_text('{"colour": "blue"}')
    report = judge.command("quantize", judge.folder / "digits.onnx")
    assert "preprocessor_config.json" in report["notes"][0] and report["error"] is not None


def test_a_bias_that_cancels_the_mean_shows_that_pixels_are_never_negative(judge):
    weight, feed = np.abs(noise(16, 3, 3, 3)) / 2, {"x": np.zeros((1, 3, 32, 32), np.float32)}
    nodes = [make_node("Conv", ["x", "w", "b"], ["c"]), make_node("Conv", ["c", "v"], ["y"])]
    weights = {"w": weight, "b": -0.47 * weight.sum((1, 2, 3)), "v": noise(32, 16, 3, 3)}
    report = judge.command("quantize", save(judge, nodes, feed, weights))
    assert all(check["inputs"].endswith("from 0 to 1") for check in report["checks"])


def test_a_constant_output_does_not_make_the_others_dead(judge):
    nodes = [make_node("MatMul", ["x", "w"], ["y"]), make_node("Identity", ["fixed"], ["anchors"])]
    weights = {"w": noise(64, 64) / 2, "fixed": noise(10, 4)}
    report = judge.command("quantize", save(judge, nodes, {"x": noise(8, 64)}, weights, outputs="y anchors"))
    assert report["tensors"][0]["format"] == "q4_0" and report["error"] < 0.15


def test_dead_outputs_are_no_evidence(judge):
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("Sub", ["p", "far"], ["q"]),
        make_node("Relu", ["q"], ["y"]),
    ]
    report = judge.command(
        "quantize", save(judge, nodes, {"x": noise(8, 64)}, {"w": noise(64, 64), "far": np.float32(1e6)})
    )
    assert report["tensors"][0]["format"] == "q8_0" and report["verdict"].startswith("Not checked")


def test_a_stream_is_calibrated_on_its_own_state(judge):
    feed = {"x": noise(1, 64), "state": np.zeros((1, 1, 96), np.float32)}
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"]),
        make_node("MatMul", ["state", "r"], ["b"]),
        make_node("Add", ["a", "b"], ["sum"]),
        make_node("Tanh", ["sum"], ["t"]),
        # The state stays a hundred times smaller than numbers that are made up, and its weight makes up for that.
        make_node("Mul", ["t", "small"], ["next"]),
        make_node("MatMul", ["t", "v"], ["y"]),
    ]
    weights = {"w": noise(64, 96) / 3, "r": 20 * noise(96, 96), "v": noise(96, 32), "small": np.float32(0.01)}
    model = save(judge, nodes, feed, weights, outputs="y next")
    report = judge.command("quantize", model, "-o", judge.folder / "q.onnx", "--type", "q4_0")
    feed["x"] = 3 * feed["x"]
    feed["state"] = judge.theirs(model, feed)["next"]
    error = judge.error(judge.theirs(model, feed), judge.ours(judge.folder / "q.onnx", feed))
    assert 0.5 < report["error"] / error < 2


@pytest.mark.parametrize("flags", [[], ["--calibrate", "none"]])
def test_a_model_that_cannot_run_is_said_to_be_so_first(judge, flags):
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("NoSuchOp", ["p"], ["y"])]
    model = save(judge, nodes, {"x": noise(1, 64)}, {"w": noise(64, 64)})
    done = subprocess.run([os.environ["TRACT_QUANT"], "quantize", model, *flags], capture_output=True, text=True)
    first = done.stdout.splitlines()[0]
    assert done.returncode == 1 and first.startswith("This runtime cannot run the model") and "NoSuchOp" in first
    assert "safe" not in done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["large images", "wide weight"])
def test_the_memory_limit_holds(judge, kind):
    if kind == "large images":
        nodes = [
            make_node("Conv", ["x" if n == 0 else f"r{n - 1}", f"w{n}"], [f"c{n}"], pads=[1] * 4) for n in range(4)
        ]
        nodes += [make_node("Relu", [f"c{n}"], [f"r{n}" if n < 3 else "y"]) for n in range(4)]
        weights = {f"w{n}": noise(8 + n, 7 + n if n else 3, 3, 3) for n in range(4)}
        model = save(judge, nodes, {"x": np.zeros((1, 3, 640, 640), np.float32)}, weights)
    else:
        weights = {"w": noise(16_384, 64) / 40}
        model = save(judge, [make_node("MatMul", ["x", "w"], ["y"])], {"x": noise(16, 16_384)}, weights)
    report = judge.command("quantize", model, "--max-memory", "400MB")
    assert report["error"] is not None and report["peak_rss_bytes"] < 400e6
