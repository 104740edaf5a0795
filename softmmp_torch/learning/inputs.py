"""Turn what users pass to `fit` and `predict` into checked tensors, within stated limits."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data
from torch import Tensor

from softmmp_torch.checks import check_number
from softmmp_torch.features.gradient import GradientFeatures, are_images
from softmmp_torch.limits import MOST_CLASSES, MOST_COLUMNS, MOST_PAIRS, MOST_VALUES, check_limit

LARGEST_VALUE = 1e300


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31))
    check_number("random_state", random_state, whole=True, least=0, most=2**32 - 1, words=[None])
    # Fresh entropy for None, rather than NumPy's global state.
    return int(
        random_state if isinstance(random_state, Integral) else np.random.default_rng().integers(2**31)
    )


def read_table(estimator: Any, X: Any, y: Any) -> Tensor:
    """`[samples, columns]`, noting the columns' count and names on the estimator."""
    if getattr(X, "ndim", None) == 2:
        check_size(X.shape[0], X.shape[1], y)
    x, _ = validate_data(estimator, _to_numpy(X), _to_numpy(y), dtype=[np.float64, np.float32])
    if max(float(x.max()), -float(x.min())) > LARGEST_VALUE:
        raise ValueError(f"X has values beyond ±{LARGEST_VALUE:g}. Rescale them.")
    return _to_tensor(x)


def read_images(
    estimator: Any,
    features: GradientFeatures,
    X: Any,
    y: Any,
    generator: torch.Generator,
    device: torch.device,
) -> Tensor:
    """`[versions, samples, features]`: of the images, then of their distorted copies."""
    check_size(len(X), 8 * features.grid**2, y, 1 + estimator.n_distortions)
    x = features.expand(X, estimator.n_distortions, generator, device)
    validate_data(estimator, x[0].cpu().numpy(), _to_numpy(y))
    return x


def read_for_prediction(
    estimator: Any, features: GradientFeatures | None, X: Any, device: torch.device
) -> Tensor:
    layout = getattr(estimator, "source_", {}).get("layout") or {}
    if layout.get("names") and any(isinstance(name, str) for name in getattr(X, "columns", ())):
        X = _named_columns(X, layout["names"])
    if features and (features.image_shape or are_images(X)):
        return features.expand(X, 0, torch.Generator(), device)[0]
    if are_images(X):
        raise ValueError("This model was trained on rows of features, but was given images.")
    if features and np.shape(X)[1:] != (estimator.n_features_in_,):
        raise ValueError(
            "This model was trained on images, and takes them as [images, height, width], "
            f"but was given the shape {list(np.shape(X))}."
        )
    return _to_tensor(validate_data(estimator, _to_numpy(X), reset=False, dtype=[np.float64, np.float32]))


def read_labels(y: Any, sample_weight: Any, samples: int) -> tuple[np.ndarray, Tensor, Tensor, Tensor]:
    """The classes; then the class numbers and weights of the samples that count; then their mask."""
    y = column_or_1d(_to_numpy(y))
    check_classification_targets(y)
    weights = np.ones(samples)
    if sample_weight is not None:
        weights = check_array(
            _to_numpy(sample_weight), ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
        if weights.shape != (samples,) or weights.min() < 0:
            raise ValueError(f"sample_weight must be {samples} numbers, none of them negative.")
        if not weights.any():
            raise ValueError("Every sample_weight is zero: at least one weight must be above zero.")
    used = weights > 0
    classes, labels = np.unique(y[used], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"The data has only one class ({classes[0]}); training needs at least two.")
    relative = torch.from_numpy(weights[used] / weights.max()).float().clamp(min=1e-12)
    return classes, torch.from_numpy(labels), relative, torch.from_numpy(used)


def check_size(samples: int, columns: int, y: Any, versions: int = 1) -> None:
    """Refuse data past the limits before anything is allocated for it."""
    classes = len(set(np.ravel(_to_numpy(y)).tolist()))
    copies = " with the distorted copies" * (versions > 1)
    check_limit("columns", columns, MOST_COLUMNS)
    check_limit("classes (are these the labels?)", classes, MOST_CLASSES)
    check_limit(f"values{copies}", versions * samples * columns, MOST_VALUES)
    check_limit(f"pairs of a sample and a class{copies}", versions * samples * classes, MOST_PAIRS)


def _named_columns(frame: Any, names: list[str]) -> np.ndarray:
    """A DataFrame's values in the order of the table that `softmmp train` read."""
    spellings = {str(column).strip(): column for column in frame.columns}
    if missing := [name for name in names if name not in spellings]:
        raise ValueError(f"X lacks {len(missing)} of the model's columns, such as {missing[0]!r}.")
    return np.asarray(frame[[spellings[name] for name in names]])


def _to_numpy(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _to_tensor(x: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(x, requirements=["C", "W"]))
