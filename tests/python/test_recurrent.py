"""RNN, GRU and LSTM against ONNX Runtime, in float and as written."""

import numpy as np
import pytest
from graphs import check, noise, save
from onnx.helper import make_node

import onnx

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ["x", "w", "r", "b", "lengths", "h", "c", "p"]
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"]
ACTIVATIONS += ["Softsign", "Softplus"]


def layer(op, optional="b", steps=6, batch=3, size=21, dtype=np.float32, **attributes):
    """A node, its feed and its weights."""
    rng, directions = np.random.default_rng(size), 1 + (attributes.get("direction") == "bidirectional")
    rows, state = GATES[op] * size, (directions, batch, size)
    shapes = {"x": (steps, batch, 40), "w": (directions, rows, 40), "r": (directions, rows, size), "h": state}
    shapes |= {"b": (directions, 2 * rows), "c": state, "p": (directions, 3 * size)}
    deviations = {"x": 1, "r": 0.6 / size**0.5}
    values = {name: rng.normal(0, deviations.get(name, 0.12), shape).astype(dtype) for name, shape in shapes.items()}
    values["lengths"] = rng.permutation(np.linspace(0, steps, batch)).astype(np.int32)
    given = ["x", "w", "r", *optional.split()]
    inputs = [name * (name in given) for name in INPUTS[: 8 if op == "LSTM" else 6]]
    outputs = ["y", "last", "cells"][: 2 + (op == "LSTM")]
    node = make_node(op, inputs, outputs, hidden_size=size, **attributes)
    fed = [name for name in ["x", "lengths", "h", "c"] if name in inputs]
    return (
        node,
        {name: values[name] for name in fed},
        {name: values[name] for name in inputs if name and name not in fed},
    )


def saved(judge, node, feed, weights):
    return save(judge, [node], feed, weights, outputs=" ".join(filter(None, node.output)))


def agrees(judge, node, feed, weights, tolerance=2e-5):
    model = saved(judge, node, feed, weights)
    assert judge.error(judge.theirs(model, feed), judge.ours(model, feed)) < tolerance
    return model


