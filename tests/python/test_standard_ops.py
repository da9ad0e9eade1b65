"""Random forms of the standard ops against ONNX Runtime, with fixed and with free sizes.

FUZZ_CASES sets the number of cases of each kind.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.reference import ReferenceEvaluator
from standard_cases import KINDS, Case, Constant, Draw, ints

import onnx

CASES = int(os.environ.get("FUZZ_CASES", 12))


def save(judge, case, free=False):
    """Writes a model of the one node, and returns it with its feed. If `free`, each length has a name of its own."""
    names = ["" if value is None else f"x{at}" for at, value in enumerate(case.inputs)]
    given = [(name, value) for name, value in zip(names, case.inputs, strict=True) if name]
    feed = {name: np.asarray(value) for name, value in given if not isinstance(value, Constant)}
    constants = [onnx.numpy_helper.from_array(value.value, name) for name, value in given if name not in feed]
    inputs = []
    for name, value in feed.items():
        shape = [f"{name}_{axis}" for axis in range(value.ndim)] if free and value.ndim > 1 else value.shape
        inputs.append(make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape))
    outputs = [f"y{at}" for at in range(case.outputs)]
    node = make_node(case.op, names, outputs, domain=case.domain, **case.attributes)
    graph = make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], constants)
    opsets = [make_opsetid("", case.opset), make_opsetid("com.microsoft", 1), make_opsetid("ai.onnx.ml", 1)]
    onnx.save(make_model(graph, opset_imports=opsets, ir_version=10), judge.folder / "model.onnx")
    return judge.folder / "model.onnx", feed


def assert_same(found, expected, steps=0, share=0):
    for name, wanted in expected.items():
        floats = wanted.dtype.kind == "f"
        own = floats and max(share, {2: 4e-3, 4: 1e-4, 8: 1e-9}[wanted.itemsize])
        slack = own * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1) if floats else steps
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype)
        if slack:
            np.testing.assert_allclose(found[name].astype(float), wanted.astype(float), float(own), slack)
        else:
            np.testing.assert_array_equal(found[name], wanted)


def check(judge, case, free):
    model, feed = save(judge, case, free)
    if case.by_reference:
        expected = {"y0": ReferenceEvaluator(str(model)).run(None, feed)[0]}
    else:
        expected = judge.theirs(model, feed, exact=True)
    assert_same(judge.ours(model, feed, "--threads", 1), expected, case.steps)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("kind", KINDS)
def test_against_onnx_runtime(judge, kind, seed):
    case = KINDS[kind](Draw(f"{kind} {seed}"))
    shapes = [np.shape(x.value if isinstance(x, Constant) else x) for x in case.inputs]
    print(case.op, case.opset, case.attributes, shapes)
    check(judge, case, free=seed % 2)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("kind", ["resize", "pool", "reduction", "along_an_axis", "norm"])
def test_in_another_layout(judge, kind, seed):
    """The optimizer moves the op's axes, so that the transpositions around it cancel."""
    case = KINDS[kind](Draw(f"{kind} {seed} moved"))
    order = np.roll(range(case.inputs[0].ndim), 1)
    path, feed = save(judge, replace(case, inputs=[case.inputs[0].transpose(np.argsort(order)), *case.inputs[1:]]))
    model, rank = onnx.load(path), len(order)
    keeps_rank = case.attributes.get("keepdims", 1)
    model.graph.node[0].input[0], model.graph.node[0].output[0] = "moved", "result"
    model.graph.node.insert(0, make_node("Transpose", ["x0"], ["moved"], perm=order))
    back = {"perm": np.roll(range(rank), -1)} if keeps_rank else {}
    model.graph.node.append(make_node("Transpose", ["result"], ["y0"], **back))
    onnx.save(model, path)
    assert_same(judge.ours(path, feed), judge.theirs(path, feed, exact=True))


def f32(*values):
    return np.array(values, np.float32)


IMAGE, EXTREMES = (
    Draw(0).values([1, 2, 4, 4]),
    f32(-np.inf, -200, -100, -1, -0.0, 0, 1e-30, 1, 100, 200, np.inf, np.nan),
)

