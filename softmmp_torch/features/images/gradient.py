"""`GradientFeatures`: images in, e-grg features out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import Tags, check_array
from torch import Tensor, nn
from torch.nn import functional

from softmmp_torch.checks import check_choice, check_number, warn
from softmmp_torch.devices import default_torch_state
from softmmp_torch.features.encoder import Encoder, Graph, as_numpy, as_tensor
from softmmp_torch.features.images import paper
from softmmp_torch.features.images.normalization import (
    MAX_SIDE,
    extract_ink,
    looks_like_a_photograph,
    moment_transform,
    random_warp,
    resample,
    shrink,
)
from softmmp_torch.nn.tiling import slices


class GradientFeatures(Encoder):
    """Eight-direction gradient features of moment-normalised grey images.

    >>> GradientFeatures().fit_transform(np.eye(12)[None]).shape
    (1, 200)

    Images come as `[images, height, width]`, or as a sequence of 2-D images of any sizes. Their
    units and polarity do not matter. Nothing is learned, so `fit` is optional.

    Args:
        grid: Each of the 8 direction planes is sampled at `grid` by `grid` points.
        deslant: Whether normalisation removes the slant.
        distortion: How far the copies of `expand` are warped, as a share of half the image.
        clean_paper: Whether shadows and printed lines are taken out of images of 40 pixels a side
            or more.
        image_shape: `(height, width)`, for images that come flattened, one in each row.
        device: "auto", "cpu" or "cuda[:N]".
    """

    KIND = "gradient"
    distorts = True

    def __init__(
        self,
        grid: int = 5,
        deslant: bool = True,
        distortion: float = 0.06,
        image_shape: tuple[int, int] | None = None,
        device: str = "auto",
        clean_paper: bool = True,
    ) -> None:
        self.grid = grid
        self.deslant = deslant
        self.distortion = distortion
        self.image_shape = image_shape
        self.device = device
        self.clean_paper = clean_paper

    @property
    def shared_units(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        if are_images(X) and np.ndim(X[0]) == 2 and len(X) >= 10:
            some = [
                _as_tensor(X[i], torch.device("cpu")) for i in range(0, len(X), 1 + len(X) // 24)
            ]
            if np.mean([looks_like_a_photograph(image) for image in some]) > 0.6:
                warn(
                    "These images look like photographs, "
                    "but gradient features are made for characters "
                    "on paper. Try features=pretrained (in Python, PretrainedFeatures)."
                )
        return super().fit(X)

    def encode(self, X: Any, device: torch.device) -> Tensor:
        """The features of images. Features that are already computed pass as they are."""
        if self.image_shape or are_images(X):
            return super().encode(X, device)
        if np.shape(X)[1:] != (8 * self.grid**2,):
            raise ValueError(
                "This model was trained on images, and takes them as [images, height, width], "
                f"but was given the shape {list(np.shape(X))}."
            )
        return as_tensor(check_array(as_numpy(X))).to(device)

    def seen(self, image: Any) -> np.ndarray:
        """One image as the features see it: cleaned, cropped and normalised."""
        image = image[0] if np.ndim(image) == 3 else image  # Its one channel.
        ((_, ink),) = _ink_batches([image], self.clean_paper, torch.device("cpu"))
        return resample(ink, moment_transform(ink, self.deslant))[0].numpy()

    def values_needed(self, X: Any, copies: int) -> int:
        return (1 + copies) * len(X) * 8 * self.grid**2

    @default_torch_state()
    def expand(
        self, images: Any, copies: int, generator: torch.Generator, device: torch.device
    ) -> Tensor:
        """`[1 + copies, images, features]`: of the images, then of randomly distorted copies."""
        check_number("grid", self.grid, integer=True, min=1, max=16)
        check_choice("deslant", self.deslant, (False, True))
        check_choice("clean_paper", self.clean_paper, (False, True))
        check_number("distortion", self.distortion, min=0, max=1)
        images = self._as_images(self._aligned(images))
        features = torch.empty(1 + copies, len(images), 8 * self.grid**2, device=device)
        for rows, ink in _ink_batches(images, self.clean_paper, device):
            transform = moment_transform(ink, self.deslant)
            for copy in range(1 + copies):
                warp = random_warp(ink, self.distortion, generator) if copy else None
                features[copy, rows] = direction_features(resample(ink, transform, warp), self.grid)
        return features

    def graph(self) -> Graph:
        """The features as a module, for images of up to `MAX_SIDE` pixels a side. It cleans no
        paper."""
        shape = tuple(self.image_shape or (28, 28))
        if max(shape) > MAX_SIDE:
            raise ValueError(f"Images of more than {MAX_SIDE} pixels a side cannot be exported.")

        def sample(features: Tensor) -> tuple[Tensor, Tensor]:
            noise = torch.rand(len(features), 1, 5, 5, generator=torch.Generator().manual_seed(0))
            blots = functional.interpolate(
                functional.pad(noise, (1, 1, 1, 1)), shape, mode="bilinear"
            )[:, 0]
            images = (blots - 0.5).relu()
            return images.flatten(1) if self.image_shape else images, self.encode(
                images, torch.device("cpu")
            )

        module = GradientModule(self.grid, self.deslant, self.image_shape)
        if self.image_shape:
            columns = self.layout_ and self.layout_.names
            return Graph(module, {"image_shape": shape, "columns": columns}, sample)
        height, width = torch.export.dims("height", "width", min=3, max=MAX_SIDE)
        return Graph(module, {"largest_side": MAX_SIDE}, sample, {1: height, 2: width})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        cells = np.ndindex(8, self.grid, self.grid)
        return np.array([f"direction{d}_row{r}_column{c}" for d, r, c in cells], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.three_d_array = True
        return tags

    def _as_images(self, images: Any) -> Any:
        if are_images(images):
            if getattr(images, "ndim", None) == 4 and images.shape[1] == 1:  # As torch has them.
                images = images[:, 0]
            if len(images) and np.ndim(images[0]) == 3:
                raise ValueError(
                    "Gradient features take grey images [images, height, width], "
                    "but these have channels. "
                    "For photographs, use PretrainedFeatures (features=pretrained)."
                )
            refuse_lone_image(images)
            return images
        rows = images if isinstance(images, Tensor) else np.asarray(images)
        if self.image_shape and rows.shape[1:] == (np.prod(self.image_shape),):
            return rows.reshape(-1, *self.image_shape)
        raise ValueError(
            f"Expected grey images [images, height, width], but got the shape {list(rows.shape)}. "
            "For flattened images, give the image_shape that matches their length."
        )


class GradientModule(nn.Module):
    def __init__(self, grid: int, deslant: bool, image_shape: Sequence[int] | None) -> None:
        super().__init__()
        self.grid = grid
        self.deslant = deslant
        self.image_shape = image_shape

    def forward(self, input: Tensor) -> Tensor:
        ink = extract_ink(input.unflatten(1, list(self.image_shape)) if self.image_shape else input)
        return direction_features(resample(ink, moment_transform(ink, self.deslant)), self.grid)


def are_images(X: Any) -> bool:
    """Whether `X` is a stack or a sequence of images, grey or in colour, rather than rows of
    features."""
    if hasattr(X, "ndim") and getattr(X, "dtype", None) != np.dtype(object):
        return X.ndim in (3, 4)
    return isinstance(X, Sequence | np.ndarray) and len(X) > 0 and np.ndim(X[0]) in (2, 3)


def refuse_lone_image(X: Any) -> None:
    if len(shape := list(getattr(X, "shape", ()))) == 3 and shape[2] <= min(4, shape[1] / 4):
        raise ValueError(
            f"{shape} looks like one image's [height, width, channels]. Give a list of images."
        )


def _ink_batches(images: Any, clean: bool, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """The images as ink, in batches of one size, so a lazy sequence is never in memory whole."""
    stacked = getattr(images, "ndim", None) == 3 and max(images.shape[1:]) <= MAX_SIDE
    stacked = stacked and not (clean and paper.has_room(images.shape[1:]))

    def ink_of(index: int) -> Tensor:
        image = _as_tensor(images[index], torch.device("cpu"))
        cleaned = paper.cleaned(image.numpy()) if clean and paper.has_room(image.shape) else None
        return _fit_square(
            extract_ink(image[None])[0] if cleaned is None else torch.from_numpy(cleaned)
        )

    for rows in slices(len(images), 512 if device.type == "cpu" else 16_384):
        if stacked:
            yield rows, extract_ink(_as_tensor(images[rows], device))
        else:
            yield (
                rows,
                torch.stack([ink_of(index) for index in range(len(images))[rows]]).to(device),
            )


def _fit_square(ink: Tensor) -> Tensor:
    if max(ink.shape) > MAX_SIDE:
        ink = shrink(ink)
    return functional.pad(ink, (0, MAX_SIDE - ink.shape[1], 0, MAX_SIDE - ink.shape[0]))


def _as_tensor(pixels: Any, device: torch.device) -> Tensor:
    if not isinstance(pixels, Tensor):
        pixels = torch.from_numpy(np.array(pixels, dtype=np.float32))
    pixels = pixels.detach().float()
    if pixels.ndim < 2 or not pixels.numel() or not pixels.sum().isfinite():
        raise ValueError(
            "Each image must be a 2-D array of finite numbers, with at least one pixel."
        )
    return pixels.to(device)


def direction_features(planes: Tensor, grid: int) -> Tensor:
    """Map `[images, side, side]` to `[images, 8 * grid * grid]`, ordered direction, row, column."""
    side = planes.shape[-1]
    blur = _gaussian_sampler(side, grid).to(planes).T
    sampled = _split_by_direction(*_sobel(planes))
    for _ in "columns", "rows":  # Each product samples the last axis and moves it to the front.
        sampled = blur @ sampled.view(-1, side).T
    sampled = sampled.view(grid * grid, 8, planes.shape[0])
    sampled[:, 1::2] *= math.sqrt(2)
    return sampled.permute(2, 1, 0).flatten(1).sqrt_()


def _sobel(planes: Tensor) -> tuple[Tensor, Tensor]:
    padded = functional.pad(planes, (1, 1, 1, 1))
    across = padded[:, :, 2:] - padded[:, :, :-2]
    down = padded[:, 2:] - padded[:, :-2]
    gx = (across[:, :-2] + across[:, 2:]).add_(across[:, 1:-1], alpha=2)
    gy = (down[:, :, :-2] + down[:, :, 2:]).add_(down[:, :, 1:-1], alpha=2)
    return gx, gy


def _split_by_direction(gx: Tensor, gy: Tensor) -> Tensor:
    """Share each gradient between the two nearest of eight directions, 45 degrees apart.

    With a the larger of |gx| and |gy| and b the smaller, the axis gets a - b and the diagonal b
    (its factor of √2 is cheaper after sampling). Each expression below is negative outside its own
    direction's quadrant, so one `relu` does the work of all the case distinctions.
    """
    # Each quarter turn brings two more directions here.
    turns = (
        (gx, gy),
        (gy, -gx),
        (-gx, -gy),
        (-gy, gx),
    )
    return torch.stack([part for x, y in turns for part in (x - y.abs(), x.minimum(y))]).relu_()


def _gaussian_sampler(side: int, grid: int) -> Tensor:
    """`[side, grid]` weights that blur just enough for sampling at the grid's step."""
    step = side / grid
    sigma = math.sqrt(2) * step / math.pi
    offsets = (torch.arange(side) + 0.5)[:, None] - (torch.arange(grid) + 0.5) * step
    return torch.exp(-0.5 * (offsets / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
