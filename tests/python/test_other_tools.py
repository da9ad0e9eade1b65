"""What other quantizers write runs here, and stays packed."""

import logging

import ml_dtypes
import numpy as np
import pytest
from graphs import node, noise, save
from onnx.helper import make_node
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

import onnx

logging.disable(logging.WARNING)


def agrees(judge, model, feed, packed, exact=1e-4, expected=None):
    expected = expected or judge.theirs(model, feed, exact=True)
    tensors = judge.command("inspect", model)["tensors"]
    assert sum(tensor["format"].startswith(("int", "q")) for tensor in tensors) == packed
    assert judge.error(expected, judge.ours(model, feed, "--activations", "f32")) < exact
    assert judge.error(expected, judge.ours(model, feed)) < max(0.02, exact)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("block", [16, 32, 128, 256])
@pytest.mark.parametrize("bits", [4, 8])
def test_other_tools_blocks(judge, bits, block, zero_points):
    rng, k, n = np.random.default_rng(0), 300, 21
    blocks = -(-k // block)
    weights = {"b": rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8), "s": noise(n, blocks) / 2**bits}
    if zero_points:
        weights["z"] = rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    nodes = node(
        "MatMulNBits", " ".join(["x", *weights]), domain="com.microsoft", K=k, N=n, bits=bits, block_size=block
    )
    feed = {"x": noise(9, k)}
    model = save(judge, nodes, feed, weights)
    agrees(judge, model, feed, 1)
    judge.command("quantize", model, "--calibrate", "none", "-o", judge.folder / "m.nnef.tar")
    assert judge.error(judge.ours(model, feed), judge.ours(judge.folder / "m.nnef.tar", feed)) == 0


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("groups", "packed"), [("ordered", 1), ("shuffled", 1), ("uneven", 0)])
def test_columns_that_pick_their_scales(judge, groups, packed, zero_points):
    rng, ordered = np.random.default_rng(0), np.arange(96) // 32
    g_idx = {"ordered": ordered, "shuffled": rng.permutation(ordered), "uneven": rng.integers(0, 3, 96)}[groups]
    weights = {"b": rng.integers(0, 256, (21, 3, 16), np.uint8), "s": noise(21, 3), "g": g_idx.astype(np.int32)}
    weights |= {"z": rng.integers(0, 256, (21, 2), np.uint8), "c": noise(21)}
    inputs, feed = ["x", "b", "s", "z" * zero_points, "g", "c"], {"x": noise(2, 5, 96)}
    nodes = [make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", K=96, N=21, block_size=32)]
    # ONNX Runtime 1.32 ignores packed zero points beside a g_idx, so it is given the same ones as floats.
    points = np.stack([weights["z"] & 15, weights["z"] >> 4], -1).reshape(21, 4)[:, :3].astype(np.float32)
    expected = judge.theirs(save(judge, nodes, feed, weights | {"z": points}), feed)
    agrees(judge, save(judge, nodes, feed, weights), feed, packed, expected=expected)


@pytest.mark.parametrize("zero_points", [False, True])
def test_two_bits(judge, zero_points):
    rng, feed = np.random.default_rng(0), {"x": noise(5, 90)}
    weights = {"b": rng.integers(0, 256, (21, 3, 8), np.uint8), "s": noise(21, 3)}
    weights |= {"z": rng.integers(0, 256, (21, 1), np.uint8)} if zero_points else {}
    nodes = node("MatMulNBits", " ".join(["x", *weights]), domain="com.microsoft", K=90, N=21, bits=2, block_size=32)
    agrees(judge, save(judge, nodes, feed, weights), feed, 0)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits", "shape", "scales", "zeros", "axes", "packed"),
    [
        (ml_dtypes.int4, 4, (40, 6), (3, 6), (3, 6), (0, 0), 0),
        (ml_dtypes.uint4, 4, (6, 40), (6, 3), (6, 3), (1, 1), 0),
        (ml_dtypes.uint4, 4, (4, 20, 6), (4, 2, 6), (4, 2, 6), (2, -2), 0),
        (np.uint8, 4, (6, 20), (6, 3), (6, 2), (0, 1), 1),
        (np.uint8, 8, (6, 40), (6, 3), (6, 3), (0, 1), 1),
        (np.uint8, 4, (6, 2, 16), (6, 2, 2), (6, 2, 1), (0, 2), 0),
        (np.uint8, 2, (6, 16), (6, 4), (6, 1), (0, 1), 0),
    ],
)
def test_other_forms_of_tables(judge, kind, bits, shape, scales, zeros, axes, packed, zero_points):
    rng, limits, feed = np.random.default_rng(0), ml_dtypes.iinfo(kind), {"x": np.array([[3, -1, 0]])}
    codes, points = (rng.integers(limits.min, limits.max + 1, size).astype(kind) for size in [shape, zeros])
    weights = {"t": codes, "s": noise(*scales)} | ({"z": points} if zero_points else {})
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    nodes = node("GatherBlockQuantized", " ".join(["t", "x", *list(weights)[1:]]), domain="com.microsoft", **attributes)
    agrees(judge, save(judge, nodes, feed, weights, 21, 10), feed, packed)


