"""scikit-learn's models, and the inputs that suit them."""

from typing import Any

import numpy as np
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.covariance import LedoitWolf
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from scripts.helpers.common import Split
from softmmp_torch import GradientFeatures

SEARCH_SAMPLES = 4000
"""A grid search sees this many training samples."""


def encoded(table: Split) -> Split:
    """Numbers mean-filled and standardised, and categories one-hot."""
    numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return Split(
        encoder.fit_transform(table.x), table.y, encoder.transform(table.test_x), table.test_y
    )


def scaled(data: Split, scaler: Any, copies: int = 0) -> tuple[Split, np.ndarray]:
    """The columns or the e-grg features through `scaler`. Also the images' distorted copies."""
    versions = data.x[None]
    if data.has_images:
        versions = (
            GradientFeatures()
            .expand(data.x, copies, torch.Generator(), torch.device("cpu"))
            .numpy()
        )
    transform = scaler.fit(versions[0]).transform
    versions = np.stack([transform(version) for version in versions])
    return Split(versions[0], data.y, transform(data.test_x), data.test_y), versions[1:]


def searched(model: Any, grid: dict[str, Any], data: Split, refit: bool = True) -> GridSearchCV:
    """By 3-fold cross-validation. Only a search on all the samples should refit."""
    rows = np.random.default_rng(0).permutation(len(data.y))[: None if refit else SEARCH_SAMPLES]
    return GridSearchCV(model, grid, cv=3, refit=refit).fit(data.x[rows], data.y[rows])


def tuned_svc(
    data: Split, widths: tuple[float, ...] = (0.25, 1, 2), refit: bool = True
) -> GridSearchCV:
    grid = {"C": [1, 10, 100], "gamma": np.array(widths) / data.x.var(0).sum()}
    return searched(SVC(cache_size=1000), grid, data, refit)


def tuned_logistic(data: Split) -> GridSearchCV:
    strengths = np.array([0.1, 1, 10, 100]) / data.x.var(0).sum()
    return searched(LogisticRegression(max_iter=300), {"C": strengths}, data)


class Detectors:
    """Three usual ways to doubt an input, all with logistic regression's label."""

    NAMES = "Logistic regression", "Mahalanobis", "Nearest neighbour"

    def __init__(self, data: Split) -> None:
        self.classifier = tuned_logistic(data)
        classes, labels = np.unique(data.y, return_inverse=True)
        means = np.stack([data.x[data.y == label].mean(0) for label in classes])
        self.whitening = np.linalg.cholesky(LedoitWolf().fit(data.x - means[labels]).precision_)
        self.means = NearestNeighbors(n_neighbors=1).fit(means @ self.whitening)
        self.samples = NearestNeighbors(n_neighbors=1).fit(data.x)

    def confidences(self, x: np.ndarray) -> dict[str, np.ndarray]:
        scores = (
            self.classifier.predict_proba(x).max(1),
            -self.means.kneighbors(x @ self.whitening)[0][:, 0],
            -self.samples.kneighbors(x)[0][:, 0],
        )
        return dict(zip(self.NAMES, scores, strict=True))
