"""One run of `softmmp minimize`: from a config to a folder with the best points and the curves."""

import logging
import pickle
import shlex
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from softmmp_torch.devices import seeded
from softmmp_torch.optim import Result
from softmmp_torch.optim.domain import Domain
from softmmp_torch.optim.minimizing import CHECK_EVERY, Budget, Minimization, Spent
from softmmp_torch.optim.search import Search
from softmmp_torch.own_code import blaming, importing_from_here, repeatably
from softmmp_torch.progress import Progress, train_in_rounds
from softmmp_torch.reports.terminal import printable
from softmmp_torch.runs.board import hyperparameters
from softmmp_torch.runs.config import build_optimizer, resolve
from softmmp_torch.runs.monitor import Monitor
from softmmp_torch.runs.targets import custom_objective
from softmmp_torch.states import Tensors
from softmmp_torch.storage import folders
from softmmp_torch.storage.archive import read_archive, replacing
from softmmp_torch.storage.checkpoint import CHANGED, Checkpoint
from softmmp_torch.storage.folders import BUDGETS, CHECKPOINT_NAME, Config
from softmmp_torch.training import rounds

BEST_NAME = "best.csv"
SHAPES = "It must map a tensor [problems, population, parameters] to one [problems, population]."

log = logging.getLogger(__name__)


@dataclass
class SearchState:
    """All that a run goes on from. Its checkpoint holds this as a pickle."""

    search: Search
    facts: dict[str, str]
    """What must not change before a resume."""
    history: list[dict[str, float]] = field(default_factory=list)
    goes_on: bool = True

    def to_tensors(self) -> Tensors:
        with blaming("The optimizer cannot be saved"), importing_from_here():
            content = bytearray(pickle.dumps(self))
        return {"search": torch.frombuffer(content, dtype=torch.uint8)}

    @staticmethod
    def read(path: Path) -> "SearchState":
        tensors = read_archive(path, "checkpoint").tensors
        with blaming(f"{path} cannot be opened", "Delete it to start over."), importing_from_here():
            return pickle.loads(tensors["search"].numpy().tobytes())


class SearchRounds:
    """Takes the steps of `minimize` as a `Training`. Each round ends with the search's check."""

    def __init__(self, minimization: Minimization, state: SearchState, seed: int) -> None:
        self.minimization = minimization
        self.state = state
        self.seed = seed

    def begin(self) -> Progress | None:
        """Measure the start and take the first round. Return the start's progress if it went on.

        So an objective that does not suit its optimizer fails before the folder is in use.
        """
        self.advance(range(0))
        start = self.validate(0)
        if start.last:
            return None
        self.advance(range(CHECK_EVERY))
        return start

    def validate(self, done: int) -> Progress:
        row = self.state.history[-1]
        spent = row["evaluations"], row["seconds"]
        budget = self.minimization.budget
        limits = budget.max_evaluations, budget.max_seconds
        most = None if budget.iterations == torch.inf else int(budget.iterations)
        estimate = rounds.Budget(most, *limits).total(done, *spent)
        total = max(estimate, done + CHECK_EVERY)
        scalars = {f"spent/{name}": row[name] for name in rounds.SPENT}
        scalars["objective/mean"] = row["objective/mean"]
        return Progress(int(row["iteration"]), total, not self.state.goes_on, scalars)

    def advance(self, iterations: range) -> None:
        state = self.state
        search = state.search
        # An objective that draws from the global generators then repeats itself on resuming.
        seed = seeded(self.seed, f"round {len(state.history)}").initial_seed()
        state.goes_on = False
        with repeatably(seed), suppress(Spent):
            self.minimization.advance(len(iterations))
            state.goes_on = self.minimization.check()
        ledger = search.ledger
        row = {"iteration": search.iterations, "evaluations": ledger.evaluations}
        lowest = float(ledger.all_found().fun.mean())
        seconds = time.perf_counter() - self.minimization.began
        state.history.append(row | {"seconds": seconds, "objective/mean": lowest})


def run(config: Config, folder: Path, job: str | None) -> None:
    """Minimise in `folder`, from its checkpoint if it has one. In a sweep, `job` titles the run."""
    config = resolve(config)
    budget = Budget(*(config[name] for name in BUDGETS))
    objective = custom_objective(config["objective"])
    name = f"objective._target_={config['objective']['_target_']}"
    state = _open_state(config, _domain(name, objective), folder)
    folders.write_config(folder, config)

    minimization = Minimization(partial(_losses, name, objective), (), state.search, budget)
    training = SearchRounds(minimization, state, config["seed"])
    start = None if state.history else training.begin()
    with Monitor([], folder, state.history[-1]["seconds"], config["checkpoint_seconds"]) as monitor:
        if start:
            monitor(start)
        callback = partial(_report, monitor, state)
        train_in_rounds(training, CHECK_EVERY, callback, state.search.iterations)
        with repeatably(config["seed"]):
            result = minimization.finish()
        metrics = _metrics(result, state)
        finals = {name: value for name, value in metrics.items() if isinstance(value, float)}
        monitor.board.log_result(hyperparameters(config, is_table=False), finals, result.iterations)

    _write_table(pd.DataFrame(state.history), folder / folders.HISTORY_NAME)
    _write_table(_best_points(result), folder / BEST_NAME)
    folders.finish(folder, metrics)
    _print_summary(result, metrics, folder, job)


