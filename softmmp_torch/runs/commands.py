"""What `softmmp train` and `softmmp minimize` do with their parsed arguments."""

import json
import logging
import os
import re
import shlex
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from softmmp_torch.readers.reading import holds_idx
from softmmp_torch.reports.measures import read_costs
from softmmp_torch.reports.rejection import FLAGS
from softmmp_torch.runs import launch
from softmmp_torch.runs.config import OF_COLUMNS
from softmmp_torch.runs.lifecycle import resume_run
from softmmp_torch.runs.torchrun import run_on_ranks
from softmmp_torch.storage import folders

BY_LABEL = re.compile(r"\+*model\.(class_weight|costs)\b(.*)", re.DOTALL)
JSON_EXAMPLES = {"class_weight": '{">50K": 3}', "costs": '{">50K": {"<=50K": 3}}'}

log = logging.getLogger(__name__)


def train(arguments: Namespace) -> int:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        _train(arguments)
    elif arguments.multirun:
        raise ValueError(
            "torchrun shares out one run. For a sweep, choose a Hydra launcher instead."
        )
    else:
        run_on_ranks(lambda: _train(arguments))
    return 0


def minimize(arguments: Namespace) -> int:
    if arguments.resume:
        _resume(arguments)
        return 0
    _tell_of_repeats(arguments.overrides)
    _launch(launch.Request(arguments.overrides, command="minimize"), arguments)
    return 0


def _resume(arguments: Namespace) -> None:
    if any(value for name, value in vars(arguments).items() if name != "resume"):
        raise ValueError("--resume takes the run's own settings, and no others.")
    is_sweep = (arguments.resume / folders.SWEEP_NAME).exists()
    (launch.resume_sweep if is_sweep else resume_run)(arguments.resume)


def _train(arguments: Namespace) -> None:
    if arguments.resume:
        _resume(arguments)
        return

    data = _files(arguments)
    overrides = []
    by_label = {}
    _tell_of_repeats(arguments.overrides)
    for override in arguments.overrides:
        if override.startswith("data.root="):  # A path, which Hydra's grammar might alter.
            data["root"] = str(Path(override.partition("=")[2]).expanduser().absolute())
        elif arguments.data and override.startswith("data="):
            raise ValueError(f"--data and {override} both name the data. Give one of them.")
        elif found := BY_LABEL.fullmatch(override):
            if (weights := _unless_hydra_reads(override, *found.groups())) is None:
                overrides.append(override)
            else:
                by_label[found[1]] = weights
        else:
            overrides.append(override)
    costs = read_costs(arguments.costs) if arguments.costs else by_label.get("costs")
    given = vars(arguments)
    flags = {name: given[name] for name in FLAGS if given[name] is not None}
    request = launch.Request(
        overrides,
        data,
        costs=costs,
        rejection=flags,
        class_weight=by_label.get("class_weight"),
    )
    _launch(request, arguments)


def _launch(request: launch.Request, arguments: Namespace) -> None:
    """Run the request, or only show it, as Hydra's flags say."""
    config_dir = arguments.config_dir and str(arguments.config_dir.absolute())
    config_name = arguments.config_name or request.command
    request = replace(request, config_dir=config_dir, config_name=config_name)
    if arguments.info:
        launch.inform(request, arguments.info)
    elif arguments.cfg:
        launch.show(request, arguments.cfg, arguments.multirun)
    else:
        launch.launch(request, arguments.out, arguments.multirun)


def _unless_hydra_reads(override: str, setting: str, rest: str) -> dict[str, Any] | None:
    """The value of a setting by label, as JSON; or None if Hydra's grammar can spell it."""
    with suppress(HydraException):
        OverridesParser.create().parse_override(override)
        return None
    with suppress(ValueError):
        if isinstance(value := json.loads(rest.removeprefix("=")), dict):
            return value
    example = shlex.quote(f"model.{setting}={JSON_EXAMPLES[setting]}")
    raise ValueError(
        f"Hydra cannot read {override}. Give it as JSON, with quoted labels: {example}"
    )


def _tell_of_repeats(overrides: list[str]) -> None:
    """Hydra lets the last value of a setting win, which scripts rely on. It must not do so
    unseen."""
    last = {override.partition("=")[0].lstrip("+"): override for override in overrides}
    for override in overrides:
        if (winner := last[override.partition("=")[0].lstrip("+")]) != override:
            log.warning(
                "%s has no effect, as %s follows it. A sweep is -m NAME=A,B.", override, winner
            )


def _files(arguments: Namespace) -> dict[str, Any]:
    """The path flags, as they go into the `data` group of the config."""
    paths = arguments.data
    test_paths = arguments.test_data
    label = arguments.label
    columns = {flag: getattr(arguments, flag) for flag in OF_COLUMNS}
    if paths is None:
        if test_paths or label or any(columns.values()):
            raise ValueError("--test-data and the flags that name columns go with --data.")
        return {}
    # Its labels are a second file, which a run must find from any folder.
    if label and holds_idx(paths[0]):
        label = str(Path(label).absolute())
    files = {"path": _as_setting(paths), "test_path": test_paths and _as_setting(test_paths)}
    return {"name": paths[0].absolute().name, **files, "label": label, **columns}


def _as_setting(paths: list[Path]) -> str | list[str]:
    texts = [str(path.absolute()) for path in paths]
    return texts if len(texts) > 1 else texts[0]
