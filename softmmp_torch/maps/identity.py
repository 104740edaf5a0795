"""The identity map, for a head that was trained together with the user's own network."""

from torch import Tensor

from softmmp_torch.maps.base import Map


class IdentityMap(Map):
    """Passes embeddings on in their own units. As in every map, far outliers are clipped.

    The setting `map` cannot choose it.
    """

    NAME = "identity"

    def transform(self, scaled: Tensor) -> Tensor:
        return self.scaling.restore(scaled).to(scaled.dtype)
