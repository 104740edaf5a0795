"""A finished run's metrics.json, its summary and its warnings."""

import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from softmmp_torch.custom.classifier import CustomClassifier
from softmmp_torch.devices import resolve_device
from softmmp_torch.ecoc.classifier import ECOCClassifier
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.nn.codes import pair_distances
from softmmp_torch.readers.samples import Samples
from softmmp_torch.reports.evaluation import Evaluation, has_few_columns
from softmmp_torch.reports.measures import measure_name, validation_measures
from softmmp_torch.reports.terminal import percent, printable
from softmmp_torch.states import count_numbers
from softmmp_torch.storage.folders import Config

DIVERGENCE_RISE = 0.1
"""A rise in the training error that is warned of. It is likely only with keep=last."""

log = logging.getLogger(__name__)


def run_metrics(model: Classifier, train: Samples, tested: Evaluation | None) -> dict[str, Any]:
    """What docs/files.md lists for metrics.json, but for what only the run knows."""
    kept = _kept_validation_step(model)
    is_wrong = model.explain(train.x).label != train.y
    rows = _trained_rows(model, len(train))
    weights = None if train.weights is None else train.weights[rows]
    metrics: dict[str, Any] = {
        "train_error": float(np.average(np.asarray(is_wrong)[rows], weights=weights)),
        "train_samples": len(rows),
        "weighted": train.weights is not None and bool(np.ptp(train.weights)),
    }
    validated = validation_measures(model)
    for split, measures in ("val", validated), ("test", tested and tested.measures):
        figures = (
            measures.as_dict() if measures else {"error": None, "log_loss": None, "samples": 0}
        )
        metrics |= {f"{split}_{name}": value for name, value in figures.items()}
    return metrics | {
        "measure": measure_name(model),
        "val_loss": validated and validated.loss,
        "val_error_uncalibrated": validated and kept["error/val"],
        "val_log_loss_uncalibrated": model.validation_ and float(model.validation_.log_losses[0]),
        "accepted": tested.selection() if tested and tested.policy else None,
        "val_error_start": validated and model.history_[0]["error/val"],
        "code": _code_changes(model) if isinstance(model, ECOCClassifier) else None,
        "objective": model.history_[-1]["objective/mean"],
        "objective_start": model.history_[0]["objective/mean"],
        "objective_kept": kept["objective/mean"],
        "iterations": model.n_iter_,
        "evaluations": int(model.spent_[-1]["evaluations"]),
        "train_seconds": model.spent_[-1]["seconds"],
        "best_iteration": model.best_iteration_,
        "device": str(resolve_device(model.device)),
        "classes": len(model.classes_),
        "multiply_adds": model.multiply_adds(),
        "parameters": count_numbers(model.chain_),
        "distillation": model.distillation_,
        "structure": model.structure_,
        "columns": model.column_importance(train.x).to_dict() if has_few_columns(model) else None,
    }


def _trained_rows(model: Classifier, samples: int) -> np.ndarray:
    """Return the positions of the samples that the saved model was trained on."""
    held_out = model.held_out_.index if isinstance(model, CustomClassifier) else []
    return np.setdiff1d(np.arange(samples), held_out)


def _kept_validation_step(model: Classifier) -> dict[str, float]:
    return next(row for row in model.history_ if row["iteration"] == model.best_iteration_)


def _code_changes(model: ECOCClassifier) -> dict[str, int]:
    first = model.first_code_
    last = model.code_
    before, after = (
        int(pair_distances(torch.tensor(code).float()).min()) for code in (first, last)
    )
    bits = last.shape[1]
    flips = int((first != last).sum())
    return {"bits": bits, "flips": flips, "least_distance_start": before, "least_distance": after}


def summarise_job(title: str, m: dict[str, Any]) -> str:
    """The one line of a run in a sweep. Its log has the whole summary."""
    errors = f"validation error {percent(m['val_error'])}, test error {percent(m['test_error'])}"
    return f"{printable(title)}  {errors}, {m['fit_seconds']:.1f} s"


def summarise(config: Config, m: dict[str, Any], folder: Path) -> str:
    """The lines that a run ends with, from its metrics `m`."""
    title = f"{config['model']['name']} on {config['data']['name']}: {m['classes']} classes, "
    title += f"{m['train_samples']:,} training and {m['test_samples']:,} test samples"
    return "\n".join([title, *(f"  {name:13}{text}" for name, text in _rows(config, m, folder))])


