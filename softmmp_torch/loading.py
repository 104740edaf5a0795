"""The classifiers by name, and `load`."""

from os import PathLike
from pathlib import Path
from typing import Any

from softmmp_torch.custom.classifier import CustomClassifier
from softmmp_torch.custom.encoder import TrainedModule
from softmmp_torch.ecoc.classifier import ECOCClassifier
from softmmp_torch.softmmp.classifier import SoftMMPClassifier
from softmmp_torch.storage.model_file import load_model

CLASSIFIERS = {each.KIND: each for each in (SoftMMPClassifier, ECOCClassifier, CustomClassifier)}


def load(
    path: str | PathLike[str], features: Any = None
) -> SoftMMPClassifier | ECOCClassifier | CustomClassifier:
    """Read a model file, or the model in a run folder.

    A model that was trained with an encoder or a network of your own needs it again, as `features`.
    """
    return load_model(Path(path), CLASSIFIERS, features, {TrainedModule.KIND: TrainedModule})
