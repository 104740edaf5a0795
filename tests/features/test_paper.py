import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from softmmp_torch import GradientFeatures, SoftMMPClassifier

PAPERS = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "helpers" / "stationery.py"))
STROKES = {
    "0": [(14, 5), (9, 9), (8, 17), (13, 23), (18, 19), (19, 10), (14, 5)],
    "1": [(14, 4), (14, 24)],
    "2": [(8, 8), (13, 5), (19, 9), (8, 23), (20, 23)],
    "4": [(16, 24), (16, 4), (7, 17), (21, 17)],
    "7": [(6, 5), (21, 5), (12, 24)],
}


def written(name, rng, side=28):
    image = Image.new("L", (224, 224))
    points = 8 * (np.array(STROKES[name]) + rng.normal(0, 0.6, (len(STROKES[name]), 2)))
    ImageDraw.Draw(image).line(
        points.ravel().tolist(), 255, int(rng.integers(14, 22)), joint="curve"
    )
    return np.asarray(image.resize((side, side), Image.Resampling.BOX))


@pytest.fixture(scope="module")
def reader():
    rng, labels = np.random.default_rng(0), [*STROKES] * 60
    return SoftMMPClassifier(max_iter=0, map="plain", random_state=0).fit(
        np.stack([written(n, rng) for n in labels]), labels
    )


@pytest.mark.parametrize("kind", [*PAPERS["KINDS"][1:], *PAPERS["MIXTURES"]])
def test_cleaning_brings_a_character_on_paper_near_its_original(kind, reader):
    rng, labels = np.random.default_rng(1), [*STROKES] * 4
    originals = [written(name, rng) for name in labels]
    sheets = [PAPERS["on_paper"](each, kind, rng) for each in originals]
    wanted = GradientFeatures().transform(originals)
    cleaned, raw = (
        np.linalg.norm(GradientFeatures(clean_paper=c).transform(sheets) - wanted, axis=1)
        for c in (True, False)
    )
    assert cleaned.mean() < raw.mean()
    assert reader.score(sheets, labels) >= 0.95


def test_clean_strokes_tight_crops_and_filled_shapes_are_left_alone():
    rng = np.random.default_rng(2)
    clean = [written(name, rng, side) for name in STROKES for side in (56, 120)]
    crops = [image[ndimage.find_objects(np.uint8(image > 0))[0]] for image in clean]
    shapes = [np.pad(rng.uniform(0.6, 1, (height, 50)), 12) for height in (30, 70)]
    images = [*clean, *crops, *shapes]
    np.testing.assert_array_equal(
        *(GradientFeatures(clean_paper=c).transform(images) for c in (True, False))
    )


def test_the_specks_that_jpeg_leaves_along_a_shadows_edge_are_no_ink():
    rng = np.random.default_rng(4)
    empty = [PAPERS["on_paper"](np.zeros((28, 28)), "shadow's edge", rng) for _ in range(20)]
    # Coarse grain is left to familiarity.
    assert GradientFeatures().transform(empty).any(1).mean() <= 0.25


def test_empty_fields_and_pairs_of_characters_are_rejected(reader):
    rng = np.random.default_rng(3)
    empty = [PAPERS["on_paper"](np.zeros((28, 28)), kind, rng) for kind in PAPERS["KINDS"] * 4]
    pairs = [np.hstack([written(a, rng, 60), written(b, rng, 60)]) for a, b in ("27", "40", "72")]
    assert reader.confidence([*empty, *pairs]).max() < reader.reject_threshold(0.01)
