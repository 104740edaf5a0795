"""What the commands besides `train` and `minimize` do. Each returns an exit status."""

import json
import logging
import shlex
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO

from softmmp_torch.checks import check_number
from softmmp_torch.devices import resolve_device
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.features.encoder import NeedsOwnCode, warn_of
from softmmp_torch.loading import load
from softmmp_torch.readers.images import SUFFIXES
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Samples
from softmmp_torch.readers.shards import table_files
from softmmp_torch.reports import comparison, evaluation, figures, replacement, terminal
from softmmp_torch.reports.evaluation import query_for
from softmmp_torch.reports.prediction import PredictionWriter, write_mistakes
from softmmp_torch.reports.rejection import (
    FLAGS,
    Rejection,
    check_flags,
    parse_max_miss,
    warn_of_drift,
)
from softmmp_torch.storage.archive import replacing
from softmmp_torch.storage.folders import MISTAKES_NAME
from softmmp_torch.storage.model_file import MODEL_NAME, model_file
from softmmp_torch.storage.own_features import FEATURES_NAME, read_features

OTHER_FORMATS = {
    ".json",
    ".npy",
    ".npz",
    ".parquet",
    ".safetensors",
    ".tsv",
    ".xls",
    ".xlsx",
    ".yaml",
}

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> int:
    model = _model(arguments.model, arguments)
    policy = Rejection.of(model, vars(arguments))
    result = evaluation.evaluate(model, _samples_for(model, arguments), policy)
    if arguments.figures:  # First, because a reader such as `head` may end the command.
        figures.save_all(figures.of_evaluation(result), arguments.figures)
        write_mistakes(result, arguments.figures / MISTAKES_NAME)
        log.info("The pictures and mistakes.csv are in %s.", arguments.figures)
    result.warn()
    report = result.report()
    if arguments.json:
        print(json.dumps(report))
    else:
        terminal.print_report(report)
    return 0


def predict(arguments: Namespace) -> int:
    check_number("--top-k", arguments.top_k, integer=True, min=1, allow=[None])
    model = _model(arguments.model, arguments)
    policy = Rejection.of(model, vars(arguments))

    inputs = arguments.inputs
    # Otherwise a table in a folder is only an index of its images.
    if not query_for(model).images_only:
        inputs = [file for path in inputs for file in table_files(path) or [path]]
    output: AbstractContextManager[IO[str]] = nullcontext(sys.stdout)
    if out := arguments.out:
        _refuse_overwriting(out, arguments.model, *inputs, *arguments.features)
        if out.suffix.lower() in {*OTHER_FORMATS, *SUFFIXES}:
            raise ValueError(f"Predictions are CSV, but --out names a {out.suffix} file.")
        output = replacing(out, "w")
    with output as file:
        writer = PredictionWriter(model, file, arguments.top_k or 0, policy, arguments.keep)
        writer.run(inputs)
        if writer.failures and not writer.written:
            raise ValueError("Nothing was predicted.")
    warn_of(writer.remarks)
    warn_of_drift(writer.monitor.result())
    if policy:
        log.info("Accepted %d of %d samples.", writer.accepted, writer.written)
    if writer.failures:
        message = "Predicted %d samples; %d rows or inputs could not be read."
        log.error(message, writer.written, writer.failures)
    return int(writer.failures > 0)


def calibrate(arguments: Namespace) -> int:
    files = [file for path in arguments.data for file in (path, *table_files(path))]
    _refuse_overwriting(arguments.out, arguments.model, *files, *arguments.features)
    if arguments.out.is_dir():
        raise ValueError(
            f"--out must name a file, such as {arguments.out / 'calibrated.safetensors'}."
        )
    model = _model(arguments.model, arguments)
    query = replace(query_for(model, label=arguments.label), groups=arguments.groups)
    samples = read_labelled(arguments.data, query)
    before = evaluation.evaluate(model, samples)
    fresh = model.recalibrate(samples.x, before.truth, samples.weights, groups=samples.groups)
    fresh.save(arguments.out)
    after = fresh.validation_
    assert after is not None and after.rows is not None
    if len(after.rows) < len(samples):
        before = evaluation.evaluate(model, samples[after.rows.numpy()])
    print(f"Wrote {arguments.out}. Its guarantees now rest on these {len(after.rows):,} samples.")
    print(f"  Error      {before.error:.2%} before, {after.error:.2%} after")
    print(f"  Log-loss   {before.log_loss:.4f} before, {after.log_losses[1]:.4f} after")
    return 0


