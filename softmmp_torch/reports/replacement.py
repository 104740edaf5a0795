"""Two models on the same labelled samples: is the new one safe to put in the old one's place?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from softmmp_torch.checks import listed
from softmmp_torch.data.seen_rows import Overlap
from softmmp_torch.decisions.thresholds import MIN_SAMPLES
from softmmp_torch.estimator.classifier import Classifier
from softmmp_torch.readers.labels import find_label, match_labels, natural_order
from softmmp_torch.readers.samples import Samples
from softmmp_torch.reports.comparison import QUANTILE, of_errors
from softmmp_torch.reports.evaluation import Evaluation, find_overlap
from softmmp_torch.reports.measures import Measures
from softmmp_torch.reports.terminal import percent, print_table, printable

BOOTSTRAP_DRAWS = 400
MAX_NAMED_ROWS = 8
UNCLEAR = "not clearly better or worse"


def fair_samples(models: Sequence[Classifier], samples: Sequence[Samples]) -> list[Samples]:
    """The samples as the old and the new model have read them, less any that either was trained
    on."""
    old, new = samples
    if not (
        np.array_equal(old.names, new.names)
        and np.array_equal(np.asarray(old.y), np.asarray(new.y))
    ):
        names = [getattr(model.encoder_.layout_, "label_name", None) for model in models]
        columns = f" ({listed(names)})" if all(names) else ""
        raise ValueError(
            f"The two models have different label columns{columns}, so they cannot be compared. "
            "If both predict the same thing, name its column with --label."
        )
    overlaps = list(map(find_overlap, models, samples))
    seen = {name: each for name, each in zip(("old", "new"), overlaps, strict=True) if each.share}
    if not seen:
        return list(samples)
    suspects = np.any([each.suspects for each in overlaps], axis=0)
    either = Overlap(max(each.share for each in overlaps), suspects)
    fresh = either.fresh_rows(
        "Each model" if len(seen) == 2 else f"The {min(seen)} model", MIN_SAMPLES
    )
    return [each[fresh] for each in samples]


def compare_models(old: Evaluation, new: Evaluation) -> dict[str, Any]:
    """The figures of `softmmp compare --data --json`. Each difference is the new model's less the
    old's."""
    names = new.samples.names
    was_wrong, is_wrong = (each.truth != each.predicted for each in (old, new))
    fixed = was_wrong & ~is_wrong
    broken = is_wrong & ~was_wrong
    mean, margin = of_errors(
        [(set(np.flatnonzero(is_wrong)), set(np.flatnonzero(was_wrong)))], len(names)
    )
    interval = [mean - margin, mean + margin]
    by_error = {"name": "error", "old": old.error, "new": new.error, "interval": interval}
    measures: list[dict[str, Any]] = []
    for whose, judge in ("new", new), ("old", old):
        has_own = judge.measures.name in judge.measures.values.keys() - {"error"}
        measure = _by_own_measure(old, new, judge) if has_own else by_error
        if not any(measure.items() <= other.items() for other in measures):
            measures.append(measure | {"of": whose, "verdict": _verdict(measure)})
    worse = [measure for measure in measures if measure["verdict"] == "worse"]
    worse_classes = _worse_classes(old.truth, was_wrong, is_wrong)
    removed = _lacking(old.model, new.model)
    lost = [each["label"] for each in worse_classes if each["clear"] and each["label"] in removed]
    return {
        "samples": len(names),
        "old_error": old.error,
        "new_error": new.error,
        "difference": mean,
        "interval": interval,
        "measure": (worse or measures)[0],
        "measures": measures,
        "worse": bool(worse or lost),
        "lost_classes": lost,
        "fixed": int(fixed.sum()),
        "broken": int(broken.sum()),
        "fixed_rows": names[fixed].tolist(),
        "broken_rows": names[broken].tolist(),
        "added_classes": _lacking(new.model, old.model),
        "removed_classes": removed,
        "worse_classes": worse_classes,
        "accepted": _accepted(old, new) if new.policy else None,
    }


def _lacking(model: Classifier, other: Classifier) -> list[str]:
    """The classes of `model` that `other` lacks."""
    labels = model.classes_.astype(str).tolist()
    return sorted(
        (each for each in labels if find_label(each, other.classes_) is None), key=natural_order
    )


def _by_own_measure(old: Evaluation, new: Evaluation, judge: Evaluation) -> dict[str, Any]:
    """Both models by the metric or the costs of one of them, with a paired bootstrap's interval."""
    classes = judge.model.classes_.astype(str)
    predictions = []
    for each in old, new:  # In the judge's spelling.
        respelled = match_labels(np.append(each.predicted, classes[0]), classes)[:-1]
        predictions.append(np.where(each.truth == each.predicted, judge.truth, respelled))
    labels = pd.Index(np.concatenate([classes, judge.truth, *predictions])).unique()
    size = len(labels)
    cells = [
        size * labels.get_indexer(judge.truth) + labels.get_indexer(each) for each in predictions
    ]

    def values(rows: Any) -> list[float]:
        confusions = (
            torch.from_numpy(np.bincount(each[rows], minlength=size**2)) for each in cells
        )
        measured = (Measures.of(judge.model, each.view(size, size), 0, 0) for each in confusions)
        return [each.values[each.name] for each in measured]

    rng = np.random.default_rng(0)
    samples = len(judge.truth)
    draws = [np.diff(values(rng.integers(samples, size=samples))) for _ in range(BOOTSTRAP_DRAWS)]
    before, after = values(slice(None))
    interval = np.quantile(draws, [1 - QUANTILE, QUANTILE]).tolist()
    return {"name": judge.measures.name, "old": before, "new": after, "interval": interval}


