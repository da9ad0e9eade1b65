#!/usr/bin/env python3
"""Fetch or export models of other families and exporters, in the layout that make_models.py writes.

make_others.py DATA DIR [NAME ...]
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import transformers
from huggingface_hub import hf_hub_download
from make_models import Feed, Model, Samples, build, image_model, sentences, speech_encoder, text_encoder

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def merged_decoder(folder: Path, repo: str, session: ort.InferenceSession) -> Samples:
    """The first step of some sequences, and the step after it, on the encoder's real output."""
    encoder, config = ort.InferenceSession(folder / "encoder_model.onnx"), transformers.AutoConfig.from_pretrained(repo)
    sources = speech_encoder if config.model_type == "whisper" else text_encoder
    names = [output.name for output in session.get_outputs()]
    pasts = {i.name: i.shape for i in session.get_inputs() if i.name.startswith("past_key_values")}
    chosen = [feed for name, feed in sources(repo, encoder) if name.startswith("evaluation")][:4]
    for n, source in enumerate(chosen):
        feed = {"encoder_hidden_states": encoder.run(None, source)[0], "use_cache_branch": np.array([False])}
        if "attention_mask" in source:
            feed["encoder_attention_mask"] = source["attention_mask"]
        length = feed["encoder_hidden_states"].shape[1]
        feed |= {k: np.zeros((1, s[1], length * ("encoder" in k), s[3]), np.float32) for k, s in pasts.items()}
        tokens = [config.decoder_start_token_id]
        for _ in range(16):
            feed["input_ids"] = np.array([tokens])
            outputs = dict(zip(names, session.run(None, feed), strict=True))
            tokens.append(int(outputs["logits"][0, -1].argmax()))
        step = feed | {"input_ids": np.array([tokens[-1:]]), "use_cache_branch": np.array([True])}
        step |= {name: outputs[name.replace("past_key_values", "present")] for name in pasts}
        yield from [(f"evaluation/{n}first", feed), (f"evaluation/{n}next", step)]
    yield from [("timing/first16", feed), ("timing/next", step)]


def voice(_: str, session: ort.InferenceSession) -> Samples:
    """Without noise, so that two runs can be compared."""
    ids = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_text())["phoneme_id_map"]

    def feed(text: str) -> Feed:
        command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", "--", text]
        sounds = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
        row = [n for sound in f"^{sounds}" if sound in ids for n in ids[sound] + ids["_"]] + ids["$"]
        scales = np.array([0, 1, 0], np.float32)
        return {"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": scales}

    yield "timing/sentence", feed(sentences("test")[0])
    yield from ((f"evaluation/{n}", feed(text)) for n, text in enumerate(sentences("test")[:400:100]))


def download(repo: str, name: str, folder: Path) -> None:
    shutil.copy(hf_hub_download(repo, name), folder / "model.onnx")
    if repo == MINILM:
        shutil.copy(hf_hub_download(repo, "tokenizer.json"), folder)


def dynamo(folder: Path) -> None:
    import torch

    repo = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    example = dict(tokenizer(["a short text", "and a longer one"], padding=True, return_tensors="pt"))
    shapes = {name: {0: "batch", 1: "length"} for name in example}
    model = transformers.AutoModel.from_pretrained(repo).eval()
    torch.onnx.export(model, (), folder / "model.onnx", kwargs=example, dynamic_shapes=shapes, dynamo=True)
    tokenizer.save_pretrained(folder)


def make(folder: Path) -> None:
    if not (folder / "model.onnx").exists() and folder.name in FETCHERS:
        folder.mkdir(parents=True, exist_ok=True)
        FETCHERS[folder.name](folder)
    repo, task, inputs, file = MODELS[folder.name]
    build(folder, Model(repo, task, inputs or partial(merged_decoder, folder), file))


FETCHERS: dict[str, Callable[[Path], None]] = {
    "piper": partial(download, *VOICE),
    "xenova": partial(download, MINILM, "onnx/model.onnx"),
    "xenova-int8": partial(download, MINILM, "onnx/model_quantized.onnx"),
    "dynamo": dynamo,
}
MODELS = {
    "t5-decoder": ("google-t5/t5-small", "text2text-generation-with-past", None, "decoder_model_merged.onnx"),
    "whisper-decoder": (
        "openai/whisper-tiny",
        "automatic-speech-recognition-with-past",
        None,
        "decoder_model_merged.onnx",
    ),
    "detr": ("facebook/detr-resnet-50", "object-detection", image_model, "model.onnx"),
    "piper": (VOICE[0], "", voice, "model.onnx"),
    "xenova": ("sentence-transformers/all-MiniLM-L6-v2", "", text_encoder, "model.onnx"),
    "xenova-int8": ("sentence-transformers/all-MiniLM-L6-v2", "", text_encoder, "model.onnx"),
    "dynamo": ("distilbert/distilbert-base-uncased", "", text_encoder, "model.onnx"),
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(MODELS):
        sys.exit(f"{__doc__}\nNames: {' '.join(MODELS)}")
    for chosen in sys.argv[3:] or MODELS:
        make(Path(sys.argv[2]) / chosen)
