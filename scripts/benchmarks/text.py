"""Routing CLINC150's messages by intent, beside a linear SVM on the same text. It needs the extra
`text`."""

import pickle
import resource
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from scripts.benchmarks.rejection import auroc
from scripts.helpers.common import on_each_core, print_table, run_parts, timed
from softmmp_torch import SoftMMPClassifier, TableEncoder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def row(root: Path, text_model: str | None, who: str) -> list[str]:
    train, test, outsiders = (
        pd.read_csv(root / "text" / f"clinc150-{p}.csv") for p in ("train", "test", "out-of-scope")
    )
    SoftMMPClassifier(map="plain", max_iter=1).fit(np.eye(40), np.arange(40) % 2)  # The imports.
    encoder = TableEncoder(text_model=text_model)
    started = time.process_time()
    if who == "Soft-MMP":
        model = SoftMMPClassifier(features=encoder, random_state=0)
    else:
        n_grams = make_union(
            TfidfVectorizer(ngram_range=(1, 2)),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5)),
        )
        model = make_pipeline(encoder if text_model else n_grams, LinearSVC())
    model.fit(train["text"], train["intent"])
    seconds = time.process_time() - started
    started = time.process_time()
    error = np.mean(model.predict(test["text"]) != test["intent"])
    rate = len(test) / (time.process_time() - started)
    sure = (
        model.confidence
        if who == "Soft-MMP"
        else lambda texts: model.decision_function(texts).max(1)
    )
    area = auroc(sure(test["text"]), sure(outsiders["text"]))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model")
        model.save(file) if who == "Soft-MMP" else file.write_bytes(pickle.dumps(model))
        size = file.stat().st_size / 1e6
    one = 1000 * np.median(timeit.repeat(lambda: sure(test["text"][:1]), number=1, repeat=100))
    figures = f"{100 * error:.1f}", f"{area:.3f}", *(f"{each:.1f}" for each in (seconds, size, one))
    return ["MiniLM" if text_model else "N-grams", who, *figures, f"{rate:,.0f}"]


def intents(root: Path) -> None:
    rows = on_each_core(
        row, [(root, model, who) for who in ("Soft-MMP", "LinearSVC") for model in (None, MODEL)]
    )
    header = "Error (%)", "Out-of-scope AUROC", "Fit (s)", "Model (MB)", "One message (ms)"
    print_table("CLINC150", ["Features", "Model", *header, "Labels a second"], rows.values())


def many_texts(root: Path) -> None:
    """Each text is the first half of one message, and the second half of another of its intent."""
    train = pd.read_csv(root / "text" / "clinc150-train.csv").sort_values("intent")
    firsts, seconds = (
        train.groupby("intent").sample(400, replace=True, random_state=s) for s in (0, 1)
    )
    pairs = zip(firsts["text"].str.split(), seconds["text"].str.split(), strict=True)
    texts = [" ".join(a[: len(a) // 2 + 1] + b[len(b) // 2 :]) for a, b in pairs]
    took = timed(SoftMMPClassifier(random_state=0).fit, texts, firsts["intent"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print_table(
        "A default fit",
        ["Texts", "CPU seconds", "Peak (GB)"],
        [[f"{len(texts):,}", f"{took:.0f}", f"{peak:.1f}"]],
    )


if __name__ == "__main__":
    run_parts(__doc__, [many_texts, intents])
