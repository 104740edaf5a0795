"""The pictures of a run and of an evaluation."""

import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image

from softmmp_torch.decisions import thresholds
from softmmp_torch.features.images.gradient import are_images
from softmmp_torch.features.images.pretrained import as_picture
from softmmp_torch.reports.evaluation import Evaluation
from softmmp_torch.states import Tensors

BUDGETS = "iteration", "evaluations", "seconds"
MAX_TICKS = 40
MAX_NUMBERED = 26


def render(figure: Figure) -> bytes:
    """The figure as the bytes of a PNG file."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return png.getvalue()


def save_all(pictures: Mapping[str, Figure], folder: Path) -> dict[str, bytes]:
    """Write the pictures into `folder` as PNG files, and return their bytes by name."""
    folder.mkdir(parents=True, exist_ok=True)
    rendered = {name: render(figure) for name, figure in pictures.items()}
    for name, png in rendered.items():
        (folder / f"{name}.png").write_bytes(png)
    return rendered


def of_evaluation(evaluation: Evaluation) -> dict[str, Figure]:
    counts = evaluation.confusion
    classes = evaluation.classes
    figure, (axes,) = _for_matrices(len(counts))
    _matrix(
        axes,
        counts,
        "Confusion matrix",
        classes,
        cmap="Blues",
        norm=PowerNorm(0.3, 0, counts.max()),
    )
    axes.set(xlabel="predicted", ylabel="true")
    return {
        "confusion": figure,
        "rejection": _rejection(evaluation),
        "mistakes": _mistakes(evaluation),
    }


def of_code(
    matrices: Tensors, first: np.ndarray, classes: list[str], evaluation: Evaluation | None = None
) -> dict[str, Figure]:
    """The code, its distances (Eq. 20) beside any confusions, and its bits' joint error rates
    (Eq. 21)."""
    names = ("code", "code_distances", "bit_error_correlations")
    code, distances, errors = (matrices[name].cpu().numpy() for name in names)

    of_bits, (axes,) = _for_matrices(len(code))
    flipped = np.argwhere(code != first)
    flips = f"{len(flipped)} bits flipped, marked in red" if len(flipped) else "no bits flipped"
    _matrix(axes, code, f"Code (dark is +1); {flips}", cmap="Greys", vmin=-1.2, vmax=1.4)
    axes.scatter(flipped[:, 1], flipped[:, 0], s=min(30, 2e4 / code.size), color="red")
    _name_ticks(axes.yaxis, classes)
    axes.set(xlabel="bit", ylabel="class")

    of_pairs, (axes, *beside) = _for_matrices(len(code), 2 if evaluation else 1)
    _matrix(axes, distances, "Hamming distances between codewords", classes, cmap="Blues")
    if evaluation:
        confused = evaluation.confusion_of(classes) * (1 - np.eye(len(classes)))
        _matrix(
            beside[0],
            confused + confused.T,
            "Samples confused, either way",
            classes,
            cmap="Oranges",
        )

    of_errors, (axes,) = _for_matrices(len(errors))
    _matrix(axes, errors, "Samples on which both bits err (%)", cmap="Oranges", vmin=0)
    axes.set(xlabel="bit", ylabel="bit")
    of_errors.colorbar(axes.images[0], ax=axes)
    return dict(zip(names, (of_bits, of_pairs, of_errors), strict=True))


def of_history(history: Sequence[Mapping[str, float]], kept: int) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    column = {name: np.array([row[name] for row in history]) for name in history[0]}
    left.plot(column["iteration"], column["objective/mean"], marker=".")
    scale = "log" if column["objective/mean"].min() > 0 else "linear"
    left.set(xlabel="iteration", title="Objective", yscale=scale)
    for name, label in (
        ("error/train", "training, as the optimizer sees it"),
        ("error/val", "validation"),
    ):
        if not np.isnan(column[name]).all():
            right.plot(column["iteration"], 100 * column[name], marker=".", label=label)
    right.axvline(kept, color="grey", linestyle=":", label="kept")
    right.set(xlabel="iteration", title="Error (%)")
    _fit_to_later_points(right)
    right.legend()
    return figure


def of_runs(rows: Sequence[tuple[str, Sequence[pd.DataFrame]]]) -> Figure:
    """The paper's Figure 1, against each kind of budget: the mean of each named row's histories,
    in a band from their lowest to their highest."""
    every = pd.concat([history for _, histories in rows for history in histories])
    is_validated = "error/val" in every and every["error/val"].notna().any()
    height = (5.6 if is_validated else 3.8) + 0.2 * (len(rows) // 4)
    figure = Figure(figsize=(10, height), layout="constrained")
    grid = figure.subplots(1 + is_validated, 3, sharex="col", sharey="row", squeeze=False)
    lines = {}
    for number, (_, histories) in enumerate(rows):
        colour = f"C{number % 10}"
        style = ("-", "--", ":")[number // 10 % 3]
        for (row, column), axes in np.ndenumerate(grid):
            tag, scale = ("error/val", 100) if row else ("objective/mean", 1)
            places, curves = on_one_grid(histories, BUDGETS[column], tag)
            curves = scale * curves
            marker = "." if len(places) < 12 else ""
            (lines[number],) = axes.plot(places, curves.mean(0), style, color=colour, marker=marker)
            axes.fill_between(places, curves.min(0), curves.max(0), color=colour, alpha=0.2, lw=0)
    for axes, budget in zip(grid[-1], BUDGETS, strict=True):
        axes.set_xlabel(budget)
    # A gradient method may be done before another has drawn its first generations.
    spent = every["evaluations"][every["evaluations"] > 0]
    if len(spent):
        grid[-1, 1].set_xscale("symlog", linthresh=10 ** np.floor(np.log10(spent.min())))
        grid[-1, 1].set_xlim(every["evaluations"].min(), 1.2 * spent.max())
    _scale_objective(grid[0, 0], every["objective/mean"])
    if is_validated:
        grid[1, 0].set(ylabel="validation error (%)")
        _fit_to_later_points(grid[1, 0])
    names = [" " + _legible(name)[:60] for name, _ in rows]
    across = 4 if max(map(len, names)) < 25 else 2
    legend = figure.legend(list(lines.values()), names, loc="outside lower center", ncols=across)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _scale_objective(axes: Axes, values: pd.Series) -> None:
    """Give the objective a logarithmic axis, unless it is ever negative or always 0."""
    axes.set_ylabel("objective")
    positive = values[np.isfinite(values) & (values > 0)]
    if (values < 0).any() or positive.empty:
        return
    axes.set_yscale("log")
    if positive.max() < 1000 * positive.min():
        ticks = LogLocator(subs=(1, 2, 5) if positive.max() > 5 * positive.min() else "all")
        axes.yaxis.set(major_formatter="{x:g}", major_locator=ticks, minor_formatter="")


def on_one_grid(
    histories: Sequence[pd.DataFrame], budget: str, tag: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of all the runs' points, and `[runs, places]`: each curve there.

    A run that has stopped keeps its last value, so that no mean jumps where one ends.
    """
    places = np.unique(np.concatenate([history[budget] for history in histories]))
    curves = [np.interp(places, history[budget], history[tag]) for history in histories]
    return places, np.array(curves)