# Forms that random draws seldom or never reach.
EDGES = {
    "pool_of_many_halves": Case("GlobalAveragePool", [np.full([1, 4, 200, 200], 9, np.float16)]),
    "sum_of_many_halves": Case("ReduceSum", [np.full([5000, 3], 0.5, np.float16), ints([0])]),
    "large_log_sum_exp": Case("ReduceLogSumExp", [f32([1000, 1001], [-np.inf, -np.inf], [-np.inf, 3]), ints([1])]),
    "max_of_minus_infinity": Case("ReduceMax", [np.full([3, 2], -np.inf, np.float32), ints([0])]),
    "hardmax_in_the_middle": Case("Hardmax", [IMAGE], {"axis": 1}, 13),
    "softmax_of_masked_logits": Case("Softmax", [f32([0, -np.inf], [-1e9, 5], [3, -np.inf])], {"axis": 0}),
    "deconv_to_a_shape": Case(
        "ConvTranspose", [f32([[1, 2]]), Constant(f32([[1, 2, 3, 4]]))], {"output_shape": [4], "strides": [2]}
    ),
    "window_past_a_small_input": Case("MaxPool", [IMAGE], {"kernel_shape": [5, 5], "strides": [2, 2], "ceil_mode": 1}),
    "resize_of_bytes": Case("Resize", [Draw(0).codes([1, 2, 3, 3], np.uint8), None, None, ints([1, 2, 7, 5])]),
    "resize_channels_last": Case("Resize", [IMAGE, None, Constant(f32(1, 1.5, 2, 1))], {"mode": "linear"}),
    "crop_and_resize": Case(
        "Resize",
        [IMAGE, f32(0, 0, -0.2, 0.1, 1, 1, 0.9, 1.3), None, ints([1, 2, 5, 6])],
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0},
    ),
    "ties_of_quantize": Case("QuantizeLinear", [np.arange(200, dtype=np.float32) * 0.15, Constant(np.float32(0.3))]),
    "batch_of_one_against_many": Case("MatMul", [IMAGE[0, :1], Draw(1).values([6, 4, 2])]),
    "product_of_large_integers": Case("MatMul", [np.array([[2**31 + 1, 3]]), np.array([[2**29 + 1], [5]])]),
    "unpool": Case(
        "MaxUnpool", [IMAGE, np.arange(32).reshape(IMAGE.shape) * 3], {"kernel_shape": [2, 2], "strides": [2, 2]}
    ),
    "default_axis_of_dft": Case("DFT", [IMAGE[..., :2]]),
    "standardized_weights": Case("BatchNormalization", [IMAGE, *[f32(1, 2)] * 4], {"training_mode": 1}, outputs=3),
    "scaled_pixels": Case("ImageScaler", [IMAGE], {"scale": 0.5, "bias": [1.0, -2.0]}, opset=8),
    "diagonal_times_vector": Case("Einsum", [IMAGE[0], IMAGE[0, :, 0]], {"equation": "bii,bi->b"}),
    "sum_over_a_repeated_value": Case("Einsum", [IMAGE[0, 0], IMAGE[0, 0, :1]], {"equation": "ij,jk->ik"}),
    "product_of_many_halves": Case("MatMul", [np.ones([2, 5000], np.float16), np.full([5000, 3], 0.5, np.float16)]),
    "sum_of_an_empty_batch": Case("ReduceSum", [IMAGE[:0]], {"keepdims": 0}),
    "no_boxes": Case(
        "NonMaxSuppression", [np.zeros([1, 0, 4], np.float32), np.zeros([1, 2, 0], np.float32), ints([5])]
    ),
} | {f"{op}_of_extremes": Case(op, [EXTREMES]) for op in ["Exp", "Log", "Softplus", "Sqrt", "Erf"]}


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", EDGES)
def test_edge(judge, name, free):
    check(judge, EDGES[name], free)


# These use ops or types of tract's that its NNEF lacks.
@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"selection", "integer_product", "features"}))
def test_through_nnef(judge, kind):
    """A product follows the op, so that there is a weight to quantize."""
    case = KINDS[kind](Draw(f"{kind} as NNEF"))
    path, feed = save(judge, case)
    model, nnef = onnx.load(path), judge.folder / "model.nnef.tar"
    model.graph.input.append(make_tensor_value_info("row", onnx.TensorProto.FLOAT, [1, 32]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32), "weight"))
    model.graph.node.append(make_node("MatMul", ["row", "weight"], ["product"]))
    model.graph.output.append(onnx.ValueInfoProto(name="product"))
    onnx.save(model, path)
    feed["row"] = np.zeros([1, 32], np.float32)
    judge.command("quantize", path, "-o", nnef, "--type", "q8_0", "--calibrate", "none")
    assert_same(judge.ours(nnef, feed), judge.ours(path, feed), share=0.02)


