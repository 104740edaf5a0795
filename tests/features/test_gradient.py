import math
import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from softmmp_torch import GradientFeatures
from softmmp_torch.features.images.gradient import direction_features
from softmmp_torch.features.images.normalization import moment_transform, resample

extract = GradientFeatures(device="cpu").transform


def difference(a, b):
    return np.linalg.norm(a - b, axis=1) / np.linalg.norm(a, axis=1)


def test_directions_equal_a_pixel_by_pixel_reference():
    plane = np.random.default_rng(0).random((32, 32))
    gx, gy = (ndimage.sobel(plane, axis, mode="constant") for axis in (1, 0))
    strengths = np.zeros((8, 32, 32))
    for row, column in np.ndindex(32, 32):
        gradient = [gx[row, column], gy[row, column]]
        first = math.floor(math.atan2(gradient[1], gradient[0]) / (math.pi / 4))
        angles = np.array([first, first + 1]) * math.pi / 4
        strengths[[first % 8, (first + 1) % 8], row, column] = np.linalg.solve(
            [np.cos(angles), np.sin(angles)], gradient
        )
    sigma = math.sqrt(2) * 6.4 / math.pi
    y, x = np.mgrid[:32, :32] + 0.5
    wanted = [
        (
            strengths[d]
            * np.exp(-((y - 6.4 * (r + 0.5)) ** 2 + (x - 6.4 * (c + 0.5)) ** 2) / (2 * sigma**2))
        ).sum()
        for d, r, c in np.ndindex(8, 5, 5)
    ]
    got = direction_features(torch.tensor(plane)[None], 5)[0]
    np.testing.assert_allclose(got, np.sqrt(np.array(wanted) / (2 * math.pi * sigma**2)), rtol=1e-5)


def test_normalisation_centres_scales_and_removes_the_slant():
    y, x = torch.meshgrid(torch.arange(60.0) - 35, torch.arange(50.0) - 20, indexing="ij")
    blob = (((x - 0.4 * y) / 6) ** 2 + (y / 12) ** 2 < 1).float()[None]
    plane = resample(blob, moment_transform(blob, deslant=True))[0].numpy()
    points = np.mgrid[:32, :32].reshape(2, -1) + 0.5
    np.testing.assert_allclose(np.average(points, 1, plane.ravel()), 16, atol=0.1)
    wanted = np.diag([8**2, 8**2 * math.sin(math.pi / 4)])  # An aspect ratio of ½.
    np.testing.assert_allclose(np.cov(points, aweights=plane.ravel()), wanted, atol=2.5)


def test_polarity_units_and_margins_do_not_matter(digits):
    images = np.pad(digits[0][:30], ((0, 0), (1, 1), (1, 1)))
    clean = extract(images)
    for variant in (
        200 - 9 * images,
        images * 4000,
        images * 1e-20,
        np.pad(images, ((0, 0), (90, 3), (7, 40))),
    ):
        assert difference(clean, extract(variant)).max() < 0.01


def test_a_large_noisy_scan_resembles_its_clean_original(digits):
    large = ndimage.zoom(np.pad(digits[0][:10], ((0, 0), (1, 1), (1, 1))), (1, 20, 20), order=1)
    page = 210 - 10 * np.pad(large, ((0, 0), (20, 300), (250, 30)))
    page += np.random.default_rng(0).normal(0, 3, page.shape)
    assert difference(extract(large[:, ::5, ::5]), extract(page)).max() < 0.15


def test_a_list_of_mixed_sizes_equals_each_image_alone(digits):
    images = [
        digits[0][0],
        np.kron(digits[0][1], np.ones((3, 2))),
        np.kron(digits[0][2], np.ones((12, 12))),
    ]
    alone = np.concatenate([extract(image[None]) for image in images])
    assert difference(alone, extract(images)).max() < 1e-3


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9)), np.full((80, 70), 7), np.ones((1, 1)), np.eye(9)[:1]]
)
def test_blank_and_degenerate_images_give_finite_features(image):
    assert np.isfinite(extract(image[None])).all()


@pytest.mark.parametrize(
    "images", [np.zeros((4, 64)), np.full((1, 8, 8), np.nan), np.zeros((2, 8, 8, 3))]
)
def test_what_is_no_grey_image_is_refused(images):
    with pytest.raises(ValueError, match="image"):
        extract(images)


def test_it_works_in_a_pipeline_on_flat_rows_and_pickles(digits):
    images, labels = digits
    rows = images.reshape(-1, 64)
    pipeline = make_pipeline(GradientFeatures(image_shape=(8, 8)), SVC()).fit(
        rows[:500], labels[:500]
    )
    assert pickle.loads(pickle.dumps(pipeline)).score(rows[500:], labels[500:]) > 0.93
    np.testing.assert_array_equal(
        pipeline[0].transform(rows[:5]), GradientFeatures().transform(torch.tensor(images[:5]))
    )


@pytest.mark.parametrize("option", [{"grid": 4}, {"deslant": False}, {"distortion": 0.2}], ids=str)
def test_each_option_has_an_effect(option, digits):
    plain, changed = (
        GradientFeatures(**o).expand(digits[0][:3], 1, torch.Generator(), torch.device("cpu"))
        for o in ({}, option)
    )
    assert not torch.equal(plain[1], changed[1])
