from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from softmmp_torch import GradientFeatures, PretrainedFeatures, SoftMMPClassifier, load
from softmmp_torch.devices import exact_convolutions
from softmmp_torch.features import restore_encoder
from softmmp_torch.features.cache import weights_digest
from softmmp_torch.readers.datasets import read_dataset
from softmmp_torch.readers.images import ImageFiles
from softmmp_torch.storage.old_encoders import OLD_ENCODERS, encoder_5_to_6


def small_backbone(seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Conv2d(3, 12, 5, 4), nn.ReLU())
    network.pretrained_cfg = {
        "input_size": (3, 32, 32),
        "crop_pct": 0.8,
        "mean": (0.4,) * 3,
        "std": (0.3,) * 3,
    }
    return network


@pytest.fixture
def photos():
    """Only their tint tells the classes apart."""
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    scenes = (np.uint8(rng.uniform(0, 160, (8, 8, 3)) + 90 * np.eye(3)[k]) for k in labels)
    return [
        Image.fromarray(s).resize(rng.integers(40, 70, 2).tolist(), Image.Resampling.BILINEAR)
        for s in scenes
    ], labels


@pytest.fixture
def hub(monkeypatch):
    """timm hands out a small random network for any of its names. Returns the batches that it has
    seen."""
    timm, batches = pytest.importorskip("timm"), []

    def create_model(name, **options):
        network = small_backbone(create_model.seed)
        network.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
        return network

    create_model.seed = 0
    monkeypatch.setattr(timm, "create_model", create_model)
    return create_model, batches


def test_the_preprocessing_is_torchvisions_whatever_form_an_image_has(photos):
    picture, network = photos[0][0].resize((80, 80)), small_backbone()
    steps = [
        transforms.Resize(40),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize(0.4, 0.3),
    ]
    wanted = nn.functional.normalize(
        network(transforms.Compose(steps)(picture)[None]).mean((2, 3))
    ).detach()
    pixels = np.array(picture)
    for form in picture, pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1):
        np.testing.assert_allclose(PretrainedFeatures(network).transform([form]), wanted, atol=1e-3)


def test_a_backbone_of_ones_own_must_be_handed_to_load(photos, quick):
    model = quick(features=PretrainedFeatures(small_backbone())).fit(*photos)
    model.save("model")
    assert load("model", features=small_backbone()).score(*photos) == 1
    with pytest.raises(ValueError, match="features=backbone"):
        load("model")
    with pytest.raises(ValueError, match="not those"):
        load("model", features=small_backbone(seed=1))


def test_from_a_folder_to_predictions_with_each_image_embedded_once(photos, hub, softmmp):
    for number, (picture, label) in enumerate(zip(*photos, strict=True)):
        (folder := Path("photos", "rgb"[label])).mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{number}.png")
    settings = "features=pretrained", "features.cache=cache", "features.batch_size=16", "max_iter=0"
    assert (
        softmmp("train", "--data", "photos", "--out", "sweep", "-m", *settings, "seed=0,1")[0] == 0
    )
    create_model, batches = hub
    assert (sum(batches), max(batches)) == (60, 16)
    assert (
        softmmp("predict", "sweep/0_seed=0", "photos/g/1.png")[1].splitlines()[1].split(",")[1]
        == "g"
    )
    create_model.seed = 1
    assert (
        "not those that this model was trained on"
        in softmmp("predict", "sweep/0_seed=0", "photos")[2]
    )


@pytest.mark.parametrize("quick", ["softmmp"], indirect=True)  # ECOC's graph has its own test.
def test_the_backbone_is_exported_with_the_model(photos, quick):
    pytest.importorskip("onnxruntime")
    model = quick(features=PretrainedFeatures(small_backbone()), map="plain").fit(*photos)
    assert model.export("model.onnx").largest_difference < 1e-3


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:.", "no_such_model"])
def test_only_timms_own_names_are_loaded(name, photos, hub):
    with pytest.raises(ValueError, match="no model called"):
        PretrainedFeatures(name).transform(photos[0])


def test_a_transformer_is_built_for_the_size_that_is_asked_for(photos, monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **own: create(name, depth=1, **own)
    )
    assert PretrainedFeatures(size=32).transform(photos[0][:2]).shape == (2, 384)


def test_gradient_features_point_out_photographs(photos):
    with pytest.warns(UserWarning, match="features=pretrained"):
        GradientFeatures().fit([np.asarray(picture.convert("L")) for picture in photos[0]])


def test_a_16_bit_picture_from_python_is_not_white():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    picture = PretrainedFeatures().picture(Image.fromarray(levels * 257))
    assert np.array_equal(np.asarray(picture)[..., 0], levels)


def thermal_images(dtype=np.uint16):
    """Only their brightness tells the classes apart. The first has a hot pixel."""
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(0, 100, (40, 16, 16))
    levels = (7000 + 155 * labels[:, None, None] + noise).astype(dtype)
    levels[:, 0, :4] = 7000 + 155 * labels[:, None] + [0, 0, 100, 100]
    levels[0, 5, 5] = 65535
    return levels, labels


