"""Small ONNX models, built in the tests."""

import numpy as np
from onnx.helper import (
    make_graph,
    make_model,
    make_node,
    make_opsetid,
    make_tensor_value_info,
    np_dtype_to_tensor_dtype,
)

import onnx
from onnx import TensorProto, numpy_helper


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) * 0.3).astype(dtype)


def save(judge, nodes, feed, weights, opset=17, ir_version=8, functions=(), extra_inputs=(), outputs="y", **options):
    inputs = [make_tensor_value_info(k, np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()]
    initializers = [v if isinstance(v, TensorProto) else numpy_helper.from_array(v, k) for k, v in weights.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    graph = make_graph(nodes, "g", [*inputs, *extra_inputs], results, initializers)
    opsets = [make_opsetid("", opset), make_opsetid("com.microsoft", 1), make_opsetid("local", 1)]
    model = make_model(graph, opset_imports=opsets, ir_version=ir_version, functions=functions)
    onnx.helper.set_model_props(model, {"licence": "kept"})
    onnx.save(model, judge.folder / "model.onnx", **options)
    return judge.folder / "model.onnx"


def check(judge, model, feed, sites=1, flags=("--calibrate", "none"), exact=1e-4):
    expected, output = judge.theirs(model, feed), judge.folder / "quantized.onnx"
    for kind, tolerance in [("q8_0", 0.02), ("q4_0", 0.2)]:
        report = judge.command("quantize", model, "--type", kind, "-o", output, *flags)
        assert [tensor["format"] for tensor in report["tensors"]] == [kind] * sites
        expanded = judge.at_every_level(output, feed)
        assert judge.error(expected, expanded) < tolerance
        assert judge.error(expanded, judge.ours(output, feed, "--activations", "f32")) < exact
        assert judge.error(judge.theirs(output, feed), judge.ours(output, feed)) < 0.03
    assert {entry.key: entry.value for entry in onnx.load(output).metadata_props}["licence"] == "kept"


def node(op, inputs, **attributes):
    return [make_node(op, inputs.split(), ["y"], **attributes)]
