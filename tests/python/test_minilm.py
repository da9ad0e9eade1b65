"""A real model from the hub, quantized with no flags, against ONNX Runtime."""

import numpy as np
from tokenizers import Tokenizer

SENTENCES = [
    "A man is playing a guitar on the street.",
    "Someone performs music outdoors.",
    "The committee postponed its decision on the new railway until the spring, citing rising costs and a lack of "
    "agreement among the towns along the route, several of which had asked for a station of their own and threatened "
    "to go to court if the plans were approved without one.",
]


def test_minilm(judge, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(judge.folder))
    quantized = judge.folder / "minilm.onnx"
    report = judge.command("quantize", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "-o", quantized)
    assert report["compression_ratio"] > 5.5 and report["inputs"] == "generated"
    assert judge.command("inspect", quantized)["quantized_macs_share"] > 0.95

    tokenizer = Tokenizer.from_file(str(judge.folder / "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(row, field) for row in batch]) for name, field in fields.items()}

    original, ours = next(judge.folder.rglob("model.onnx")), judge.ours(quantized, feed)
    assert judge.error(judge.theirs(original, feed), judge.ours(original, feed)) < 1e-4
    expected, real = judge.theirs(original, feed), feed["attention_mask"] == 1
    assert judge.error(*({name: y[real] for name, y in outputs.items()} for outputs in (expected, ours))) < 0.19
    assert judge.error(expected, ours) < 0.25, "padded positions may be worse, but not wild"
    assert judge.error(judge.theirs(quantized, feed), ours) < 0.06
    # Over six layers, int8 activations come to 0.03 in either runtime.
    expanded = judge.at_every_level(quantized, feed, rounding=0.06)
    assert judge.error(expanded, judge.ours(quantized, feed, "--activations", "f32")) < 1e-3
