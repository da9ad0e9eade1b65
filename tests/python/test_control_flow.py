"""Weights inside If, Loop and Scan, and shapes that only a run can tell."""

import numpy as np
import pytest
from graphs import check, node, noise, save
from onnx.helper import make_graph, make_node
from onnx.helper import make_tensor_value_info as value

from onnx import TensorProto

BOOL, FLOAT, INT64 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT64


@pytest.mark.parametrize("trips", [0, 1, 3, 50])
@pytest.mark.parametrize("output", ["last", "grown", "stacked"])
def test_loop(judge, trips, output):
    nodes = [
        make_node("MatMul", ["h", "w"], ["p"]),
        make_node("Add", ["p", "x"], ["s"]),
        make_node("Tanh", ["s"], ["next"]),
        make_node("Concat", ["all", "next"], ["longer"], axis=0),
        make_node("Identity", ["next"], ["each"]),
        make_node("Less", ["i", "stop"], ["more"]),
    ]
    inputs = [value("i", INT64, []), value("c", BOOL, []), value("h", FLOAT, [2, 32]), value("all", FLOAT, [None, 32])]
    outputs = [value("more", BOOL, []), value("next", FLOAT, [2, 32]), value("longer", FLOAT, [None, 32])]
    body = make_graph(nodes, "body", inputs, [*outputs, value("each", FLOAT, [2, 32])])
    names = ["y" if name == output else name for name in ["last", "grown", "stacked"]]
    feed, weights = {"x": noise(2, 32), "n": np.array(trips)}, {"w": noise(32, 32) / 3, "stop": np.array(4)}
    model = save(
        judge, [make_node("Loop", ["n", "go", "x", "x"], names, body=body)], feed, weights | {"go": np.array(True)}
    )
    if trips == 0 and output == "stacked":
        assert judge.ours(model, feed)["y"].shape == (0, 2, 32)
    else:
        check(judge, model, feed)


@pytest.mark.parametrize("backwards", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_scan(judge, axis, backwards):
    nodes = [
        make_node("MatMul", ["item", "w"], ["p"]),
        make_node("Add", ["p", "h"], ["next"]),
        make_node("Relu", ["next"], ["each"]),
    ]
    inputs = [value("h", FLOAT, [3, 9]), value("item", FLOAT, [3, 32])]
    body = make_graph(nodes, "body", inputs, [value("next", FLOAT, [3, 9]), value("each", FLOAT, [3, 9])])
    along = {"scan_input_axes": [axis], "scan_output_axes": [1 - axis], "scan_input_directions": [backwards]}
    along["scan_output_directions"] = [axis]
    scan = make_node("Scan", ["h0", "x"], ["last", "y"], body=body, num_scan_inputs=1, **along)
    feed = {"x": noise(5, 3, 32).swapaxes(0, axis).copy()}
    check(judge, save(judge, [scan], feed, {"w": noise(32, 9), "h0": noise(3, 9)}), feed)


@pytest.mark.parametrize("cached", [False, True])
def test_a_merged_graph_is_calibrated_and_its_branches_may_differ_in_shape(judge, cached):
    first = make_graph([make_node("MatMul", ["x", "w"], ["a"])], "first", [], [value("a", FLOAT, None)])
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("Concat", ["past", "p"], ["b"], axis=0)]
    later = make_graph(nodes, "later", [], [value("b", FLOAT, None)])
    feed = {"x": noise(40, 64), "past": noise(5, 9), "cached": np.array([cached])}
    model = save(judge, node("If", "cached", then_branch=later, else_branch=first), feed, {"w": noise(64, 9)})
    check(judge, model, feed, flags=())
    assert 0 < judge.command("quantize", model)["error"] < 0.2


@pytest.mark.parametrize("length", [2, 5, 9])
def test_a_length_that_comes_from_the_data_and_padding_that_may_crop(judge, length):
    nodes = [
        make_node("Range", ["zero", "n", "one"], ["steps"]),
        make_node("Shape", ["steps"], ["len"]),
        make_node("Cast", ["len"], ["real"], to=FLOAT),
        make_node("Squeeze", ["real"], ["limit"]),
        make_node("Range", ["start", "limit", "step"], ["again"]),
        make_node("Sub", ["len", "five"], ["extra"]),
        make_node("Concat", ["none", "extra"], ["pads"], axis=0),
        make_node("Pad", ["x", "pads"], ["fitted"]),
        *node("Add", "again fitted"),
    ]
    numbers = {"zero": 0, "one": 1, "five": [5], "none": [0], "start": np.float32(0), "step": np.float32(1)}
    feed = {"n": np.array(length), "x": noise(5)}
    model = save(judge, nodes, feed, {name: np.array(number) for name, number in numbers.items()})
    assert judge.error(judge.theirs(model, feed), judge.ours(model, feed)) < 1e-6
