"""Photographs through a pretrained backbone, and handwritten digits on generated paper."""

import time
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from scripts.helpers.common import MODELS, Split, load_photos, on_each_core, print_table, run_parts
from scripts.helpers.peers import Detectors, tuned_logistic, tuned_svc
from scripts.helpers.stationery import KINDS, MIXTURES, on_paper
from softmmp_torch import GradientFeatures, PretrainedFeatures, SoftMMPClassifier
from softmmp_torch.readers.named import load_named

SEEDS = 0, 1, 2
BACKBONES = (
    ("resnet18.a1_in1k", None),
    ("resnet50.a1_in1k", None),
    ("efficientnet_b0.ra_in1k", None),
    ("convnext_tiny.fb_in22k", None),
    ("vit_small_patch16_224.augreg_in21k_ft_in1k", None),
    ("vit_small_patch14_dinov2.lvd142m", 224),
)
CACHE = "~/.cache/softmmp/embeddings"
DIGITS = 500


def backbones(root: Path) -> None:
    """On training images alone, as this chooses the default."""
    photos, rows = load_photos(root), []
    x, y = photos.x[::4], photos.y[::4]
    for name, size in BACKBONES:
        encoder = PretrainedFeatures(name, size, device="cpu")
        encoder.transform(x[:8])
        started, embeddings = time.perf_counter(), encoder.transform(x)
        rate = len(x) / (time.perf_counter() - started)
        error = 100 * (1 - tuned_logistic(Split(embeddings, y, embeddings, y)).best_score_)
        rows.append([name, encoder.backbone_.preprocessing["crop"], f"{error:.1f}", f"{rate:.0f}"])
    print_table(
        f"Logistic regression on {len(x)} images",
        ["Backbone", "Size", "Validation error (%)", "Images a second"],
        rows,
    )


def embedded(root: Path) -> Split:
    photos, encoder = load_photos(root), PretrainedFeatures(cache=CACHE)
    return Split(
        encoder.transform(photos.x), photos.y, encoder.transform(photos.test_x), photos.test_y
    )


def on_photos(root: Path, who: str, seed: int, known: int) -> dict[str, float]:
    """With all ten classes the error. With fewer, the AUROC for the images of the rest."""
    photos, order = load_photos(root), np.random.default_rng(seed).permutation(10)
    kept, seen = order[photos.y] < known, order[photos.test_y] < known
    if who in MODELS:
        model = MODELS[who](
            features=PretrainedFeatures(cache=CACHE), random_state=seed, device="cpu"
        )
        model.fit(photos.x[kept], photos.y[kept])
        return {
            who: photos.error(model)
            if seen.all()
            else roc_auc_score(seen, model.confidence(photos.test_x))
        }
    whole = embedded(root)
    data = Split(whole.x[kept], whole.y[kept], whole.test_x, whole.test_y)
    if seen.all():
        return (
            {}
            if seed
            else {
                "Logistic regression": data.error(tuned_logistic(data)),
                "SVC": data.error(tuned_svc(data)),
            }
        )
    return {
        name: roc_auc_score(seen, score)
        for name, score in Detectors(data).confidences(data.test_x).items()
    }


def photographs(root: Path) -> None:
    embedded(root)  # Into the cache, with all cores.
    for known, title, style in (
        (10, "Test error (%)", ".1f"),
        (6, "AUROC for four classes left out", ".3f"),
    ):
        runs = on_each_core(
            on_photos, [(root, who, seed, known) for who in (*MODELS, "peers") for seed in SEEDS]
        ).values()
        names = dict.fromkeys(name for run in runs for name in run)
        print_table(
            title,
            ["Model", title],
            [[n, f"{np.mean([run[n] for run in runs if n in run]):{style}}"] for n in names],
        )


def read_on(model: SoftMMPClassifier, root: Path, kind: str) -> list[str]:
    rng, digits = np.random.default_rng(0), load_named("mnist4k", root)[1][: 2 * DIGITS]
    drawn = {
        "blank field": 0 * digits.x,
        "two digits": np.concatenate([digits.x, np.roll(digits.x, 1, 0)], axis=2),
    }
    if kind in drawn:
        sheets = [on_paper(each, rng.choice(KINDS), rng) for each in drawn[kind][:DIGITS]]
    else:
        sheets = [on_paper(digit, kind, rng) for digit in digits.x[:DIGITS]]
    features = GradientFeatures().transform(sheets)
    right = (model.predict(features) == digits.y[:DIGITS]) & (kind not in drawn)
    uncleaned = (
        model.predict(GradientFeatures(clean_paper=False).transform(sheets)) == digits.y[:DIGITS]
    )
    sure = model.confidence(features) >= model.reject_threshold(0.01)
    read = (
        ["-", "-"] if kind in drawn else [f"{100 * each.mean():.1f}" for each in (uncleaned, right)]
    )
    return [kind, *read, *(f"{100 * each.mean():.1f}" for each in (sure, sure & ~right))]


def paper(root: Path) -> None:
    train, _ = load_named("mnist4k", root)
    model = SoftMMPClassifier(random_state=0, device="cpu").fit(train.x, train.y)
    rows = on_each_core(
        read_on, [(model, root, kind) for kind in (*KINDS, *MIXTURES, "blank field", "two digits")]
    )
    header = [
        "Paper",
        "Right without cleaning (%)",
        "Right (%)",
        "Accepted (%)",
        "Wrong and accepted (%)",
    ]
    print_table(f"{DIGITS} test digits each, at max_error=0.01", header, rows.values())


if __name__ == "__main__":
    run_parts(__doc__, [backbones, photographs, paper])
