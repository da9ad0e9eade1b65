#!/usr/bin/env python3
"""Writes picture.png, and what the image processors of `transformers` make of it under some configurations."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

HERE = Path(__file__).parent
STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("ViT", {"size": 32, "do_normalize": True, "image_mean": 0.5, "image_std": 0.25}),
    ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False, "do_normalize": False}),
    ("CLIP", {"size": 32, "crop_size": 32, "do_center_crop": True, "resample": 3, **STATISTICS}),
    ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": {"height": 32, "width": 32}, "resample": 3, **STATISTICS}),
    ("DeiT", {"size": 40, "crop_size": 32, "do_center_crop": True, "resample": 3, **STATISTICS}),
    ("Bit", {"do_resize": False, "crop_size": {"height": 32, "width": 32}, **STATISTICS}),
    ("ConvNext", {"size": 32, "crop_pct": 0.875, "resample": 3, **STATISTICS}),
    ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 3, **STATISTICS}),
    ("PoolFormer", {"size": 36, "crop_size": 36, "crop_pct": 0.9, "resample": 3, **STATISTICS}),
    ("Levit", {"size": 28, "crop_size": 28, "resample": 3, **STATISTICS}),
    ("MobileNetV2", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}, **STATISTICS}),
    ("MobileViT", {"size": 36, "crop_size": 32, "do_flip_channel_order": True}),
    ("EfficientNet", {"size": 32, "resample": 0, "include_top": True, "rescale_offset": False, **STATISTICS}),
    (
        "EfficientNet",
        {"size": 32, "resample": 2, "include_top": False, "rescale_offset": True, "rescale_factor": 1 / 127.5}
        | {"do_normalize": False},
    ),
    ("Sam", {"size": {"longest_edge": 48}, "do_pad": True, "pad_size": {"height": 48, "width": 48}, **STATISTICS}),
    (
        "Detr",
        {"size": {"max_height": 40, "max_width": 45}, "do_pad": True, "pad_size": {"height": 48, "width": 48}}
        | STATISTICS,
    ),
]

y, x = np.mgrid[:60, :90]
waves = [np.sin(x / 7 + y / 13), np.cos(x / 17 - y / 5), np.sin(x * y / 500)]
picture = Image.fromarray((127.5 + 127 * np.stack(waves, -1)).astype(np.uint8))
picture.save(HERE / "picture.png")
cases = []
for name, config in CONFIGS:
    values = getattr(transformers, f"{name}ImageProcessor")(**config)(picture, return_tensors="np")["pixel_values"]
    step = values.size // 60 | 1
    cases.append(
        {
            "config": {"image_processor_type": f"{name}ImageProcessor", **config},
            "shape": values.shape,
            "step": step,
            "values": [round(float(value), 3) for value in values.ravel()[::step]],
        }
    )
(HERE / "image_processors.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
