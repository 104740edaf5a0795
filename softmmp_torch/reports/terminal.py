"""What the commands print. Users' text is never read as markup."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table

MAX_CONFUSION_COLUMNS = 26


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> None:
    """Print a table whole, however narrow the terminal. The first `left` columns align left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(header):
        table.add_column(printable(name), justify="left" if position < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def printable(value: Any) -> str:
    """The value with control characters spelled out, so that a label cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


def as_text(value: Any) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. A plain number is
    safe."""
    cell = str(value)
    could_run = re.match(r"\s*[=@]|\s*[-+].|[\t\r]", cell, re.DOTALL)
    return f"'{cell}" if could_run and not re.fullmatch(r"[-+]\d+\.?\d*", cell) else cell


class CsvFile(io.TextIOBase):
    """Takes the carriage return off each row. `csv` quotes one in a cell only if rows end with
    one."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file

    def write(self, row: str) -> int:
        return self.file.write(row.removesuffix("\r\n") + "\n")


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}%"


def print_selection(accepted: dict[str, Any]) -> None:
    low, high = map(percent, accepted["error_interval"])
    threshold = accepted["threshold"]
    rule = "with one class left" if threshold is None else f"from a confidence of {threshold:.6g}"
    print(f"Accepted {percent(accepted['share'])}, {rule}")
    print(f"Error among them {percent(accepted['error'])}, 95% interval {low} to {high}\n")
    titles = {"right": "accepted and right", "wrong": "accepted and wrong", "rejected": "rejected"}
    titles |= {"missed": "left out of the set"} if threshold is None else {}
    rows = (
        [each["label"], *(percent(each[key]) for key in titles)] for each in accepted["per_class"]
    )
    print_table(["class", *titles.values()], rows)
    print()


def print_report(report: dict[str, Any]) -> None:
    low, high = map(percent, report["error_interval"])
    print(
        f"Error {percent(report['error'])}: {report['errors']:,} of {report['samples']:,} samples"
    )
    print(f"95% interval {low} to {high}, log-loss {report['log_loss']:.4f}")
    if (name := report["measure"]) != "error" and name in report["measures"]:
        print(f"{printable(name)} {report['measures'][name]:.4f}")
    print()
    if "accepted" in report:
        print_selection(report["accepted"])
    rows = (
        [c["label"], c["samples"], c["errors"], percent(c["recall"]), percent(c["precision"])]
        for c in report["per_class"]
    )
    print_table(["class", "samples", "errors", "recall", "precision"], rows)
    print()
    classes = report["classes"]
    confusion = report["confusion"]
    if len(classes) <= MAX_CONFUSION_COLUMNS:
        rows = (
            [label, *(n or "·" for n in row)] for label, row in zip(classes, confusion, strict=True)
        )
        print_table(["true \\ predicted", *classes], rows)
    else:
        pairs = [
            (n, i, j) for i, row in enumerate(confusion) for j, n in enumerate(row) if n and i != j
        ]
        commonest = sorted(pairs, key=lambda pair: -pair[0])[:15]
        rows = ([classes[i], classes[j], n] for n, i, j in commonest)
        print_table(["true", "predicted", "samples"], rows, left=2)
    print()
    points = report["rejection"]
    rows = ([f"{p['threshold']:.6g}", percent(p["rejected"]), percent(p["error"])] for p in points)
    print_table(["--reject", "rejected", "error among the rest"], rows)
