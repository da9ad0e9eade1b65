"""Attention, rotary embeddings and ONNX Runtime's fused ops, with free lengths, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.helper import (
    make_graph,
    make_model,
    make_node,
    make_opsetid,
    make_tensor_value_info,
    np_dtype_to_tensor_dtype,
)

import onnx
from onnx import numpy_helper

BATCH, HEADS, DEPTH = 2, 4, 16
WIDTH = HEADS * DEPTH


class Case:
    """A graph, and the values that its inputs take."""

    def __init__(self, judge, opset=17, **sizes):
        self.judge, self.opset, self.sizes = judge, opset, {"batch": BATCH, **sizes}
        self.rng, self.nodes, self.inputs, self.weights, self.feed = np.random.default_rng(1), [], [], [], {}

    def noise(self, *shape):
        return self.rng.standard_normal([self.sizes.get(dim, dim) for dim in shape]).astype(np.float32)

    def input(self, *shape, value=None):
        """A string in `shape` is a free length."""
        name, value = f"x{len(self.inputs)}", self.noise(*shape) if value is None else value
        self.inputs.append(make_tensor_value_info(name, np_dtype_to_tensor_dtype(value.dtype), shape))
        self.feed[name] = value
        return name

    def weight(self, value):
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op, inputs, outputs=(True,), domain="com.microsoft", **attributes):
        names = [f"y{len(self.nodes)}_{at}" if wanted else "" for at, wanted in enumerate(outputs)]
        self.nodes.append(make_node(op, inputs, names, domain=domain, **attributes))
        return [name for name in names if name]

    def plain(self, op, *inputs, **attributes):
        return self.node(op, inputs, domain="", **attributes)[0]

    def tables(self, pairs):
        angles = np.arange(64)[:, None] * 0.7 ** np.arange(pairs)
        return [self.weight(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]

    def save(self, outputs):
        graph = make_graph(self.nodes, "g", self.inputs, [onnx.ValueInfoProto(name=y) for y in outputs], self.weights)
        opsets = [make_opsetid("", self.opset), make_opsetid("com.microsoft", 1)]
        onnx.save(make_model(graph, opset_imports=opsets, ir_version=10), self.judge.folder / "model.onnx")
        return self.judge.folder / "model.onnx"

    def check(self, outputs, ops=None):
        """Holds the outputs to ONNX Runtime's, and counts the fused ops."""
        model = self.save(outputs)
        assert (
            self.judge.error(self.judge.theirs(model, self.feed, exact=True), self.judge.ours(model, self.feed)) < 1e-5
        )
        assert self.judge.command("inspect", model).get("deferred") is None
        profile = self.judge.command("bench", model, "--input", self.judge.folder / "in.npz", "--profile", "--runs", 1)
        found = {row["op"]: row["nodes"] for row in profile["profile"]}
        wanted = {"QuantAttention": 1} if ops is None else ops
        assert {op: found.get(op, 0) for op in wanted} == wanted, found
        return model

    def check_quantized(self, model, sites):
        small = self.judge.folder / "small.onnx"
        report = self.judge.command("quantize", model, "--type", "q8_0", "--calibrate", "none", "-o", small)
        assert [tensor["format"] for tensor in report["tensors"]] == ["q8_0"] * sites
        expanded = self.judge.at_every_level(small, self.feed)
        assert self.judge.error(self.judge.theirs(model, self.feed), expanded) < 0.02
        assert self.judge.error(expanded, self.judge.ours(small, self.feed, "--activations", "f32")) < 1e-4


@pytest.mark.parametrize("shared", [1, 2, HEADS])
@pytest.mark.parametrize("mask", [None, bool, np.float32])
@pytest.mark.parametrize(("causal", "past"), [(0, 0), (1, 0), (1, 3)])
def test_standard_attention(judge, shared, mask, causal, past):
    case = Case(judge, 23, new=6, past=past, total=6 + past)
    inputs = [case.input("batch", "new", heads * DEPTH) for heads in (HEADS, shared, shared)]
    terms = case.noise("new", "total")
    terms[:, 0] = 1
    inputs.append(case.input("new", "total", value=terms > 0 if mask is bool else terms) if mask else "")
    inputs += [case.input("batch", shared, "past", DEPTH) for _ in range(2) if past]
    attributes = {"q_num_heads": HEADS, "kv_num_heads": shared, "is_causal": causal}
    case.check(case.node("Attention", inputs, [True] * (3 if past else 1), "", **attributes))


@pytest.mark.parametrize(
    "attributes", [{"is_causal": 1}, {"softcap": 2.0, "scale": 0.5}, {"left_window_size": 1, "right_window_size": 2}]
)
def test_standard_attention_across_lengths(judge, attributes):
    case = Case(judge, 25, queries=5, keys=7)
    inputs = [case.input("batch", HEADS, length, DEPTH) for length in ("queries", "keys", "keys")]
    case.check(case.node("Attention", inputs, domain="", **attributes))


