"""What `quantize` writes is standard ONNX."""

import numpy as np
import pytest
from graphs import check, node, noise, save
from onnx.helper import (
    make_function,
    make_graph,
    make_node,
    make_opsetid,
    make_tensor,
    make_tensor_value_info,
)

import onnx
from onnx import numpy_helper

CASES = {
    "ragged": (node("MatMul", "x w"), noise(2, 3, 45), {"w": noise(45, 7)}),
    "vector": (node("MatMul", "x w"), noise(64), {"w": noise(64, 9)}),
    "left": (node("MatMul", "w x"), noise(2, 40, 3), {"w": noise(9, 40)}),
    "left of a vector": (node("MatMul", "w x"), noise(40), {"w": noise(9, 40)}),
    "gemm": (node("Gemm", "x w c", transA=1, alpha=0.5, beta=2.0), noise(40, 3), {"w": noise(40, 9), "c": noise(9)}),
    "conv": (node("Conv", "x w c", pads=[1, 0, 2, 1]), noise(2, 3, 7, 6), {"w": noise(8, 3, 3, 2), "c": noise(8)}),
    "groups": (node("Conv", "x w", group=2, dilations=[2]), noise(2, 64, 9), {"w": noise(6, 32, 3)}),
    "upper": (node("Conv", "x w", auto_pad="SAME_UPPER", strides=[2]), noise(1, 5, 10), {"w": noise(6, 5, 3)}),
    "lower": (node("Conv", "x w", auto_pad="SAME_LOWER"), noise(1, 2, 4, 5, 3), {"w": noise(6, 2, 2, 2, 2)}),
    "rows": (node("Gather", "w x"), np.array([[0, -1], [3, 3]]), {"w": noise(10, 50)}),
    "columns": (node("Gather", "w x", axis=1), np.array([[0, -1]], np.int32), {"w": noise(64, 10)}),
    "tied": (
        [make_node("Gather", ["w", "x"], ["e"]), make_node("Transpose", ["w"], ["t"]), *node("MatMul", "e t")],
        np.array([[1, 5]]),
        {"w": noise(20, 50)},
    ),
    "constant node": (
        [make_node("Constant", [], ["w"], value=numpy_helper.from_array(noise(32, 9))), *node("MatMul", "x w")],
        noise(3, 32),
        {},
    ),
    "float_data": (node("MatMul", "x w"), noise(3, 32), {"w": make_tensor("w", 1, [32, 9], noise(288).tolist())}),
}


@pytest.mark.parametrize("opset", [7, 8, 9, 11, 21])
@pytest.mark.parametrize("case", CASES)
def test_each_form_runs_in_onnx_runtime(judge, case, opset):
    nodes, x, weights = CASES[case]
    check(judge, save(judge, nodes, {"x": x}, weights, opset), {"x": x})


def agrees_in_every_file(judge, model, feed, sites=1):
    assert judge.error(judge.theirs(model, feed), judge.ours(model, feed)) < 1e-5
    check(judge, model, feed, sites)
    judge.command("quantize", model, "--type", "q4_0", "--calibrate", "none", "-o", judge.folder / "q.nnef.tar")
    files = ["quantized.onnx", "q.nnef.tar"]
    assert judge.error(*(judge.ours(judge.folder / name, feed, "--activations", "f32") for name in files)) < 1e-5


