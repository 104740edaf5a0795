"""The Hydra application: it composes one config or a sweep of them, and each job is a run."""

import hashlib
import io
import itertools
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_module
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from softmmp_torch.checks import first_line
from softmmp_torch.features import ENCODERS
from softmmp_torch.readers.named import LOADERS
from softmmp_torch.reports.comparison import Comparison
from softmmp_torch.runs.config import KEYS, MINIMIZE_KEYS, refuse_unknown_keys, resolve
from softmmp_torch.runs.lifecycle import resume_run, start_run
from softmmp_torch.runs.logs import without_repeats
from softmmp_torch.runs.targets import is_custom
from softmmp_torch.storage import folders
from softmmp_torch.storage.archive import replacing
from softmmp_torch.storage.folders import Config

Hydra = Any
"""The object behind `hydra.main`. Hydra has no public way to launch a run, so a test guards our use
of it."""
AUTOMATIC_FOLDER = "."
"""In train.yaml, this value of Hydra's folders leaves the choice to the run."""
NEEDS_CUSTOM = "{0}._target_ goes with {0}=custom."
NEEDED = {
    "train": {"data", "features", "model", "optimizer", "seed"},
    "minimize": {"objective", "optimizer", "seed"},
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """A `train` or `minimize` command. A sweep keeps it in its folder, to be resumed from."""

    overrides: list[str]
    data: dict[str, Any] = field(default_factory=dict)
    """Paths and column names. They bypass Hydra's grammar, which would reject or alter them."""
    config_dir: str | None = None
    config_name: str = "train"
    costs: dict[str, dict[str, float]] | None = None
    rejection: dict[str, Any] = field(default_factory=dict)
    """The flags, for the report on the test samples."""
    class_weight: dict[str, float] | None = None
    """Weights that were given as JSON, for labels that Hydra's grammar cannot spell."""
    command: str = "train"


def compose(overrides: Sequence[str]) -> Config:
    """The settings that `overrides` give."""
    request = Request(list(overrides))
    with _application(request) as hydra:
        return _plain(_compose(hydra, request, request.overrides), request)


def launch(request: Request, out: Path | None, multirun: bool) -> None:
    with _application(request) as hydra:
        own = _hydras_settings(hydra, request)
        if multirun or own.mode == RunMode.MULTIRUN:
            folder = folders.claim(_chosen(out, own.sweep.dir, "hydra.sweep.dir", request), "sweep")
            with replacing(folder / folders.SWEEP_NAME, "w") as file:
                yaml.safe_dump(asdict(request), file, allow_unicode=True)
            _sweep(hydra, request, own, folder, resuming=False)
        else:
            _refuse_sweeps(request.overrides)
            _run_once(hydra, request, _chosen(out, own.run.dir, "hydra.run.dir", request))


def resume_sweep(folder: Path) -> None:
    """Run the sweep again. Finished jobs only report their scores, and interrupted ones go on."""
    try:
        request = Request(**yaml.safe_load((folder / folders.SWEEP_NAME).read_bytes()))
    except (yaml.YAMLError, TypeError):
        raise ValueError(f"{folder / folders.SWEEP_NAME} does not describe a sweep.") from None
    with _application(request) as hydra:
        _sweep(hydra, request, _hydras_settings(hydra, request), folder, resuming=True)


def show(request: Request, part: str, multirun: bool) -> None:
    """Print what each job would use. `part` is "job", "hydra" or "all"."""
    with _application(request) as hydra:
        own = _hydras_settings(hydra, request)
        jobs = [request.overrides]
        if (multirun or own.mode == RunMode.MULTIRUN) and not (jobs := _jobs(hydra, request, own)):
            raise ValueError("This sweep draws its values as it goes, so they cannot be shown.")
        documents = []
        for overrides in jobs:
            composed = _compose(hydra, request, overrides)
            of_hydra = {"hydra": OmegaConf.to_container(composed.hydra, enum_to_str=True)}
            of_job = {} if part == "hydra" else resolve(_plain(composed, request))
            documents.append(of_job if part == "job" else of_hydra | of_job)
        print(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True), end="")


def inform(request: Request, topic: str) -> None:
    """Print Hydra's own `--info` on a topic."""
    root = logging.getLogger()
    with _application(request) as hydra, ExitStack() as afterwards:
        # Hydra reports through a logger, and leaves it on.
        afterwards.callback(root.setLevel, root.level)
        afterwards.callback(setattr, root, "handlers", list(root.handlers))
        hydra.show_info(topic, request.config_name, request.overrides)