def _rows(config: Config, m: dict[str, Any], folder: Path) -> Iterator[tuple[str, str]]:
    """The summary's rows, each with its heading. One without a heading goes on from the last."""
    taught = m["distillation"]
    validated = m["val_error"] is not None
    is_custom = config["model"]["name"] == CustomClassifier.KIND
    if m["streamed_rows"]:
        who = f"the model has the {m['structure']['map']} map, which saw only the sample"
        if {"network", "combined"} & {m["structure"]["map"], (taught or {}).get("teacher_map")}:
            who = "the network map saw all but the test's, and the rest the sample"
        yield "Rows", f"{m['streamed_rows']:,} in all; {who}"
    splits = {"train": "training", "val": "validation", "test": "test"}
    yield "Error", ", ".join(f"{splits[s]} {percent(m[f'{s}_error'])}" for s in splits)
    first, raw, last = (
        m[name] for name in ("val_error_start", "val_error_uncalibrated", "val_error")
    )
    if is_custom:
        yield "", f"Validation is on {m['val_samples']:,} further samples, never trained on."
    elif validated:
        yield (
            "",
            "Training and test are of the saved model; validation is of copies that held rows out.",
        )
    if m["weighted"]:
        yield "", "The training and validation errors count the samples by their weights."
    by_class = ", with the class weights" if config["model"].get("class_weight") else ""
    if percent(raw) != percent(last):
        yield (
            "",
            f"The curves' validation error, {percent(raw)}, is from before calibration{by_class}.",
        )
    if taught:
        yield "Size", f"{m['parameters']:,} parameters"
    if taught and validated:
        teacher, start, after = (
            percent(taught[f"{who}_error"]) for who in ("teacher", "start", "taught")
        )
        student = f"{start} at its start, {after} once taught, {percent(last)} in the end"
        yield "Teaching", f"validation error{by_class}: teacher {teacher}; student {student}"
    if (name := m["measure"]) != "error":
        values = (f"{splits[s]} {m[f'{s}_{name}']:.4f}" for s in splits if f"{s}_{name}" in m)
        yield "Measure", f"{name}: {', '.join(values)}"
    iterations = f"in {m['iterations']} iterations; kept iteration {m['best_iteration']}"
    yield "Objective", f"{m['objective_start']:.4f} to {m['objective']:.4f} {iterations}"
    if m["best_iteration"] == 0 < m["iterations"] and taught:
        yield "", "The optimizer's rounds did not improve on the taught student."
    elif m["best_iteration"] == 0 < m["iterations"]:
        yield (
            "",
            "Training did not improve on its start, "
            "so the optimizer made no difference to this model.",
        )
        advice = "To compare optimizers, add experiment=optimizer_study."
        yield "", "Try another optimizer.lr." if is_custom else advice
    elif m["best_iteration"] and validated:
        change = f"from {percent(first)} to {percent(raw)} ({100 * (raw - first):+.2f} points)"
        yield (
            "Training",
            f"{config['optimizer']['name']} took the validation error{by_class and ', weighted,'} "
            f"{change}",
        )
    if code := m["code"]:
        distances = (
            f"least distance {code['least_distance_start']} before, {code['least_distance']} after"
        )
        yield "Code", f"{code['bits']} bits a class; {code['flips'] or 'none'} flipped; {distances}"
    weightiest = [(name, share) for name, share in (m["columns"] or {}).items() if share >= 0.005][
        :6
    ]
    if weightiest:
        yield "Columns", ", ".join(f"{printable(name)} ({share:.0%})" for name, share in weightiest)
    in_iterations = f"{m['train_seconds']:.1f} s of it in the iterations"
    yield "Time", f"{m['fit_seconds']:.1f} s on {m['device']}, {in_iterations}"
    yield "Run folder", str(folder)
    yield "Curves", f"tensorboard --logdir {shlex.quote(str(folder.parent))}"


def warn_of_failure(model: Classifier) -> None:
    """Warn if the model only guesses, or if training made it worse."""
    held_out = model.validation_
    # Other measures than the error trade it away on purpose.
    if held_out and measure_name(model) == "error" and not model.class_weight:
        guess = 1 - float(held_out.labels.bincount(held_out.weights).max() / held_out.weights.sum())
        if held_out.error >= guess - 2 * (guess * (1 - guess) / len(held_out.labels)) ** 0.5:
            log.warning("The model does no better than always naming the commonest class.")
    if (
        _kept_validation_step(model)["error/train"]
        > (first := model.history_[0]["error/train"]) + DIVERGENCE_RISE
    ):
        log.warning(
            "The training error began at %s: the optimizer's steps may be too large.",
            percent(first),
        )