def export(arguments: Namespace) -> int:
    if arguments.out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must name an .onnx file; got {arguments.out}.")
    check_flags(vars(arguments))
    model = _model(arguments.model, arguments)
    max_miss = parse_max_miss(arguments.max_miss or []) or None
    checked = model.export(arguments.out, arguments.max_error, max_miss, arguments.certainty)
    print(
        f"Wrote {arguments.out} ({checked.size / 1e6:.2f} MB). "
        f"Checked in onnxruntime on {checked.samples} "
        f"inputs: probabilities and confidence agree within {checked.largest_difference:.1g}."
    )
    print(f"Its outputs are {', '.join(checked.outputs)}.")
    if checked.training_rows:
        print(
            f"The graph holds at least {checked.training_rows:,} training rows, "
            "which can be recovered. "
            "Train the model again before you share it: it will then hold none."
        )
    if checked.input_type != "float32":
        print(f"Feed it {checked.input_type}: float32 has too few digits for some of its columns.")
    return 0


def compare(arguments: Namespace) -> int:
    if arguments.data:
        return _compare_models(arguments)
    flags = [getattr(arguments, flag) for flag in (*FLAGS, "label", "json", "fail_if_worse")]
    if any(flags) or any(map(Path.is_file, arguments.folders)):
        raise ValueError(
            "To compare two models, give labelled data: softmmp compare OLD NEW --data PATH."
        )
    if others := [
        out for out in arguments.out if out.suffix.lower() not in (".csv", ".md", ".png")
    ]:
        raise ValueError(f"--out must name a .csv, .md or .png file; got {others[0]}.")
    runs = comparison.Comparison(arguments.folders)
    for out in arguments.out:
        if out.suffix.lower() == ".png":
            with replacing(out) as picture:
                picture.write(figures.render(figures.of_runs(runs.curves())))
        else:
            with replacing(out, "w") as file:
                (runs.write_csv if out.suffix.lower() == ".csv" else runs.write_markdown)(file)
    runs.print()
    return 0


def _compare_models(arguments: Namespace) -> int:
    if len(arguments.folders) != 2 or arguments.out:
        raise ValueError("With --data, compare takes two models, OLD and NEW, and no --out.")
    models = [_model(path, arguments) for path in arguments.folders]
    policies = [Rejection.of(model, vars(arguments)) for model in models]
    samples = replacement.fair_samples(models, [_samples_for(model, arguments) for model in models])
    old, new = map(evaluation.evaluate, models, samples, policies)
    warn_of_drift(new.drift)
    report = replacement.compare_models(old, new)
    if arguments.json:
        print(json.dumps(report))
    else:
        replacement.print_comparison(report)
    return int(arguments.fail_if_worse and report["worse"])


def _samples_for(model: Classifier, arguments: Namespace) -> Samples:
    return read_labelled(arguments.data, query_for(model, label=arguments.label))


def _model(path: Path, arguments: Namespace) -> Classifier:
    resolve_device(arguments.device)
    try:
        model = load(path)
    except NeedsOwnCode:
        file = model_file(path)
        if not arguments.features:
            raise ValueError(
                f"{path} was trained with features or a network of your own, whose code a model "
                f"file cannot hold. If you trust that code, name it: "
                f"--features {_usual_features(file)}"
            ) from None
        model = load(path, features=read_features(arguments.features, file))
    return model.set_params(device=arguments.device)


def _usual_features(model: Path) -> str:
    if (beside := model.with_name(FEATURES_NAME)).exists():
        return shlex.quote(str(beside))
    return f"FILE, the run's {FEATURES_NAME} or a pickle of the model's `features_`."


def _refuse_overwriting(out: Path, model: Path, *inputs: Path) -> None:
    if out.exists() and any(
        s.exists() and out.samefile(s) for s in (model, model / MODEL_NAME, *inputs)
    ):
        raise ValueError(f"--out would overwrite {out}, which this command reads.")
