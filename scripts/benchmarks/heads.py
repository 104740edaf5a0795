"""The two heads beside `nn.Linear` on one small CNN, short codes on CLINC150, and ONNX's
latency."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from examples.own_network import small
from scripts.helpers.common import (
    Split,
    load,
    load_photos,
    on_each_core,
    print_table,
    run_parts,
    spread,
)
from scripts.helpers.workloads import side_by_side
from softmmp_torch import ECOCClassifier, SoftMMPClassifier
from softmmp_torch.custom.classifier import CustomClassifier
from softmmp_torch.custom.heads import LinearHead
from softmmp_torch.ecoc import make_code
from softmmp_torch.nn import ECOCHead, SoftMMPHead
from softmmp_torch.readers.named import load_named

SEEDS = 0, 1, 2
WIDTH, BATCH = 64, 64
HEADS = "linear", "Soft-MMP", "ECOC"
MEASURES = "Error (%)", "AUROC, unseen classes", "AUROC, the other data set"
MNIST_SAMPLES = 10_000
CODES: dict[str, dict[str, Any]] = {
    "Learned": {},
    "Learned by the paper's step": {"code_objective": "em"},
    "`class_means`, the start": {"code": "class_means"},
}


class Linear(LinearHead):
    def assess(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self(features), self(features).double().softmax(1).amax(1)


def make_network(head: str, channels: int, classes: int) -> tuple[nn.Module, Any]:
    def block(before: int, after: int) -> list[nn.Module]:
        return [
            nn.Conv2d(before, after, 3, padding=1),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]

    side = 7 if channels == 1 else 8
    backbone = nn.Sequential(
        *block(channels, 16),
        *block(16, 32),
        nn.Flatten(),
        nn.Linear(32 * side**2, WIDTH),
        nn.ReLU(),
    )
    backbone.to(memory_format=torch.channels_last)
    if head == "ECOC":
        return backbone, ECOCHead(WIDTH, make_code("random", classes), hidden=8, learn_code=True)
    return backbone, (Linear if head == "linear" else SoftMMPHead)(WIDTH, classes)


def mnist_tensors(root: Path) -> list[Tensor]:
    """Return the training images and labels, and then those for the test."""
    train, test = load_named("mnist", root)
    train = train[:MNIST_SAMPLES]
    tensors = []
    for part in train, test:
        tensors += [torch.tensor(part.x[:, None]) / 255, torch.tensor(part.y).long()]
    return tensors


def images_of(name: str, root: Path) -> Split:
    if name == "CIFAR-10":
        return load_photos(root)
    train, test = load_named("mnist4k", root)
    return Split(train.x, train.y, test.x, test.y)


def other_images(name: str, root: Path) -> np.ndarray:
    """Return 1,000 test images of the other data set, cropped or padded to this one's size."""
    if name == "CIFAR-10":
        return np.pad(images_of("mnist4k", root).test_x[:1000], [(0, 0), (2, 2), (2, 2)])
    return load_photos(root).test_x[:, 2:-2, 2:-2]