REFUSED = [
    (Case("Resize", [IMAGE, None, f32(1, 1, 2, 2)], {"mode": "lanczos"}), "mode = lanczos"),
    (Case("Resize", [IMAGE, None, f32(1, 1, -2, 2)]), "are not positive scales"),
    (Case("Resize", [IMAGE, None, f32(1, 1, 1e9, 1e9)]), "impossible shape"),
    (Case("Resize", [IMAGE, None, f32(2, 2)]), "2 scales or sizes for 4 axes"),
    (Case("AveragePool", [IMAGE], {"kernel_shape": [2]}), "kernel_shape"),
    (Case("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "strides": [0, 1]}), "strides"),
    (Case("AveragePool", [IMAGE], {"kernel_shape": [5, 5]}), "too small for a window of 5"),
    (Case("TopK", [IMAGE, ints([5])], outputs=2), "cannot pick 5 of 4"),
    (Case("Softmax", [IMAGE], {"axis": 4}), "axis 4 is out of range"),
    (Case("ReduceSum", [IMAGE, ints([-5])]), "axis -5 is out of range"),
    (Case("GatherElements", [IMAGE, np.full([1, 1, 1, 1], 2)], {"axis": 1}), "index 2 is out of range"),
    (Case("ScatterND", [IMAGE, np.array([[0, 0, 0, 4]]), f32(1)]), "index 4 is out of range"),
    (Case("RoiAlign", [IMAGE, f32([0, 0, 1e9, 1e9]), np.array([0])]), "too many samples"),
    (Case("RoiAlign", [IMAGE, f32([0, 0, 1, 1]), np.array([1])]), "index 1 is out of range"),
    (Case("MatMul", [IMAGE[..., :1], IMAGE]), "cannot multiply shapes"),
    (Case("Erf", [IMAGE.astype(np.float64)]), "Erf on F64"),
    (Case("QuantizeLinear", [IMAGE, f32(1)], {"output_dtype": 17}), "output_dtype = 17"),
]


@pytest.mark.parametrize(("case", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusal(judge, case, cause):
    model, feed = save(judge, case)
    np.savez(judge.folder / "in.npz", **feed)
    judge.refuses(["run", model, "--input", judge.folder / "in.npz", "--output", judge.folder / "out.npz"], cause)


ZEROS = np.zeros([200, 100], np.float32)


@pytest.mark.parametrize(
    ("case", "mean", "deviation"),
    [
        (Case("RandomNormal", [], {"shape": [200, 100], "mean": 2.0, "scale": 3.0}), 2, 3),
        (Case("RandomNormalLike", [ZEROS.astype(np.float64)]), 0, 1),
        (Case("RandomUniformLike", [ZEROS], {"low": -1.0, "high": 5.0}), 2, 3**0.5),
        (Case("Bernoulli", [ZEROS + 0.2]), 0.2, 0.4),
        (Case("Multinomial", [np.log(f32([2, 1, 1], [4, 2, 2]))], {"sample_size": 10000}), 0.75, 0.6875**0.5),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_random_numbers(judge, case, mean, deviation):
    case = replace(case, opset=21)
    model, feed = save(judge, case, free=True)
    assert not np.array_equal(judge.ours(model, feed)["y0"], judge.ours(model, feed)["y0"])
    model, feed = save(judge, replace(case, attributes=case.attributes | {"seed": 5.0}), free=True)
    found, like = judge.ours(model, feed)["y0"], judge.theirs(model, feed)["y0"]
    assert (found.shape, found.dtype) == (like.shape, like.dtype)
    assert np.array_equal(found, judge.ours(model, feed)["y0"])
    found = found.astype(float)
    np.testing.assert_allclose([found.mean(), found.std()], [mean, deviation], atol=0.03 * deviation)
    assert abs(np.corrcoef(found[:-1].ravel(), found[1:].ravel())[0, 1]) < 0.04
