"""The ONNX project's own node tests, against the outputs that come with them.

Each gives those outputs, or is refused and stands in node_refusals.txt. None may be wrong.
"""

import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx

WEIGHTS = {"MatMul": [1], "Gemm": [1, 2], "Conv": [1, 2], "ConvTranspose": [1, 2], "Gather": [0]}


# It counts as padding what a last window reaches past the padding. ONNX Runtime and PyTorch do not, nor does this.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def is_plain(case):
    """Whether an .npz file can hold its tensors, and they do not come from one generator's random numbers."""
    inputs, outputs = case.data_sets[0]
    arrays = all(isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 for x in [*inputs, *outputs])
    numbers = arrays and all(x.dtype.kind in "fiub" for x in [*inputs, *outputs])
    return numbers and inputs and not any(word in case.name for word in ["_expanded", "bernoulli", "training_dropout"])


def name_of(case):
    return case.name.removeprefix("test_")


with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in collect_testcases() if is_plain(case) and case.name != DISPUTED]
WEIGHTED = [case for case in CASES if [node.op_type in WEIGHTS for node in case.model.graph.node] == [True]]
LINES = Path(__file__).with_name("node_refusals.txt").read_text().splitlines()
REFUSALS = dict(line.split(maxsplit=1) for line in LINES if line and not line.startswith("#"))


def save(judge, case, constant):
    """Writes the model with the inputs at these positions made constant. Returns the others' values."""
    model, (inputs, _) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    feed = {each.name: np.asarray(value) for each, value in zip(model.graph.input, inputs, strict=True)}
    for position in sorted(set(constant) & set(range(len(inputs))), reverse=True):
        name = model.graph.input.pop(position).name
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    onnx.save(model, judge.folder / "model.onnx")
    return feed


def test_the_lists_fit_the_suite():
    assert {case.model.graph.node[0].op_type for case in WEIGHTED} == set(WEIGHTS)
    assert set(REFUSALS) <= set(map(name_of, CASES))


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_node(judge, case):
    inputs, outputs = case.data_sets[0]
    # Axes, shapes and bounds are constants in real exports.
    feed = save(judge, case, [at for at, value in enumerate(inputs) if at > 0 and value.dtype == np.int64])
    if cause := REFUSALS.get(name_of(case)):
        np.savez(judge.folder / "in.npz", **feed)
        files = ["--input", judge.folder / "in.npz", "--output", judge.folder / "out.npz"]
        return judge.refuses(["run", judge.folder / "model.onnx", *files], cause)
    found = judge.ours(judge.folder / "model.onnx", feed, "--threads", 1)
    for output, expected in zip(case.model.graph.output, map(np.asarray, outputs), strict=True):
        if expected.dtype.kind == "f":
            share = 4e-3 if expected.dtype == np.float16 else 1e-4
            slack = share * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found[output.name], expected, case.rtol, max(case.atol, slack), strict=True)
        else:
            np.testing.assert_array_equal(found[output.name], expected, strict=True)


@pytest.mark.parametrize("case", WEIGHTED, ids=name_of)
def test_node_with_quantized_weights(judge, case):
    feed, (_, (expected,)) = save(judge, case, WEIGHTS[case.model.graph.node[0].op_type]), case.data_sets[0]
    judge.command("quantize", judge.folder / "model.onnx", "--type", "q8_0")
    (found,) = judge.ours(judge.folder / "model.q8.onnx", feed).values()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max(initial=0))
