#!/usr/bin/env python3
"""Time tract-quant beside PyTorch on one NVIDIA card, and print a Markdown table.

    gpu.py MODELS [--binary PATH]

MODELS holds bert and smollm2, as make_models.py writes them. With --device cpu, PyTorch stays on the
processor, which only tries the script out.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from make_models import MODELS
from measure import OURS, command, header, quantized, row

ROWS, COLS, COPIES, TOKENS = 10240, 2560, 16, 64


def best_ms(work: Callable[[], object], device: str, graph: bool = False) -> float:
    """With `graph`, the work is replayed as one CUDA graph, as tract-quant's is one submission."""
    work()
    if graph and device == "cuda":
        with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
            work()
        work = recorded.replay
    times = []
    for _ in range(5):
        getattr(torch, device).synchronize()
        start = time.perf_counter()
        work()
        getattr(torch, device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def products(binary: str, device: str) -> None:
    x = torch.randn(1, COLS, dtype=torch.bfloat16, device=device)
    dense = [torch.randn(ROWS, COLS, dtype=torch.bfloat16, device=device) for _ in range(COPIES)]
    row("product, PyTorch bf16", f"{best_ms(lambda: [x @ w.T for w in dense], device, True) / COPIES:.4f} ms")
    if device == "cuda":
        codes = torch.randint(0, 256, (ROWS, COLS // 2), dtype=torch.uint8, device=device)
        packed = [torch._convert_weight_to_int4pack(codes, 8) for _ in range(COPIES)]
        scales = [torch.rand(COLS // 32, ROWS, 2, dtype=torch.bfloat16, device=device) for _ in packed]
        pairs = list(zip(packed, scales, strict=True))
        ms = best_ms(lambda: [torch._weight_int4pack_mm(x, w, 32, s) for w, s in pairs], device, True)
        row("product, PyTorch int4", f"{ms / COPIES:.4f} ms")
    report = command(binary, "lab", "matvec", "--rows", ROWS, "--cols", COLS, "--device", "gpu")
    ours, bandwidth = report["results"][-1], report["gpu_bandwidth_gb_per_s"]
    row(
        f"product, {OURS} on {report['adapter']['name']}",
        f"{ours['ms']:.4f} ms, {ours['gb_per_s']:.0f} of {bandwidth:.0f} GB/s",
    )


def models(binary: str, folder: Path, device: str) -> None:
    workload = folder / "bert/timing/seq128.npz"
    bert = transformers.AutoModel.from_pretrained(MODELS["bert"].repo, dtype=torch.bfloat16).to(device)
    feed = {name: torch.from_numpy(array).to(device) for name, array in np.load(workload).items()}
    row("BERT at 128 tokens, PyTorch bf16", f"{best_ms(lambda: bert(**feed), device):.2f} ms")
    report = command(binary, "bench", quantized(binary, folder / "bert"), "--input", workload, "--device", "gpu")
    row(f"BERT at 128 tokens, {OURS}", f"{report['min_ms']:.2f} ms")

    repo, prompt = MODELS["smollm2"].repo, "The history of the bicycle begins"
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.bfloat16).to(device)
    ids = transformers.AutoTokenizer.from_pretrained(repo)(prompt, return_tensors="pt").to(device)
    ms = best_ms(lambda: model.generate(**ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False), device)
    row("SmolLM2, PyTorch bf16", f"{TOKENS * 1000 / ms:.0f} tokens/s")
    ours = quantized(binary, folder / "smollm2")
    report = command(binary, "generate", ours, "--prompt", prompt, "--tokens", TOKENS, "--device", "gpu")
    row(f"SmolLM2, {OURS}", f"{report['tokens_per_s']:.0f} tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--binary", default=OURS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    header("on the GPU", "")
    with torch.inference_mode():
        products(args.binary, args.device)
        models(args.binary, args.models, args.device)
