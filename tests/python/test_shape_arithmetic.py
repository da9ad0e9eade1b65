"""Random graphs that compute with their own lengths. The symbolic plan, the fixed one and ONNX Runtime must agree.

SHAPE_CASES sets how many graphs are drawn.
"""

import os
import random

import numpy as np
import onnxruntime as ort
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

import onnx
from onnx import TensorProto, numpy_helper

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
SIZES = [(0, 3), (1, 1), (2, 1), (1, 5), (3, 4), (6, 6), (7, 2), (5, 0), (21, 9), (4, 14)]


class Drawing:
    """Numbers are int64 vectors of one element, and tensors are float matrices."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = random.Random(seed), [], []
        self.tensors = ["x"]
        self.numbers = [self.length("x", axis) for axis in (0, 1)]
        for _ in range(self.random.randint(3, 9)):
            if self.random.random() < 0.55:
                self.numbers.append(self.new_number())
            else:
                self.tensors.append(self.new_tensor())
                self.numbers.append(self.length(self.tensors[-1], self.random.randint(0, 1)))

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def pick(self, *values):
        return self.constant([self.random.choice(values)])

    def length(self, tensor, axis):
        return self.op("Gather", self.op("Shape", tensor), self.constant([axis]))

    def recent(self, values):
        return self.random.choice(values[-3:] if self.random.random() < 0.7 else values)

    def number(self):
        return self.recent(self.numbers) if self.random.random() < 0.7 else self.pick(-7, -2, -1, 0, 1, 2, 3, 10)

    def between(self, low, high):
        return self.op("Min", self.op("Max", self.number(), self.constant([low])), self.constant([high]))

    def new_number(self):
        op, choice, a, b = self.op, self.random.choice, self.recent(self.numbers), self.number()
        match choice(["plain", "plain", "plain", "divide", "divide", "sign", "compare", "int32", "float"]):
            case "plain":
                return op(choice(["Add", "Sub", "Sub", "Mul", "Min", "Max"]), *choice([(a, b), (b, a)]))
            case "divide":
                kind, attributes = choice([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
                positive = op("Add", op("Abs", b), self.constant([1]))
                return op(kind, a, choice([positive, self.pick(2, 3, 8), self.pick(2, 4, -3)]), **attributes)
            case "sign":
                return op(choice(["Neg", "Neg", "Abs"]), a)
            case "compare":
                test = op(choice(["Equal", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]), a, b)
                return op("Where", test, self.number(), self.number())
            case "int32":
                narrow = op(choice(["Add", "Mul", "Sub"]), op("Cast", a, to=INT32), self.constant([3], np.int32))
                return op("Cast", narrow, to=INT64)
            case _:
                real = op("Div", op("Cast", a, to=FLOAT), self.constant([choice([2, 3, 7])], np.float32))
                return op("Cast", op(choice(["Floor", "Ceil"]), real), to=INT64)

    def new_tensor(self):
        op, choice, x, axis = self.op, self.random.choice, self.recent(self.tensors), self.random.randint(0, 1)
        one, along = self.constant([1]), self.constant([axis])
        match choice(["slice", "slice", "slice", "pad", "join", "add", "reshape", "tile", "range", "found", "split"]):
            case "slice":
                step = choice([1, 1, 1, 2, 3, -1, -2])
                end = choice([self.number(), self.number(), self.pick(100, 2**63 - 1 if step > 0 else -(2**63))])
                return op("Slice", x, self.number(), end, along, self.constant([step]))
            case "pad":
                amounts = op("Concat", self.pick(0, 1), self.between(-1, 9), axis=0)
                return op("Pad", x, amounts, "", along, mode=choice(["constant", "constant", "edge"]))
            case "join":
                return op("Concat", x, self.recent(self.tensors), axis=axis)
            case "add":
                return op(choice(["Add", "Sub", "Mul"]), x, self.recent(self.tensors))
            case "reshape":
                return op("Reshape", x, op("Concat", self.number(), self.pick(-1), axis=0))
            case "tile":
                return op("Tile", x, op("Concat", self.between(0, 3), one, axis=0))
            case "range":
                ends = [op("Squeeze", self.number()) for _ in range(2)]
                row = op("Cast", op("Range", *ends, self.constant(choice([1, 1, 2, -1, -3]))), to=FLOAT)
                return op("Expand", row, op("Concat", self.between(0, 4), one, axis=0))
            case "found":
                return op("Cast", op("NonZero", op("Greater", x, self.constant(0, np.float32))), to=FLOAT)
            case _:
                first = op("Div", self.length(x, axis), self.pick(2, 3))
                widths = op("Concat", first, op("Sub", self.length(x, axis), first), axis=0)
                self.nodes.append(make_node("Split", [x, widths], [f"v{len(self.nodes)}{h}" for h in "ab"], axis=axis))
                return choice(self.nodes[-1].output)

    def joins_fit(self, x, outputs):
        """ONNX Runtime also joins empty tensors whose other lengths differ, which the specification forbids."""
        shapes = {name: value.shape for name, value in outputs.items()} | {"x": x.shape}
        joins = [node for node in self.nodes if node.op_type == "Concat" and node.output[0] in self.tensors]
        return all(len({shapes[name][1 - node.attribute[0].i] for name in node.input}) == 1 for node in joins)

    def save(self, path, shape):
        outputs = [onnx.ValueInfoProto(name=name) for name in self.numbers[2:] + self.tensors[1:]]
        graph = make_graph(self.nodes, "g", [make_tensor_value_info("x", FLOAT, shape)], outputs, self.constants)
        onnx.save(make_model(graph, opset_imports=[make_opsetid("", 18)], ir_version=8), path)
        return path


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHAPE_CASES", 60))))
def test_every_plan_agrees_with_onnx_runtime(judge, seed):
    drawing, folder = Drawing(seed), judge.folder
    symbolic, expected = drawing.save(folder / "symbolic.onnx", ["a", "b"]), {}
    (folder / "inputs").mkdir()
    for size in SIZES:
        x = np.random.default_rng(size).integers(-4, 5, size).astype(np.float32)
        try:
            right = judge.theirs(symbolic, {"x": x}, exact=True)
        except (ort.capi.onnxruntime_pybind11_state.Fail, ort.capi.onnxruntime_pybind11_state.InvalidArgument):
            continue
        if drawing.joins_fit(x, right):
            expected[size] = x, right
            np.savez(folder / "inputs" / f"{size}.npz", x=x)
    if not expected:
        pytest.skip("the graph is valid at none of the sizes")
    judge.command("run", symbolic, "--input", folder / "inputs", "--output", folder / "outputs", "--threads", 1)
    for size, (x, right) in expected.items():
        fixed = judge.ours(drawing.save(folder / "fixed.onnx", size), {"x": x}, "--threads", 1)
        for found in (fixed, np.load(folder / "outputs" / f"{size}.npz")):
            for name, wanted in right.items():
                np.testing.assert_array_equal(found[name], wanted, f"{name} at {size}", strict=True)
