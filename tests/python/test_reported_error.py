"""The error that `compare` and `quantize` report, against what a user of the outputs would see."""

import os
import subprocess

import numpy as np
import pytest
from graphs import noise, save
from onnx.helper import make_node

X = np.random.default_rng(1).standard_normal((200, 64)).astype(np.float32)


def node(op, inputs, output, **attributes):
    return make_node(op, inputs.split(), output.split(), **attributes)


def compared(judge, nodes, weights, changes, outputs="y", feed=None):
    """Compares a model with one whose weights have these changes. Gives the result and both models' outputs."""
    feed = feed or {"x": X}
    reference = save(judge, nodes, feed, weights, outputs=outputs).rename(judge.folder / "reference.onnx")
    model = save(judge, nodes, feed, weights | changes, outputs=outputs)
    np.savez(judge.folder / "x.npz", **feed)
    result = judge.command("compare", reference, model, "--input", judge.folder / "x.npz")
    return result, judge.theirs(reference, feed), judge.theirs(model, feed)


def relative(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def shaken(weight, amount):
    return weight + amount * np.random.default_rng(2).standard_normal(weight.shape).astype(np.float32)


def log_softmax(x):
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def divergence(a, b):
    return (np.exp(log_softmax(a)) * (log_softmax(a) - log_softmax(b))).sum(-1).mean()


@pytest.mark.parametrize("both", [False, True])
def test_nan_in_the_reference_is_no_match(judge, both):
    nodes, weight = [node("MatMul", "x w", "p"), node("Add", "p b", "logits")], noise(64, 10)
    spoilt = np.full(10, np.nan, np.float32)
    result, _, _ = compared(judge, nodes, {"w": weight, "b": spoilt}, {} if both else {"b": noise(10)}, "logits")
    assert result["error"] is None and result["verdict"].startswith("Far")
    paths = [judge.folder / name for name in ["reference.onnx", "model.onnx"]]
    command = [os.environ["TRACT_QUANT"], "compare", *paths, "-i", judge.folder / "x.npz", "--max-error", "100"]
    assert subprocess.run(command, capture_output=True).returncode == 1


def test_only_what_attention_reads_is_a_cache(judge):
    feed = {"x": noise(1, 2, 5, 16), "past": noise(1, 2, 3, 16), "log": noise(1, 2, 4, 16)}
    nodes = [
        node("MatMul", "x k", "new"),
        node("Concat", "past new", "keys", axis=2),
        node("Transpose", "keys", "turned", perm=[0, 1, 3, 2]),
        node("MatMul", "x turned", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights keys", "y"),
        node("MatMul", "x w", "other"),
        node("Sigmoid", "other", "present_prob"),
        node("Concat", "log other", "longer", axis=2),
    ]
    weights = {"k": noise(16, 16), "w": noise(16, 16).T.copy()}
    result, a, b = compared(judge, nodes, weights, {"w": -weights["w"]}, "y keys present_prob longer", feed)
    assert [output["judged"] for output in result["outputs"]] == [True, False, True, True]
    assert result["error"] >= relative(a["longer"], b["longer"]) * 0.999


@pytest.mark.parametrize("channels_first", [False, True])
def test_boxes_do_not_drown_scores(judge, channels_first):
    nodes = [
        node("MatMul", "x boxes", "b"),
        node("MatMul", "x classes", "c"),
        node("Sigmoid", "c", "s"),
        node("Concat", "b s", "rows", axis=2),
        node("Transpose", "rows", "y", perm=[0, 2, 1] if channels_first else [0, 1, 2]),
    ]
    weights = {"boxes": 100 * noise(64, 4), "classes": noise(64, 20)}
    result, a, b = compared(judge, nodes, weights, {"classes": shaken(weights["classes"], 0.05)}, feed={"x": X[None]})
    a, b = (outputs["y"][0].T if channels_first else outputs["y"][0] for outputs in (a, b))
    assert relative(a, b) < 0.01 and result["error"] == pytest.approx(relative(a[:, 4:], b[:, 4:]), rel=1e-3)


def test_labels_are_judged_by_agreement(judge):
    nodes, weight = (
        [node("MatMul", "x w", "p"), node("ArgMax", "p", "y", axis=1), node("Relu", "x", "z")],
        noise(64, 10),
    )
    result, a, b = compared(judge, nodes, {"w": weight}, {"w": shaken(weight, 0.05)}, "y z")
    assert result["error"] == pytest.approx((a["y"] != b["y"]).mean()) and result["error"] > 0.05
    assert result["outputs"][0]["kind"] == "labels"


def test_labels_are_kept_by_ranking_their_scores(judge):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Relu", "p", "r"),
        node("MatMul", "r v", "s"),
        node("ArgMax", "s", "y", axis=1),
    ]
    model = save(judge, nodes, {"x": X}, {"w": noise(64, 256), "v": noise(256, 40)})
    report = judge.command("quantize", model, "-o", judge.folder / "q.onnx")
    changed = (judge.theirs(model, {"x": X})["y"] != judge.ours(judge.folder / "q.onnx", {"x": X})["y"]).mean()
    assert report["error"] <= 0.15 and changed <= 0.15 and [output["name"] for output in report["outputs"]] == ["y"]


def test_a_shift_counts_unless_a_softmax_follows(judge):
    head, weights = [node("MatMul", "x w", "p"), node("Add", "p b", "logits")], {"w": noise(64, 10), "b": noise(10)}
    result, a, b = compared(judge, head, weights, {"b": weights["b"] + 3}, "logits")
    p, q = (1 / (1 + np.exp(-outputs["logits"].astype(np.float64))) for outputs in (a, b))
    expected = (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))).sum() / np.maximum(p.sum(1), 1).sum()
    assert result["outputs"][0]["kl"] < 1e-6 and result["error"] == pytest.approx(expected, rel=1e-3)
    result, _, _ = compared(
        judge, [*head, node("Softmax", "logits", "y")], weights, {"b": weights["b"] + 3}, "logits y"
    )
    assert result["error"] < 1e-5


