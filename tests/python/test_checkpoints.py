"""Safetensors checkpoints in, and GGUF out, read back by the gguf package."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from graphs import noise
from safetensors.numpy import save_file

SHARDS = {
    "one.safetensors": {"a": noise(9, 64), "half": noise(3, 2, 32, dtype=np.float16), "vector": noise(64)},
    "two.safetensors": {
        "brain": noise(5, 96, dtype=ml_dtypes.bfloat16),
        "ragged": noise(4, 40, dtype=ml_dtypes.bfloat16),
        "huge": noise(2, 32) * 1e8,
        "ids": np.arange(6).reshape(2, 3),
        "ünlisted": noise(7, dtype=np.float16),
    },
}


@pytest.fixture
def index(judge):
    for name, tensors in SHARDS.items():
        save_file(tensors, judge.folder / name, {"format": "pt"})
    places = {name: shard for shard, tensors in SHARDS.items() for name in tensors if name != "ünlisted"}
    path = judge.folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 5}, "weight_map": places}), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize(("kind", "tolerance"), [("Q4_0", 0.12), ("Q8_0", 0.01)])
def test_shards_become_one_file(judge, index, kind, tolerance):
    report = judge.command("quantize", judge.folder, "--type", kind)
    (path,), originals = report["files"], SHARDS["one.safetensors"] | SHARDS["two.safetensors"]
    assert path.endswith(f"model.q{kind[1]}.gguf") and report["shards"] == 2
    assert "no graph" in report["notes"][0] and "ünlisted" in report["notes"][1]
    assert {t["name"] for t in report["tensors"] if not t["reason"]} == {"a", "half", "brain"}
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert set(tensors) == set(originals) and report["quantized_bytes"] == len((judge.folder / path).read_bytes())
    for name, original in originals.items():
        blocks, found = name in ("a", "half", "brain"), gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        assert (tensors[name].tensor_type.name == kind) == blocks
        assert judge.error({name: original.astype(np.float32)}, {name: found}) <= tolerance * blocks


def test_tensors_that_gguf_cannot_hold_as_they_are(judge):
    long = "ü" * 40
    originals = {
        f"a.{long}": noise(2, 32),
        f"b.{long}": noise(3, 32),
        "video": noise(2, 3, 2, 2, 32),
        "counts": np.array([2**40 + 1, -3]),
        "unsigned": np.array([7, 9], np.uint16),
        "small": noise(2, 32, dtype=ml_dtypes.float8_e4m3fn),
    }
    save_file(originals, judge.folder / "m.safetensors")
    (judge.folder / "config.json").write_text('{"model_type": "gpt_neox"}')
    report = judge.command("quantize", judge.folder / "m.safetensors", "--type", "q8_0")
    file = gguf.GGUFReader(report["files"][0])
    altered = json.loads(file.fields["tract_quant.altered_tensors"].contents())
    assert file.fields["general.architecture"].contents() == "gptneox" and "of 4 tensors" in report["notes"][1]
    assert len(file.tensors) == len(originals)
    for tensor in file.tensors:
        assert len(tensor.name.encode()) < 64 and len(tensor.shape) <= 4
        was = altered.get(tensor.name, {"name": tensor.name})
        original = originals[was["name"]]
        if tensor.tensor_type.name == "Q8_0":
            found = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(was["shape"])
            assert judge.error({"y": original}, {"y": found}) < 0.01
        elif was.get("type") == "f8_e4m3":
            assert tensor.data.tobytes() == original.tobytes()
        else:
            assert tensor.data.tolist() == original.tolist()


def test_inspect_lists_tensors_and_metadata(judge, index):
    inspection = judge.command("inspect", index)
    assert inspection["metadata"] == {"format": "pt", "total_size": "5"}
    assert {"name": "brain", "format": "bf16", "shape": [5, 96]}.items() <= next(
        tensor for tensor in inspection["tensors"] if tensor["name"] == "brain"
    ).items()
    assert len(judge.command("inspect", judge.folder / "one.safetensors")["tensors"]) == 3


def test_broken_checkpoints(judge, index):
    shard = judge.folder / "one.safetensors"
    judge.refuses(["quantize", index, "-o", judge.folder / "m.onnx"], "no graph", ".gguf")
    judge.refuses(["quantize", index, "--type", "int8"], "integer schemes")
    judge.refuses(["bench", shard], "no graph")
    shard.write_bytes(shard.read_bytes()[:-1])
    judge.refuses(["quantize", index], "one.safetensors", "disagrees with its length")
    save_file({"a": noise(9, 64)}, shard)
    judge.refuses(["quantize", index], "one.safetensors", 'lacks the tensor "half"')
    shard.unlink()
    judge.refuses(["quantize", index], "cannot read", "one.safetensors")
