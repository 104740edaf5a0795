"""Encoders: from tables and images, as users have them, to features. Here a model gets its own."""

import copy
from typing import Any

from torch import Tensor, nn

from softmmp_torch.features.encoder import Encoder, NeedsOwnCode
from softmmp_torch.features.images.gradient import GradientFeatures, are_images
from softmmp_torch.features.images.pixels import RawPixels
from softmmp_torch.features.images.pretrained import PretrainedFeatures
from softmmp_torch.features.own import FrozenModule, WrappedTransformer, writes_expand
from softmmp_torch.features.tables.encoder import TableEncoder

ENCODERS: dict[str, Any] = {
    each.KIND: each for each in (TableEncoder, GradientFeatures, RawPixels, PretrainedFeatures)
}


def check_encoder(features: Any) -> None:
    is_transformer = hasattr(features, "transform") or hasattr(features, "expand")
    if not (features is None or is_transformer or isinstance(features, nn.Module)):
        raise ValueError(
            f"features must be None, an nn.Module or an encoder with `transform`; got {features!r}."
        )


def is_backbone(features: Any) -> bool:
    """Whether it is a module that only its `forward` makes features by."""
    methods = (getattr(type(features), name, None) for name in ("transform", "expand"))
    return isinstance(features, nn.Module) and not any(methods)


def choose_encoder(features: Any, X: Any) -> Encoder:
    """An unfitted copy of the classifier's `features`. Our image encoders give way to a table."""
    if features is None:
        return GradientFeatures() if are_images(X) else TableEncoder()
    if isinstance(features, WrappedTransformer):
        return copy.copy(features)
    if is_backbone(features):
        are_pictures = are_images(X) and not isinstance(X[0], Tensor)
        return PretrainedFeatures(features) if are_pictures else FrozenModule(features)
    if isinstance(features, TableEncoder) and features.is_users_own and writes_expand(features):
        return copy.deepcopy(features)
    if type(features) not in ENCODERS.values():
        return WrappedTransformer(features)
    if are_images(X) and isinstance(features, TableEncoder):
        raise ValueError("The features are set up for a table, but the data are images.")
    is_table = not are_images(X) and not getattr(features, "image_shape", None)
    if is_table and isinstance(features, PretrainedFeatures):
        raise ValueError("Pretrained features need images, but the data are a table.")
    if is_table and not isinstance(features, TableEncoder):
        return TableEncoder()
    return type(features)(**features.get_params(deep=False))


def restore_encoder(plain: dict[str, Any], own: Any, kinds: dict[str, Any]) -> Encoder:
    """Undo `to_plain`. The file chooses among the `kinds`, and never names code to import."""
    if "name" not in plain:
        kind = kinds[plain["kind"]]
        if own is not None and not issubclass(kind, PretrainedFeatures):
            raise ValueError("This model has its encoder with it, so `load` takes no features.")
        return kind(**plain["parameters"]).restore(plain, own)
    if own is None or type(own).__qualname__ != plain["name"]:
        raise NeedsOwnCode(
            f"This model was trained with an encoder of the class {plain['name']!r}, "
            "which a file cannot "
            "hold. In Python, pass the fitted one: load(path, features=encoder)."
        )
    known = WrappedTransformer, FrozenModule, *kinds.values()
    wrappers = {kind.KIND: kind for kind in known if issubclass(kind, WrappedTransformer)}
    return wrappers.get(plain["kind"], copy.deepcopy)(own).restore(plain)