def drawn(seed):
    rng, op = np.random.default_rng(seed), list(GATES)[seed % 3]
    attributes = {"direction": ["forward", "reverse", "bidirectional"][seed // 3 % 3]}
    attributes |= {"clip": 0.6} if rng.random() < 0.3 else {}
    attributes |= {
        name: int(rng.integers(2)) for name in {"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(op, [])
    }
    optional = " ".join(name for name in INPUTS[3:] if rng.random() < 0.6)
    return layer(op, optional, size=int(rng.choice([12, 21, 64])), **attributes)


@pytest.mark.parametrize("seed", range(36))
def test_layers_in_float_and_in_every_file(judge, seed):
    node, feed, weights = drawn(seed)
    model = agrees(judge, node, feed, weights)
    check(judge, model, feed, sites=2)
    written, archive = judge.folder / "quantized.onnx", judge.folder / "q.nnef.tar"
    judge.command("quantize", model, "--type", "q4_0", "--calibrate", "none", "-o", archive)
    assert judge.error(*(judge.ours(path, feed, "--activations", "f32") for path in [written, archive])) < 1e-5
    for path in written, archive:
        assert [(t["op"], t["format"]) for t in judge.command("inspect", path)["tensors"]] == [
            (node.op_type, "q4_0")
        ] * 2


@pytest.mark.parametrize("seed", range(9))
def test_weights_that_are_inputs(judge, seed):
    node, feed, weights = drawn(seed)
    agrees(judge, node, feed | weights, {})


@pytest.mark.parametrize("kernel", [[], ["--kernel", "portable", "--threads", "3"]])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(judge, name, kernel):
    parameters = {"activation_alpha": [0.25, 0.7], "activation_beta": [0.45, 0.4]}
    node, feed, weights = layer("LSTM", activations=["HardSigmoid", name, "Tanh"], **parameters)
    model = saved(judge, node, feed, weights)
    assert judge.error(judge.theirs(model, feed), judge.ours(model, feed, *kernel)) < 2e-5


def test_each_direction_has_its_own_activations(judge):
    agrees(judge, *layer("RNN", direction="bidirectional", activations=["Relu", "Tanh"]))
    agrees(judge, *layer("GRU", direction="bidirectional", activations=["Sigmoid", "Relu", "HardSigmoid", "Softsign"]))


@pytest.mark.parametrize("op", GATES)
def test_batch_first(judge, op):
    """ONNX Runtime has only the other layout, so it is given the same values in that."""
    node, feed, weights = layer(op, "b h c lengths", direction="bidirectional")
    expected = judge.theirs(saved(judge, node, feed, weights), feed)
    node.attribute.append(onnx.helper.make_attribute("layout", 1))
    feed = {name: np.moveaxis(value, -2, 0) if value.ndim > 1 else value for name, value in feed.items()}
    found = judge.ours(saved(judge, node, feed, weights), feed)
    assert judge.error({name: np.moveaxis(value, -2, 0) for name, value in expected.items()}, found) < 2e-5


def test_small_values_keep_their_precision(judge):
    node, feed, weights = layer("RNN", "", steps=1)
    feed["x"] *= 1e-6
    expected = np.tanh(feed["x"].astype(np.float64) @ weights["w"][0].T)
    assert np.allclose(judge.ours(saved(judge, node, feed, weights), feed)["last"], expected, rtol=1e-3, atol=1e-12)


def test_half_precision_and_an_output_left_out(judge):
    node, feed, weights = layer("LSTM", "b h", dtype=np.float16)
    node.output[0] = ""
    check(judge, agrees(judge, node, feed, weights, 1e-3), feed, sites=2, exact=2e-3)


@pytest.mark.parametrize("op", GATES)
def test_any_batch_and_length_with_calibration(judge, op):
    node, feed, weights = layer(op, steps=40, batch=16, size=32, direction="bidirectional")
    feed["x"] += 1
    path = saved(judge, node, feed, weights)
    model = onnx.load(path)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["steps", "batch"], strict=False):
        dim.dim_param = name
    onnx.save(model, path)
    np.savez(judge.folder / "samples.npz", **feed)
    for shape in [(1, 1, 40), (9, 2, 40)]:
        assert judge.error(judge.theirs(path, {"x": noise(*shape)}), judge.ours(path, {"x": noise(*shape)})) < 2e-5
    check(judge, path, feed, sites=2, flags=("--calibrate", judge.folder / "samples.npz"))


def test_gates_that_the_graph_reorders(judge):
    node, feed, weights = layer("LSTM", size=8)
    weights |= {"stored": weights.pop("w")[0], "zero": np.array([0])} | {f"at{i}": np.array([8 * i]) for i in range(5)}
    nodes = [make_node("Slice", ["stored", f"at{i}", f"at{i + 1}", "zero"], [f"gate{i}"]) for i in range(4)]
    nodes += [make_node("Concat", [f"gate{i}" for i in [0, 3, 1, 2]], ["joined"], axis=0)]
    model = save(judge, [*nodes, make_node("Unsqueeze", ["joined", "zero"], ["w"]), node], feed, weights)
    check(judge, model, feed, sites=2)
    assert "stored" not in [tensor.name for tensor in onnx.load(judge.folder / "quantized.onnx").graph.initializer]


def test_what_does_not_fit_is_named(judge):
    def refused(node, feed, weights, *causes):
        np.savez(judge.folder / "in.npz", **feed)
        model = saved(judge, node, feed, weights)
        judge.refuses(["run", model, "-i", judge.folder / "in.npz", "-o", judge.folder / "out.npz"], *causes)

    refused(*layer("RNN", activations=["Mystery"]), "Mystery")
    refused(*layer("GRU", direction="sideways"), "sideways")
    node, feed, weights = layer("LSTM", "lengths h")
    refused(node, feed | {"lengths": np.array([1, 7, 2], np.int32)}, weights, "6 steps", "length 7")
    refused(node, feed | {"h": noise(1, 2, 21)}, weights, "[1, 2, 21]", "[1, 3, 21]")
    refused(node, feed, weights | {"r": noise(1, 80, 21)}, "[80, 21]")
