import bz2
import gzip
import logging
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import dump_svmlight_file

from softmmp_torch import GradientFeatures
from softmmp_torch.features.layout import Layout
from softmmp_torch.readers import arrays
from softmmp_torch.readers.images import read_image
from softmmp_torch.readers.labels import look_alikes, match_labels, typed
from softmmp_torch.readers.named import load_named
from softmmp_torch.readers.reading import read_labelled
from softmmp_torch.readers.samples import Query


def read(name, **query):
    return read_labelled([Path(name)], Query(**query))


def idx(array):
    return (
        struct.pack(f">3B B {array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


@pytest.fixture
def ink(digits):
    return np.kron(np.pad(digits[0][7], ((3, 1), (1, 5))), np.ones((3, 3))) / 16


def grey(values):
    return Image.fromarray((255 * values).round().astype("u1"))


def turned(ink):
    image = grey(ink).transpose(Image.Transpose.ROTATE_90)
    image.getexif()[0x0112] = 6
    return image


FORMS = {
    "dark.png": lambda ink: grey(1 - ink),
    "greyish.bmp": lambda ink: grey(0.7 - 0.5 * ink),
    "blue.tiff": lambda ink: grey(np.dstack([1 - ink, 1 - ink, 1 - ink / 3])),
    "deep.png": lambda ink: Image.fromarray((60_000 - 50_000 * ink).astype("u2")),
    "deep.tif": lambda ink: Image.fromarray((60_000 * ink).astype("u2")),
    "black_strokes.png": lambda ink: grey(np.dstack([0 * ink] * 3 + [ink])),
    "white_strokes.png": lambda ink: grey(np.dstack([0 * ink + 1] * 3 + [ink])),
    "cut_out.png": lambda ink: grey(
        np.pad(np.dstack([1 - ink, 0 * ink + 1]), ((1, 1), (1, 1), (0, 0)))
    ),
    "palette.png": lambda ink: grey(ink).convert("P"),
    "turned.jpg": turned,
    "turned.tif": turned,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_an_image_gives_the_same_features(name, ink):
    image = FORMS[name](ink)
    image.save(name, exif=image.getexif(), **{"quality": 100} if name.endswith("jpg") else {})
    wanted, got = GradientFeatures().transform([ink, read_image(Path(name))])
    assert np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)


def test_a_folder_is_read_without_its_litter(ink):
    for name in (
        "007/a.PNG",
        "007/more/b.png",
        "é/c.png",
        "é/._c.png",
        ".git/d.png",
        "__MACOSX/e.png",
        "f.png",
    ):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        grey(ink).save(Path("set", name))
    Path("set/007/.DS_Store").touch()
    Path("set/é/notes.txt").touch()
    assert read("set").y.tolist() == ["007", "007", "é"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_npz(order, digits, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 1000)
    np.savez_compressed(
        "d.npz", x=np.asarray(digits[0][:50], order=order), y=digits[1][:50].astype("S")
    )
    samples = read("d.npz")
    assert np.array_equal(samples.x, digits[0][:50])
    assert samples.y.tolist() == digits[1][:50].astype(str).tolist()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"data": np.eye(2)}, "no array 'x'. It has: data"),
        ({"x": np.eye(2), "y": np.array([{}, {}])}, "pickled"),
        ({"x": np.eye(2), "y": np.arange(3)}, "2 samples"),
        ({"x": np.array([[[1, 2], [np.nan, 3]]]), "y": np.arange(1)}, r"x\[0, 1, 0\] is nan"),
        ({"x": np.ones(2), "y": np.arange(2)}, "Expected numbers"),
    ],
)
def test_a_bad_npz_is_refused(contents, message):
    np.savez("d.npz", **contents)
    with pytest.raises(ValueError, match=message):
        read("d.npz")


@pytest.mark.parametrize("name", ["x.npz", "x.xlsx", "x.parquet", "x.gz", "x.bz2", "x.xls"])
def test_a_file_that_is_not_what_its_name_says_is_refused(name):
    Path(name).write_text("1,2,3\n")
    with pytest.raises(ValueError, match=name):
        read(name)


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 9, 9), "cut short"), ((2, 60_000, 60_000), "over the limit")]
)
def test_an_idx_header_is_not_taken_on_trust(shape, message):
    Path("images").write_bytes(struct.pack(">4B3I", 0, 0, 8, 3, *shape))
    Path("labels").write_bytes(idx(np.arange(2)))
    with pytest.raises(ValueError, match=message):
        read("images", label="labels")


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_as_scikit_learn_writes_it(zero_based, blobs):
    x, y = blobs[0].clip(0), blobs[1]
    dump_svmlight_file(x, y, "d.txt", zero_based=zero_based, comment="made here")
    samples = read("d.txt")
    np.testing.assert_allclose(samples.x, x)
    Path("new.txt").write_text(f"+1 {2 - zero_based}:5 99:1\n")
    new = read("new.txt", layout=samples.layout)
    assert (new.x.tolist(), new.y.tolist()) == ([[0, 5, 0, 0]], ["1"])


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_for_a_model_trained_on_a_table(zero_based, blobs):
    x, y = blobs
    dump_svmlight_file(x, y, "d.txt", zero_based=zero_based)
    np.testing.assert_allclose(read("d.txt", layout=Layout([0, 2, 3, 4], width=5)).x, x)


