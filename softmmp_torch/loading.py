"""The classifiers by name, and `load`."""

from os import PathLike
from pathlib import Path
from typing import Any

from softmmp_torch.ecoc.classifier import ECOCClassifier
from softmmp_torch.softmmp.classifier import SoftMMPClassifier
from softmmp_torch.storage.model_file import load_model

CLASSIFIERS = {classifier.KIND: classifier for classifier in (SoftMMPClassifier, ECOCClassifier)}


def load(path: str | PathLike[str], features: Any = None) -> SoftMMPClassifier | ECOCClassifier:
    """Read a model file, or the model in a run folder.

    A model that was trained with an encoder of your own needs that encoder again, as `features`.
    """
    return load_model(Path(path), CLASSIFIERS, features)
