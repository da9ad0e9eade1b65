"""The ONNX project's own node tests, with their weights made constant."""

import re
import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx

WEIGHTS = {"MatMul": [1], "Gemm": [1, 2], "Conv": [1, 2], "ConvTranspose": [1, 2], "Gather": [0]}

with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in collect_testcases() if [n.op_type in WEIGHTS for n in case.model.graph.node] == [True]]


def test_every_op_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(WEIGHTS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: re.sub("^test_", "", case.name))
def test_node(judge, case):
    model, ((inputs, (expected,)),) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets
    feed = dict(zip([i.name for i in model.graph.input], inputs, strict=True))
    for position in sorted(WEIGHTS[model.graph.node[0].op_type], reverse=True):
        if position < len(inputs):
            name = model.graph.input.pop(position).name
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(feed.pop(name)), name))
    onnx.save(model, judge.folder / "model.onnx")
    judge.command("quantize", judge.folder / "model.onnx", "--type", "q8_0")
    (found,) = judge.ours(judge.folder / "model.q8.onnx", feed).values()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max(initial=0))