def _fit_to_later_points(axes: Axes) -> None:
    """Let the curves enter from above if they start at chance, which would flatten all that
    follows."""
    curves = [
        np.asarray(line.get_ydata(), float) for line in axes.lines if line.get_label() != "kept"
    ]
    later = pd.Series([value for curve in curves for value in curve[1:]]).dropna()
    if len(later) and (first := np.nanmax([curve[0] for curve in curves])) > 2 * later.max():
        axes.set_ylim(0, max(1.3 * later.max(), 0.1))
        axes.text(
            0.98, 0.97, f"starts at {first:.0f}%", transform=axes.transAxes, ha="right", va="top"
        )


def of_columns(importance: Mapping[str, float]) -> Figure:
    names, shares = zip(*list(importance.items())[:20], strict=True)
    figure = Figure(figsize=(6.5, 1.2 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(names)), 100 * np.array(shares))
    axes.set_yticks(range(len(names)), [_legible(name)[:32] for name in names], parse_math=False)
    axes.set(
        xlabel="probability that moves when the column is shuffled (%)",
        title="Columns that mattered",
    )
    axes.invert_yaxis()
    return figure


def _rejection(evaluation: Evaluation) -> Figure:
    _, rejected, errors = evaluation.rejection
    figure = Figure(figsize=(5.8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(100 - 100 * rejected, 100 * errors, label="these samples", clip_on=False)
    top = max(errors[rejected < 0.9].max(), 0.005)
    if validation := evaluation.model.validation_:
        curve = thresholds.Curve.of(validation)
        bound = thresholds.upper_bounds(curve.cautious_errors, curve.sizes, 0.95)
        accepted = 100 * curve.accepted
        axes.plot(accepted, 100 * curve.errors, color="grey", label="validation")
        axes.fill_between(
            accepted, 100 * bound, color="grey", alpha=0.18, lw=0, label="its 95% bound"
        )
        # A loose bound must not flatten the curves.
        top = max(top, min(bound[-1], 2 * curve.errors[-1]))
    axes.set(xlabel="accepted (%)", xlim=(0, 100), title="Error against the share accepted")
    axes.set(ylabel="error among the accepted (%)", ylim=(0, 115 * top))
    axes.lines[0].set_clip_on(bool(errors.max() > 1.15 * top))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center")
    return figure


def _mistakes(evaluation: Evaluation) -> Figure:
    """The most confident mistakes: as images where they are images, else as a list."""
    worst = evaluation.mistakes[:24]
    title = "Worst mistakes: true → predicted (confidence)"
    samples = evaluation.samples[worst]
    seen = getattr(evaluation.model.encoder_, "seen", None)
    outcomes = (
        (evaluation.truth[i], evaluation.predicted[i], evaluation.confidence[i]) for i in worst
    )
    captions = [f"{_short(true)} → {_short(label)} ({sure:.2f})" for true, label, sure in outcomes]
    if are_images(evaluation.samples.x):
        figure = _gallery(samples.x, captions, seen)
        title += ". In blue, what the model saw" if seen else ""
    else:
        figure = _listing(samples.names, captions, evaluation.mistaken_values[: len(worst)])
    figure.suptitle(title if len(worst) else "No mistakes")
    return figure


def _gallery(images: Any, captions: list[str], seen: Callable[[Any], Any] | None) -> Figure:
    across = 4 if seen else 6
    rows = -(-len(captions) // across)
    two_lines = across * max(map(len, captions), default=0) > 120
    height = (1.3 if seen else 1.6) + 0.15 * two_lines
    figure = Figure(figsize=(9, 0.7 + height * rows), layout="constrained")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True), start=1):
        axes = figure.add_subplot(rows, across, place, xlim=(0, 2.05 if seen else 1), ylim=(0, 1))
        axes.set_axis_off()
        _draw(axes, image, left=0, cmap="gray")
        if seen:
            _draw(axes, seen(image), left=1.05, cmap="Blues")
        title = caption.replace(" → ", "\n→ ") if two_lines else caption
        axes.set_title(title, fontsize=8 if two_lines else 9, parse_math=False)
    return figure


def _listing(names: np.ndarray, captions: list[str], values: pd.DataFrame) -> Figure:
    shown = values.apply(lambda c: (f"{c.name}=" if values.shape[1] > 1 else "") + c.astype(str))
    rows = zip(names, captions, shown.fillna("").to_numpy(), strict=True)
    lines = (
        _cut(f"{Path(name).name}   {caption}   {', '.join(own)}", 135)
        for name, caption, own in rows
    )
    figure = Figure(figsize=(10, 0.6 + 0.2 * len(captions)))
    text = "\n".join(map(_legible, lines))
    figure.text(0.04, 0.1 / figure.get_figheight(), text, parse_math=False, linespacing=1.4)
    return figure


def _draw(axes: Axes, image: Any, left: float, cmap: str) -> None:
    """Draw an image in the middle of a unit square."""
    pixels = np.asarray(image, np.float32)
    # A Dataset's transform may have normalised it, or it may have 16 bits.
    if pixels.ndim == 3 and (pixels.min() < 0 or pixels.max() > 255):
        pixels = (pixels - pixels.min()) / max(np.ptp(pixels), 1e-30)
    picture = as_picture(pixels) if pixels.ndim == 3 else Image.fromarray(pixels)
    picture.thumbnail((128, 128))
    width, height = np.divide(picture.size, 2 * max(picture.size))
    extent = left + 0.5 - width, left + 0.5 + width, 0.5 - height, 0.5 + height
    axes.imshow(np.asarray(picture), cmap=cmap, extent=extent)


def _for_matrices(rows: int, count: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure with room for `count` matrices of so many rows, side by side."""
    side = float(np.clip(0.3 * rows + 2, 4.5, 9))
    figure = Figure(figsize=(count * (side + 0.5), side), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _matrix(
    axes: Axes, values: np.ndarray, title: str, classes: Sequence[str] = (), **style: Any
) -> None:
    """A matrix over `classes` gets their names and its numbers, as far as they fit."""
    image = axes.imshow(values, aspect="auto", **style)
    axes.set_title(title)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
        _name_ticks(axis, classes)
    if 0 < len(classes) <= MAX_NUMBERED:
        colours = np.where(np.asarray(image.norm(values)) > 0.6, "white", "black")
        for y, x in np.argwhere(values):
            axes.text(
                x,
                y,
                f"{values[y, x]:.0f}",
                ha="center",
                va="center",
                color=colours[y, x],
                fontsize=7,
            )


def _name_ticks(axis: Axis, classes: Sequence[str]) -> None:
    if 0 < len(classes) <= MAX_TICKS:
        names = list(map(_short, classes))
        upright = isinstance(axis, XAxis) and max(map(len, names)) > 3
        axis.set_ticks(range(len(names)), names, parse_math=False, rotation=90 if upright else 0)


def _short(label: str) -> str:
    return _cut(_legible(label), 16)


def _cut(text: str, most: int) -> str:
    text = text.replace("\n", " ")
    return text if len(text) <= most else text[: most - 1] + "…"


def _legible(text: str) -> str:
    """The text with a code point for each character that the font would draw as an empty box."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else f"U+{ord(c):04X}" for c in text)
