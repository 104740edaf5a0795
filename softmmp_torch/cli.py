"""The `softmmp` command: its arguments, and one line for each kind of failure.

Heavy imports wait until the arguments are parsed, so that `--help` answers at once.
"""

import gc
import io
import logging
import os
import signal
import sys
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from softmmp_torch.checks import MissingExtra
from softmmp_torch.runs.logs import logging_to, warnings_logged

OVERRIDES = """overrides:
  data=digits|mnist|mnist4k|usps|fashion_mnist    data.root=DIR
  model=softmmp|ecoc                              model.SETTING=VALUE
  model=custom model._target_=CLASS               model.head=softmmp|ecoc|linear
  optimizer=hybrid|cmaes|lbfgs|adam|gd|cmaes_reference    optimizer.SETTING=VALUE
  optimizer=torch|custom                          optimizer._target_=CLASS
  features=gradient|raw|pretrained
  data=custom data._target_=CLASS                 features=custom features._target_=CLASS
  experiment=compact|short_code|optimizer_study|paper_softmmp|paper_ecoc
  model.map=auto|plain|pooled|mixed|evidence|network
  model.max_parameters=N    (a small model, taught by the usual one)
  model.metric=balanced_accuracy|f1_macro|mcc|quadratic_kappa
  Soft-MMP: model.n_components=N    model.covariance=diagonal|full
  ECOC:     model.n_bits=N    model.hidden=N    model.code=learned|one_per_class|random|hadamard
            model.decoding=euclidean|hamming|likelihood    model.network=mlp|madaline
  seed=N    max_iter=N    max_evaluations=N    max_seconds=S    device=auto|cpu|cuda[:N]
  --show lists every setting with its value.

examples:
  softmmp train --data flowers.csv --label species
  softmmp train -m experiment=optimizer_study optimizer=adam,cmaes,hybrid seed=0,1,2
"""
MINIMIZE_OVERRIDES = """overrides:
  objective._target_=CLASS    +objective.KEYWORD=VALUE
    It gives a callable from [problems, population, parameters] to [problems, population],
    with the attribute x0, [problems, parameters], and perhaps bounds.
  optimizer=cmaes|hybrid|lbfgs|adam|gd|cmaes_reference    optimizer.SETTING=VALUE
  optimizer=torch|custom    optimizer._target_=CLASS
  restarts=N|auto|ipop    seed=N    max_iter=N    max_evaluations=N    max_seconds=S
  --show lists every setting with its value.

example:
  softmmp minimize -m objective._target_=mine.Coating optimizer=cmaes,hybrid max_evaluations=2000
"""
RUN_COMMANDS = "train", "minimize"
WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
"""Torch's idle threads would spin, and slow every run on a busy machine manyfold. So they sleep;
though only after a moment, or waking them would slow a fit that has the machine to itself by
half."""
INFO = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"
COLUMN_FLAGS = {
    "ignore": "leave a column out",
    "categorical": "take a column for categories",
    "numeric": "take a column for numbers",
    "text": "take a column for text",
}
DATA = (
    "a table (CSV, xlsx, Parquet, ARFF), a folder of tables "
    "or images, or an npz, IDX or LIBSVM file"
)
OWN_FEATURES = (
    "for features=custom or model=custom: features.pickle, which runs as code; repeatable"
)
PATHS: dict[str, Any] = {"type": Path, "action": "append", "metavar": "PATH"}
LABEL = (
    "the label column, by name or position (0 is the first, -1 the last); for IDX, the label file"
)


