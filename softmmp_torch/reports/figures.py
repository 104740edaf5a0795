"""The pictures of a run and of an evaluation."""

import io
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image

from softmmp_torch.decisions import thresholds
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.images.pretrained import as_picture
from softmmp_torch.reports.evaluation import Evaluation
from softmmp_torch.training.estimator import Classifier

BUDGETS = "iteration", "evaluations", "seconds"
MAX_TICKS = 40
MAX_NUMBERED = 26


def render(figure: Figure) -> bytes:
    """The figure as the bytes of a PNG file."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return png.getvalue()


def save_all(pictures: Mapping[str, Figure], folder: Path) -> dict[str, bytes]:
    """Returns what it wrote."""
    folder.mkdir(parents=True, exist_ok=True)
    rendered = {name: render(figure) for name, figure in pictures.items()}
    for name, png in rendered.items():
        (folder / f"{name}.png").write_bytes(png)
    return rendered


def of_evaluation(evaluation: Evaluation, model: Classifier) -> dict[str, Figure]:
    counts = evaluation.confusion
    figure, axes = _matrix(counts, "Confusion matrix", cmap="Blues", norm=PowerNorm(0.3, 0, counts.max()))
    _name_ticks(axes, evaluation.classes, evaluation.classes)
    axes.set(xlabel="predicted", ylabel="true")
    return {
        "confusion": figure,
        "rejection": _rejection(evaluation, model),
        "mistakes": _mistakes(evaluation, model),
    }


def of_code(
    matrices: Mapping[str, Any], model: Any, evaluation: Evaluation | None = None
) -> dict[str, Figure]:
    """The code, its distances (Eq. 20) beside any confusions, and its bits' joint error rates (Eq. 21)."""
    if not matrices:
        return {}
    code, distances, errors = (
        matrices[n].cpu().numpy() for n in ("code", "code_distances", "bit_error_correlations")
    )
    pictures, classes, flipped = (
        {},
        model.classes_.astype(str).tolist(),
        np.argwhere(code != model.first_code_),
    )
    title = (
        f"Code (dark is +1); {len(flipped) or 'no'} bits flipped{', marked in red' if len(flipped) else ''}"
    )
    pictures["code"], axes = _matrix(code, title, numbers=False, cmap="Greys", vmin=-1.2, vmax=1.4)
    axes.scatter(flipped[:, 1], flipped[:, 0], s=min(30, 2e4 / code.size), color="red")
    _name_ticks(axes, classes, None)
    axes.set(xlabel="bit", ylabel="class")
    figure, axes = _matrix(
        distances, "Hamming distances between codewords", across=1 + bool(evaluation), cmap="Blues"
    )
    _name_ticks(axes, classes, classes)
    if evaluation:
        order = [evaluation.classes.index(label) for label in classes]
        confused = evaluation.confusion[np.ix_(order, order)] * (1 - np.eye(len(order)))
        _, axes = _matrix(
            confused + confused.T, "Samples confused, either way", beside=figure, cmap="Oranges"
        )
        _name_ticks(axes, classes, classes)
    pictures["code_distances"] = figure
    pictures["bit_error_correlations"], axes = _matrix(
        errors, "Samples on which both bits err (%)", numbers=False, cmap="Oranges", vmin=0
    )
    axes.set(xlabel="bit", ylabel="bit")
    axes.figure.colorbar(axes.images[0], ax=axes)
    return pictures


def of_history(history: Sequence[Mapping[str, float]], kept: int) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    column = {name: np.array([row[name] for row in history]) for name in history[0]}
    left.plot(column["iteration"], column["objective/mean"], marker=".")
    left.set(
        xlabel="iteration",
        title="Objective",
        yscale="log" if column["objective/mean"].min() > 0 else "linear",
    )
    for name, label in ("error/train", "training"), ("error/val", "validation"):
        if not np.isnan(column[name]).all():
            right.plot(column["iteration"], 100 * column[name], marker=".", label=label)
    right.axvline(kept, color="grey", linestyle=":", label="kept")
    right.set(xlabel="iteration", title="Error (%)")
    _fit_to_later_points(right)
    right.legend()
    return figure


