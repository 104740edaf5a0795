"""Check and time every path on a GPU, beside plain torch. `--device cpu` rehearses those it can.

Each job is a process of its own, since an error on a GPU spoils the whole process. One that fails,
or is still running at the deadline, is reported, and the others go on. The exit status is then 1.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from scipy.stats import kendalltau

from scripts.helpers.common import print_table
from scripts.helpers.workloads import (
    OFFSPRING,
    REFERENCE,
    clusters,
    evaluator_of,
    generations_of,
    make_trainer,
    milliseconds,
)
from softmmp_torch import ECOCClassifier, GradientFeatures, SoftMMPClassifier

SECONDS = 570
PATHS: dict[str, dict[str, Any]] = {
    "Default": {},
    "Compiled": {"compile": True},
    "bfloat16": {"kernel": "bfloat16"},
    "Triton": {"kernel": "triton"},
    "CUDA graph": {"cuda_graph": True},
    "Compiled, in a CUDA graph": {"compile": True, "cuda_graph": True},
    "Compiled, with Triton, in a CUDA graph": {
        "compile": True,
        "cuda_graph": True,
        "kernel": "triton",
    },
}
SIZES = {"small": (4000, 3, OFFSPRING), "large": (60_000, 8, 256)}
"""Samples, components and offspring, for ten classes."""
FITS = {"Soft-MMP": SoftMMPClassifier, "ECOC": ECOCClassifier}
TURN = FileLock(Path(tempfile.gettempdir(), "softmmp-gpu.lock"))
"""Jobs start and compile side by side, but only one is timed at a time."""


def generation(device: str, size: str, path: str) -> list[str]:
    """The hybrid's. Its losses, and its mean after five generations, must be those of the default
    path."""
    samples, components, population = SIZES[size]
    options = {"covariance": "diagonal", "population": population}
    settings = REFERENCE | {
        "optimizer": "hybrid",
        "optimizer_options": options,
        "n_components": components,
    }
    plain, fast = (
        make_trainer(*clusters(samples, spread=0.25), device, **settings | own)
        for own in ({}, PATHS[path])
    )
    x = torch.zeros_like(plain.space.origin)
    steps = 0.02 * torch.randn(len(x), (population + 1) // 2, x.shape[1], device=device)
    wanted, got = (
        evaluator_of(each).mirrored(x, steps, population).cpu() for each in (plain, fast)
    )
    tau = min(kendalltau(a, b).statistic for a, b in zip(got, wanted, strict=True))
    wanted, got = (generations_of(each, 5)().x for each in (plain, fast))
    distance = float((got - wanted).norm() / wanted.norm())
    if not (tau > 0.9 and distance < 0.1):
        sys.exit(f"It ranks with τ = {tau:.2f}, and its mean is off by {distance:.0%}.")
    with TURN:
        before, after = (milliseconds(generations_of(each, 20)) / 20 for each in (plain, fast))
    return [f"{after:.2f} ms", f"{before / after:.1f}×", f"τ {tau:.3f}, mean off by {distance:.0e}"]


def whole(device: str, work: str) -> list[str]:
    """Beside the CPU, once each."""
    samples = 1000 if device == "cpu" else 12_000
    images, (x, y) = torch.rand(samples, 28, 28), clusters(samples, features=50, spread=0.4)

    def on(place: str, rows: int) -> float:
        if work not in FITS:
            return float(GradientFeatures(device=place).transform(images[:rows]).mean())
        return FITS[work](device=place, random_state=0).fit(x[:rows], y[:rows]).validation_.error

    on(device, 200)
    results, seconds = [], []
    for place in "cpu", device:
        with TURN if place == device else nullcontext():
            started = time.perf_counter()
            results.append(on(place, samples))
            seconds.append(time.perf_counter() - started)
    if abs(results[0] - results[1]) > 0.03:
        sys.exit(f"It gives {results[1]:.3f}, and the CPU {results[0]:.3f}.")
    return [
        f"{seconds[1]:.2f} s",
        f"{seconds[0] / seconds[1]:.1f}×",
        f"{results[1]:.3f} for {results[0]:.3f}",
    ]


def run(command: list[Any], deadline: float) -> tuple[bool, str]:
    """Whether it succeeded, and the last line that it printed."""
    try:
        job = subprocess.run(
            [sys.executable, *command],
            capture_output=True,
            text=True,
            timeout=deadline - time.monotonic(),
        )
    except subprocess.TimeoutExpired:
        return False, "Out of time"
    if job.returncode:
        print(*command, job.stdout[-3000:], job.stderr[-3000:], sep="\n", file=sys.stderr)
    last = job.stdout.strip() or job.stderr.strip() or f"Exit status {job.returncode}"
    return not job.returncode, last.splitlines()[-1]


def main(device: str) -> int:
    on_gpu, deadline = device != "cpu", time.monotonic() + SECONDS
    sizes, paths = (SIZES, PATHS) if on_gpu else (["small"], ["Default", "Compiled"])
    jobs = [("generation", size, path) for size in sizes for path in paths]
    jobs += [("whole", work) for work in ("Gradient features", *FITS)]
    commands = {", ".join(job[1:]): ["-m", __spec__.name, "--device", device, *job] for job in jobs}
    for name in ("on_a_card", "real_gpu") if on_gpu else ():
        tests = Path(__file__).parents[2] / "tests" / "devices" / f"test_{name}.py"
        commands = {tests.name: ["-m", "pytest", "-q", tests]} | commands
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        results = list(pool.map(lambda command: run(command, deadline), commands.values()))
    rows = [
        [
            name,
            *(
                json.loads(line)
                if line.startswith('["')
                else ["", "", line if passed else f"FAILED: {line}"]
            ),
        ]
        for name, (passed, line) in zip(commands, results, strict=True)
    ]
    title = f"{torch.cuda.get_device_name() if on_gpu else 'The CPU'}, torch {torch.__version__}"
    print_table(title, ["Path", "Time", "Speed beside the default path, or the CPU", "Check"], rows)
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("job", nargs="*", help="one job, as the report names it after a failure")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu rehearses the benchmark without one.")
    if not arguments.job:
        sys.exit(main(arguments.device))
    kind, *details = arguments.job
    print(json.dumps({"generation": generation, "whole": whole}[kind](arguments.device, *details)))
