"""Graphs whose lengths tract's algebra cannot prove, or would get wrong, each at several sizes."""

import numpy as np
import pytest
from graphs import noise
from onnx.helper import make_sparse_tensor

import onnx
from onnx import numpy_helper

INT32, INT64 = onnx.TensorProto.INT32, onnx.TensorProto.INT64

SQUEEZE_IF_ONE = """
    n = Shape<start = 1, end = 2>(x)  lone = Equal(n, one)
    s = If(lone) <then_branch = a () => (a) { a = Squeeze(x, one) }, else_branch = b () => (b) { b = Identity(x) }>
    y = MatMul(s, w)"""

# By name: the inputs, the nodes, and the shapes of the inputs in each run.
CASES = {
    "unnamed dimensions": ("float[None, None] x", "y = Relu(x)", [[(2, 3)], [(4, 4)]]),
    "dimensions of -1": ('float["-1", "-1"] x', "s = Shape(x)  y = Reshape(x, s)", [[(2, 3)]]),
    "one name with two sizes": (
        "float[n, 32] x, float[n, 32] z",
        "c = Concat<axis = 0>(x, z)  y = MatMul(c, w)",
        [[(2, 32), (2, 32)], [(2, 32), (3, 32)], [(0, 32), (5, 32)]],
    ),
    "a name that is a sum": (
        'float[1, n] x, float[1, m] z, float[1, "m + 1"] v',
        "y = Concat<axis = 1>(x, z, v)",
        [[(1, 3), (1, 4), (1, 5)], [(1, 3), (1, 4), (1, 7)]],
    ),
    "two names that broadcast": (
        "float[a, 32] x, float[b, 32] z",
        "p = MatMul(x, square)  y = Add(p, z)",
        [[(3, 32), (3, 32)], [(1, 32), (4, 32)], [(4, 32), (1, 32)]],
    ),
    "a U-Net's join": (
        "float[n, 4, h, w] x",
        """p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  u = Resize(p, , double)
        c = Concat<axis = 1>(x, u)  y = Conv(c, kernel)""",
        [[(1, 4, 6, 8)], [(2, 4, 12, 4)]],
    ),
    "a shape that goes through int32": (
        "float[b, t, 32] x",
        f"""s = Shape(x)  n = Cast<to = {INT32}>(s)  h = Slice(n, zero, two)  p = ReduceProd(h)
        r = Cast<to = {INT64}>(p)  t = Concat<axis = 0>(r, minus)  f = Reshape(x, t)  y = MatMul(f, w)""",
        [[(2, 3, 32)], [(1, 1, 32)]],
    ),
    "int32 lengths as a result": (
        "float[a, b] x",
        f"s = Shape(x)  n = Cast<to = {INT32}>(s)  y = Mul(n, n)",
        [[(2, 3)]],
    ),
    "slices that pass the end": ("float[t] x", "y = Slice(x, one, eight)", [[(20,)], [(8,)], [(3,)], [(1,)], [(0,)]]),
    "an open end written as a billion": ("float[t] x", "y = Slice(x, one, billion)", [[(5,)], [(9,)]]),
    "padding to a multiple": (
        "float[t] x",
        "s = Shape(x)  n = Neg(s)  m = Mod(n, eight)  p = Concat<axis = 0>(zero, m)  y = Pad(x, p)",
        [[(11,)], [(16,)], [(1,)]],
    ),
    "padding that wraps": ("float[t] x", 'p = Concat<axis = 0>(two, eight)  y = Pad<mode = "wrap">(x, p)', [[(9,)]]),
    "a length that equals a constant": ("float[a, b] x", "s = Shape(x)  y = Equal(s, two)", [[(2, 3)], [(3, 2)]]),
    "a squeeze with no axes": ("float[n, 3, 1] x", "y = Squeeze(x)", [[(2, 3, 1)], [(1, 3, 1)]]),
    "a squeeze of what the run finds": ("float[n] x", "at = NonZero(x)  y = Squeeze(at)", [[(5,)], [(2,)]]),
    "branches that differ in rank": ("float[b, c, 32] x", SQUEEZE_IF_ONE, [[(2, 3, 32)], [(2, 1, 32)], [(5, 1, 32)]]),
    "a length that depends on the data": (
        "float[n] x",
        "r = Relu(x)  at = NonZero(r)  s = Shape<start = 1>(at)  h = Div(s, two)  y = Slice(x, h, s)",
        [[(9,)], [(1,)], [(30,)]],
    ),
    "a sequence of pieces": (
        "float[t, 32] x",
        "p = MatMul(x, square)  s = SplitToSequence<axis = 1>(p, width)  a = SequenceAt(s, last)  y = Mul(a, a)",
        [[(4, 32)], [(1, 32)]],
    ),
    "a loop that fills a sequence": (
        "float[t, 32] x",
        """rows = SplitToSequence<keepdims = 0>(x)  n = SequenceLength(rows)  none = SequenceEmpty()
        all = Loop(n, , none) <body = b (int64 i, bool c, before) => (bool d, after) {
            d = Identity(c)  row = SequenceAt(rows, i)  p = MatMul(row, w)  after = SequenceInsert(before, p) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)""",
        [[(3, 32)], [(5, 32)]],
    ),
    "a sparse initializer": ("float[n, 3] x", "y = Add(x, sparse)", [[(2, 3)]]),
    "powers of integers": ("float[a, b] x", "s = Shape(x)  m = Neg(s)  y = Pow(m, two)", [[(2, 3)]]),
    "a mean of tensors": ("float[n, 3] x, float[3] z", "y = Mean(x, z, x)", [[(2, 3), (3,)]]),
}

