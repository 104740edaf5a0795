"""The `softmmp` command: its arguments, and one line for each kind of failure.

Heavy imports wait until the arguments are parsed, so that `--help` answers at once.
"""

import argparse
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from softmmp_torch.checks import MissingExtra

OVERRIDES = """overrides:
  data=digits|mnist|mnist4k|usps|fashion_mnist    data.root=DIR
  model=softmmp|ecoc                              model.SETTING=VALUE
  optimizer=hybrid|cmaes|adam|gd|cmaes_reference  optimizer.SETTING=VALUE
  optimizer=torch|custom                          optimizer._target_=CLASS
  features=gradient|raw|pretrained                experiment=compact|optimizer_study|paper_softmmp|paper_ecoc
  model.map=auto|plain|pooled|mixed|evidence|network
  model.max_parameters=N    (a small model that holds no training rows)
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
WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
"""Torch's idle threads would spin, and slow every run on a busy machine manyfold. So they sleep; though
only after a moment, or waking them would slow a fit that has the machine to itself by half."""
INFO = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"
COLUMN_FLAGS = {
    "ignore": "leave a column out",
    "categorical": "take a column for categories",
    "numeric": "take a column for numbers",
    "text": "take a column for text",
}


def main(argv: Sequence[str] | None = None) -> int:
    owns_process, argv = argv is None, list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # Ends with the help or with an error.
    # Intermixed, so that flags may stand between overrides or inputs.
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])

    from softmmp_torch.runs.logs import logging_to, warnings_logged

    if isinstance(sys.stdout, io.TextIOWrapper):  # Predictions are UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        with logging_to(logging.StreamHandler(), logging.INFO), warnings_logged():
            if owns_process:
                _start_up(argv[0])
            return _dispatch(argv[0], arguments)
    except KeyboardInterrupt as interruption:
        return 128 + (interruption.args or [signal.SIGINT])[0]
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, MemoryError, MissingExtra) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}." if named else str(error) or "Out of memory."  # type: ignore[union-attr]
        print(f"softmmp: error: {message}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)


def _start_up(command: str) -> None:
    """Import what the command needs, with the settings that suit a process of its own."""
    if not WAITING.keys() & os.environ.keys():
        os.environ.update(WAITING)
    gc.disable()  # The imports make a million lasting objects. Each collection would walk through them all.
    import_module("softmmp_torch.runs.launch" if command == "train" else "softmmp_torch.reports.commands")
    gc.freeze()
    gc.enable()


def _terminate(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _dispatch(command: str, arguments: argparse.Namespace) -> int:
    if command != "train":
        from softmmp_torch.reports import commands

        return getattr(commands, command)(arguments)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        _train(arguments)
    elif arguments.multirun:
        raise ValueError("torchrun shares out one run. For a sweep, choose a Hydra launcher instead.")
    else:
        from softmmp_torch.runs.torchrun import run_on_ranks

        run_on_ranks(lambda: _train(arguments))
    return 0


def _train(arguments: argparse.Namespace) -> None:
    from softmmp_torch.reports import measures, rejection
    from softmmp_torch.runs import launch, training
    from softmmp_torch.storage import folders

    if arguments.resume:
        if any(value for name, value in vars(arguments).items() if name != "resume"):
            raise ValueError("--resume takes the run's own settings, and no others.")
        is_sweep = (arguments.resume / folders.SWEEP_NAME).exists()
        (launch.resume_sweep if is_sweep else training.resume_run)(arguments.resume)
        return

    data, overrides = _files(arguments), []
    for override in arguments.overrides:
        if override.startswith("data.root="):  # A path, which Hydra's grammar might alter.
            data["root"] = str(Path(override.partition("=")[2]).expanduser().absolute())
        elif arguments.data and override.startswith("data="):
            raise ValueError(f"--data and {override} both name the data. Give one of them.")
        else:
            overrides.append(override)
    config_dir = arguments.config_dir and str(arguments.config_dir.absolute())
    costs = arguments.costs and measures.read_costs(arguments.costs)
    flags = {name: value for name in rejection.FLAGS if (value := getattr(arguments, name)) is not None}
    request = launch.Request(overrides, data, config_dir, arguments.config_name or "train", costs, flags)
    if arguments.info:
        launch.inform(request, arguments.info)
    elif arguments.cfg:
        launch.show(request, arguments.cfg, arguments.multirun)
    else:
        launch.launch(request, arguments.out, arguments.multirun)


def _files(arguments: argparse.Namespace) -> dict[str, Any]:
    """The path flags, as they go into the `data` group of the config."""
    if arguments.data is None:
        if any(
            getattr(arguments, flag)
            for flag in ("test_data", "label", "groups", "text_model", "decimal", *COLUMN_FLAGS)
        ):
            raise ValueError("--test-data and the flags that name columns go with --data.")
        return {}
    return {
        "name": arguments.data.absolute().name,
        "path": str(arguments.data.absolute()),
        "test_path": arguments.test_data and str(arguments.test_data.absolute()),
        "label": _label(arguments.data, arguments.label),
        "groups": arguments.groups,
        **{flag: getattr(arguments, flag) for flag in (*COLUMN_FLAGS, "text_model", "decimal")},
    }


def _label(data: Path, label: str | None) -> str | None:
    """An IDX file's labels are a second file, which a run must also find from another folder."""
    from softmmp_torch.data.reading import holds_idx

    return str(Path(label).absolute()) if label and holds_idx(data) else label


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        "softmmp", description='Small, fast classifiers that can say "I don\'t know".'
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, formatter_class=style
        )

    data = "a table (CSV, xlsx, Parquet, ARFF), a folder of tables or images, or an npz, IDX or LIBSVM file"
    label = "the label column, by name or position (0 is the first, -1 the last); for IDX, the label file"

    train = command("train", "train a model and write a run folder", OVERRIDES)
    train.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="a setting, as NAME=VALUE")
    train.add_argument("--data", type=Path, metavar="PATH", help=data)
    train.add_argument("--test-data", type=Path, metavar="PATH", help="default: a fifth of --data")
    train.add_argument("--label", metavar="COLUMN", help=label)
    train.add_argument(
        "--groups", metavar="COLUMN", help="names a writer, patient or source, to hold out whole"
    )
    for flag, purpose in COLUMN_FLAGS.items():
        train.add_argument(
            f"--{flag}", action="append", default=[], metavar="COLUMN", help=f"{purpose}; repeatable"
        )
    train.add_argument("--text-model", metavar="NAME", help="a sentence-transformers model for text columns")
    train.add_argument(
        "--decimal", choices=["point", "comma"], help="the mark, where the cells leave it open"
    )
    train.add_argument(
        "--costs",
        type=Path,
        metavar="FILE",
        help="a CSV matrix: a row for each true label, a column for each predicted one",
    )
    train.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)"
    )
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    train.add_argument("--resume", type=Path, metavar="DIR", help="go on with an interrupted run or sweep")
    train.add_argument(
        "--show", dest="cfg", action="store_const", const="job", help="print the settings instead of training"
    )
    train.add_argument(
        "-c", "--cfg", choices=["job", "hydra", "all"], help="the same, with or without Hydra's own"
    )
    train.add_argument(
        "-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with configs of your own"
    )
    train.add_argument(
        "-cn", "--config-name", metavar="NAME", help="a config to use in the place of train.yaml"
    )
    train.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=INFO,
        metavar="TOPIC",
        help=f"Hydra's report on {', '.join(INFO)}",
    )

    evaluate = command("evaluate", "measure a model on labelled data")
    predict = command("predict", "write a model's predictions as CSV")
    calibrate = command("calibrate", "rest a model's promises on fresh labelled data, without training")
    export = command("export", "write a model as ONNX, and check the file")
    compare = command("compare", "put runs side by side; or with --data, an old model and a new one")
    for user in evaluate, predict, calibrate, export:
        user.add_argument("model", type=Path, metavar="MODEL", help="a model file or a run folder")
    for user in evaluate, predict, calibrate, compare:
        user.add_argument("--device", default="auto", help="auto, cpu or cuda[:N]")
    for user in evaluate, calibrate, compare:
        user.add_argument("--data", type=Path, required=user is not compare, metavar="PATH", help=data)
        user.add_argument("--label", metavar="COLUMN", help=label)
    for user in evaluate, compare:
        user.add_argument("--json", action="store_true", help="print JSON instead of tables")
    for user in train, evaluate, predict, compare, export:
        _add_rejection_flags(user, is_export=user is export)

    calibrate.add_argument("--groups", metavar="COLUMN", help="names a writer, patient or source")
    calibrate.add_argument("--out", type=Path, required=True, metavar="FILE", help="the new model file")
    evaluate.add_argument("--figures", type=Path, metavar="DIR", help="write pictures and mistakes.csv here")
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")

    predict.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help=f"an image, {data}")
    predict.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    predict.add_argument(
        "--top-k", type=int, metavar="N", help="add the N likeliest labels and their probabilities"
    )
    predict.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy a column of the input; repeatable"
    )

    compare.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="runs, or folders of them; or OLD and NEW",
    )
    compare.add_argument("--fail-if-worse", action="store_true", help="exit with 1 if NEW is clearly worse")
    compare.add_argument(
        "--out",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also write the runs' table as .csv or .md, or their curves as .png; repeatable",
    )
    return parser, dict(commands.choices)


def _add_rejection_flags(parser: argparse.ArgumentParser, is_export: bool) -> None:
    """A graph has an output for each rule, so it can take both rates at once."""
    rules = parser if is_export else parser.add_mutually_exclusive_group()
    if not is_export:
        rules.add_argument(
            "--reject", type=float, metavar="THRESHOLD", help="give no label below this confidence"
        )
    rules.add_argument(
        "--max-error",
        type=float,
        metavar="RATE",
        help="reject enough for this error rate, such as 0.01, and always the least confident 2%%",
    )
    rules.add_argument(
        "--max-miss",
        action="append",
        metavar="[LABEL=]RATE",
        help="rule a class out for at most this share of its own samples; repeatable",
    )
    parser.add_argument(
        "--certainty",
        type=float,
        metavar="P",
        help="make --max-error or --max-miss a bound that holds with this probability",
    )