@pytest.mark.parametrize("seed", range(24))
def test_transposed_convolutions(judge, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    sizes, kernel, strides, dilations = (
        rng.integers(low, high, rank) for low, high in [(3, 7), (1, 5), (1, 4), (1, 3)]
    )
    attributes = {"strides": strides, "dilations": dilations, "output_padding": rng.integers(0, strides)}
    attributes |= [
        {"pads": rng.integers(0, 2, 2 * rank)},
        {"output_shape": (sizes - 1) * strides + (kernel - 1) * dilations - 1},
        {},
        {"pads": [1] * rank + [0] * rank},
    ][seed // 3 % 4]
    channels, feed = int(rng.choice([1, 5, 21])), {"x": noise(2, 40, *sizes)}
    weights = {"w": noise(40, channels, *kernel)} | ({"c": noise(channels)} if seed % 2 else {})
    nodes = node("ConvTranspose", " ".join(["x", *weights]), **{k: list(map(int, v)) for k, v in attributes.items()})
    agrees_in_every_file(judge, save(judge, nodes, feed, weights), feed)


@pytest.mark.parametrize(
    ("equation", "x", "w"),
    [
        ("bsd,dk->bsk", (2, 3, 40), (40, 9)),
        ("bsd,dhk->bhsk", (2, 3, 40), (40, 3, 5)),
        ("bhsk,khd->sdb", (2, 4, 3, 10), (10, 4, 9)),
        ("...d, hkd -> ...kh", (2, 3, 40), (3, 5, 40)),
        ("a...b,abc->c...", (4, 2, 3, 10), (4, 10, 9)),
        ("zd,ad", (3, 40), (9, 40)),
        ("d,dk->k", (40,), (40, 9)),
    ],
)
@pytest.mark.parametrize("weight_first", [False, True])
def test_einsum(judge, equation, x, w, weight_first):
    terms, arrow, result = equation.partition("->")
    order = slice(None, None, -1 if weight_first else 1)
    nodes = node("Einsum", "x w"[order], equation=",".join(terms.split(",")[order]) + arrow + result)
    feed = {"x": noise(*x)}
    agrees_in_every_file(judge, save(judge, nodes, feed, {"w": noise(*w)}), feed)


@pytest.mark.parametrize(
    ("nodes", "x", "w", "reason"),
    [
        (node("Einsum", "x w", equation="bhd,hdk->bhk"), (2, 3, 40), (3, 40, 5), "not one matrix"),
        (node("ConvTranspose", "x w", group=2), (1, 8, 5), (8, 3, 2), "grouped"),
    ],
)
def test_other_weights_are_listed_and_kept(judge, nodes, x, w, reason):
    feed = {"x": noise(*x)}
    model = save(judge, nodes, feed, {"w": noise(*w)})
    (tensor,) = judge.command("quantize", model, "--type", "q4_0", "--calibrate", "none")["tensors"]
    assert tensor["format"] == "f32" and reason in tensor["reason"]
    assert judge.error(judge.theirs(model, feed), judge.ours(judge.folder / "model.q4.onnx", feed)) < 1e-5


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "shapes"),
    [
        ("MatMul", "x w", {"alpha": 0.5}, [(2, 3, 40), (40, 9)]),
        ("MatMul", "x w", {"transA": 1, "transB": 1}, [(2, 40, 3), (9, 40)]),
        ("MatMul", "w x", {"transA": 1, "transB": 1, "alpha": 2.0}, [(2, 3, 40), (40, 9)]),
        ("Gemm", "x w c", {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}, [(3, 40), (9, 40), (9,)]),
        ("Gemm", "x w", {"alpha": 2.0, "activation": "Tanh"}, [(3, 40), (40, 9)]),
        ("Conv", "x w", {"activation": "Clip", "activation_params": [-0.2, 0.9]}, [(1, 8, 5, 5), (6, 8, 2, 2)]),
        (
            "Conv",
            "x w c z",
            {"activation": "HardSigmoid", "activation_params": [0.3, 0.4], "pads": [0, 0, 1, 1]},
            [(1, 8, 5, 5), (6, 8, 2, 2), (6,), (1, 6, 5, 5)],
        ),
    ],
)
def test_fused_ops_of_onnx_runtime(judge, op, inputs, attributes, shapes):
    feed, weights = (
        {"x": noise(*shapes[0])},
        {name: noise(*shape) for name, shape in zip("wcz", shapes[1:], strict=False)},
    )
    nodes = node(f"Fused{op}", inputs, domain="com.microsoft", **attributes)
    agrees_in_every_file(judge, save(judge, nodes, feed, weights), feed)


@pytest.mark.parametrize("flags", [[], ["transA", "transB"], ["transBatchA", "transBatchB"], ["transBatchA", "transA"]])
def test_a_fused_product_of_two_values(judge, flags):
    feed = {"x": noise(4, 4, 4, 4), "z": noise(256).reshape(4, 4, 4, 4)}
    model = save(
        judge, node("FusedMatMul", "x z", domain="com.microsoft", alpha=0.3, **dict.fromkeys(flags, 1)), feed, {}
    )
    assert judge.error(judge.theirs(model, feed), judge.ours(model, feed)) < 1e-5


@pytest.mark.parametrize("case", ["gemm", "conv"])
def test_a_calibrated_bias_runs_in_onnx_runtime(judge, case):
    nodes, weights = {
        "gemm": (node("Gemm", "r w c"), {"w": noise(40, 9), "c": noise(9)}),
        "conv": (node("Conv", "r w c"), {"w": noise(8, 40, 3), "c": noise(8)}),
    }[case]
    feed = {"x": noise(64, 40) if case == "gemm" else noise(2, 40, 50)}
    model = save(judge, [make_node("Relu", ["x"], ["r"]), *nodes], feed, weights)
    check(judge, model, feed, flags=())
    assert "w:bias" in [tensor.name for tensor in onnx.load(judge.folder / "quantized.onnx").graph.initializer]


