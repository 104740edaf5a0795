"""One run: from a config to a folder with a model, its metrics and its pictures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from softmmp_torch.checks import first_line
from softmmp_torch.custom.classifier import CustomClassifier
from softmmp_torch.ecoc.classifier import ECOCClassifier
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.readers.samples import Samples
from softmmp_torch.reports import figures
from softmmp_torch.reports.evaluation import Evaluation, evaluate
from softmmp_torch.reports.prediction import write_held_out, write_history, write_mistakes
from softmmp_torch.reports.rejection import Rejection, check_flags
from softmmp_torch.reports.summary import run_metrics, summarise, summarise_job, warn_of_failure
from softmmp_torch.reports.terminal import print_selection
from softmmp_torch.runs import torchrun
from softmmp_torch.runs.board import hyperparameters
from softmmp_torch.runs.config import build_model, resolve, run_facts
from softmmp_torch.runs.inputs import fit_on, load_splits
from softmmp_torch.runs.monitor import Monitor
from softmmp_torch.runs.targets import is_custom
from softmmp_torch.storage import folders
from softmmp_torch.storage.checkpoint import Checkpoint, read_checkpoint
from softmmp_torch.storage.folders import CHECKPOINT_NAME, Config
from softmmp_torch.storage.model_file import MODEL_NAME
from softmmp_torch.storage.own_features import pickled, write_features

HELD_OUT_NAME = "held_out.csv"
PROJECTED_SAMPLES = 1000

log = logging.getLogger(__name__)


def run(config: Config, folder: Path, job: str | None) -> None:
    """Train in `folder`, from its checkpoint if it has one. In a sweep, `job` titles the run."""
    config = resolve(config)
    model = build_model(config)
    if is_custom(config["features"]):
        pickled(model.features)  # Find out now if they cannot be saved.
    if isinstance(model, CustomClassifier):
        pickled(model.module)
    check_flags(config.get("rejection", {}))
    folders.write_config(folder, config)

    checkpoint, seconds = _open_checkpoint(model, config, folder)
    torchrun.broadcast_job(config, checkpoint)
    splits = load_splits(config, model.features, checkpoint)
    torchrun.check_same_data(splits.train)
    _tell_of_resuming(checkpoint)

    classes = np.unique(np.asarray(splits.train.y)).astype(str).tolist()
    with Monitor(classes, folder, seconds, config["checkpoint_seconds"]) as monitor:
        callbacks = {"callback": monitor, "map_callback": monitor.before_rounds}
        fit_on(model, splits, config, checkpoint, **callbacks)
        of_fit: Config = {"fit_seconds": monitor.seconds}
        of_fit["streamed_rows"] = splits.stream.rows if splits.stream else None
        _save(model, folder)
        tested = None
        if splits.test is not None:
            tested = evaluate(model, splits.test, _rejection(model, config))
        metrics = run_metrics(model, splits.train, tested) | of_fit
        _show(model, splits.train, tested, metrics, config, monitor)

    _write_tables(model, splits.train, tested, folder)
    folders.finish(folder, metrics)
    _print_summary(config, metrics, folder, job)
    if tested:
        tested.warn()
    warn_of_failure(model)


def _open_checkpoint(model: Classifier, config: Config, folder: Path) -> tuple[Checkpoint, float]:
    """The folder's checkpoint or a new one, and the seconds that its fit has taken so far."""
    checkpoint = Checkpoint(config["seed"])
    seconds = 0.0
    if (folder / CHECKPOINT_NAME).exists():
        checkpoint, seconds = read_checkpoint(folder / CHECKPOINT_NAME)
    checkpoint.check_facts(run_facts(model, config))
    return checkpoint, seconds


def _tell_of_resuming(checkpoint: Checkpoint) -> None:
    if checkpoint.map_step is not None:
        log.info("Resuming the network map at step %d.", checkpoint.map_step)
    if checkpoint.iteration is not None:
        log.info("Resuming at iteration %d.", checkpoint.iteration)


def _save(model: Classifier, folder: Path) -> None:
    if (code := model.encoder_.users_code) is not None:
        model.encoder_.pickle_digest_ = write_features(code, folder)
    model.save(folder / MODEL_NAME)


def _show(
    model: Classifier,
    train: Samples,
    tested: Evaluation | None,
    metrics: Config,
    config: Config,
    monitor: Monitor,
) -> None:
    """Draw the pictures, and give TensorBoard the results."""
    with _dispensable("The pictures"):
        shown = tested or evaluate(model, train)
        _draw(model, shown, metrics, monitor, monitor.folder)
        _project(model, shown, monitor)
    with _dispensable("TensorBoard's results"):
        monitor.board.log_curves({"metric/val": model.metric_history_})
        finals = {name: value for name, value in metrics.items() if isinstance(value, float)}
        is_table = not (are_images(train.x) or getattr(model.features, "image_shape", None))
        monitor.board.log_result(hyperparameters(config, is_table), finals, model.n_iter_)


def _write_tables(
    model: Classifier, train: Samples, tested: Evaluation | None, folder: Path
) -> None:
    with _dispensable(folders.HISTORY_NAME):
        write_history(model, folder / folders.HISTORY_NAME)
    with _dispensable(folders.MISTAKES_NAME):
        if tested:
            write_mistakes(tested, folder / folders.MISTAKES_NAME)
    with _dispensable(HELD_OUT_NAME):
        if model.validation_:
            write_held_out(model, train.names, folder / HELD_OUT_NAME)


def _print_summary(config: Config, metrics: Config, folder: Path, job: str | None) -> None:
    summary = summarise(config, metrics, folder)
    log.debug("Finished.\n%s", summary)
    print(summarise_job(job, metrics) if job else summary, flush=True)
    if metrics["accepted"] and not job:
        print("\nOn the test samples:")
        print_selection(metrics["accepted"])


def _draw(
    model: Classifier, shown: Evaluation, metrics: Config, monitor: Monitor, folder: Path
) -> None:
    pictures = figures.of_evaluation(shown)
    if isinstance(model, ECOCClassifier):
        pictures |= figures.of_code(monitor.matrices, model.first_code_, monitor.classes, shown)
    if metrics["columns"]:
        pictures["columns"] = figures.of_columns(metrics["columns"])
    pictures["training"] = figures.of_history(model.history_, model.best_iteration_)
    for name, png in figures.save_all(pictures, folder / "figures").items():
        monitor.board.log_picture(name, png, model.n_iter_)


def _project(model: Classifier, shown: Evaluation, monitor: Monitor) -> None:
    """Give the projector some of the samples, as the map gives them to the network."""
    rows = np.arange(0, len(shown.truth), 1 + len(shown.truth) // PROJECTED_SAMPLES)
    some = shown.samples[rows]
    notes = {"label": shown.truth[rows], "prediction": shown.predicted[rows], "input": some.names}
    monitor.board.log_points(model._mapped_features(some.x), notes)


@contextmanager
def _dispensable(report: str) -> Iterator[None]:
    """Turn a report's failure into a warning, so that a finished fit keeps its metrics."""
    try:
        yield
    except Exception as error:
        log.warning(
            "%s could not be written: %s. The model is saved.",
            report,
            first_line(error).rstrip("."),
        )
        log.debug("The cause:", exc_info=True)


def _rejection(model: Classifier, config: Config) -> Rejection:
    try:
        return Rejection.of(model, config.get("rejection", {}))
    except ValueError as error:  # The model is worth keeping all the same.
        log.warning("%s", error)
        return Rejection()