class StoreOnce(Action):
    """Refuses a second value for a flag, where argparse would drop the first."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        before = getattr(namespace, self.dest, self.default)
        if flag and before is not self.default and before != value:
            parser.error(f"{flag} takes one value, but got {before} and {value}.")
        setattr(namespace, self.dest, value)


def main(argv: Sequence[str] | None = None) -> int:
    owns_process = argv is None
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # Ends with the help or with an error.
    # Intermixed, so that flags may stand between overrides or inputs.
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):  # Predictions are UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        with logging_to(logging.StreamHandler(), logging.INFO), warnings_logged():
            home = f"softmmp_torch.{'runs' if argv[0] in RUN_COMMANDS else 'reports'}.commands"
            if owns_process:
                _start_up(home)
            return getattr(import_module(home), argv[0])(arguments)
    except KeyboardInterrupt as interruption:
        return 128 + (interruption.args or [signal.SIGINT])[0]
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, MemoryError, MissingExtra) as error:
        print(f"softmmp: error: {_one_line(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "Out of memory."


def _start_up(module: str) -> None:
    """Import what the command needs, with the settings that suit a process of its own."""
    if not WAITING.keys() & os.environ.keys():
        os.environ.update(WAITING)
    # The imports make a million lasting objects. Each collection would walk through them all.
    gc.disable()
    import_module(module)
    gc.freeze()
    gc.enable()


def _terminate(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    parser = ArgumentParser(
        "softmmp", description='Small, fast classifiers that can say "I don\'t know".'
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> ArgumentParser:
        style: Any = {"epilog": epilog, "formatter_class": RawDescriptionHelpFormatter}
        own = commands.add_parser(name, help=purpose, description=purpose, **style)
        own.register("action", None, StoreOnce)
        return own

    train = command("train", "train a model and write a run folder", OVERRIDES)
    _add_training_flags(train)
    _add_run_flags(train)
    purpose = "minimise an objective of your own and write a run folder"
    _add_run_flags(command("minimize", purpose, MINIMIZE_OVERRIDES))
    evaluate = command("evaluate", "measure a model on labelled data")
    predict = command("predict", "write a model's predictions as CSV")
    calibrate = command(
        "calibrate", "rest a model's guarantees on fresh labelled data, without training"
    )
    export = command("export", "write a model as ONNX, and check the file")
    compare = command(
        "compare", "put runs side by side; or with --data, an old model and a new one"
    )
    for user in evaluate, predict, calibrate, export:
        user.add_argument("model", type=Path, metavar="MODEL", help="a model file or a run folder")
    for user in evaluate, predict, calibrate, compare:
        user.add_argument("--device", default="auto", help="auto, cpu or cuda[:N]")
    export.set_defaults(device="cpu")
    for user in evaluate, predict, calibrate, export, compare:
        user.add_argument("--features", default=[], help=OWN_FEATURES, **PATHS)
    for user in evaluate, calibrate, compare:
        user.add_argument(
            "--data", required=user is not compare, help=f"{DATA}; repeatable", **PATHS
        )
        user.add_argument("--label", metavar="COLUMN", help=LABEL)
    for user in evaluate, compare:
        user.add_argument("--json", action="store_true", help="print JSON instead of tables")
    for user in train, evaluate, predict, compare, export:
        _add_rejection_flags(user, is_export=user is export)

    calibrate.add_argument("--groups", metavar="COLUMN", help="names a writer, patient or source")
    calibrate.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the new model file"
    )
    evaluate.add_argument(
        "--figures", type=Path, metavar="DIR", help="write pictures and mistakes.csv here"
    )
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")

    add = predict.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help=f"an image, {DATA}")
    add("--out", type=Path, metavar="FILE", help="default: standard output")
    add("--top-k", type=int, metavar="N", help="add the N likeliest labels and their probabilities")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy a column of the input; repeatable",
    )

    add = compare.add_argument
    add(
        "folders",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="runs, or folders of them; or OLD and NEW",
    )
    add("--fail-if-worse", action="store_true", help="exit with 1 if NEW is clearly worse")
    outputs = "also write the runs' table as .csv or .md, or their curves as .png; repeatable"
    add("--out", type=Path, action="append", default=[], metavar="FILE", help=outputs)
    return parser, dict(commands.choices)


def _add_training_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", help=f"{DATA}; repeatable", **PATHS)
    add("--test-data", help="default: a fifth of --data; repeatable", **PATHS)
    add("--label", metavar="COLUMN", help=LABEL)
    add("--groups", metavar="COLUMN", help="names a writer, patient or source, to hold out whole")
    for flag, purpose in COLUMN_FLAGS.items():
        add(
            f"--{flag}",
            action="append",
            default=[],
            metavar="COLUMN",
            help=f"{purpose}; repeatable",
        )
    add("--text-model", metavar="NAME", help="a sentence-transformers model for text columns")
    add("--decimal", choices=["point", "comma"], help="the mark, where the cells leave it open")
    matrix = "a CSV matrix: a row for each true label, a column for each predicted one"
    add("--costs", type=Path, metavar="FILE", help=matrix)


def _add_run_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="OVERRIDE", help="a setting, as NAME=VALUE")
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    add("--resume", type=Path, metavar="DIR", help="go on with an interrupted run or sweep")
    add(
        "--show",
        dest="cfg",
        action="store_const",
        const="job",
        help="print the settings instead of running",
    )
    add(
        "-c", "--cfg", choices=["job", "hydra", "all"], help="the same, with or without Hydra's own"
    )
    add("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with configs of your own")
    add(
        "-cn", "--config-name", metavar="NAME", help="a config to use in the place of the usual one"
    )
    topics = f"Hydra's report on {', '.join(INFO)}"
    add("-i", "--info", nargs="?", const="all", choices=INFO, metavar="TOPIC", help=topics)


def _add_rejection_flags(parser: ArgumentParser, is_export: bool) -> None:
    """A graph has an output for each rule, so it can take both rates at once."""
    add = (parser if is_export else parser.add_mutually_exclusive_group()).add_argument
    if not is_export:
        add("--reject", type=float, metavar="THRESHOLD", help="give no label below this confidence")
    of_error = "reject enough for this error rate, such as 0.01, and always the least confident 2%%"
    of_miss = "rule a class out for at most this share of its own samples; repeatable"
    of_certainty = "make --max-error or --max-miss a bound that holds with this probability"
    add("--max-error", type=float, metavar="RATE", help=of_error)
    add("--max-miss", action="append", metavar="[LABEL=]RATE", help=of_miss)
    parser.add_argument("--certainty", type=float, metavar="P", help=of_certainty)
