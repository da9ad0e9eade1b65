#!/usr/bin/env python3
"""Measure tract-quant beside its peers, and print a Markdown table.

    measure.py speed    [--threads N]...  [--workloads 'batch/*.npz'] [--plot FILE.svg] FOLDER ...
    measure.py accuracy [--calibrate] FOLDER ...

A FOLDER holds model.onnx, and .npz inputs in timing/, calibration/ and evaluation/, as make_models.py
writes them. Each model is quantized once, with no flags but --calibrate, into FOLDER/peers/. Delete
the tract-quant files there after a change to the quantizer.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from peers import PEERS, Feed, Runner, cached, read_feeds

import onnx

OURS = "tract-quant"
ROUNDS = 3


def command(binary: str, *args: object) -> Any:
    return json.loads(subprocess.run([binary, *map(str, args), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def quantized(binary: str, folder: Path, calibrate: bool = False) -> Path:
    flags = ["--calibrate", folder / "calibration"] if calibrate else []
    name = f"{OURS}-calibrated.onnx" if calibrate else f"{OURS}.onnx"
    return cached(folder, name, lambda path: command(binary, "quantize", folder / "model.onnx", "-o", path, *flags))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def time_peer(run: Runner, feed: Feed) -> float:
    run(feed)
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.3:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def time_ours(binary: str, model: Path, workload: Path, threads: int) -> float:
    return float(command(binary, "bench", model, "--input", workload, "--threads", threads, "--runs", 15)["median_ms"])


def speed(binary: str, folders: list[Path], threads: int, workloads: str) -> dict[str, float]:
    """Each time is the best of three rounds' medians, taken in turns. Returns the leads over 4-bit peers."""
    header(f"ms, {threads} thread(s)", *PEERS, OURS, "lead, 4-bit", "lead, any")
    leads = {}
    for folder in folders:
        runners = {name: make(folder, threads) for name, make in PEERS.items()}
        for workload in sorted(folder.glob(workloads)):
            feed = dict(np.load(workload))
            timers: dict[str, Callable[[], float]] = {n: partial(time_peer, r, feed) for n, r in runners.items()}
            timers[OURS] = partial(time_ours, binary, quantized(binary, folder), workload, threads)
            rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
            best = {name: min(times[name] for times in rounds) for name in timers}
            four_bit = min(best[name] for name in PEERS if name.endswith("q4")) / best[OURS]
            overall = min(best[name] for name in PEERS) / best[OURS]
            leads[label := f"{folder.name} {workload.stem}"] = four_bit
            row(label, *(f"{ms:.1f}" for ms in best.values()), f"{four_bit:.2f}", f"{overall:.2f}")
    row("geometric mean", *[""] * (len(PEERS) + 1), f"{statistics.geometric_mean(leads.values()):.2f}", "")
    print()
    return leads


def plot(leads: dict[int, dict[str, float]], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "text.parse_math": False})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    height = 0.8 / len(leads)
    for index, (threads, rows) in enumerate(leads.items()):
        places = np.arange(len(rows)) - 0.4 + height * (index + 0.5)
        bars = axes.barh(places, list(rows.values()), height, label=f"{threads} thread{'s' * (threads > 1)}")
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the faster of ONNX Runtime's and OpenVINO's 4-bit")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(leads), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def error(name: str, reference: list[np.ndarray], outputs: Iterable[np.ndarray]) -> float:
    """KL divergence for logits, and relative L2 for any other output."""
    pairs = zip(reference, outputs, strict=True)
    if name != "logits":
        noise, signal = np.sum([(np.square(a - b).sum(), np.square(a).sum()) for a, b in pairs], axis=0)
        return float(np.sqrt(noise / signal))
    from scipy.special import log_softmax

    logs = ((log_softmax(a, axis=-1), log_softmax(b, axis=-1)) for a, b in pairs)
    return float(np.mean([(np.exp(p) * (p - q)).sum(-1).mean() for p, q in logs]))


def accuracy(binary: str, folders: list[Path], calibrate: bool) -> None:
    """Against ONNX Runtime's float run, on the first output."""
    peers = ["ort-q4", "openvino-q4"]
    header("error (MB)", *peers, OURS, *["--calibrate"] * calibrate)
    for folder in folders:
        name, feeds = onnx.load(folder / "model.onnx").graph.output[0].name, read_feeds(folder / "evaluation")
        reference, results = list(map(PEERS["ort-f32"](folder, 0), feeds)), []
        for peer in peers:
            found = error(name, reference, map(PEERS[peer](folder, 0), feeds))
            files = [path for path in (folder / "peers").glob(f"{peer}.*") if path.suffix != ".xml"]
            results.append((found, sum(path.stat().st_size for path in files)))
        for model in (quantized(binary, folder, real) for real in [False, True][: 1 + calibrate]):
            with tempfile.TemporaryDirectory() as scratch:
                written = command(binary, "run", model, "--input", folder / "evaluation", "--output", scratch)["files"]
                results.append(
                    (error(name, reference, (np.load(path)[name] for path in written)), model.stat().st_size)
                )
        row(folder.name, *(f"{found:.3g} ({size / 1e6:.1f})" for found, size in results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--binary", default=OURS)
    parser.add_argument("--threads", type=int, action="append")
    parser.add_argument("--workloads", default="timing/*.npz")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--calibrate", action="store_true")
    args = parser.parse_args()
    if args.what == "accuracy":
        return accuracy(args.binary, args.folders, args.calibrate)
    leads = {threads: speed(args.binary, args.folders, threads, args.workloads) for threads in args.threads or [1]}
    if args.plot:
        plot(leads, args.plot)


if __name__ == "__main__":
    main()
