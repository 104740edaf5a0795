"""The user's own code, which a config or a flag names. No file that we read can name any."""

import copy
import pkgutil
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Let modules be imported from the current folder, after the installed ones."""
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        yield
    finally:
        sys.path.remove(here)


def imported(setting: str, target: str) -> Any:
    """What `target` names. Nothing is called."""
    with importing_from_here():
        try:
            return pkgutil.resolve_name(target)
        except Exception as error:  # Importing runs the user's module, which may raise anything.
            raise ValueError(f"{setting}={target} cannot be imported: {cause_of(error)}") from None


@contextmanager
def repeatably(seed: int = 0) -> Iterator[None]:
    """Seed the global generators for a while. The user's code then gives the same data and weights
    in every run, as resuming, comparing and predicting need."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def blaming(failure: str, advice: str = "") -> Iterator[None]:
    """Run the user's code. Whatever it raises becomes one line that begins with `failure`."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{failure}: {cause_of(error)} {advice}".rstrip()) from error


def deep_copy(code: Any) -> Any:
    """Copy the user's transformer or module. Torch cannot deep-copy a compressed sparse tensor."""
    buffers = code.buffers() if isinstance(code, torch.nn.Module) else ()
    clones = {id(each): each.clone() for each in buffers if each.layout != torch.strided}
    return copy.deepcopy(code, clones)


def cause_of(error: BaseException) -> str:
    """The first cause of an error, as the end of a sentence."""
    while error.__cause__:
        error = error.__cause__
    return f"{' '.join(str(error).split()).rstrip('.') or type(error).__name__}."
