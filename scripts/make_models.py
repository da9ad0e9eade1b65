#!/usr/bin/env python3
"""Export the reference models to ONNX and write real inputs for each.

    make_models.py DATA DIR [NAME ...]

DIR/NAME/model.onnx            the export, untouched (symbolic dimensions and all)
DIR/NAME/timing/WORKLOAD.npz   one input for each timed workload
DIR/NAME/batch/padded8.npz     for text encoders, eight texts of different lengths
DIR/NAME/calibration/NNN.npz   inputs a quantizer may learn from
DIR/NAME/evaluation/NNN.npz    inputs to judge on, disjoint from the calibration set

DATA holds wikitext-2-valid.txt and wikitext-2-test.txt (WikiText-2), stsb-en-dev.csv and
stsb-en-test.csv (the STS Benchmark, as sentence, sentence, score), and images/*.jpg at 224x224.
"""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import transformers
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else ".")

Feed = dict[str, np.ndarray]
Samples = Iterator[tuple[str, Feed]]


def prose(split: str) -> str:
    """WikiText-2 with its tokenisation marks undone."""
    text = (DATA / f"wikitext-2-{split}.txt").read_text()
    for mark, plain in [
        (" @-@ ", "-"),
        (" @,@ ", ","),
        (" @.@ ", "."),
        (" <unk>", ""),
        (" ,", ","),
        (" .", "."),
        (" 's", "'s"),
        ("( ", "("),
        (" )", ")"),
    ]:
        text = text.replace(mark, plain)
    return text


def sentences(split: str) -> list[str]:
    """Both sentences of every STS-B pair, in file order."""
    with (DATA / f"stsb-en-{split}.csv").open(newline="") as file:
        return [sentence for row in csv.reader(file) for sentence in row[:2]]


def text_encoder(repo: str, session: ort.InferenceSession) -> Samples:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)

    def feed(text: str, limit: int) -> Feed:
        encoded = tokenizer(text, truncation=True, max_length=limit, return_tensors="np")
        return {i.name: encoded[i.name].astype(np.int64) for i in session.get_inputs()}

    for tokens in (16, 128, 512):
        yield f"timing/seq{tokens}", feed(prose("test")[:6000], tokens)
    batch = tokenizer([prose("test")[n * 9000 :][: 60 + 40 * n] for n in range(8)], padding=True, return_tensors="np")
    yield "batch/padded8", {i.name: batch[i.name].astype(np.int64) for i in session.get_inputs()}
    dev, valid = sentences("dev"), prose("valid")
    for n in range(256):
        yield f"calibration/{n:03}", feed(dev[n * 11], 128)
    for n in range(64):
        yield f"calibration/{256 + n:03}", feed(valid[n * 9000 :][:1000], 128)
    for n, sentence in enumerate(sentences("test")[::10]):
        yield f"evaluation/{n:03}", feed(sentence, 128)


def language_model(repo: str, session: ort.InferenceSession) -> Samples:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    names = {i.name for i in session.get_inputs()}
    empty = {
        i.name: np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32)
        for i in session.get_inputs()
        if i.name.startswith("past_key_values")
    }

    def feed(ids: np.ndarray, past: Feed) -> Feed:
        seen = next(iter(past.values())).shape[2]
        arrays = {
            "input_ids": ids[None],
            "attention_mask": np.ones((1, seen + len(ids)), np.int64),
            "position_ids": np.arange(seen, seen + len(ids))[None],
            **past,
        }
        return {name: array for name, array in arrays.items() if name in names}

    test, valid = (np.array(tokenizer(prose(split)).input_ids) for split in ("test", "valid"))
    prefill = feed(test[:128], empty)
    yield "timing/prefill128", prefill
    present = session.run([name.replace("past_key_values", "present") for name in empty], prefill)
    yield "timing/decode128", feed(test[128:129], dict(zip(empty, present, strict=True)))
    for n in range(64):
        yield f"calibration/{n:03}", feed(valid[n * 3500 :][:512], empty)
    for n in range(16):
        yield f"evaluation/{n:03}", feed(test[n * 15000 :][:512], empty)


def image_model(repo: str, session: ort.InferenceSession) -> Samples:
    config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(repo)
    mean, std = (np.array(config[key], np.float32) for key in ("image_mean", "image_std"))

    def feed(path: Path) -> Feed:
        pixels = np.asarray(Image.open(path).convert("RGB"), np.float32) / 255
        return {session.get_inputs()[0].name: ((pixels - mean) / std).transpose(2, 0, 1)[None].copy()}

    images = sorted((DATA / "images").glob("*.jpg"))
    yield "timing/image224", feed(images[0])
    for n, path in enumerate(images):
        yield f"{'evaluation' if n % 5 else 'calibration'}/{path.stem}", feed(path)


def speech_encoder(repo: str, session: ort.InferenceSession) -> Samples:
    """Synthetic speech: STS-B sentences read by espeak-ng, which must be on PATH."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repo)
    name = session.get_inputs()[0].name

    def feed(lines: list[str]) -> Feed:
        with tempfile.NamedTemporaryFile(suffix=".wav") as wav:
            subprocess.run(["espeak-ng", "-s", "150", "-w", wav.name, "--", " ".join(lines)], check=True)
            rate, audio = wavfile.read(wav.name)
        audio = resample_poly(audio / 32768, 16000, rate)
        return {name: extractor(audio, sampling_rate=16000, return_tensors="np")[name].astype(np.float32)}

    dev, test = sentences("dev"), sentences("test")
    yield "timing/speech", feed(test[:16:2])
    for n in range(16):
        yield f"calibration/{n:03}", feed(dev[n * 180 :][:16:2])
        yield f"evaluation/{n:03}", feed(test[n * 170 :][:16:2])


@dataclass(frozen=True)
class Model:
    repo: str
    task: str
    inputs: Callable[[str, ort.InferenceSession], Samples]
    file: str = "model.onnx"


MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", text_encoder),
    "bert": Model("google-bert/bert-base-uncased", "feature-extraction", text_encoder),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past", language_model),
    "resnet50": Model("microsoft/resnet-50", "image-classification", image_model),
    "vit": Model("google/vit-base-patch16-224", "image-classification", image_model),
    "whisper": Model(
        "openai/whisper-tiny", "automatic-speech-recognition-with-past", speech_encoder, "encoder_model.onnx"
    ),
    "distilgpt2": Model("distilbert/distilgpt2", "text-generation-with-past", language_model),
    "roberta": Model("FacebookAI/roberta-base", "feature-extraction", text_encoder),
    "t5": Model("google-t5/t5-small", "text2text-generation", text_encoder, "encoder_model.onnx"),
}


def build(folder: Path, model: Model) -> None:
    if (folder / "complete").exists():
        return
    if not (folder / model.file).exists():
        subprocess.run(
            [
                Path(sys.executable).with_name("optimum-cli"),
                "export",
                "onnx",
                "--model",
                model.repo,
                "--task",
                model.task,
                "--library-name",
                "transformers",
                folder,
            ],
            check=True,
        )
    if model.file != "model.onnx":
        shutil.copy(folder / model.file, folder / "model.onnx")
    for name, feed in model.inputs(model.repo, ort.InferenceSession(folder / "model.onnx")):
        (folder / name).parent.mkdir(exist_ok=True)
        np.savez(folder / f"{name}.npz", allow_pickle=False, **feed)
    (folder / "complete").touch()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(MODELS):
        sys.exit(f"{__doc__}\nNames: {' '.join(MODELS)}")
    for chosen in sys.argv[3:] or MODELS:
        build(Path(sys.argv[2]) / chosen, MODELS[chosen])
