#!/usr/bin/env python3
"""Train the small digit classifier, and write digits.onnx and digits.npz beside this script.

Needs torch, onnx and scikit-learn. The data is scikit-learn's copy of the Optical Recognition of
Handwritten Digits set (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
HELD_OUT = 256


def network() -> nn.Module:
    """A linear layer without a bias exports as MatMul, and one with a bias as Gemm."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1024, 128, bias=False), nn.ReLU(), nn.Linear(128, 10)),
    )


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]

    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(20):
        for batch in (torch.randperm(len(labels) - HELD_OUT) + HELD_OUT).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"accuracy on {HELD_OUT} held-out digits: {right.float().mean():.3f}")

    torch.onnx.export(
        model.eval(),
        (images[:1],),
        HERE / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(HERE / "digits.npz", image=images[:HELD_OUT].numpy(), label=labels[:HELD_OUT].numpy())


if __name__ == "__main__":
    main()