# These alone cannot be typed before their inputs arrive.
DEFERRED = {"a loop that fills a sequence"}


def build(judge, inputs, nodes):
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {nodes} }}")
    numbers = {"zero": [0], "one": [1], "two": [2], "eight": [8], "minus": [-1], "billion": [10**9]}
    numbers |= {"width": 16, "last": -1, "double": np.float32([1, 1, 2, 2])}
    weights = {"w": noise(32, 9), "square": noise(32, 32), "kernel": noise(8, 8, 3, 3)}
    used = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    for name in used & (numbers | weights).keys():
        model.graph.initializer.append(numpy_helper.from_array(np.array((numbers | weights)[name]), name))
    if "sparse" in used:
        values, indices = numpy_helper.from_array(noise(2), "sparse"), numpy_helper.from_array(np.array([0, 5]))
        model.graph.sparse_initializer.append(make_sparse_tensor(values, indices, [2, 3]))
    onnx.save(model, judge.folder / "model.onnx")
    return judge.folder / "model.onnx", [value.name for value in model.graph.input]


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime_at_every_size(judge, name):
    inputs, nodes, runs = CASES[name]
    (model, names), small = build(judge, inputs, nodes), judge.folder / "small.onnx"
    assert bool(judge.command("inspect", model)["deferred"]) == (name in DEFERRED)
    judge.command("quantize", model, "-o", small, "--type", "q8_0", "--calibrate", "none")
    for shapes in runs:
        feed = {key: noise(*shape) + at for at, (key, shape) in enumerate(zip(names, shapes, strict=True))}
        expected = judge.theirs(model, feed, exact=True)["y"]
        for path, tolerance in [(model, 1e-5), (small, 0.05)]:
            np.testing.assert_allclose(judge.ours(path, feed)["y"], expected, atol=tolerance, strict=True)


def test_sizes_that_do_not_fit_are_given_as_numbers(judge):
    model, _ = build(judge, *CASES["a U-Net's join"][:2])
    np.savez(judge.folder / "in.npz", x=noise(1, 4, 7, 8))
    run = ["run", model, "-i", judge.folder / "in.npz", "-o", judge.folder / "out.npz"]
    judge.refuses(run, 'node "c" (Concat): cannot join shapes [1, 4, 7, 8] and [1, 4, 6, 8] along axis 1')


def test_nnef_keeps_the_conditions_and_refuses_what_a_run_decides(judge):
    archive, flags = judge.folder / "model.nnef.tar", ["--type", "q8_0", "--calibrate", "none"]
    model, _ = build(judge, *CASES["padding to a multiple"][:2])
    judge.refuses(["quantize", model, "-o", archive, *flags], "computed in the run", "write ONNX instead")
    model, _ = build(judge, *CASES["branches that differ in rank"][:2])
    judge.command("quantize", model, "-o", archive, *flags)
    feed = {"x": noise(2, 3, 32)}
    assert judge.error(judge.theirs(model, feed), judge.ours(archive, feed)) < 0.02
    np.savez(judge.folder / "in.npz", x=noise(2, 1, 32))
    judge.refuses(["run", archive, "-i", judge.folder / "in.npz", "-o", judge.folder / "no.npz"], "a length of 1")


def test_inspect_names_all_that_is_missing(judge):
    nodes = """a = Mystery(x)  b = Mystery(a)  c = Pad<mode = "spiral">(b, two)  d = Relu<leak = 1>(c)
        e = Cast<to = 17>(d)  y = Abs(e, e)"""
    model, _ = build(judge, "float[n] x", nodes)
    missing = judge.command("inspect", model)["unsupported"]
    assert missing == [
        'Abs with input 1 (node "y")',
        'Mystery (node "a" and 1 more)',
        'Pad with mode = spiral (node "c")',
        'Relu with attribute leak (node "d")',
        'element type f8 (17) (node "e")',
    ]
    judge.refuses(["bench", model], *missing)