def test_codes_packed_for_a_gpu_are_refused(judge):
    nodes = node("MatMulNBits", "x b s", domain="com.microsoft", K=32, N=8, block_size=32, weight_prepacked=1)
    model = save(judge, nodes, {"x": noise(2, 32)}, {"b": np.ones((8, 1, 16), np.uint8), "s": noise(8, 1)})
    judge.refuses(["bench", model], "weight_prepacked")


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("kind", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
def test_tables(judge, kind, block, zero_points):
    rng, limits, blocks = np.random.default_rng(0), ml_dtypes.iinfo(kind), -(-75 // block)
    width = blocks * block if kind is np.uint8 else 75
    weights = {"t": rng.integers(limits.min, limits.max + 1, (9, width)).astype(kind), "s": noise(9, blocks)}
    if zero_points:
        weights["z"] = rng.integers(limits.min, limits.max + 1, (9, blocks)).astype(kind)
    inputs, feed = " ".join(["t", "x", *list(weights)[1:]]), {"x": np.array([[3, -1, 0]])}
    nodes = node("GatherBlockQuantized", inputs, domain="com.microsoft", block_size=block, bits=limits.bits)
    agrees(judge, save(judge, nodes, feed, weights, 21, 10), feed, 1)


@pytest.mark.parametrize("kind", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("scales", "attributes", "packed"),
    [
        ((), {}, 1),
        ((21,), {"axis": 1}, 1),
        ((70,), {"axis": 0}, 0),
        ((3, 21), {"axis": 0, "block_size": 32}, 1),
        ((5, 21), {"axis": -2, "block_size": 16}, 1),
        ((7, 21), {"axis": 0, "block_size": 10}, 0),
        ((70, 2), {"axis": 1, "block_size": 16}, 0),
    ],
)
def test_dequantize_linear(judge, kind, scales, attributes, packed):
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(kind)
    codes, zeros = (np.asarray(rng.integers(limits.min, limits.max + 1, s)).astype(kind) for s in [(70, 21), scales])
    weights = {"q": codes, "s": np.asarray(rng.uniform(0.01, 0.1, scales), np.float32), "z": zeros}
    feed = {"x": noise(5, 70)}
    for inputs in ["q", "s"], ["q", "s", "z"]:
        nodes = [make_node("DequantizeLinear", inputs, ["w"], **attributes), *node("MatMul", "x w")]
        agrees(judge, save(judge, nodes, feed, {name: weights[name] for name in inputs}, 21, 10), feed, packed)


def network(judge):
    nodes = [
        make_node("Conv", ["x", "k", "b"], ["c"], pads=[1, 1, 1, 1]),
        make_node("Relu", ["c"], ["r"]),
        make_node("Reshape", ["r", "shape"], ["f"]),
        *node("MatMul", "f w"),
    ]
    weights = {"k": noise(8, 3, 3, 3), "b": noise(8), "shape": np.array([-1, 64]), "w": noise(64, 20)}
    feed = {"x": noise(2, 3, 8, 8)}
    model = onnx.load(save(judge, nodes, feed, weights, 21, 10))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [16, 20]))
    onnx.save(model, judge.folder / "model.onnx")
    return judge.folder / "model.onnx", feed


@pytest.mark.parametrize("per_channel", [False, True])
def test_static_int8(judge, per_channel):
    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return feeds.pop() if feeds else None

    (model, feed), output = network(judge), judge.folder / "qdq.onnx"
    feeds = [feed]
    quantization.quantize_static(model, output, Reader(), per_channel=per_channel)
    agrees(judge, output, feed, 2, exact=0.003)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [quantization.QuantType.QInt8, quantization.QuantType.QUInt8])
def test_dynamic_int8(judge, kind, per_channel):
    (model, feed), output = network(judge), judge.folder / "dynamic.onnx"
    ops = ["MatMul", "Conv"] if kind == quantization.QuantType.QUInt8 else ["MatMul"]
    quantization.quantize_dynamic(model, output, ops, per_channel=per_channel, weight_type=kind, reduce_range=True)
    # ONNX Runtime rounds the activations to 255 steps over their range, and we do not.
    agrees(judge, output, feed, 1, exact=0.007)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", [quantization.QuantFormat.QOperator, quantization.QuantFormat.QDQ])
def test_four_bit_quantizer(judge, form, symmetric):
    (model, feed), output = network(judge), judge.folder / "q4.onnx"
    config = DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=symmetric, quant_format=form)
    quantizer = MatMulNBitsQuantizer(onnx.load(model), algo_config=config)
    quantizer.process()
    onnx.save(quantizer.model.model, output)
    agrees(judge, output, feed, 1)
