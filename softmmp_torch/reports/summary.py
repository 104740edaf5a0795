"""A finished run's metrics.json, its summary and its warnings."""

import shlex
from pathlib import Path
from typing import Any

from softmmp_torch.data.samples import Samples
from softmmp_torch.devices import resolve_device
from softmmp_torch.reports.evaluation import Evaluation
from softmmp_torch.reports.measures import as_loss, measure_name, validation_measures
from softmmp_torch.reports.terminal import percent, printable
from softmmp_torch.storage.folders import Config
from softmmp_torch.training.estimator import Classifier

MAX_COLUMNS_WEIGHED = 2000
KEPT_START = """\
               Training did not improve on its start, so the optimizer made no difference to this model.
               To compare optimizers, add experiment=optimizer_study."""
DIVERGENCE_RISE = 0.1
"""In the training error. Only a run that keeps its last iterate is likely to end so."""


def _metrics(model: Classifier, train: Samples, tested: Evaluation | None, seconds: float) -> dict[str, Any]:
    kept = next(row for row in model.history_ if row["iteration"] == model.best_iteration_)
    validation = model.validation_
    before, after = validation.log_losses.tolist() if validation else (None, None)
    name, validated = measure_name(model), validation_measures(model)
    return {
        "train_error": kept["error/train"],
        "val_error": validation.error if validation else None,
        "test_error": tested.error if tested else None,
        "measure": name,
        "val_loss": as_loss(name, validated[name]) if validated else None,
        **{f"val_{key}": value for key, value in validated.items() if key != "error"},
        **{f"test_{key}": value for key, value in (tested.measures if tested else {}).items()},
        "accepted": tested.selection() if tested and tested.policy else None,
        "objective": model.history_[-1]["objective/mean"],
        "objective_start": model.history_[0]["objective/mean"],
        "objective_kept": kept["objective/mean"],
        "iterations": model.n_iter_,
        "evaluations": int(model.spent_[-1]["evaluations"]),
        "train_seconds": model.spent_[-1]["seconds"],
        "best_iteration": model.best_iteration_,
        "fit_seconds": seconds,
        "device": str(resolve_device(model.device)),
        "val_log_loss_uncalibrated": before,
        "val_log_loss": after,
        "test_log_loss": tested.log_loss if tested else None,
        "train_samples": len(train),
        "val_samples": len(validation.wrong) if validation else 0,
        "test_samples": len(tested.truth) if tested else 0,
        "classes": len(model.classes_),
        "multiply_adds": model.multiply_adds(),
        "structure": model.structure_,
        "columns": model.column_importance(train.x).to_dict() if _has_few_columns(model) else None,
    }


def _only_guesses(model: Classifier) -> bool:
    """Within two standard errors, by validation. Other measures trade the error away on purpose."""
    held_out = model.validation_
    if held_out is None or held_out.labels is None or measure_name(model) != "error" or model.class_weight:
        return False
    guess = 1 - float(held_out.labels.bincount(held_out.weights).max() / held_out.weights.sum())
    return held_out.error >= guess - 2 * (guess * (1 - guess) / len(held_out.labels)) ** 0.5


def _has_few_columns(model: Classifier) -> bool:
    return 0 < len(set(model.encoder_.sources() or ())) <= MAX_COLUMNS_WEIGHED


def _who_saw(metrics: dict[str, Any]) -> str:
    if (name := metrics["structure"]["map"]) == "network":
        return "the network map saw all but the test's, and the rest the sample"
    return f"the model has the {name} map, which saw only the sample"


def _summary(config: Config, m: dict[str, Any], folder: Path) -> str:
    errors = (
        f"{name} {percent(m[f'{key}_error'])}"
        for name, key in (("training", "train"), ("validation", "val"), ("test", "test"))
    )
    parts = (("validation", m.get(f"val_{m['measure']}")), ("test", m.get(f"test_{m['measure']}")))
    measured = ", ".join(f"{name} {value:.4f}" for name, value in parts if value is not None)
    weightiest = [
        f"{printable(name)} ({share:.0%})" for name, share in (m["columns"] or {}).items() if share >= 0.005
    ]
    return "\n".join(
        [
            f"{config['model']['name']} on {config['data']['name']}: {m['classes']} classes, "
            f"{m['train_samples']:,} training and {m['test_samples']:,} test samples",
            *([f"  Rows         {m['streamed_rows']:,} in all; {_who_saw(m)}"] if m["streamed_rows"] else []),
            f"  Error        {', '.join(errors)}",
            *[f"  Measure      {m['measure']}: {measured}"] * (m["measure"] != "error"),
            f"  Objective    {m['objective_start']:.4f} to {m['objective']:.4f} "
            f"in {m['iterations']} iterations; kept iteration {m['best_iteration']}",
            *[KEPT_START] * (m["best_iteration"] == 0 < m["iterations"]),
            *[f"  Columns      {', '.join(weightiest[:6])}"] * bool(weightiest),
            f"  Time         {m['fit_seconds']:.1f} s on {m['device']}, "
            f"{m['train_seconds']:.1f} s of it in the iterations",
            f"  Run folder   {folder}",
            f"  Curves       tensorboard --logdir {shlex.quote(str(folder.parent))}",
        ]
    )
