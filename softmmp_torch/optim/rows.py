"""Taking and replacing the rows of a state, which is a nested dataclass of tensors.

Some of a state's tensors, such as a step count, belong to no problem. They are known by having the
same shape in a state of fewer problems, so this serves the user's own optimizers too.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

S = TypeVar("S")


def take_rows(state: S, rows: Tensor, like: S) -> S:
    """Return these rows of `state`. `like` is any state of that many rows."""
    return _by_tensor(lambda whole, _: whole[rows.to(whole.device)], state, like)


def put_rows(state: S, rows: Tensor, part: S) -> S:
    """Return `state` with `part` in the place of these rows, which must not be all of them."""
    return _by_tensor(lambda whole, new: whole.index_copy(0, rows.to(new.device), new), state, part)


def _by_tensor(change: Callable[[Tensor, Tensor], Tensor], whole: Any, part: Any) -> Any:
    if isinstance(whole, Tensor):
        return whole if whole.shape == part.shape else change(whole, part)
    if isinstance(whole, dict):
        return whole | {key: _by_tensor(change, whole[key], part[key]) for key in part}
    if is_dataclass(whole) and not isinstance(whole, type):
        names = [field.name for field in fields(whole)]
        return replace(whole, **_by_tensor(change, vars(whole), {n: vars(part)[n] for n in names}))
    return whole
