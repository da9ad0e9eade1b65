#!/usr/bin/env python3
"""Write gguf_blocks.npz beside this script: weights, and their blocks as the gguf package rounds them."""

from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

rng = np.random.default_rng(0)
weights = (rng.standard_normal((48, 64)) * 10.0 ** rng.uniform(-6, 3, (48, 1))).astype(np.float32)
weights[0] = 0
weights[1] = np.arange(64) - 31.5
weights[2] = np.resize([8, -8, 0.5, -0.5, 1.5, 2.5], 64)
weights[3] = np.resize([127, 0.5, -0.5, 1.5, -2.5], 64)
np.savez_compressed(
    Path(__file__).with_name("gguf_blocks.npz"),
    weights=weights,
    q4_0=quants.quantize(weights, GGMLQuantizationType.Q4_0),
    q8_0=quants.quantize(weights, GGMLQuantizationType.Q8_0),
)
