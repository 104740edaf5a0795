"""The record of the held-out samples, on which every guarantee rests."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor


@dataclass(frozen=True)
class HeldOut:
    """Each sample as a model saw it that never trained on it. Most tensors are `[samples]`."""

    calibration: Tensor
    log_losses: Tensor
    """The log-loss before and after calibration."""
    confidence: Tensor
    wrong: Tensor
    weights: Tensor
    groups: Tensor
    """A number shared by samples that are not independent: a group's, or else duplicates."""
    copies: Tensor
    """How often each sample occurs, times a series' design effect. Copies add no evidence."""
    fresh: Tensor
    """Whether the final model itself scored the samples, and none of its settings was chosen on
    them."""
    rows: Tensor
    labels: Tensor
    predicted: Tensor
    probabilities: Tensor
    """`[samples, 2]`: of the true label, and of the predicted one."""
    label_confidence: Tensor
    """The confidence that the true label would have had."""
    familiarity: Tensor

    @property
    def error(self) -> float:
        return float((self.weights * self.wrong).double().sum() / self.weights.double().sum())

    def weightings(self) -> np.ndarray:
        """`[2, samples]`: the weights with every row counted, and with duplicates counted once.

        Duplicates may be a common input or a mere copy, which cannot be told apart. So a guarantee
        must hold both ways.
        """
        return self.weights.double().numpy() / np.stack(
            [np.ones(len(self.copies)), self.copies.numpy()]
        )

    def effective_sizes(self, order: np.ndarray) -> np.ndarray:
        """How many independent samples each first part of `order` is worth: Kish's size, over the
        groups.

        It takes a group's mistakes for one. They may all be in a few groups that were not seen.
        """
        weights = pd.Series(self.weightings()[1, order])
        groups = self.groups.numpy()[order]
        squares = ((2 * weights.groupby(groups).cumsum() - weights) * weights).cumsum()
        distinct = np.cumsum(1 / self.copies.numpy()[order])
        return np.minimum((weights.cumsum() ** 2 / squares).to_numpy(), distinct)

    def to_frame(self, classes: np.ndarray) -> pd.DataFrame:
        columns = {
            "label": classes[self.labels.numpy()],
            "prediction": classes[self.predicted.numpy()],
            "probability": self.probabilities[:, 0],
            "prediction_probability": self.probabilities[:, 1],
            "confidence": self.confidence,
            "familiarity": self.familiarity,
            "weight": self.weights,
        }
        return pd.DataFrame(columns, pd.Index(self.rows.numpy(), name="row")).sort_index()
