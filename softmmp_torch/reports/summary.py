"""A finished run's metrics.json, its summary and its warnings."""

import logging
import shlex
from pathlib import Path
from typing import Any

import torch

from softmmp_torch.data.samples import Samples
from softmmp_torch.devices import resolve_device
from softmmp_torch.ecoc.classifier import ECOCClassifier
from softmmp_torch.nn.codes import pair_distances
from softmmp_torch.reports.evaluation import MAX_COLUMNS_WEIGHED, Evaluation
from softmmp_torch.reports.measures import measure_name, validation_measures
from softmmp_torch.reports.terminal import percent, printable
from softmmp_torch.states import count_numbers
from softmmp_torch.storage.folders import Config
from softmmp_torch.training.estimator import Classifier

KEPT_START = """\
               Training did not improve on its start, so the optimizer made no difference to this model.
               To compare optimizers, add experiment=optimizer_study."""
DIVERGENCE_RISE = 0.1
"""A rise in the training error that is warned of. It is likely only with keep=last."""

log = logging.getLogger(__name__)


def run_metrics(model: Classifier, train: Samples, tested: Evaluation | None) -> dict[str, Any]:
    """What docs/files.md lists for metrics.json, but for what only the run knows."""
    kept = next(row for row in model.history_ if row["iteration"] == model.best_iteration_)
    metrics = {
        "train_error": kept["error/train"],
        "train_samples": len(train),
        "measure": measure_name(model),
    }
    validated = validation_measures(model)
    for split, measures in ("val", validated), ("test", tested and tested.measures):
        figures = measures.as_dict() if measures else {"error": None, "log_loss": None, "samples": 0}
        metrics |= {f"{split}_{name}": value for name, value in figures.items()}
    has_few_columns = 0 < len(set(model.encoder_.sources() or ())) <= MAX_COLUMNS_WEIGHED
    return metrics | {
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
        "columns": model.column_importance(train.x).to_dict() if has_few_columns else None,
    }


def _code_changes(model: ECOCClassifier) -> dict[str, int]:
    first, last = model.first_code_, model.code_
    before, after = (int(pair_distances(torch.tensor(code).float()).min()) for code in (first, last))
    return {
        "bits": last.shape[1],
        "flips": int((first != last).sum()),
        "least_distance_start": before,
        "least_distance": after,
    }


def summarise_job(title: str, m: dict[str, Any]) -> str:
    """The one line of a run in a sweep. Its log has the whole summary."""
    errors = f"validation error {percent(m['val_error'])}, test error {percent(m['test_error'])}"
    return f"{printable(title)}  {errors}, {m['fit_seconds']:.1f} s"


def summarise(config: Config, m: dict[str, Any], folder: Path) -> str:
    """The lines that a run ends with, from its metrics `m`."""
    lines = [
        f"{config['model']['name']} on {config['data']['name']}: {m['classes']} classes, "
        f"{m['train_samples']:,} training and {m['test_samples']:,} test samples"
    ]
    if m["streamed_rows"]:
        who = f"the model has the {m['structure']['map']} map, which saw only the sample"
        if "network" in (m["structure"]["map"], (m["distillation"] or {}).get("teacher_map")):
            who = "the network map saw all but the test's, and the rest the sample"
        lines.append(f"  Rows         {m['streamed_rows']:,} in all; {who}")
    splits = {"train": "training", "val": "validation", "test": "test"}
    lines.append("  Error        " + ", ".join(f"{splits[s]} {percent(m[f'{s}_error'])}" for s in splits))
    if m["val_error"] is not None and percent(raw := m["val_error_uncalibrated"]) != percent(m["val_error"]):
        lines.append(
            f"               The curves' validation error, {percent(raw)}, is from before calibration."
        )
    if taught := m["distillation"]:
        lines.append(f"  Size         {m['parameters']:,} parameters, and no training rows")
        if m["val_error"] is not None:
            teacher, start, after = (
                percent(taught[f"{who}_error"]) for who in ("teacher", "start", "taught")
            )
            lines.append(
                f"  Teaching     validation error: teacher {teacher}; student {start} at its start, "
                f"{after} once taught, {percent(m['val_error'])} in the end"
            )
    if (name := m["measure"]) != "error":
        values = (f"{splits[s]} {m[f'{s}_{name}']:.4f}" for s in splits if f"{s}_{name}" in m)
        lines.append(f"  Measure      {name}: {', '.join(values)}")
    lines.append(
        f"  Objective    {m['objective_start']:.4f} to {m['objective']:.4f} "
        f"in {m['iterations']} iterations; kept iteration {m['best_iteration']}"
    )
    if m["best_iteration"] == 0 < m["iterations"] and taught:
        lines.append("               The optimizer's rounds did not improve on the taught student.")
    elif m["best_iteration"] == 0 < m["iterations"]:
        lines.append(KEPT_START)
    elif m["best_iteration"] and m["val_error"] is not None:
        start, end = m["val_error_start"], m["val_error_uncalibrated"]
        lines.append(
            f"  Training     {config['optimizer']['name']} took the validation error from {percent(start)} "
            f"to {percent(end)} ({100 * (end - start):+.2f} points)"
        )
    if code := m["code"]:
        lines.append(
            f"  Code         {code['bits']} bits a class; {code['flips'] or 'none'} flipped; least distance "
            f"{code['least_distance_start']} before, {code['least_distance']} after"
        )
    if weightiest := [
        f"{printable(c)} ({share:.0%})" for c, share in (m["columns"] or {}).items() if share >= 0.005
    ]:
        lines.append(f"  Columns      {', '.join(weightiest[:6])}")
    lines += [
        f"  Time         {m['fit_seconds']:.1f} s on {m['device']}, "
        f"{m['train_seconds']:.1f} s of it in the iterations",
        f"  Run folder   {folder}",
        f"  Curves       tensorboard --logdir {shlex.quote(str(folder.parent))}",
    ]
    return "\n".join(lines)


def warn_of_failure(model: Classifier, train_error: float) -> None:
    """Warn if the model only guesses, or if training made it worse."""
    held_out = model.validation_
    # Other measures than the error trade it away on purpose.
    if held_out and held_out.labels is not None and measure_name(model) == "error" and not model.class_weight:
        guess = 1 - float(held_out.labels.bincount(held_out.weights).max() / held_out.weights.sum())
        if held_out.error >= guess - 2 * (guess * (1 - guess) / len(held_out.labels)) ** 0.5:
            log.warning("The model does no better than always naming the commonest class.")
    if train_error > (first := model.history_[0]["error/train"]) + DIVERGENCE_RISE:
        log.warning("The training error began at %s: the optimizer's steps may be too large.", percent(first))