def _verdict(measure: dict[str, Any]) -> str:
    low, high = measure["interval"]
    if low <= 0 <= high:
        return UNCLEAR
    lower_is_better = measure["name"] in ("error", "cost")
    return "worse" if (low > 0) == lower_is_better else "better"


def _worse_classes(
    truth: np.ndarray, was_wrong: np.ndarray, is_wrong: np.ndarray
) -> list[dict[str, Any]]:
    """The classes with more mistakes than before, the clearest first, by McNemar's exact test.

    Among many classes some get worse by chance. So `clear` has Bonferroni's correction.
    """
    outcomes = {"old_errors": was_wrong, "new_errors": is_wrong, "broken": is_wrong & ~was_wrong}
    table = (
        pd.DataFrame({"samples": 1, **outcomes, "fixed": was_wrong & ~is_wrong})
        .groupby(truth)
        .sum()
    )
    table["p_value"] = binom.cdf(table["fixed"], table["fixed"] + table["broken"], 0.5)
    table["clear"] = table["p_value"] * len(table) <= 1 - QUANTILE
    worse = table[table["broken"] > table["fixed"]].sort_values("p_value", kind="stable")
    return worse.reset_index(names="label").to_dict("records")


def _accepted(old: Evaluation, new: Evaluation) -> dict[str, Any]:
    was = old.outcomes[0]
    now = new.outcomes[0]
    changes = {"newly_accepted": int((now & ~was).sum()), "newly_rejected": int((was & ~now).sum())}
    return {"old": old.selection(), "new": new.selection(), **changes}


def print_comparison(report: dict[str, Any]) -> None:
    accepted = report["accepted"]
    low, high = report["interval"]
    print(f"On {report['samples']:,} samples, from the old model to the new:")
    print(
        f"  Error      {percent(report['old_error'])} to {percent(report['new_error'])}: "
        f"{100 * report['difference']:+.2f} points, "
        f"95% interval {100 * low:+.2f} to {100 * high:+.2f}"
    )
    for measure in (each for each in report["measures"] if each["name"] != "error"):
        low, high = measure["interval"]
        print(
            f"  Measure    {_title(measure, report)} {measure['old']:.4f} to {measure['new']:.4f}: "
            f"{measure['new'] - measure['old']:+.4f}, 95% interval {low:+.4f} to {high:+.4f}"
        )
    print(f"  Rows       {report['fixed']:,} fixed, {report['broken']:,} broken")
    lists = {"Broken": "broken_rows", "Added": "added_classes", "Removed": "removed_classes"}
    for title, key in lists.items():
        if names := report[key]:
            more = (
                f" and {len(names) - MAX_NAMED_ROWS:,} more" if len(names) > MAX_NAMED_ROWS else ""
            )
            kind = "" if key == "broken_rows" else "classes: "
            print(f"  {title:11}{kind}{printable(', '.join(names[:MAX_NAMED_ROWS]))}{more}")
    if accepted:
        was = accepted["old"]
        now = accepted["new"]
        print(
            f"  Accepted   {percent(was['share'])} to {percent(now['share'])}: "
            f"{accepted['newly_accepted']:,} newly accepted, "
            f"{accepted['newly_rejected']:,} newly rejected\n"
            f"             with an error of {percent(was['error'])} to {percent(now['error'])} "
            "among them"
        )
    if classes := report["worse_classes"]:
        print("\nThe classes that got worse:")
        counts = "label", "samples", "old_errors", "new_errors"
        rows = ([*(c[key] for key in counts), "yes" if c["clear"] else "no"] for c in classes[:20])
        print_table(["class", "samples", "old errors", "new errors", "beyond chance"], rows)
    print()
    for measure in report["measures"]:
        print(f"By {_title(measure, report)}, the new model is {measure['verdict']}.")
    if report["lost_classes"]:
        print(
            f"It lacks {printable(listed(report['lost_classes']))}, which the old one found, "
            "so it is worse."
        )
    elif report["worse"] and len(report["measures"]) > 1:
        print("Worse by either measure is worse.")


def _title(measure: dict[str, Any], report: dict[str, Any]) -> str:
    """A measure's name; and whose it is, if the two models differ in theirs."""
    whose = f" (the {measure['of']} model's)" if len(report["measures"]) > 1 else ""
    return printable(measure["name"]) + whose
