"""Where the package's log and its warnings about data go."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from softmmp_torch.checks import DataWarning


@contextmanager
def logging_to(handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the package's log to `handler` for a while."""
    logger = logging.getLogger("softmmp_torch")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # Hydra gives the root logger a handler of its own.
    handler.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


@contextmanager
def warnings_logged() -> Iterator[None]:
    """Warnings about the data go to the log as plain lines, where the run folder keeps them too."""
    with warnings.catch_warnings(action="always", category=DataWarning):
        usual = warnings.showwarning

        def show(message: Any, category: type[Warning], *place: Any) -> None:
            if issubclass(category, DataWarning):
                logging.getLogger("softmmp_torch").warning("%s", message)
            else:
                usual(message, category, *place)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def without_repeats() -> Iterator[None]:
    """Let the present handlers show each message once. A sweep's runs all say the same of their
    data."""
    seen = set[str]()
    handlers = list(logging.getLogger("softmmp_torch").handlers)

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in seen and record.levelno < logging.ERROR
        seen.add(record.getMessage())
        return not is_repeat

    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


class _LogFile(logging.FileHandler):
    """A log that loses its lines quietly on a full disk. The run's next write fails too, and says
    why."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def log_file(path: Path) -> logging.Handler:
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return handler
