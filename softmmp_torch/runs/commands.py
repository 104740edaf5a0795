"""What the commands besides `train` do with their parsed arguments. Each returns an exit status."""

import json
import logging
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from softmmp_torch.checks import check_number
from softmmp_torch.data.images import SUFFIXES
from softmmp_torch.data.reading import read_labelled
from softmmp_torch.devices import resolve_device
from softmmp_torch.files import replacing
from softmmp_torch.loading import load
from softmmp_torch.runs import comparison, evaluation, figures, terminal
from softmmp_torch.runs.columns import query_for
from softmmp_torch.runs.prediction import PredictionWriter, write_mistakes
from softmmp_torch.storage.model_file import MODEL_NAME
from softmmp_torch.training.estimator import Classifier

OTHER_FORMATS = {".json", ".npy", ".npz", ".parquet", ".safetensors", ".tsv", ".xls", ".xlsx", ".yaml"}

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> int:
    model = load(arguments.model).set_params(device=arguments.device)
    threshold = _threshold(model, arguments)
    samples = read_labelled(arguments.data, query_for(model, label=arguments.label))
    result = evaluation.evaluate(model, samples)
    if arguments.figures:  # First, because a reader such as `head` may end the command.
        figures.save_all(figures.of_evaluation(result, model), arguments.figures)
        write_mistakes(result, arguments.figures / "mistakes.csv")
        log.info("The pictures and mistakes.csv are in %s.", arguments.figures)
    report = result.report() | ({} if threshold is None else {"accepted": result.selection(threshold)})
    if arguments.json:
        print(json.dumps(report))
    else:
        terminal.print_report(report)
    return 0


def predict(arguments: Namespace) -> int:
    check_number("--top-k", arguments.top_k, whole=True, least=1, words=[None])
    model = load(arguments.model).set_params(device=arguments.device)
    threshold = _threshold(model, arguments)

    output: AbstractContextManager[IO[str]] = nullcontext(sys.stdout)
    if out := arguments.out:
        sources = [arguments.model, arguments.model / MODEL_NAME, *arguments.inputs]
        if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
            raise ValueError(f"--out would overwrite {out}, which this command reads.")
        if out.suffix.lower() in {*OTHER_FORMATS, *SUFFIXES}:
            raise ValueError(f"Predictions are CSV, but --out names a {out.suffix} file.")
        output = replacing(out, "w", encoding="utf-8", errors="backslashreplace", newline="")
    with output as file:
        writer = PredictionWriter(model, file, arguments.top_k or 0, threshold)
        writer.run(arguments.inputs)
        if not writer.written:
            raise ValueError("Nothing was predicted.")
    if threshold is not None:
        log.info("Accepted %d of %d samples.", writer.accepted, writer.written)
    if writer.failures:
        log.error(
            "Predicted %d samples; %d rows or inputs could not be read.",
            writer.written,
            writer.failures,
        )
    return int(writer.failures > 0)


def export(arguments: Namespace) -> int:
    if arguments.out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must name an .onnx file; got {arguments.out}.")
    checked = load(arguments.model).set_params(device="cpu").export(arguments.out)
    print(
        f"Wrote {arguments.out} ({checked.size / 1e6:.2f} MB). Checked in onnxruntime on {checked.samples} "
        f"inputs: probabilities and confidence agree within {checked.largest_difference:.1g}."
    )
    return 0


def compare(arguments: Namespace) -> int:
    if others := [out for out in arguments.out if out.suffix.lower() not in (".csv", ".md", ".png")]:
        raise ValueError(f"--out must name a .csv, .md or .png file; got {others[0]}.")
    runs = comparison.Comparison(arguments.folders)
    for out in arguments.out:
        if out.suffix.lower() == ".png":
            with replacing(out) as picture:
                figures.save(figures.of_runs(runs.curves()), picture)
        else:
            with replacing(out, "w", encoding="utf-8", newline="") as file:
                (runs.write_csv if out.suffix.lower() == ".csv" else runs.write_markdown)(file)
    header, rows = runs.table()
    terminal.print_table(header, rows, left=header.index("runs"))
    return 0


def _threshold(model: Classifier, arguments: Namespace) -> float | None:
    """The least confidence that the flags accept, or None if they ask for no rejection."""
    resolve_device(model.device)
    check_number("--reject", arguments.reject, least=0, most=1, words=[None])
    check_number("--max-error", arguments.max_error, least=0, most=1, words=[None])
    threshold, rate = arguments.reject, arguments.max_error
    if rate is None and arguments.certainty is not None:
        raise ValueError("--certainty goes with --max-error.")
    if rate is not None:
        threshold = model.reject_threshold(rate, arguments.certainty)
    if threshold is not None and model.validation_ is not None:
        sure = model.validation_.confidence >= threshold
        log.info(
            "Rejecting below a confidence of %.9g. Judged from %d held-out samples, expect to accept %.1f%%.",
            threshold,
            len(sure),
            100 * float(sure.double().mean()),
        )
        if rate is not None and len(sure) * rate < 1:
            log.warning("That is too few to measure an error rate of %g.", rate)
    return threshold
