"""The user's own features or trained network are code, so a run pickles them beside its model.

It is opened only if the user names it. The model holds its digest, so no other can stand in for it.
"""

import hashlib
import pickle
from pathlib import Path
from typing import Any

from softmmp_torch.own_code import cause_of, importing_from_here
from softmmp_torch.storage.archive import read_archive, replacing

FEATURES_NAME = "features.pickle"


def pickled(code: Any) -> bytes:
    try:
        with importing_from_here():
            return pickle.dumps(code)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Your {type(code).__name__} cannot be saved: {cause_of(error)} "
            "Define its classes and functions at the top level of a module."
        ) from None


def write_features(code: Any, folder: Path) -> str:
    """Write the fitted transformer or the module, and return the file's digest."""
    content = pickled(code)
    with replacing(folder / FEATURES_NAME) as file:
        file.write(content)
    return hashlib.sha256(content).hexdigest()


def read_features(named: list[Path], model: Path) -> Any:
    """The features for this model file, from the pickle among those `named` that it was trained
    with. A model that was saved from Python knows no digest, and takes a lone one."""
    wanted = read_archive(model, "model")[0]["encoder"].get("pickle_digest")
    for path in named:
        if not path.is_file():
            raise ValueError(
                f"--features must name a file, such as a run's {FEATURES_NAME}; got {path}."
            )
        content = path.read_bytes()
        if wanted == hashlib.sha256(content).hexdigest() or (wanted is None and len(named) == 1):
            try:
                with importing_from_here():
                    return pickle.loads(content)
            except Exception as error:  # Unpickling runs the user's code.
                raise ValueError(f"{path} cannot be opened: {cause_of(error)}") from None
    raise ValueError(f"{model} was not trained with the features in {', '.join(map(str, named))}.")
