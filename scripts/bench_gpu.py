"""Check and time every path beside plain torch, on generated data. `--device cpu` rehearses those it can."""

import argparse
from typing import Any

import torch
from common import print_table
from scipy.stats import kendalltau
from workloads import (
    OFFSPRING,
    REFERENCE,
    clusters,
    evaluator_of,
    generation_time,
    make_trainer,
    milliseconds,
    offspring,
)

from softmmp_torch import ECOCClassifier, GradientFeatures, SoftMMPClassifier
from softmmp_torch.devices import resolve_device

PATHS: dict[str, dict[str, Any]] = {
    "Plain torch in float32": {"kernel": "float32"},
    "Differences in bfloat16": {"kernel": "bfloat16"},
    "Compiled": {"kernel": "bfloat16", "compile": True},
}
ON_A_CARD: dict[str, dict[str, Any]] = {
    "Triton": {"kernel": "triton"},
    "bfloat16 in a CUDA graph": {"kernel": "bfloat16", "cuda_graph": True},
    "Triton in a CUDA graph": {"kernel": "triton", "cuda_graph": True},
}


def generations(device: str, title: str, samples: int, components: int, population: int) -> None:
    search = {
        "optimizer_options": {"covariance": "diagonal", "population": population},
        "n_components": components,
    }
    rows, plain = [], None
    for name, path in (PATHS if device == "cpu" else PATHS | ON_A_CARD).items():
        trainer = make_trainer(*clusters(samples, spread=0.25), device, **REFERENCE | search | path)
        losses, ms = evaluator_of(trainer)(offspring(trainer, population)).cpu(), generation_time(trainer, 50)
        plain_losses, plain_ms = plain = plain or (losses, ms)
        tau = min(kendalltau(a, b).statistic for a, b in zip(losses, plain_losses, strict=True))
        difference = float((losses / plain_losses - 1).abs().max())
        rows.append([name, f"{ms:.2f}", f"{plain_ms / ms:.1f}×", f"{difference:.0e}", f"{tau:.3f}"])
    header = ["Path", "ms a generation", "Speed", "Largest relative difference", "Kendall's τ, worst class"]
    print_table(
        f"{title}: 10 × {population} offspring, {components} components, {samples:,} samples", header, rows
    )


def whole_work(device: str, title: str, samples: int) -> None:
    images, (x, y) = torch.rand(samples, 28, 28, device=device), clusters(samples, features=200, spread=0.2)
    works = {
        "e-grg features": lambda: GradientFeatures(device=device).transform(images),
        "The default Soft-MMP fit": lambda: SoftMMPClassifier(device=device, random_state=0).fit(x, y),
        "The default ECOC fit": lambda: ECOCClassifier(device=device, random_state=0).fit(x, y),
    }
    rows = [[name, f"{milliseconds(work, 1) / 1000:.2f}"] for name, work in works.items()]
    print_table(f"{title}: {samples:,} samples", ["Work", "Seconds"], rows)


def main(device: str) -> None:
    title = f"{'The CPU' if device == 'cpu' else torch.cuda.get_device_name()}, torch {torch.__version__}"
    generations(device, title, 4000, 3, OFFSPRING)
    if device != "cpu":
        generations(device, title, 60_000, 8, 256)
    whole_work(device, title, 1000 if device == "cpu" else 60_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    try:
        chosen = resolve_device(parser.parse_args().device)
    except ValueError:
        parser.error("torch finds no GPU. --device cpu rehearses the benchmark without one.")
    main(str(chosen))
