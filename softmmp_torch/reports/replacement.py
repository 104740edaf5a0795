"""Two models on the same labelled samples: is the new one safe to put in the old one's place?"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from softmmp_torch.data.labels import natural_order
from softmmp_torch.reports.comparison import QUANTILE, of_errors
from softmmp_torch.reports.evaluation import Evaluation
from softmmp_torch.reports.measures import Measures
from softmmp_torch.reports.terminal import percent, print_table, printable

BOOTSTRAP_DRAWS = 400
MAX_NAMED_ROWS = 8


def compare_models(old: Evaluation, new: Evaluation) -> dict[str, Any]:
    """The figures of `softmmp compare --data --json`. Each difference is the new model's less the old's."""
    names = new.samples.names
    if not np.array_equal(old.samples.names, names):
        raise ValueError("The two models read different rows from this data. Name its label with --label.")
    was_wrong, is_wrong = (each.truth != each.predicted for each in (old, new))
    fixed, broken = was_wrong & ~is_wrong, is_wrong & ~was_wrong
    mean, margin = of_errors([(set(np.flatnonzero(is_wrong)), set(np.flatnonzero(was_wrong)))], len(names))
    interval = [mean - margin, mean + margin]
    measure: dict[str, Any] = {"name": "error", "old": old.error, "new": new.error, "interval": interval}
    if new.measures.name in new.measures.values.keys() - {"error"}:
        measure = _by_own_measure(old, new)
    low, high = measure["interval"]
    known, knows = (set(each.model.classes_.astype(str).tolist()) for each in (old, new))
    return {
        "samples": len(names),
        "old_error": old.error,
        "new_error": new.error,
        "difference": mean,
        "interval": interval,
        "measure": measure,
        "worse": low > 0 if measure["name"] in ("error", "cost") else high < 0,
        "fixed": int(fixed.sum()),
        "broken": int(broken.sum()),
        "fixed_rows": names[fixed].tolist(),
        "broken_rows": names[broken].tolist(),
        "added_classes": sorted(knows - known, key=natural_order),
        "removed_classes": sorted(known - knows, key=natural_order),
        "worse_classes": _worse_classes(new.truth, was_wrong, is_wrong),
        "accepted": _accepted(old, new) if new.policy else None,
    }


def _by_own_measure(old: Evaluation, new: Evaluation) -> dict[str, Any]:
    """Both models by the new one's metric or costs, with a paired bootstrap's interval."""
    before = np.where(old.truth == old.predicted, new.truth, old.predicted)  # In the new model's spelling.
    labels = pd.Index([*new.model.classes_.astype(str), *new.truth, *before]).unique()
    size, name, rng = len(labels), new.measures.name, np.random.default_rng(0)
    cells = [size * labels.get_indexer(new.truth) + labels.get_indexer(p) for p in (before, new.predicted)]

    def values(rows: Any) -> list[float]:
        confusions = (torch.from_numpy(np.bincount(each[rows], minlength=size**2)) for each in cells)
        return [Measures.of(new.model, each.view(size, size), 0, 0).values[name] for each in confusions]

    draws = [np.diff(values(rng.integers(len(before), size=len(before)))) for _ in range(BOOTSTRAP_DRAWS)]
    first, second = values(slice(None))
    interval = np.quantile(draws, [1 - QUANTILE, QUANTILE]).tolist()
    return {"name": name, "old": first, "new": second, "interval": interval}


def _worse_classes(truth: np.ndarray, was_wrong: np.ndarray, is_wrong: np.ndarray) -> list[dict[str, Any]]:
    """The classes with more mistakes than before, the clearest first, by McNemar's exact test.

    Among many classes some get worse by chance. So `clear` has Bonferroni's correction.
    """
    outcomes = {"old_errors": was_wrong, "new_errors": is_wrong, "broken": is_wrong & ~was_wrong}
    table = pd.DataFrame({"samples": 1, **outcomes, "fixed": was_wrong & ~is_wrong}).groupby(truth).sum()
    table["p_value"] = binom.cdf(table["fixed"], table["fixed"] + table["broken"], 0.5)
    table["clear"] = table["p_value"] * len(table) <= 1 - QUANTILE
    worse = table[table["broken"] > table["fixed"]].sort_values("p_value", kind="stable")
    return worse.reset_index(names="label").to_dict("records")


def _accepted(old: Evaluation, new: Evaluation) -> dict[str, Any]:
    was, now = old.outcomes[0], new.outcomes[0]
    changes = {"newly_accepted": int((now & ~was).sum()), "newly_rejected": int((was & ~now).sum())}
    return {"old": old.selection(), "new": new.selection(), **changes}


def print_comparison(report: dict[str, Any]) -> None:
    measure, accepted, (low, high) = report["measure"], report["accepted"], report["interval"]
    print(f"On {report['samples']:,} samples, from the old model to the new:")
    print(
        f"  Error      {percent(report['old_error'])} to {percent(report['new_error'])}: "
        f"{100 * report['difference']:+.2f} points, 95% interval {100 * low:+.2f} to {100 * high:+.2f}"
    )
    low, high = measure["interval"]
    if measure["name"] != "error":
        print(
            f"  Measure    {measure['name']} {measure['old']:.4f} to {measure['new']:.4f}: "
            f"{measure['new'] - measure['old']:+.4f}, 95% interval {low:+.4f} to {high:+.4f}"
        )
    print(f"  Rows       {report['fixed']:,} fixed, {report['broken']:,} broken")
    lists = {"Broken": "broken_rows", "Added": "added_classes", "Removed": "removed_classes"}
    for title, key in lists.items():
        if names := report[key]:
            more = f" and {len(names) - MAX_NAMED_ROWS:,} more" if len(names) > MAX_NAMED_ROWS else ""
            kind = "" if key == "broken_rows" else "classes: "
            print(f"  {title:11}{kind}{printable(', '.join(names[:MAX_NAMED_ROWS]))}{more}")
    if accepted:
        was, now = accepted["old"], accepted["new"]
        print(
            f"  Accepted   {percent(was['share'])} to {percent(now['share'])}: "
            f"{accepted['newly_accepted']:,} newly accepted, {accepted['newly_rejected']:,} newly rejected\n"
            f"             with an error of {percent(was['error'])} to {percent(now['error'])} among them"
        )
    if classes := report["worse_classes"]:
        print("\nThe classes that got worse:")
        counts = "label", "samples", "old_errors", "new_errors"
        rows = ([*(c[key] for key in counts), "yes" if c["clear"] else "no"] for c in classes[:20])
        print_table(["class", "samples", "old errors", "new errors", "beyond chance"], rows)
    verdict = "worse" if report["worse"] else "better" if low * high > 0 else "not clearly better or worse"
    print(f"\nBy {measure['name']}, the new model is {verdict}.")
