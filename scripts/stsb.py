#!/usr/bin/env python3
"""Print the Spearman correlation, times 100, of sentence embedders on the STS Benchmark.

stsb.py BINARY PAIRS.csv TOKENIZER.json MODEL.onnx ...

An embedding is the mean of a BERT-like model's last hidden state.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from tokenizers import Tokenizer

BATCH = 16
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def embed(binary: str, model: str, inputs: Path) -> np.ndarray:
    with tempfile.TemporaryDirectory() as outputs:
        subprocess.run([binary, "run", model, "-i", inputs, "-o", outputs], check=True, stdout=subprocess.DEVNULL)
        sums = [
            np.einsum(
                "btc,bt->bc", np.load(Path(outputs, path.name))["last_hidden_state"], np.load(path)["attention_mask"]
            )
            for path in sorted(inputs.iterdir())
        ]
    embeddings = np.concatenate(sums)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def main(binary: str, pairs: str, tokenizer_path: str, *models: str) -> None:
    with open(pairs, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    sentences, tokenizer = [sentence for row in rows for sentence in row[:2]], Tokenizer.from_file(tokenizer_path)
    tokenizer.enable_padding()
    with tempfile.TemporaryDirectory() as inputs:
        for first in range(0, len(sentences), BATCH):
            batch = tokenizer.encode_batch(sentences[first : first + BATCH])
            feed = {name: np.array([getattr(row, field) for row in batch]) for name, field in FIELDS.items()}
            np.savez(Path(inputs, f"{first:06}.npz"), allow_pickle=False, **feed)
        for model in models:
            embeddings = embed(binary, model, Path(inputs))
            cosines = (embeddings[::2] * embeddings[1::2]).sum(axis=1)
            print(f"{100 * spearmanr(cosines, [float(row[2]) for row in rows]).statistic:.2f}  {model}")


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