@pytest.mark.parametrize("form", ["png", "tif", "pictures", "array", "tensor", "dataset"])
def test_deep_images_share_one_scale_that_the_model_keeps(form):
    levels, labels = thermal_images(np.float32 if form == "tif" else np.uint16)
    pictures = list(map(Image.fromarray, levels))
    images = {"pictures": pictures, "array": levels, "tensor": torch.from_numpy(levels)}.get(form)
    if form == "dataset":
        images = read_dataset(pictures)[0]
    elif images is None:
        images = ImageFiles([f"{n}.{form}" for n in range(40)], in_colour=True)
        for picture, path in zip(pictures, images.paths, strict=True):
            picture.save(path)
    settings = {"max_iter": 0, "map": "plain", "validation_fraction": 0.5, "random_state": 0}
    features = PretrainedFeatures(small_backbone())
    SoftMMPClassifier(features=features, **settings).fit(images, labels).save("model")
    model = load("model", features=small_backbone())
    for row in 1, 2:
        seen = np.asarray(model.encoder_.picture(images[row]))[..., 0]
        np.testing.assert_array_equal(seen, levels[row] - 7000)
        assert model.predict(images[row : row + 1]) == labels[row]


def test_a_model_of_version_5_still_stretches_as_it_was_trained_to():
    network = small_backbone()
    plain = PretrainedFeatures(network).to_plain()
    del plain["level_range"]
    encoder = restore_encoder(encoder_5_to_6(plain), network, OLD_ENCODERS)
    picture = encoder.picture(Image.fromarray(thermal_images()[0][1]))
    assert picture.getextrema()[0] == (0, 255)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.bfloat16]
)
def test_a_buffer_of_any_layout_and_type_counts_in_the_digest(convert):
    def digest(matrix):
        network = small_backbone()
        network.register_buffer("graph", convert(matrix))
        return weights_digest(network), PretrainedFeatures(network).backbone_.digest

    first, same, *others = map(
        digest, [torch.eye(3), torch.eye(3), 2 * torch.eye(3), torch.eye(3).flip(0)]
    )
    assert first == same
    assert not set(first) & {each for other in others for each in other}


@pytest.mark.parametrize("conv", [None, "ieee", "none"])
def test_a_backbone_may_use_cudnns_flags_while_tf32_is_off(conv, request):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    if conv:
        cudnn.conv.fp32_precision = conv
    with exact_convolutions(SimpleNamespace(is_cuda=True)):
        assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (False, "ieee")
        with cudnn.flags(enabled=False):
            pass
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (conv or "tf32", "tf32")
    assert conv or cudnn.allow_tf32


@pytest.mark.parametrize(
    "own",
    [
        {"crop_mode": "squash"},
        {"crop_mode": "border"},
        {"input_size": (3, 24, 40)},
        {"crop_pct": 1.15},
    ],
    ids=str,
)
def test_a_backbone_gets_the_transform_that_timm_would_give_it(own, photos):
    timm, network = pytest.importorskip("timm"), small_backbone()
    network.pretrained_cfg |= {"interpolation": "bicubic"} | own
    picture = photos[0][0].resize((90, 50))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    wanted = nn.functional.normalize(network(transform(picture)[None]).mean((2, 3))).detach()
    np.testing.assert_allclose(PretrainedFeatures(network).transform([picture]), wanted, atol=1e-5)


def test_an_exported_graph_is_told_how_to_crop():
    network = small_backbone()
    network.pretrained_cfg |= {"crop_mode": "squash", "input_size": (3, 24, 40), "crop_pct": 0.5}
    told = PretrainedFeatures(network).graph().description
    assert (told["crop_mode"], told["resize"], told["crop"]) == ("squash", [48, 80], [24, 40])


def test_a_long_strip_is_not_blown_up():
    strip = np.zeros((1, 3_000_000, 3), np.uint8)
    strip[:, 1_499_990:1_500_010] = 200
    seen, wanted = PretrainedFeatures(small_backbone()).transform(
        [strip, np.full((9, 9, 3), 200, np.uint8)]
    )
    np.testing.assert_allclose(seen, wanted, atol=1e-5)


def test_a_version_2_model_keeps_its_crop_and_its_answers(photos):
    network, stored = small_backbone(), Path(__file__).parents[1] / "stored"
    network.load_state_dict(safetensors.torch.load_file(stored / "v2-photos-backbone.safetensors"))
    network.pretrained_cfg |= {"crop_mode": "squash"}
    load(stored / "v2-photos.safetensors", features=network).save("again")
    confidence = load("again", features=network).confidence(photos[0][:4])
    np.testing.assert_allclose(confidence, [0.9836, 0.9801, 0.9862, 0.9654], atol=1e-3)