def grouped(case, lengths, total, packed=False, more=(), **attributes):
    widths = [WIDTH, WIDTH // 2, WIDTH // 2]
    inputs = [case.input("batch", "new", width) for width in ([sum(widths)] if packed else widths)] + [""] * 2 * packed
    inputs += [case.input("batch", 2, "past", DEPTH) for _ in range(2)]
    inputs += [case.input("batch", value=np.int32(lengths) - 1), case.input(value=np.array(total, np.int32)), *more]
    return case.node("GroupQueryAttention", inputs, [True] * 3, num_heads=HEADS, kv_num_heads=2, **attributes)


STEPS = {
    "prompt": (6, 0, [6, 6], 6),
    "step": (1, 5, [6, 6], 6),
    "later prompt": (3, 5, [8], 8),
    "ragged step": (1, 5, [6, 3], 6),
    "step in a shared buffer": (1, 9, [4, 2], 4),
    "prompt in a shared buffer": (5, 9, [5, 5], 5),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("form", ["plain", "packed", "softcap", "window", "rotary", "interleaved"])
def test_group_query_attention(judge, step, form):
    new, past, lengths, total = STEPS[step]
    case = Case(judge, new=new, past=past, batch=len(lengths))
    attributes = {
        "softcap": {"softcap": 1.5, "scale": 0.4},
        "window": {"local_window_size": 3},
        "rotary": {"do_rotary": 1},
        "interleaved": {"do_rotary": 1, "rotary_interleaved": 1},
    }.get(form, {})
    tables = case.tables(DEPTH // 2) if "do_rotary" in attributes else []
    outputs = grouped(case, lengths, total, form in ("packed", "rotary"), tables, **attributes)
    case.check(outputs, {"QuantAttention": 1, **({"QuantRotary": 2} if form == "rotary" else {})})


def test_group_query_attention_on_a_padded_prompt(judge):
    case = Case(judge, new=6, past=0)
    model = case.save(grouped(case, [6, 4], 6)[:1])
    (expected,), (found,) = judge.theirs(model, case.feed).values(), judge.ours(model, case.feed).values()
    # What the padding tokens give is not specified.
    assert np.allclose(found[0], expected[0], atol=1e-5) and np.allclose(found[1, :4], expected[1, :4], atol=1e-5)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("form", ["positions", "bias", "sinks", "smooth", "both ways"])
def test_group_query_attention_with_more_inputs(judge, form):
    case = Case(judge, new=3, past=4, total=7, batch=1)
    more, attributes = {
        "positions": lambda: (
            [*case.tables(DEPTH // 2), case.input("batch", "new", value=np.int64([[9, 2, 30]]))],
            {"do_rotary": 1},
        ),
        "bias": lambda: (["", "", "", case.input(1, HEADS, "new", "total")], {}),
        "sinks": lambda: (["", "", "", "", case.weight(case.noise(HEADS))], {}),
        "smooth": lambda: ([], {"smooth_softmax": 1}),
        "both ways": lambda: ([], {"causal": 0}),
    }[form]()
    case.check(grouped(case, [7], 7, more=more, **attributes), {"QuantAttention": int(form not in ("sinks", "smooth"))})


def padding(case, form, keys):
    flags = (np.arange(keys) < np.array([[keys], [keys - 2]])).astype(np.int32)
    if form == "flags":
        return case.input("batch", "total", value=flags)
    if form == "flags by query":
        return case.input(
            "batch", "new", "total", value=np.tril(flags[:, None].repeat(case.sizes["new"], 1), keys // 2)
        )
    if form == "ends":
        return case.input("batch", value=np.int32([keys, keys - 2]))
    return case.input("bounds", value=np.int32([keys, keys - 2, 1, 0])) if form else ""


@pytest.mark.parametrize("mask", [None, "flags", "flags by query", "ends"])
@pytest.mark.parametrize("form", ["plain", "biases", "past", "causal", "causal past", "cross in heads"])
def test_multi_head_attention(judge, mask, form):
    past = 3 * ("past" in form or "cross" in form)
    case = Case(judge, new=5, past=past, total=5 + past)
    shape = ("batch", HEADS, "total", DEPTH) if "cross" in form else ("batch", "new", WIDTH)
    inputs = [case.input("batch", "new", WIDTH), case.input(*shape), case.input(*shape)]
    inputs += [
        case.weight(case.noise(3 * WIDTH)) if form in ("biases", "cross in heads") else "",
        padding(case, mask, 5 + past),
    ]
    inputs.append(case.input(1, HEADS, "new", "total") if form == "biases" else "")
    inputs += [case.input("batch", HEADS, "past", DEPTH) for _ in range(2) if "past" in form]
    attributes = {"num_heads": HEADS, "unidirectional": int("causal" in form), "scale": 0.3 * (form == "past")}
    case.check(case.node("MultiHeadAttention", inputs, [True] * (3 if "past" in form else 1), **attributes))


@pytest.mark.parametrize("mask", [None, "flags", "flags by query", "ends", "ends and starts"])
@pytest.mark.parametrize("form", ["plain", "wide values", "past"])
def test_attention_with_its_own_weights(judge, mask, form):
    past, widths = 3 * (form == "past"), [WIDTH, WIDTH, WIDTH * (1 + (form == "wide values"))]
    case = Case(judge, new=5, past=past, total=5 + past)
    inputs = [
        case.input("batch", "new", 96),
        case.weight(case.noise(96, sum(widths)) / 12),
        case.weight(case.noise(sum(widths))),
    ]
    inputs += [padding(case, mask, 5 + past), case.input(2, "batch", HEADS, "past", DEPTH) if past else ""]
    attributes = {
        "num_heads": HEADS,
        "unidirectional": int(past > 0),
        **({"qkv_hidden_sizes": widths} if form == "wide values" else {}),
    }
    model = case.check(case.node("Attention", inputs, [True] * (2 if past else 1), **attributes))
    if mask in (None, "flags", "flags by query"):
        case.check_quantized(model, 1)


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [0, DEPTH // 2])
@pytest.mark.parametrize("shape", [("batch", "new", WIDTH), ("batch", HEADS, "new", DEPTH)])
def test_rotary_embedding(judge, domain, interleaved, rotated, shape):
    case = Case(judge, 23, new=5)
    x, tables = case.input(*shape), case.tables((rotated or DEPTH) // 2)
    places = case.input("batch", "new", value=case.rng.integers(64, size=(BATCH, 5)))
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": HEADS}
    y = case.node(
        "RotaryEmbedding", [x, places, *tables] if domain else [x, *tables, places], domain=domain, **attributes
    )
    case.check(y, {} if interleaved or rotated else {"QuantRotary": 1})


def test_rotary_embedding_from_an_offset(judge):
    case = Case(judge, new=5)
    inputs = [case.input("batch", "new", WIDTH), case.input(1, value=np.int64([7])), *case.tables(DEPTH // 2)]
    case.check(case.node("RotaryEmbedding", inputs), {"QuantRotary": 1})


@pytest.mark.parametrize(
    ("op", "vectors"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)] + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
@pytest.mark.parametrize("skip", [("batch", "new", WIDTH), ("new", WIDTH)])
def test_norms_of_a_sum(judge, op, vectors, skip):
    case = Case(judge, new=5)
    # Small values show the default epsilon.
    inputs = [case.input(*shape, value=case.noise(*shape) / 1000) for shape in (("batch", "new", WIDTH), skip)]
    inputs += [case.weight(case.noise(WIDTH) / 1000) for _ in range(vectors)]
    case.check(
        case.node(op, inputs, [True, False, False, True]),
        {"QuantRmsNorm" if "Simplified" in op else "QuantLayerNorm": 1},
    )


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("types", "positions"), [(False, False), (True, False), (True, True)])
def test_an_optimized_encoder(judge, opset, types, positions):
    case = Case(judge, opset, new=5, total=5)

    def ids(limit):
        return case.input("batch", "new", value=case.rng.integers(limit, size=(BATCH, 5), dtype=np.int32))

    words, places, kinds = (case.weight(case.noise(rows, WIDTH)) for rows in (90, 70, 80))
    inputs = [ids(90), ids(80) if types else "", words, places, kinds if types else ""]
    inputs += [case.weight(case.noise(WIDTH)) for _ in range(2)] + [
        padding(case, "flags", 5),
        ids(70) if positions else "",
    ]
    x, lengths, total = case.node("EmbedLayerNormalization", inputs, [True] * 3)
    weights = [case.weight(case.noise(WIDTH, 3 * WIDTH) / 12), case.weight(case.noise(3 * WIDTH))]
    (y,) = case.node("Attention", [x, *weights, lengths], num_heads=HEADS)
    case.check_quantized(case.check([y, lengths, total]), 3 + types)


@pytest.mark.parametrize(
    ("attributes", "more", "cause"),
    [
        ({"k_quant_type": "PER_TENSOR"}, [], "k_quant_type"),
        ({"qk_output": 1}, [], "qk_output"),
        ({}, [""] * 5 + ["x0"], "input 12"),
    ],
)
def test_what_is_not_honoured_is_named(judge, attributes, more, cause):
    case = Case(judge, new=2, past=0)
    model = case.save(grouped(case, [2, 2], 2, more=more, **attributes))
    np.savez(judge.folder / "in.npz", **case.feed)
    judge.refuses(
        ["run", model, "--input", judge.folder / "in.npz", "--output", judge.folder / "out.npz"],
        "GroupQueryAttention",
        cause,
    )


@pytest.mark.parametrize(
    ("lengths", "total", "cause"), [([9, 6], 6, "at position 8"), ([6, 6], 2**30, "total length of 1073741824")]
)
def test_lengths_past_the_cache_are_refused(judge, lengths, total, cause):
    case = Case(judge, new=1, past=5)
    model = case.save(grouped(case, lengths, total))
    np.savez(judge.folder / "in.npz", **case.feed)
    judge.refuses(["run", model, "--input", judge.folder / "in.npz", "--output", judge.folder / "out.npz"], cause)
