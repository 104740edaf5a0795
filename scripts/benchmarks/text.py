"""Routing CLINC150's messages by intent, beside a linear SVM on the same text. It needs the extra `text`."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from scripts.benchmarks.rejection import auroc
from scripts.helpers.common import on_each_core, print_table, run_parts
from softmmp_torch import SoftMMPClassifier, TableEncoder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def row(root: Path, text_model: str | None, who: str) -> list[str]:
    train, test, strangers = (
        pd.read_csv(root / "text" / f"clinc150-{p}.csv") for p in ("train", "test", "out-of-scope")
    )
    encoder, started = TableEncoder(text_model=text_model), time.process_time()
    if who == "Soft-MMP":
        model = SoftMMPClassifier(features=encoder, random_state=0)
    else:
        n_grams = make_union(
            TfidfVectorizer(ngram_range=(1, 2)), TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5))
        )
        model = make_pipeline(encoder if text_model else n_grams, LinearSVC())
    model.fit(train["text"], train["intent"])
    seconds, error = time.process_time() - started, np.mean(model.predict(test["text"]) != test["intent"])
    sure = model.confidence if who == "Soft-MMP" else lambda texts: model.decision_function(texts).max(1)
    area = auroc(sure(test["text"]), sure(strangers["text"]))
    return ["MiniLM" if text_model else "N-grams", who, f"{100 * error:.1f}", f"{area:.3f}", f"{seconds:.0f}"]


def intents(root: Path) -> None:
    rows = on_each_core(
        row, [(root, model, who) for who in ("Soft-MMP", "LinearSVC") for model in (None, MODEL)]
    )
    print_table(
        "CLINC150", ["Features", "Model", "Error (%)", "Out-of-scope AUROC", "Fit (s)"], rows.values()
    )


if __name__ == "__main__":
    run_parts(__doc__, [intents])
