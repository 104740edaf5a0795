"""What `evaluate`, `predict` and `compare` do with their parsed arguments. Each returns an exit status."""

import json
import logging
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from softmmp_torch.checks import check_number
from softmmp_torch.data.images import SUFFIXES
from softmmp_torch.data.reading import read_labelled
from softmmp_torch.files import replacing
from softmmp_torch.learning.model_file import MODEL_NAME
from softmmp_torch.loading import load
from softmmp_torch.runs import comparison, evaluation, figures, terminal
from softmmp_torch.runs.data import query_for
from softmmp_torch.runs.prediction import Predictor, write_mistakes

OTHER_FORMATS = {".json", ".npy", ".npz", ".parquet", ".safetensors", ".tsv", ".xls", ".xlsx", ".yaml"}

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> int:
    model = load(arguments.model).set_params(device=arguments.device)
    samples = read_labelled(arguments.data, query_for(model, label=arguments.label))
    result = evaluation.evaluate(model, samples)
    if arguments.figures:  # First, because a reader such as `head` may end the command.
        figures.save_all(figures.of_evaluation(result), arguments.figures)
        write_mistakes(result, arguments.figures / "mistakes.csv")
        log.info("The pictures and mistakes.csv are in %s.", arguments.figures)
    if arguments.json:
        print(json.dumps(result.report()))
    else:
        terminal.print_report(result.report())
    return 0


def predict(arguments: Namespace) -> int:
    check_number("--top-k", arguments.top_k, whole=True, least=1, words=[None])
    check_number("--reject", arguments.reject, least=0, most=1)
    check_number("--max-error", arguments.max_error, least=0, most=1, words=[None])
    model = load(arguments.model).set_params(device=arguments.device)
    model.check_settings()
    threshold = arguments.reject
    if arguments.max_error is not None:
        threshold = model.reject_threshold(arguments.max_error)
        assert model.validation_ is not None
        seen = len(model.validation_.wrong)
        log.info("Rejecting below a confidence of %.9g, judged from %d held-out samples.", threshold, seen)
        if seen * arguments.max_error < 1:
            log.warning("That is too few to measure an error rate of %g.", arguments.max_error)

    output: AbstractContextManager[IO[str]] = nullcontext(sys.stdout)
    if out := arguments.out:
        sources = [arguments.model, arguments.model / MODEL_NAME, *arguments.inputs]
        if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
            raise ValueError(f"--out would overwrite {out}, which this command reads.")
        if out.suffix.lower() in {*OTHER_FORMATS, *SUFFIXES}:
            raise ValueError(f"Predictions are CSV, but --out names a {out.suffix} file.")
        output = replacing(out, "w", encoding="utf-8", errors="backslashreplace", newline="")
    with output as file:
        predictor = Predictor(model, file, arguments.top_k or 0, threshold)
        predictor.run(arguments.inputs)
        if not predictor.written:
            raise ValueError("Nothing was predicted.")
    if predictor.failures:
        log.error(
            "Predicted %d samples; %d of the inputs could not be read in full.",
            predictor.written,
            predictor.failures,
        )
    return int(predictor.failures > 0)


def compare(arguments: Namespace) -> int:
    header, rows = comparison.compare(arguments.folders)
    terminal.print_table(header, rows, left=header.index("runs"))
    return 0