@pytest.mark.parametrize("through", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_a_weight_cast_through_a_narrower_type_is_rounded(judge, through):
    casts = [make_node("Cast", ["w"], ["narrow"], to=through), make_node("Cast", ["narrow"], ["wide"], to=1)]
    feed, weight = {"x": noise(3, 40)}, noise(40, 9)
    model = save(judge, [*casts, *node("MatMul", "x wide")], feed, {"w": weight})
    rounded = weight.astype(onnx.helper.tensor_dtype_to_np_dtype(through)).astype(np.float32)
    assert judge.error({"y": feed["x"] @ rounded}, judge.ours(model, feed)) < 1e-6
    check(judge, model, feed)


def test_half_precision(judge):
    feed = {"x": noise(3, 40, dtype=np.float16)}
    check(judge, save(judge, node("MatMul", "x w"), feed, {"w": noise(40, 9, dtype=np.float16)}), feed, exact=1e-3)


@pytest.mark.parametrize("condition", [True, False])
def test_weights_inside_if(judge, condition):
    def branch(name, weight, initializers):
        output = make_tensor_value_info(name, 1, [3, 9])
        return make_graph([make_node("MatMul", ["x", weight], [name])], name, [], [output], initializers)

    inner = [numpy_helper.from_array(noise(1, 32, 9)[0], "inner")]
    nodes = node("If", "c", then_branch=branch("a", "outer", []), else_branch=branch("b", "inner", inner))
    feed = {"x": noise(3, 32), "c": np.array(condition)}
    check(judge, save(judge, nodes, feed, {"outer": noise(32, 9)}), feed, sites=2)


def test_weights_passed_to_a_function(judge):
    body = [make_node("MatMul", ["a", "b"], ["p"]), make_node("LeakyRelu", ["p"], ["r"])]
    body[1].attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=1))
    function = make_function("local", "Layer", ["a", "b"], ["r"], body, [make_opsetid("", 17)], ["slope"])
    feed, nodes = {"x": noise(3, 32)}, node("Layer", "x w", domain="local", slope=0.4)
    check(judge, save(judge, nodes, feed, {"w": noise(32, 9)}, functions=[function]), feed)


def test_initializers_listed_as_inputs(judge):
    feed, listed = {"x": noise(3, 32)}, [make_tensor_value_info("w", 1, [32, 9])]
    check(judge, save(judge, node("MatMul", "x w"), feed, {"w": noise(32, 9)}, 8, 3, extra_inputs=listed), feed)

    model = save(judge, node("MatMul", "x w"), feed, {"w": noise(32, 9)}, extra_inputs=listed)
    assert "override" in judge.command("quantize", model, "--type", "q4_0")["tensors"][0]["reason"]
    feed["w"] = np.ones((32, 9), np.float32)
    assert judge.error(judge.theirs(model, feed), judge.theirs(judge.folder / "model.q4.onnx", feed)) == 0


def test_external_data_behind_a_link(judge, tmp_path_factory):
    feed, weights = {"x": noise(3, 64)}, {"w": noise(64, 9)}
    model = save(judge, node("MatMul", "x w"), feed, weights, save_as_external_data=True, location="data")
    expected = judge.theirs(model, feed)
    (judge.folder / "data").symlink_to((judge.folder / "data").rename(tmp_path_factory.mktemp("blobs") / "blob"))
    judge.command("quantize", model, "--type", "q8_0")
    assert judge.error(expected, judge.theirs(judge.folder / "model.q8.onnx", feed)) < 0.02


def test_npz_as_numpy_users_save_it(judge):
    x = noise(3, 32)
    model = save(judge, node("MatMul", "x w"), {"x": x}, {"w": noise(32, 9)})
    expected = judge.ours(model, {"x": x})["y"]
    np.savez_compressed(judge.folder / "odd.npz", np.asfortranarray(x.astype(">f8")), note=np.array(["extra"]))
    judge.command("run", model, "--input", judge.folder / "odd.npz", "--output", judge.folder / "odd-out.npz")
    assert np.array_equal(np.load(judge.folder / "odd-out.npz")["y"], expected)