@pytest.mark.parametrize(
    ("line", "message"), [("a 1:5 3:1", "add 0:0 or 4:0"), ("a 0:5 4:1", "5 features")]
)
def test_libsvm_that_may_not_fit_a_tables_model_is_refused(line, message):
    Path("d.txt").write_text(line)
    with pytest.raises(ValueError, match=message):
        read("d.txt", layout=Layout([0, 1, 2, 3]))


def test_named_sets_are_read_in_place(digits, tmp_path):
    images, labels = digits[0][:20], digits[1][:20]
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    for part in "train", "t10k":
        (raw / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (raw / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    for name in "usps.bz2", "usps.t.bz2":
        (tmp_path / name).write_bytes(bz2.compress(b"10 1:-1 256:0.5\n"))
    before = sorted(tmp_path.rglob("*"))
    train, test = load_named("fashion_mnist", tmp_path, download=False)
    assert np.array_equal(train.x, images)
    assert np.array_equal(test.y, labels)
    train, _ = load_named("usps", tmp_path, download=False)
    assert (train.x[0, 15, 15], train.y[0]) == (0.5, 9)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_missing_set_is_fetched_through_torchvision_or_explained(monkeypatch, tmp_path):
    def offline(root, train, download):
        (root / ("usps.bz2" if train else "usps.t.bz2")).write_bytes(b"BZh")  # It was cut short.
        raise RuntimeError("no route")

    def online(root, train, download):
        root.mkdir(exist_ok=True)
        (root / ("usps.bz2" if train else "usps.t.bz2")).write_bytes(bz2.compress(b"1 256:1\n"))

    monkeypatch.setattr("torchvision.datasets.USPS", offline)
    with pytest.raises(ValueError, match=r"download failed \(no route\)"):
        load_named("usps", tmp_path)
    assert not any(map(Path.is_file, tmp_path.rglob("*")))
    monkeypatch.setattr("torchvision.datasets.USPS", online)
    assert load_named("usps", tmp_path)[1].x.shape == (1, 16, 16)
    (tmp_path / "USPS" / "usps.bz2").write_bytes(bz2.compress(b"1 256:1\n")[:-5])
    with pytest.raises(ValueError, match="If a download was cut short, delete"):
        load_named("usps", tmp_path)


def test_labels_match_by_value_unless_they_are_names():
    assert match_labels(np.array([7.0, 1.0]), np.array(["+1", "7"])).tolist() == ["7", "+1"]
    assert match_labels(np.array(["007", "1"]), np.array(["1", "7"])).tolist() == ["007", "1"]


def test_labels_that_were_probably_meant_as_one_are_found():
    alike = ["Rose", "rose", "caf\u00e9", "cafe\u0301", "7", "7.0"]
    assert look_alikes([*alike, "007", "a", "A", "tulip"]) == alike


def test_no_file_is_passed_over_in_silence(ink, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("softmmp_torch"), "propagate", True)
    for name, format in {"train/a.ppm": "PPM", "train/b.pnm": "PPM", "test/c.jfif": "JPEG"}.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        grey(ink).save(Path("set", name), format)
    Path("set/test/d.heic").touch()
    assert len(list(read("set").x)) == 3
    assert "Passed over 1 file, such as set/test/d.heic" in caplog.text
    assert "look like splits" in caplog.text


def test_a_mistyped_exif_tag_does_not_matter(ink):
    tags = struct.pack("<2sHIH", b"II", 42, 8, 2) + struct.pack("<HHII", 0x112, 3, 1, 6)
    tags += struct.pack("<HHI4sI", 0x11A, 2, 3, b"72", 0)  # A resolution as text.
    turned(ink).save("a.png", exif=b"Exif\0\0" + tags)
    np.testing.assert_allclose(read_image(Path("a.png")), 255 * ink, atol=0.51)


def test_emnist_comes_upright(digits):
    images = digits[0][:5]
    Path("emnist-images-idx3-ubyte").write_bytes(idx(images.transpose(0, 2, 1)))
    Path("emnist-labels-idx1-ubyte").write_bytes(idx(digits[1][:5]))
    assert np.array_equal(read("emnist-images-idx3-ubyte").x, images)


def test_libsvm_labels_are_numbers():
    Path("d.txt").write_text("+1 1:1\n1 1:2\n1.0 1:3\n-1 1:4\n")
    assert read("d.txt").y.tolist() == ["1", "1", "1", "-1"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [(["1", "-2"], [1, -2]), (["True", "False"], [True, False]), (["007", "1"], ["007", "1"])],
)
def test_labels_keep_their_type(written, meant):
    np.testing.assert_array_equal(typed(np.array(written)), np.array(meant), strict=True)
