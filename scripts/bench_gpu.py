"""Speed on a GPU, on generated data. `--device cpu` rehearses all of it but the CUDA graphs."""

import argparse
from dataclasses import replace

import torch
from common import print_table
from scipy.stats import kendalltau
from torch import Tensor
from workloads import (
    OFFSPRING,
    REFERENCE,
    clusters,
    fitness_times,
    generation_time,
    make_trainer,
    milliseconds,
    offspring,
)

from softmmp_torch import ECOCClassifier, GradientFeatures
from softmmp_torch.devices import resolve_device
from softmmp_torch.learning.folds import make_folds
from softmmp_torch.optim.replay import capture
from softmmp_torch.softmmp import kernels
from softmmp_torch.softmmp.trainer import SoftMMPTrainer


def replay_time(trainer: SoftMMPTrainer) -> float:
    """One routine generation's graph, without the capture and the decompositions."""
    state, generator = trainer.init(), torch.Generator(trainer.x.device)

    def step() -> None:
        trainer.optimizer.step(trainer.evaluator, state, generator, 1)

    again = capture(step, generator)
    return milliseconds(lambda: [again() for _ in range(100)], 10) / 100


def generations(device: str) -> dict[str, float]:
    times = {}
    for compile in False, True:
        name, trainer = (
            "Reference generation" + ", compiled" * compile,
            make_trainer(*clusters(), device, **REFERENCE, compile=compile),
        )
        times[name] = generation_time(trainer, 1, 50)
        if device != "cpu":
            times[f"{name}, CUDA graph"] = generation_time(replace(trainer, cuda_graph=True), 1, 50)
            times[f"{name}, its replay alone"] = replay_time(trainer)
    return times


def large_population(device: str) -> dict[str, float]:
    samples, population = (60_000, 256) if device != "cpu" else (2000, 16)
    settings = {"n_components": 8, "data_selection": False}
    eager, compiled = (make_trainer(*clusters(samples), device, **settings, compile=c) for c in (False, True))
    times = fitness_times(eager, compiled, population)
    return {f"{name}: {samples:,} samples, K = 8, {population} offspring": ms for name, ms in times.items()}


def preparation(device: str) -> dict[str, float]:
    images, features = torch.rand(60_000, 28, 28, device=device), GradientFeatures(device=device)
    x, labels = clusters(60_000)
    folds = make_folds(
        x[None].to(device), labels.to(device), x.new_ones(len(x)).to(device), 0, torch.Generator()
    )
    model, generator = ECOCClassifier(), torch.Generator(device)
    ecoc = model._make_trainer(folds, model._find_start(folds, seed=0), seed=0)
    state = ecoc.advance(ecoc.init(), generator, 0, 1)
    return {
        "e-grg of 60,000 images": milliseconds(lambda: features.transform(images)),
        "EM start and first review: 60,000 samples, K = 8": milliseconds(
            lambda: make_trainer(x, labels, device, n_components=8)
        ),
        "ECOC's E-step and code step: 60,000 samples": milliseconds(
            lambda: ecoc._learn_code(state, generator)
        ),
        "ECOC's whole epoch": milliseconds(lambda: ecoc.advance(state, generator, 1, 2)),
    }


def rounded(tensor: Tensor, bits: int) -> Tensor:
    """With a mantissa of `bits` bits, as a tensor core would read it."""
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1)


def ranking_rows(device: str) -> list[list[str]]:
    """How well each precision of the product's inputs keeps the order that float64 gives the offspring."""
    trainer = make_trainer(*clusters(spread=0.25), device, **REFERENCE)
    evaluator, rows = trainer.evaluator, []
    for sigma in 0.04, 0.004:
        model = trainer.space.decode(offspring(trainer, OFFSPRING) * sigma / 0.02)
        scalars = model.log_kappa, model.log_beta.exp(), model.high, model.low
        inputs = model.coefficients(), evaluator.lifted
        losses = []
        for coefficients, lifted in (
            [t.double() for t in inputs],
            *([rounded(t, b) for t in inputs] for b in (23, 10, 7)),
        ):
            losses.append(
                kernels.plain(
                    trainer.loss, kernels.Tile(coefficients, *scalars), lifted, evaluator.pairs
                ).cpu()
            )
        taus = (
            min(kendalltau(a, b).statistic for a, b in zip(losses[0], each, strict=True))
            for each in losses[1:]
        )
        rows.append([str(sigma), *(f"{tau:.2f}" for tau in taus)])
    return rows


def main(device: str) -> None:
    name = "the CPU" if device == "cpu" else torch.cuda.get_device_name()
    times = generations(device) | large_population(device) | preparation(device)
    print_table(
        f"On {name}, torch {torch.__version__}", ["Work", "ms"], [[w, f"{ms:.2f}"] for w, ms in times.items()]
    )
    print_table(
        "Kendall's τ with float64's ranking, in the worst class",
        ["σ", "float32", "TF32", "bfloat16"],
        ranking_rows(device),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    try:
        chosen = resolve_device(parser.parse_args().device)
    except ValueError:
        parser.error("torch finds no GPU. --device cpu rehearses the benchmark without one.")
    main(str(chosen))
