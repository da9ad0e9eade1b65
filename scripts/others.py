#!/usr/bin/env python3
"""Measure tract-quant beside what measure.py leaves out, and print a Markdown table.

    others.py models FOLDER ...             size, error and time beside ONNX Runtime and stock tract
    others.py stock FOLDER ...              time beside stock tract alone
    others.py llama FOLDER --gguf FILE --llama-bench PATH --text FILE [--threads N]...

A FOLDER is as measure.py takes it. Run it from the repository, which builds the stock tract benchmark.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measure import OURS, ROUNDS, command, error, header, quantized, row, time_ours, time_peer
from peers import PEERS, read_feeds
from tokenizers import Tokenizer

import onnx


def stock(bench: str, folder: Path, workload: Path) -> list[str]:
    """Stock tract's time in float and with `block_quant`."""
    done = subprocess.run([*shlex.split(bench), folder / "model.onnx", workload], stdout=subprocess.PIPE)
    times = json.loads(done.stdout).values() if done.returncode == 0 else [None, None]
    return [f"{ms:.1f}" if isinstance(ms, float) else "fails" for ms in times]


def against_stock(args: argparse.Namespace) -> None:
    header("ms, 1 thread", "tract f32", "tract block_quant", OURS)
    for folder in args.folders:
        for workload in sorted((folder / "timing").glob("*.npz")):
            ours = time_ours(args.binary, quantized(args.binary, folder), workload, 1)
            row(f"{folder.name} {workload.stem}", *stock(args.stock, folder, workload), f"{ours:.1f}")


def models(args: argparse.Namespace) -> None:
    """Errors are of the first output, against ONNX Runtime's run of the original, on up to 16 inputs."""
    header(
        "model",
        "MB: original, ORT 4-bit, ours",
        "error: ORT 4-bit, ours",
        "workload",
        "ms: ORT, ORT 4-bit, tract, ours",
    )
    for folder in args.folders:
        model, peers = quantized(args.binary, folder), [PEERS[name](folder, 1) for name in ("ort-f32", "ort-q4")]
        name = onnx.load(folder / "model.onnx", load_external_data=False).graph.output[0].name
        feeds = read_feeds(folder / "evaluation")[:16]
        with tempfile.TemporaryDirectory() as scratch:
            for n, feed in enumerate(feeds):
                np.savez(f"{scratch}/{n:02}.npz", allow_pickle=False, **feed)
            written = command(args.binary, "run", model, "--input", scratch, "--output", f"{scratch}/out")["files"]
            results = [list(map(peers[1], feeds)), [np.load(path)[name] for path in written]]
        reference = list(map(peers[0], feeds))
        alike = [[a.shape for a in reference] == [b.shape for b in found] for found in results]
        errors = [
            f"{error(name, reference, r):.3g}" if same else "other lengths"
            for r, same in zip(results, alike, strict=True)
        ]
        files = [folder.glob("model.onnx*"), [folder / "peers/ort-q4.onnx"], [model]]
        sizes = [f"{sum(path.stat().st_size for path in paths) / 1e6:.1f}" for paths in files]
        for workload in sorted((folder / "timing").glob("*.npz"))[:2]:
            times = [f"{time_peer(peer, dict(np.load(workload))):.1f}" for peer in peers]
            times += [stock(args.stock, folder, workload)[0], f"{time_ours(args.binary, model, workload, 1):.1f}"]
            row(folder.name, ", ".join(sizes), ", ".join(errors), workload.stem, ", ".join(times))


def llama(args: argparse.Namespace) -> None:
    """Tokens a second, each the best of three rounds taken in turns."""
    (folder,) = args.folders
    model, tokenizer = quantized(args.binary, folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text()[:50_000]).ids

    def theirs(threads: int, *flags: Any) -> float:
        line = [args.llama_bench, "-m", args.gguf, "-t", threads, "-r", 2, "-o", "json", *flags]
        return float(json.loads(subprocess.run(list(map(str, line)), capture_output=True).stdout)[0]["avg_ts"])

    def ours(threads: int, length: int) -> Any:
        prompt = tokenizer.decode(tokens[:length])
        return command(args.binary, "generate", model, "--prompt", prompt, "--tokens", 33, "--threads", threads)

    header("tokens/s", "threads", "llama.cpp Q4_0", OURS, "lead")
    for threads in args.threads or [1]:
        rounds = []
        for _ in range(ROUNDS):
            short = ours(threads, 128)
            rounds.append(
                [
                    [theirs(threads, "-p", 128, "-n", 0), short["prompt_tokens_per_s"]],
                    [theirs(threads, "-p", 0, "-n", 32, "-d", 128), short["tokens_per_s"]],
                ]
            )
        long = [theirs(threads, "-p", 0, "-n", 32, "-d", 2048), ours(threads, 2048)["tokens_per_s"]]
        names = ["a prompt of 128", "generating after 128", "generating after 2,048"]
        for name, (peer, own) in zip(names, [*np.max(rounds, axis=0), long], strict=True):
            row(name, str(threads), f"{peer:.0f}", f"{own:.0f}", f"{own / peer:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    tables = {"models": models, "stock": against_stock, "llama": llama}
    parser.add_argument("what", choices=tables)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--binary", default=OURS)
    parser.add_argument("--stock", default="cargo bench --quiet --bench stock --")
    parser.add_argument("--threads", type=int, action="append")
    for flag in ("--gguf", "--llama-bench", "--text"):
        parser.add_argument(flag, type=Path)
    arguments = parser.parse_args()
    tables[arguments.what](arguments)