def of_runs(rows: Sequence[tuple[str, Sequence[pd.DataFrame]]]) -> Figure:
    """The paper's Figure 1, against each kind of budget: the histories of each named row, in one colour."""
    figure = Figure(figsize=(10, 5.6 + 0.2 * (len(rows) // 4)), layout="constrained")
    grid, lines = figure.subplots(2, 3, sharex="col", sharey="row"), {}
    for number, (_, histories) in enumerate(rows):
        style = ("-", "--", ":")[number // 10 % 3] + f"C{number % 10}"
        for history, ((row, column), axes) in product(histories, np.ndenumerate(grid)):
            height = 100 * history["error/val"] if row else history["objective/mean"]
            (lines[number],) = axes.plot(
                history[BUDGETS[column]], height, style, alpha=0.8, marker="." * (len(history) < 12)
            )
    for axes, budget in zip(grid[1], BUDGETS, strict=True):
        axes.set_xlabel(budget)
    grid[0, 0].set(ylabel="objective", yscale="log")
    grid[0, 0].yaxis.set(
        major_formatter="{x:g}", major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=""
    )
    grid[1, 0].set(ylabel="validation error (%)")
    _fit_to_later_points(grid[1, 0])
    names = [" " + _legible(name)[:60] for name, _ in rows]
    legend = figure.legend(
        list(lines.values()), names, loc="outside lower center", ncols=4 if max(map(len, names)) < 25 else 2
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _fit_to_later_points(axes: Axes) -> None:
    """Let the curves enter from above if they start at chance, which would flatten all that follows."""
    curves = [np.asarray(line.get_ydata(), float) for line in axes.lines if line.get_label() != "kept"]
    later = pd.Series([value for curve in curves for value in curve[1:]]).dropna()
    if len(later) and (first := np.nanmax([curve[0] for curve in curves])) > 2 * later.max():
        axes.set_ylim(0, max(1.3 * later.max(), 0.1))
        axes.text(0.98, 0.97, f"starts at {first:.0f}%", transform=axes.transAxes, ha="right", va="top")


def of_columns(importance: Mapping[str, float]) -> Figure:
    names, shares = zip(*list(importance.items())[:20], strict=True)
    figure = Figure(figsize=(6.5, 1.2 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(names)), 100 * np.array(shares))
    axes.set_yticks(range(len(names)), [_legible(name)[:32] for name in names], parse_math=False)
    axes.set(xlabel="probability that moves when the column is shuffled (%)", title="Columns that mattered")
    axes.invert_yaxis()
    return figure


def _rejection(evaluation: Evaluation, model: Classifier) -> Figure:
    _, rejected, errors = evaluation.rejection
    figure = Figure(figsize=(5.8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(100 - 100 * rejected, 100 * errors, label="these samples", clip_on=False)
    top = max(errors[rejected < 0.9].max(), 0.005)
    if validation := model.validation_:
        curve = thresholds.Curve.of(validation)
        bound = thresholds.upper_bounds(curve.cautious_errors, curve.sizes, 0.95)
        axes.plot(100 * curve.accepted, 100 * curve.errors, color="grey", label="validation")
        axes.fill_between(
            100 * curve.accepted, 100 * bound, color="grey", alpha=0.18, linewidth=0, label="its 95% bound"
        )
        top = max(top, min(bound[-1], 2 * curve.errors[-1]))  # A loose bound must not flatten the curves.
    axes.set(
        xlabel="accepted (%)", ylabel="error among the accepted (%)", title="Error against the share accepted"
    )
    axes.set(xlim=(0, 100), ylim=(0, 115 * top))
    axes.lines[0].set_clip_on(bool(errors.max() > 1.15 * top))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center")
    return figure


def _mistakes(evaluation: Evaluation, model: Classifier) -> Figure:
    """The most confident mistakes: as images where they are images, else as a list."""
    worst, x = evaluation.mistakes[:24], evaluation.samples.x
    captions = [
        f"{_short(evaluation.truth[i])} → {_short(evaluation.predicted[i])} ({evaluation.confidence[i]:.2f})"
        for i in worst
    ]
    if are_images(x):
        seen = getattr(model.encoder_, "seen", None)
        across = 4 if seen else 6
        rows = -(-len(worst) // across)
        two_lines = across * max(map(len, captions), default=0) > 120
        height = (1.3 if seen else 1.6) + 0.15 * two_lines
        figure = Figure(figsize=(9, 0.7 + height * rows), layout="constrained")
        for place, (index, caption) in enumerate(zip(worst, captions, strict=True), start=1):
            axes = figure.add_subplot(rows, across, place, xlim=(0, 2.05 if seen else 1), ylim=(0, 1))
            axes.set_axis_off()
            _draw(axes, x[index], left=0, cmap="gray")
            if seen:
                _draw(axes, seen(x[index]), left=1.05, cmap="Blues")
            title = caption.replace(" → ", "\n→ ") if two_lines else caption
            axes.set_title(title, fontsize=8 if two_lines else 9, parse_math=False)
    else:
        figure, values = Figure(figsize=(10, 0.6 + 0.2 * len(worst))), evaluation.mistaken_values
        shown = (
            values.astype(str)
            if values.shape[1] == 1
            else values.apply(lambda c: f"{c.name}=" + c.astype(str))
        )
        lines = (
            _legible(_cut(f"{Path(evaluation.samples.names[i]).name}   {c}   {', '.join(row)}", 135))
            for i, c, row in zip(worst, captions, shown.fillna("").to_numpy(), strict=False)
        )
        figure.text(
            0.04,
            0.1 / figure.get_figheight(),
            "\n".join(lines),
            parse_math=False,
            linespacing=1.4,
        )
    title = "Worst mistakes: true → predicted (confidence)"
    if are_images(x) and hasattr(model.encoder_, "seen"):
        title += ". In blue, what the model saw"
    figure.suptitle(title if len(worst) else "No mistakes")
    return figure


def _draw(axes: Axes, image: Any, left: float, cmap: str) -> None:
    """Draw an image in the middle of a unit square."""
    picture = (
        as_picture(image) if np.ndim(image) == 3 else Image.fromarray(np.asarray(image, dtype=np.float32))
    )
    picture.thumbnail((128, 128))
    width, height = np.divide(picture.size, 2 * max(picture.size))
    extent = left + 0.5 - width, left + 0.5 + width, 0.5 - height, 0.5 + height
    axes.imshow(np.asarray(picture), cmap=cmap, extent=extent)


def _matrix(
    values: np.ndarray,
    title: str,
    numbers: bool = True,
    across: int = 1,
    beside: Figure | None = None,
    **style: Any,
) -> tuple[Figure, Axes]:
    """In a new figure with room for `across` matrices, or in the second place of `beside`."""
    side = float(np.clip(0.3 * len(values) + 2, 4.5, 9))
    figure = beside or Figure(figsize=(across * (side + 0.5), side), layout="constrained")
    axes = figure.add_subplot(1, 2, 2) if beside else figure.add_subplot(1, across, 1)
    image = axes.imshow(values, aspect="auto", **style)
    axes.set_title(title)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    if numbers and max(values.shape) <= MAX_NUMBERED:
        shades = np.asarray(image.norm(values))
        for row, column in np.argwhere(values):
            colour = "white" if shades[row, column] > 0.6 else "black"
            axes.text(
                column, row, f"{values[row, column]:.0f}", ha="center", va="center", color=colour, fontsize=7
            )
    return figure, axes


def _name_ticks(axes: Axes, rows: Sequence[str], columns: Sequence[str] | None) -> None:
    if len(rows) <= MAX_TICKS:
        axes.set_yticks(range(len(rows)), map(_short, rows), parse_math=False)
        if columns is not None:
            names = [_short(name) for name in columns]
            turn = 90 * (max(map(len, names)) > 3)
            axes.set_xticks(range(len(names)), names, parse_math=False, rotation=turn)


def _short(label: str) -> str:
    label = _legible(label)
    return _cut(label, 16)


def _cut(text: str, most: int) -> str:
    text = text.replace("\n", " ")
    return text if len(text) <= most else text[: most - 1] + "…"


def _legible(text: str) -> str:
    """The text with a code point for each character that the font would draw as an empty box."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else f"U+{ord(c):04X}" for c in text)