def test_an_offset_does_not_shrink_a_head_s_error(judge):
    nodes, weight = [node("MatMul", "x w", "p"), node("Add", "p b", "y")], noise(64, 10)
    weights = {"w": weight, "b": np.full(10, 100, np.float32)}
    result, a, b = compared(judge, nodes, weights, {"w": shaken(weight, 0.1)})
    assert relative(a["y"], b["y"]) < 0.01 and result["error"] > 0.3


@pytest.mark.parametrize("last", ["Identity", "Softmax", "LogSoftmax"])
def test_logits_are_known_by_their_values(judge, last):
    # Each row has one class far above the rest.
    weight, feed = 8 * np.eye(64, dtype=np.float32), {"x": np.eye(64, dtype=np.float32) + noise(64, 64) / 4}
    nodes = [node("MatMul", "x w", "p"), node(last, "p", "y")]
    result, _, _ = compared(judge, nodes, {"w": weight}, {"w": shaken(weight, 0.2)}, feed=feed)
    output = result["outputs"][0]
    assert output["kind"] == ("probabilities" if last == "Softmax" else "logits")
    assert output["kl"] == pytest.approx(divergence(feed["x"] @ weight, feed["x"] @ shaken(weight, 0.2)), rel=1e-2)


def test_an_embedding_is_reported_by_its_cosine(judge):
    weight = noise(64, 128)
    result, a, b = compared(judge, [node("MatMul", "x w", "y")], {"w": weight}, {"w": shaken(weight, 0.03)})
    cosine = (a["y"] * b["y"]).sum() / np.linalg.norm(a["y"]) / np.linalg.norm(b["y"])
    assert result["verdict"].startswith("Close") and f"cosine {cosine:.4f}" in result["verdict"]
    assert "1 real sample" in result["verdict"]


def test_lists_of_other_lengths_are_paired_row_by_row(judge):
    nodes = [
        node("MatMul", "x w", "rows"),
        node("MatMul", "x v", "score"),
        node("Greater", "score least", "kept"),
        node("Compress", "rows kept", "y", axis=0),
    ]
    weights = {"w": noise(64, 4), "v": noise(64), "least": np.float32(0)}
    result, a, b = compared(judge, nodes, weights, {"least": np.float32(0.2)})
    assert len(b["y"]) < len(a["y"]) and result["outputs"][0]["distance"] < 1e-5
    assert result["error"] == pytest.approx(1 - len(b["y"]) / len(a["y"]))


def test_sounds_of_other_lengths_are_compared_by_their_spectra(judge):
    def error(changes):
        nodes = [node("Mul", "x pitch", "angle"), node("Sin", "angle", "tone"), node("Slice", "tone start end", "y")]
        weights = {"pitch": np.float32(0.3), "start": np.array([0]), "end": np.array([16_000])}
        feed = {"x": np.arange(16_000, dtype=np.float32)}
        return compared(judge, nodes, weights, changes | {"start": np.array([37])}, feed=feed)[0]["error"]

    assert error({}) < 0.05 and error({"pitch": np.float32(0.4)}) > 1


def test_both_sides_get_the_same_random_draws(judge):
    nodes = [node("RandomNormalLike", "x", "r"), node("Add", "x r", "noisy"), node("MatMul", "noisy w", "y")]
    model = save(judge, nodes, {"x": X}, {"w": noise(64, 64)})
    report = judge.command("quantize", model, "-o", judge.folder / "q.onnx", "--type", "q4_0")
    assert 0.02 < report["error"] < 0.15
    assert judge.command("compare", model, model)["error"] == 0
    assert judge.command("compare", model, judge.folder / "q.onnx")["error"] < 0.15


def test_the_page_has_the_worst_weight_first(judge):
    nodes = [node("MatMul", "x first", "a"), node("MatMul", "x second", "b"), node("Add", "a b", "y")]
    model = save(judge, nodes, {"x": X}, {"first": noise(64, 64), "second": 10 * noise(64, 64).T.copy()})
    judge.command("quantize", model, "-o", judge.folder / "q.onnx", "--calibrate", "none")
    judge.command("compare", model, judge.folder / "q.onnx", "--html", judge.folder / "page.html")
    page = (judge.folder / "page.html").read_text()
    assert page.index("<small>second") < page.index("<small>first")