def _domain(name: str, objective: Any) -> Domain:
    with blaming(f"{name} has a bad x0 or bad bounds"):
        return Domain.of(objective.x0, None, getattr(objective, "bounds", None))


def _losses(name: str, objective: Any, points: Tensor) -> Tensor:
    """Call the objective, and say in one line what is wrong with it."""
    shape = list(points.shape)
    with blaming(f"{name} failed on the points {shape}", SHAPES):
        losses = objective(points)
    if not isinstance(losses, Tensor):
        raise ValueError(f"{name} returns a {type(losses).__name__}. {SHAPES}")
    if list(losses.shape) != shape[:2]:
        raise ValueError(f"{name} maps {shape} to {list(losses.shape)}. {SHAPES}")
    return losses


def _open_state(config: Config, domain: Domain, folder: Path) -> SearchState:
    """Return the state of the folder's checkpoint, or else that of a new search."""
    facts = {name: str(value) for name, value in config.items() if name != "checkpoint_seconds"}
    if not (folder / CHECKPOINT_NAME).exists():
        method, options = build_optimizer(config)
        search = Search(domain, method, config["seed"], config["restarts"], options)
        return SearchState(search, facts)

    state = SearchState.read(folder / CHECKPOINT_NAME)
    Checkpoint(config["seed"], state.facts).check_facts(facts)
    if _start_and_bounds(domain) != _start_and_bounds(state.search.ledger.whole_domain):
        raise ValueError(f"The objective's x0 or bounds {CHANGED}.")
    log.info("Resuming at iteration %d.", state.search.iterations)
    return state


def _start_and_bounds(domain: Domain) -> list[Any]:
    walls = (domain.box.low, domain.box.high) if domain.box else ()
    return [each.tolist() for each in (domain.x0, *walls)]


def _report(monitor: Monitor, state: SearchState, progress: Progress) -> None:
    """Show the progress. The state is pickled only when it will be written."""
    monitor(replace(progress, checkpoint=state.to_tensors() if monitor.is_checkpoint_due else {}))


def _metrics(result: Result, state: SearchState) -> Config:
    return {
        "objective": float(result.fun.double().mean()),
        "objective_start": state.history[0]["objective/mean"],
        "problems": result.x.shape[0],
        "parameters": result.x.shape[1],
        "iterations": result.iterations,
        "evaluations": result.evaluations,
        "train_seconds": state.history[-1]["seconds"],
        "stops": dict(Counter(reason.name.lower() for reason in result.reasons)),
    }


def _best_points(result: Result) -> pd.DataFrame:
    stops = [reason.name.lower() for reason in result.reasons]
    table = pd.DataFrame({"objective": result.fun.tolist(), "stop": stops})
    points = pd.DataFrame(result.x.tolist()).add_prefix("x")
    return table.join(points).rename_axis("problem").reset_index()


def _write_table(table: pd.DataFrame, path: Path) -> None:
    with replacing(path, "w") as file:
        table.to_csv(file, index=False, lineterminator="\r\n")


def _print_summary(result: Result, m: Config, folder: Path, job: str | None) -> None:
    cost = f"{m['evaluations']:,} evaluations, {m['train_seconds']:.1f} s"
    mean = f", as the mean of {m['problems']:,} problems" if m["problems"] > 1 else ""
    rows = [("Objective", f"{m['objective_start']:.6g} to {m['objective']:.6g}{mean}")]
    rows.append(("Spent", f"{m['iterations']:,} iterations, {cost}"))
    for reason, count in Counter(result.reasons).items():
        rows.append(("Stop", f"{count:,} problems: {reason.value}" if mean else reason.value))
    rows.append(("Best points", str(folder / BEST_NAME)))
    rows.append(("Curves", f"tensorboard --logdir {shlex.quote(str(folder.parent))}"))
    summary = "\n".join(f"{heading:13}{text}" for heading, text in rows)
    log.debug("Finished.\n%s", summary)
    line = f"objective {m['objective']:.6g} ({', '.join(m['stops'])}), {cost}"
    print(f"{printable(job)}  {line}" if job else summary, flush=True)