def auroc(familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
    is_familiar = np.arange(len(familiar) + len(unfamiliar)) < len(familiar)
    return roc_auc_score(is_familiar, np.concatenate([familiar, unfamiliar]))


def measure_head(root: Path, name: str, head: str, seed: int) -> list[float]:
    """Train as `model=custom` does, on all classes and then on seven. Return the `MEASURES`."""
    data = images_of(name, root)

    def fit(rows: Any) -> CustomClassifier:
        torch.manual_seed(seed)
        module = small(width=8, channels=3 if name == "CIFAR-10" else 1)
        module.to(memory_format=torch.channels_last)
        model = CustomClassifier(module=module, head=head, random_state=seed)
        return model.fit(data.x[rows], data.y[rows])

    whole = fit(slice(None))
    of_others = whole.confidence(other_images(name, root))
    known = np.random.default_rng(seed).permutation(10)[:7]
    confidence = fit(np.isin(data.y, known)).confidence(data.test_x)
    is_known = np.isin(data.test_y, known)
    return [
        data.error(whole),
        auroc(confidence[is_known], confidence[~is_known]),
        auroc(whole.confidence(data.test_x), of_others),
    ]


def heads(root: Path) -> None:
    names = "mnist4k", "CIFAR-10"
    kinds = "linear", "softmmp", "ecoc"
    jobs = [(root, name, kind, seed) for name in names for kind in kinds for seed in SEEDS]
    results = on_each_core(measure_head, jobs)
    rows = []
    for name, (place, measure) in itertools.product(names, enumerate(MEASURES)):
        by_head = ([results[root, name, kind, seed][place] for seed in SEEDS] for kind in kinds)
        rows.append([name, measure, *(spread(own, 3 if place else 2) for own in by_head)])
    print_table("One small CNN", ["Data", "Measure", *kinds], rows)


class Rows(nn.Module):
    """A recurrent network over an image's rows."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRU(56, WIDTH, batch_first=True)

    def forward(self, images: Tensor) -> Tensor:
        return self.cell(images.view(len(images), 14, 56))[0][:, -1]


def plain_backbone(kind: str, normalised: bool) -> nn.Module:
    def norm(module: nn.Module) -> nn.Module:
        return module if normalised else nn.Identity()

    if kind == "GRU":
        return nn.Sequential(Rows(), norm(nn.LayerNorm(WIDTH)))
    if kind == "MLP":
        first = nn.Flatten(), nn.Linear(784, 128), norm(nn.BatchNorm1d(128)), nn.ReLU()
        return nn.Sequential(*first, nn.Linear(128, WIDTH), norm(nn.BatchNorm1d(WIDTH)), nn.ReLU())
    first = nn.Conv2d(1, 8, 5, 2), norm(nn.BatchNorm2d(8)), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, 2), norm(nn.BatchNorm2d(16)), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(400, WIDTH))


def train_plain(
    root: Path, kind: str, normalised: bool, method: str, head_name: str
) -> tuple[float, float]:
    """At a constant step size. The error on seven classes, and the AUROC of telling them from the
    rest."""
    torch.manual_seed(0)
    x, y, test_x, test_y = mnist_tensors(root)
    x, y, seen = x[y < 7], y[y < 7], test_y < 7
    backbone, head = (
        plain_backbone(kind, normalised),
        (Linear if head_name == "linear" else SoftMMPHead)(WIDTH, 7),
    )
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = (
        torch.optim.Adam(parameters, 0.002)
        if method == "Adam"
        else torch.optim.SGD(parameters, 0.02, 0.9)
    )
    for batch in (batch for _ in range(8) for batch in torch.randperm(len(x)).split(BATCH)):
        optimizer.zero_grad()
        head.loss(backbone(x[batch]), y[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        scores, confidence = head.assess(backbone.eval()(test_x))
    return 100 * float((scores.argmax(1) != test_y)[seen].float().mean()), roc_auc_score(
        seen, confidence
    )


def backbones(root: Path) -> None:
    cases = [
        (kind, n, method)
        for kind in ("MLP", "CNN", "GRU")
        for n in (False, True)
        for method in ("Adam", "SGD")
    ]
    runs = on_each_core(train_plain, [(root, *case, head) for case in cases for head in HEADS[:2]])
    rows = [
        [kind, "yes" if normalised else "no", method]
        + [
            f"{runs[root, kind, normalised, method, head][i]:.{2 + i}f}"
            for i in (0, 1)
            for head in HEADS[:2]
        ]
        for kind, normalised, method in cases
    ]
    header = [f"{head}: {measure}" for measure in ("error (%)", "AUROC") for head in HEADS[:2]]
    print_table("Three backbones", ["Backbone", "Normalised", "Optimizer", *header], rows)


def step(root: Path) -> None:
    x, y = torch.rand(BATCH, 1, 28, 28), torch.arange(BATCH) % 10

    def stepper(name: str) -> Any:
        backbone, head = make_network(name, 1, 10)
        optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()])
        return lambda: (
            optimizer.zero_grad(),
            head.loss(backbone(x), y).backward(),
            optimizer.step(),
        )

    times = side_by_side({name: stepper(name) for name in HEADS}, 300)
    print_table(
        "A training step",
        ["Head", "ms", "Times the linear head's"],
        [[n, f"{ms:.2f}", f"{ms / times['linear']:.2f}"] for n, ms in times.items()],
    )


def code_error(root: Path, code: str, kind: str, seed: int) -> float:
    data = load("clinc150", root)
    return data.error(
        ECOCClassifier(**CODES[code], n_bits=16, map=kind, random_state=seed).fit(data.x, data.y)
    )


def short_codes(root: Path) -> None:
    codes, kinds = list(CODES), ("auto", "plain")
    results = on_each_core(
        code_error, [(root, code, kind, seed) for kind in kinds for code in codes for seed in SEEDS]
    )
    rows = [
        [kind, *(spread(results[root, code, kind, seed] for seed in SEEDS) for code in codes)]
        for kind in kinds
    ]
    print_table("CLINC150 with 16 bits, error (%)", ["Map", *codes], rows)


def onnx(root: Path) -> None:
    import onnxruntime

    rows = []
    for name in "optdigits", "mnist4k":
        data = load(name, root)
        model, row = (
            SoftMMPClassifier(random_state=0).fit(data.x, data.y),
            data.x[:1].astype(np.float32),
        )
        with tempfile.TemporaryDirectory() as folder:
            model.export(file := Path(folder, "model.onnx"))
            session, size = onnxruntime.InferenceSession(file), file.stat().st_size / 1e6
        works = {
            "onnx": lambda session=session, row=row: session.run(None, {"input": row}),
            "predict": lambda model=model, row=row: model.predict(row),
            "assess": lambda model=model, row=row: model.assess(row),
        }
        rows.append(
            [
                name,
                f"{size:.1f}",
                *(f"{side_by_side({n: work}, 300)[n]:.2f}" for n, work in works.items()),
            ]
        )
    print_table(
        "One sample",
        ["Data", "File (MB)", "onnxruntime (ms)", "`predict` (ms)", "`assess` (ms)"],
        rows,
    )


if __name__ == "__main__":
    run_parts(__doc__, [heads, backbones, step, short_codes, onnx])
