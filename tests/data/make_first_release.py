#!/usr/bin/env python3
"""Has the first release's binary, named as the argument, write first_release/: files that must go on opening."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info, set_model_props

import onnx

FOLDER = Path(__file__).parent / "first_release"
FILES = {
    "q4.onnx": "q4_0",
    "q4.nnef.tar": "q4_0",
    "int4.onnx": "int4-channel-asym",
    "int4.nnef.tar": "int4-block32-asym",
}

rng = np.random.default_rng(0)
shapes = {"kernel": (40, 4, 3, 3), "table": (12, 40), "head": (40, 9), "bias": (9,)}
weights = [onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f"), name) for name, shape in shapes.items()]
nodes = [
    make_node("Conv", ["image", "kernel"], ["maps"], pads=[1, 1, 1, 1]),
    make_node("Relu", ["maps"], ["active"]),
    make_node("ReduceMean", ["active"], ["pooled"], axes=[2, 3], keepdims=0),
    make_node("Gather", ["table", "ids"], ["rows"]),
    make_node("Add", ["pooled", "rows"], ["sum"]),
    make_node("Gemm", ["sum", "head", "bias"], ["y"]),
]
inputs = [make_tensor_value_info("image", 1, ["batch", 4, 6, 6]), make_tensor_value_info("ids", 7, ["batch"])]
graph = make_graph(nodes, "g", inputs, [make_tensor_value_info("y", 1, ["batch", 9])], weights)
model = make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8)
set_model_props(model, {"licence": "kept"})
arrays = {"image": rng.normal(size=(2, 4, 6, 6)).astype("f"), "ids": np.array([3, 11])}

FOLDER.mkdir(exist_ok=True)
with tempfile.TemporaryDirectory() as scratch:
    source, feed, result = (f"{scratch}/{name}" for name in ["m.onnx", "in.npz", "out.npz"])
    onnx.save(model, source)
    np.savez(feed, image=arrays["image"], ids=arrays["ids"])
    for name, kind in FILES.items():
        subprocess.run([sys.argv[1], "quantize", source, "--type", kind, "-o", FOLDER / name], check=True)
        subprocess.run(
            [sys.argv[1], "run", FOLDER / name, "-i", feed, "-o", result, "--activations", "f32"], check=True
        )
        arrays[name] = np.load(result)["y"]
np.savez(FOLDER / "arrays.npz", allow_pickle=False, **arrays)