def _jobs(hydra: Hydra, request: Request, own: DictConfig) -> list[list[str]]:
    """The overrides of each job of a grid; or none, if some values are drawn from a range."""
    swept = [f"{name}={values}" for name, values in (own.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(swept + request.overrides)
    if any(each.is_sweep_override() and not each.is_discrete_sweep() for each in parsed):
        return []
    choices = {}
    for each in parsed:
        key = each.get_key_element()
        if each.is_sweep_override():
            choices[key] = [f"{key}={value}" for value in each.sweep_string_iterator()]
        else:
            choices[key] = [str(each.input_line)]
    return list(map(list, itertools.product(*choices.values())))


def _run_once(hydra: Hydra, request: Request, out: Path | None) -> None:
    terminal = sys.stderr

    def job(composed: DictConfig) -> float | None:
        with redirect_stderr(terminal):
            return start_run(_plain(composed, request), out)

    stay = [
        _folder("run", Path(AUTOMATIC_FOLDER)),
        "hydra.job.chdir=false",
        "hydra.output_subdir=null",
    ]
    with redirect_stderr(io.StringIO()):  # Hydra would add a line of its own to a failure's one.
        hydra.run(request.config_name, job, request.overrides + stay)


def _sweep(hydra: Hydra, request: Request, own: DictConfig, folder: Path, resuming: bool) -> None:
    with folders.locked(folder), without_repeats():
        try:
            count = (
                len(_jobs(hydra, request, own))
                if own.sweeper._target_.endswith("BasicSweeper")
                else None
            )
            job = partial(_sweep_job, request, folder.absolute(), resuming, count)
            hydra.multirun(request.config_name, job, [*request.overrides, _folder("sweep", folder)])
            # A sweeper that draws its values may not have come back to the job that was
            # interrupted.
            for left in folder.glob(f"*/{folders.CHECKPOINT_NAME}"):
                resume_run(left.parent)
        except KeyboardInterrupt:
            log.warning(
                "To go on with the whole sweep: softmmp %s --resume %s",
                request.command,
                shlex.quote(str(folder)),
            )
            raise
        except (HydraException, OmegaConfBaseException):
            folders.free_if_unused(folder, keep_folder=False)
            raise
    print("\nThe sweep is done.")
    Comparison([folder]).print()
    place = shlex.quote(str(folder))
    print(
        f"\nFor its curves: softmmp compare {place} --out curves.png, "
        f"or tensorboard --logdir {place}"
    )


def _sweep_job(
    request: Request, sweep: Path, resuming: bool, count: int | None, composed: DictConfig
) -> float | None:
    """Run one job of a sweep. Returns its validation loss or objective, for the sweeper."""
    hydra = HydraConfig.get()
    runtime: Any = OmegaConf.to_container(hydra.runtime, resolve=False)  # A path may hold "${".
    folder = Path(runtime["output_dir"])
    varied = [override for override in hydra.overrides.task if override not in request.overrides]
    title = " ".join(
        [f"{hydra.job.num + 1} of {count}:" if count else f"{hydra.job.num + 1}:", *varied]
    )
    if hydra.sweep.subdir == AUTOMATIC_FOLDER:
        name = re.sub(r"[^\w=.-]+", "-", "_".join([str(hydra.job.num), *varied]))
        shortened = name[:92] + hashlib.sha256(name.encode()).hexdigest()[:8]
        folder = sweep / (name if len(name) <= 100 else shortened)
    with _telling_of_failure(title):
        if not (folder / folders.CONFIG_NAME).exists():
            return start_run(_plain(composed, request), folder, title)
        if not resuming:
            raise ValueError(
                f"Two jobs would share {folder}. Give hydra.sweep.subdir a name for each."
            )
        return resume_run(folder, title)


@contextmanager
def _telling_of_failure(title: str) -> Iterator[None]:
    """Print why a job failed. A sweeper may go on without a word, or give another cause."""
    try:
        yield
    except Exception as error:
        log.error("%s failed: %s", title, first_line(error))
        raise


def _chosen(out: Path | None, of_hydra: str, key: str, request: Request) -> Path | None:
    if out and any(override.startswith(f"{key}=") for override in request.overrides):
        raise ValueError(f"--out and {key} both name the folder. Give one of them.")
    return out or (None if of_hydra == AUTOMATIC_FOLDER else Path(of_hydra))


def _folder(kind: str, path: Path) -> str:
    return (
        f"hydra.{kind}.dir="
        + QuotedString(str(path).replace("${", r"\${"), Quote.single).with_quotes()
    )


def _hydras_settings(hydra: Hydra, request: Request) -> DictConfig:
    """The `hydra` part of the config, which says whether this is a sweep. Composing is slow, so
    keep it."""
    composed = hydra.compose_config(request.config_name, request.overrides, RunMode.MULTIRUN)
    HydraConfig.instance().set_config(composed)
    return composed.hydra


def _compose(hydra: Hydra, request: Request, overrides: list[str]) -> DictConfig:
    _refuse_sweeps(overrides)
    composed = hydra.compose_config(request.config_name, overrides, RunMode.RUN)
    HydraConfig.instance().set_config(composed)
    return composed


def _refuse_sweeps(overrides: list[str]) -> None:
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.is_sweep_override():
            raise ValueError(
                f"{override.input_line} names several values. To sweep over them, add -m."
            )


def _plain(composed: DictConfig, request: Request) -> Config:
    of_job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    config: Any = OmegaConf.to_container(of_job, resolve=True)
    if missing := NEEDED[request.command] - config.keys():
        defaults = f"`defaults: [{request.command}, _self_]`"
        raise ValueError(f"The config has no {min(missing)}. Begin its file with {defaults}.")
    if request.command == "minimize":
        refuse_unknown_keys(config, MINIMIZE_KEYS, OmegaConf.to_yaml(composed))
        return config
    for group in "data", "features", "model":
        _check_target(group, config[group], request)
    refuse_unknown_keys(config, KEYS, OmegaConf.to_yaml(composed))
    config["data"] |= request.data
    config["model"] |= {"costs": request.costs} if request.costs else {}
    config["model"] |= {"class_weight": request.class_weight} if request.class_weight else {}
    config |= {"rejection": request.rejection} if request.rejection else {}
    config["data"]["root"] = to_absolute_path(str(Path(config["data"]["root"]).expanduser()))
    return config


def _check_target(group: str, settings: Config, request: Request) -> None:
    """Refuse a `_target_` beside a choice of ours. A group with only a target is named "custom"."""
    is_ours = settings.setdefault("name", "custom") in (*LOADERS, *ENCODERS, "softmmp", "ecoc")
    if is_custom(settings) and (is_ours or (group == "data" and "path" in request.data)):
        raise ValueError(NEEDS_CUSTOM.format(group))


@contextmanager
def _application(request: Request) -> Iterator[Hydra]:
    """What `hydra.main` builds, which itself can only read `sys.argv`. Its errors come out as one
    line."""
    for override in request.overrides:
        if "=" not in override and not override.startswith("~"):
            raise ValueError(
                f"{override!r} is no override. One is NAME=VALUE, and a file goes after --data."
            )
    if request.config_dir and not Path(request.config_dir).is_dir():
        raise ValueError(f"--config-dir must name a folder; got {request.config_dir}.")
    try:
        initialize_config_module("softmmp_torch.configs", job_name="softmmp", version_base="1.3")
        hydra: Hydra = GlobalHydra.instance().hydra
        if request.config_dir:
            search_path = hydra.config_loader.get_search_path()
            search_path.prepend(
                "command-line", f"file://{request.config_dir}", SearchPathQuery("schema")
            )
            hydra.config_loader.repository.initialize_sources(search_path)
        yield hydra
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = " ".join(str(error).split("\nConfig search path")[0].split())
        if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
            message = _no_such_setting(str(cause.full_key), request)
        raise ValueError(message) from None
    finally:
        GlobalHydra.instance().clear()


def _no_such_setting(key: str, request: Request) -> str:
    group, _, name = key.partition(".")
    if name == "_target_" and group in ("data", "features", "model"):
        return NEEDS_CUSTOM.format(group)
    owner = "model" if request.command == "train" else "objective"
    message = f"This {owner} and optimizer have no setting {key!r}. --show lists those they have."
    is_targeted = f"{group}=custom" in request.overrides
    if is_targeted or group in ("data", "features", "objective"):
        example = "data.rows=170" if group == "data" else f"{key}=VALUE"
        message += f" A keyword of a _target_ takes a plus, as in +{example}."
    return message
