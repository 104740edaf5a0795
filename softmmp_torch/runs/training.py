"""One run: from a config to a folder with a model, its metrics and its pictures."""

import json
import logging
import shlex
from pathlib import Path
from typing import Any

from softmmp_torch import distributed
from softmmp_torch.data.samples import Samples
from softmmp_torch.devices import resolve_device
from softmmp_torch.files import replacing
from softmmp_torch.runs import figures, torchrun
from softmmp_torch.runs.checkpoints import Checkpoints
from softmmp_torch.runs.columns import fit_on
from softmmp_torch.runs.config import Config, build_classifier, dotted, read_config, resolve, write_config
from softmmp_torch.runs.evaluation import Evaluation, evaluate
from softmmp_torch.runs.folders import (
    CHECKPOINT_NAME,
    HISTORY_NAME,
    LOG_NAME,
    METRICS_NAME,
    MISTAKES_NAME,
    FolderTaken,
    claim,
    free_if_unused,
    locked,
    read_metrics,
)
from softmmp_torch.runs.measures import as_loss, measure_name, validation_measures
from softmmp_torch.runs.monitor import Monitor
from softmmp_torch.runs.prediction import write_held_out, write_history, write_mistakes
from softmmp_torch.runs.rejection import Rejection, check_flags
from softmmp_torch.runs.splits import fingerprint, load_splits
from softmmp_torch.runs.terminal import log_file, logging_to, percent, print_selection, printable
from softmmp_torch.storage.model_file import MODEL_NAME
from softmmp_torch.training.estimator import NO_PATIENCE, Classifier

log = logging.getLogger(__name__)

MAX_COLUMNS_WEIGHED = 2000
KEPT_START = """\
               Training did not improve on its start, so the optimizer made no difference to this model.
               To compare optimizers, add experiment=optimizer_study."""
DIVERGENCE_RISE = 0.1
"""In the training error. Only a run that keeps its last iterate is likely to end so."""


def start_run(config: Config, out: Path | None, in_sweep: bool = False) -> float | None:
    """Returns the validation loss, if the run has one."""
    existed = out is not None and out.exists()
    title = "_".join(str(config[group]["name"]) for group in ("data", "model", "optimizer"))
    folder = claim(out, title)
    try:
        with locked(folder):
            claim(folder, title)  # Another run may have come and gone since.
            _run_logged(config, folder, log_file(folder / LOG_NAME))
    except FolderTaken:
        raise
    except (ValueError, OSError):
        if not in_sweep:
            free_if_unused(folder, keep_folder=existed)
        raise
    return _sweep_value(folder)


def resume_run(folder: Path) -> float | None:
    config = read_config(folder)
    with locked(folder):
        if (folder / METRICS_NAME).exists():
            print(f"The run in {folder} is already finished.")
        else:
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            _run_logged(config, folder, log_file(folder / LOG_NAME))
    return _sweep_value(folder)


def _sweep_value(folder: Path) -> float | None:
    metrics = read_metrics(folder)
    return metrics.get("val_loss", metrics["val_error"])


def _run_logged(config: Config, folder: Path, handler: logging.Handler) -> None:
    with logging_to(handler, logging.DEBUG):
        try:
            _run(config, folder)
        except KeyboardInterrupt:
            log.warning("Interrupted. To go on: softmmp train --resume %s", shlex.quote(str(folder)))
            raise
        except distributed.LostContact:
            log.warning("To go on: softmmp train --resume %s", shlex.quote(str(folder)))
            raise
        except Exception as error:
            log.debug("Failed: %s", error, exc_info=not isinstance(error, ValueError | OSError))
            raise


def _run(config: Config, folder: Path) -> None:
    config = resolve(config)
    model = build_classifier(config)
    check_flags(config.get("rejection", {}))
    write_config(folder, config)
    if model.ignores_patience and model.patience == model.PATIENCE:  # Otherwise `fit` warns.
        log.info("%s.", NO_PATIENCE.capitalize())
    checkpoints = Checkpoints(folder, config["checkpoint_seconds"])
    torchrun.broadcast_job(torchrun.Job(config, checkpoints.resume))
    train, test, remainder = load_splits(config, checkpoints.resume)

    torchrun.check_same_data(digest := fingerprint(train))
    checkpoints.begin(model, digest)
    with Monitor(model, checkpoints) as monitor:
        fit_on(
            model,
            train,
            config["data"],
            callback=monitor,
            map_callback=monitor.map_step,
            stream=remainder,
            resume=checkpoints.resume,
        )
        seconds = checkpoints.seconds
        model.save(folder / MODEL_NAME)

        tested = None if test is None else evaluate(model, test, _policy(model, config))
        metrics = _metrics(model, train, tested, seconds)
        metrics["streamed_rows"] = remainder.rows if remainder else None
        pictures = figures.of_evaluation(tested or evaluate(model, train), model)
        if metrics["columns"]:
            pictures["columns"] = figures.of_columns(metrics["columns"])
        pictures["training"] = figures.of_history(model.history_, model.best_iteration_)
        for name, png in figures.save_all(pictures | monitor.code_pictures, folder / "figures").items():
            monitor.board.log_picture(name, png, model.n_iter_)
        monitor.board.log_curves({"metric/val": model.metric_history_})
        finals = {name: value for name, value in metrics.items() if isinstance(value, float)}
        monitor.board.log_result(dotted(config), finals, model.n_iter_)

    write_history(model, folder / HISTORY_NAME)
    if tested:
        write_mistakes(tested, folder / MISTAKES_NAME)
    if model.validation_:
        write_held_out(model, train.names, folder / "held_out.csv")
    with replacing(folder / METRICS_NAME, "w") as file:  # Written last: it marks the run as finished.
        json.dump(metrics, file, indent=2)
    (folder / CHECKPOINT_NAME).unlink()
    summary = _summary(config, metrics, folder)
    log.debug("Finished.\n%s", summary)
    print(summary, flush=True)
    if metrics["accepted"]:
        print("\nOn the test samples:")
        print_selection(metrics["accepted"])
    if tested:
        tested.warn()
    if _only_guesses(model):
        log.warning("The model does no better than always naming the commonest class.")
    if metrics["train_error"] > (first := model.history_[0]["error/train"]) + DIVERGENCE_RISE:
        log.warning("The training error began at %s: the optimizer's steps may be too large.", percent(first))


def _policy(model: Classifier, config: Config) -> Rejection:
    try:
        return Rejection.of(model, config.get("rejection", {}))
    except ValueError as error:  # The model is worth keeping all the same.
        log.warning("%s", error)
        return Rejection()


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
