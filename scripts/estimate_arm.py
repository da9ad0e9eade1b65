#!/usr/bin/env python3
"""Estimate how near the Arm kernels' inner loops come to each core's peak, with llvm-mca.

    cargo rustc --release -p tract-quant-kernels --lib \\
        --target aarch64-unknown-linux-gnu -- --emit asm=kernels.s -C codegen-units=1
    estimate_arm.py kernels.s

It needs LLVM 20 or later. The peak is llvm-mca's own rate for the multiplying instruction alone.
Everything is taken to be in cache.
"""

import re
import subprocess
import sys
from pathlib import Path

CORES = {
    "sml?[au]ll?2?": ["cortex-a53", "cortex-a72"],
    "sdot": ["cortex-a55", "cortex-a76"],
    "smmla": ["neoverse-n2", "neoverse-v2"],
}
ALONE = {
    "sml?[au]ll?2?": "smlal v{}.8h, v30.8b, v31.8b",
    "sdot": "sdot v{}.4s, v30.16b, v31.16b",
    "smmla": "smmla v{}.4s, v30.16b, v31.16b",
}


def cycles(lines: list[str], core: str) -> float:
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 100


def loops(text: str) -> list[list[str]]:
    """The instructions from each label to the first jump back to it."""
    lines = [line.split("//")[0].strip() for line in text.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.startswith(".LBB")}
    found: dict[int, list[str]] = {}
    for at, line in enumerate(lines):
        start = labels.get(line.split()[-1]) if re.match(r"(b|b\.\w+|cbn?z|tbn?z)\s", line) else None
        if start is not None and start < at:
            found.setdefault(
                start, [line for line in lines[start:at] if line and not re.match(r"\.|b[.\s]|[ct]bn?z", line)]
            )
    return list(found.values())


def main(path: Path) -> None:
    every = loops(path.read_text())
    for pattern, cores in CORES.items():
        peaks = [cycles([ALONE[pattern].format(n) for n in range(24)], core) / 24 for core in cores]
        shapes: dict[tuple[int, int], list[str]] = {}
        for loop in every:
            count = sum(bool(re.match(rf"{pattern}\s", line)) for line in loop)
            key = count, sum(line.startswith("scvtf") for line in loop)
            if count >= 16 and (key not in shapes or len(loop) < len(shapes[key])):
                shapes[key] = loop
        for (count, sums), loop in sorted(shapes.items()):
            shares = [
                f"{core} {(took := cycles(loop, core)):.0f} cycles, {count * peak / took:.0%}"
                for core, peak in zip(cores, peaks, strict=True)
            ]
            print(
                f"{count:3} {ALONE[pattern].split()[0]:5} of {len(loop):3} instructions, {sums} sums rescaled:",
                "; ".join(shares),
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
