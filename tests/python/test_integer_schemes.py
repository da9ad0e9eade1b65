"""The integer schemes against ONNX Runtime's QuantizeLinear, and whole files in them."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from graphs import node, noise, save
from onnx.helper import make_node
from test_forms import CASES

import onnx

SCHEMES = [
    f"int{bits}-{granularity}{symmetry}"
    for bits in (4, 8)
    for granularity in ("tensor", "channel", "block16", "block64")
    for symmetry in ("", "-asym")
]


def unpack(packed, bits):
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


@pytest.mark.parametrize("percentile", [None, 98])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_are_those_of_quantize_linear(judge, scheme, percentile):
    w, bits, symmetric = noise(11, 150) + 0.2, int(scheme[3]), not scheme.endswith("asym")
    model, name = save(judge, node("MatMul", "x w"), {"x": noise(1, 150)}, {"w": w.T}), scheme
    name += f"-p{percentile}" if percentile else ""
    report = judge.command("quantize", model, "--type", name, "--calibrate", "none")
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(report["files"][0]).graph.initializer}
    scales, middle = stored["w:scales"], 1 << (bits - 1)
    zeros = np.zeros(scales.shape, int) if symmetric else unpack(stored["w:zeros"], bits)[:, : scales.shape[1]]
    codes = unpack(stored["w:codes"], bits).reshape(11, -1)[:, :150].astype(int) - middle * symmetric
    assert report["tensors"][0]["format"] == name
    assert report["tensors"][0]["bytes"] == sum(array.nbytes for array in stored.values())

    block = int(scheme.split("block")[1][:2]) if "block" in scheme else 150
    first = w.ravel() if "tensor" in scheme else w[0, :block]
    tail = (100 - (percentile or 100)) / 2
    if symmetric:
        wanted = np.percentile(np.abs(first), 100 - 2 * tail, method="nearest") / (middle - 1)
    else:
        low, high = np.percentile(first, [tail, 100 - tail], method="nearest")
        wanted = (max(high, 0) - min(low, 0)) / (2 * middle - 1)
    assert scales[0, 0] == pytest.approx(wanted, rel=1e-5)

    kind = {4: [ml_dtypes.uint4, ml_dtypes.int4], 8: [np.uint8, np.int8]}[bits][symmetric]
    shape = () if "tensor" in scheme else (11,) if "channel" in scheme else scales.shape
    along = {"axis": 1, "block_size": block} if "block" in scheme else {"axis": 0}
    nodes = [make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **along), *node("Cast", "q", to=6)]
    parameters = {"s": scales.reshape(shape), "z": zeros.reshape(shape).astype(kind)}
    (expected,) = ort.InferenceSession(save(judge, nodes, {"x": w}, parameters, 21, 10)).run(None, {"x": w})
    assert np.array_equal(codes, expected)


@pytest.mark.parametrize(
    "scheme", ["int8-tensor-asym", "int8-channel", "int4-channel-asym", "int4-block16-asym", "int8-block64"]
)
@pytest.mark.parametrize("case", ["ragged", "gemm", "conv", "groups", "rows", "tied"])
def test_a_file_runs_here_packed_and_in_onnx_runtime(judge, case, scheme):
    nodes, x, weights = CASES[case]
    model, feed = save(judge, nodes, {"x": x}, weights), {"x": x}
    (output,) = judge.command("quantize", model, "--type", scheme, "--calibrate", "none")["files"]
    expanded = judge.at_every_level(output, feed)
    assert judge.error(judge.theirs(model, feed), expanded) < (0.03 if scheme.startswith("int8") else 0.2)
    assert judge.error(expanded, judge.ours(output, feed, "--activations", "f32")) < 1e-4
    assert judge.error(judge.theirs(output, feed), judge.ours(output, feed)) < 0.03
    assert [tensor["format"][:4] for tensor in judge.command("inspect", output)["tensors"]] == [scheme[:4]]
    judge.command("quantize", model, "--type", scheme, "-o", judge.folder / "m.nnef.tar")
    assert judge.error(expanded, judge.ours(judge.folder / "m.nnef.tar", feed, "--activations", "f32")) < 1e-4
