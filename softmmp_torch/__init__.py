"""Small, fast classifiers that can say "I don't know"."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softmmp_torch.ecoc.classifier import ECOCClassifier as ECOCClassifier
    from softmmp_torch.features.images.gradient import GradientFeatures as GradientFeatures
    from softmmp_torch.features.images.pixels import RawPixels as RawPixels
    from softmmp_torch.features.images.pretrained import PretrainedFeatures as PretrainedFeatures
    from softmmp_torch.features.tables.encoder import TableEncoder as TableEncoder
    from softmmp_torch.loading import load as load
    from softmmp_torch.softmmp.classifier import SoftMMPClassifier as SoftMMPClassifier


_HOMES = {
    "ECOCClassifier": "ecoc.classifier",
    "GradientFeatures": "features.images.gradient",
    "SoftMMPClassifier": "softmmp.classifier",
    "PretrainedFeatures": "features.images.pretrained",
    "RawPixels": "features.images.pixels",
    "TableEncoder": "features.tables.encoder",
    "load": "loading",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `softmmp --help` need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
