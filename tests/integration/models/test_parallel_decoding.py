"""Worker processes and the scan's input buffer give the same pixels and records as decoding in one process."""

import os
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
import timm
from numpy.testing import assert_array_equal
from PIL import Image

from oodscope import OodscopeError, open_study
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source, parallel_decoding, scan
from oodscope.data.decoding.resize import Resize
from oodscope.data.input_buffer import create_input_buffer
from oodscope.data.source import FileSource
from oodscope.models.inference import pixels
from oodscope.models.inference.pixels import read_pixels
from oodscope.runtime import memory
from support.factories import write_image_study
from support.networks import own_weights

RESIZE = Resize(48, 0.875, "bicubic")
HIGH_BIT_DEPTH_NAME = "sixteen_bits.png"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoding") / "images"
    directory.mkdir()
    rng = np.random.default_rng(0)
    # The scan decodes these JPEGs at full size, at a smaller size than the network's, and at the same reduced size.
    for index, shape in enumerate([(60, 90), (150, 130), (200, 240)] * 12):
        image = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8))
        image.save(directory / f"{index}.{'png' if index % 4 == 0 else 'jpg'}")
    Image.fromarray(rng.integers(0, 4096, (50, 50), np.uint16)).save(directory / HIGH_BIT_DEPTH_NAME)
    (directory / "truncated.jpg").write_bytes((directory / "1.jpg").read_bytes()[:2000])
    with zipfile.ZipFile(directory.with_suffix(".zip"), "w") as archive:
        for path in directory.iterdir():
            archive.write(path, path.name)
    return directory


@pytest.fixture
def enable_workers(monkeypatch):
    def enable():
        monkeypatch.setattr(parallel_decoding, "_WORKER_COUNT", 2)
        monkeypatch.setattr(parallel_decoding, "MIN_WORKER_COUNT", 2)
        monkeypatch.setattr(parallel_decoding, "MIN_WORKER_IMAGE_COUNT", 1)
        monkeypatch.setattr(scan, "import_in_background", lambda _: nullcontext())

    return enable


def open_set(path, cache_directory):
    spec = SetSpec(path=str(path))
    return ImageSet("train", "train", open_source(spec, path.parent, CacheStore(cache_directory), "train"), spec)


def load_pixels_sequentially(images):
    return np.stack([RESIZE(images.load_image(index, RESIZE.short_side)) for index in range(len(images))])


@pytest.mark.parametrize("suffix", ["", ".zip"])
def test_workers_match_sequential_decoding(image_directory, tmp_path, monkeypatch, enable_workers, suffix):
    expected_images = open_set(image_directory.with_suffix(suffix), tmp_path / "expected")
    expected_pixels = load_pixels_sequentially(expected_images)
    expected_scan = expected_images.scan
    enable_workers()
    images = open_set(image_directory.with_suffix(suffix), tmp_path / "actual")
    monkeypatch.setattr(images.source, "open", lambda _: pytest.fail("an image was decoded in this process"))
    for field in expected_scan.list_fields():
        assert_array_equal(images.scan.read(field), expected_scan.read(field))
    assert [name for name, _ in images.skipped_files] == ["truncated.jpg"]
    indices = np.random.default_rng(0).permutation(len(images))
    assert_array_equal(read_pixels(images, RESIZE, True, indices), expected_pixels[indices])


@pytest.mark.parametrize("has_free_memory", [True, False])
def test_scan_buffers_inputs_if_memory_is_free(image_directory, tmp_path, monkeypatch, enable_workers, has_free_memory):
    enable_workers()
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 2**30 if has_free_memory else 2**16)
    images = open_set(image_directory, tmp_path)
    create_input_buffer(images.store, RESIZE)
    expected_pixels = load_pixels_sequentially(images)
    indices = np.arange(len(images))
    assert read_pixels(images, Resize(16, None, "bicubic"), False, indices).shape == (len(images), 16, 16, 3)
    opened_names = []

    def record_open(row):
        opened_names.append(images.source.files[row].name)
        return FileSource.open(images.source, row)

    monkeypatch.setattr(images.source, "open", record_open)
    assert_array_equal(read_pixels(images, RESIZE, False, indices), expected_pixels)
    # The pixel range of a 16-bit image is known only after the scan.
    assert opened_names == ([HIGH_BIT_DEPTH_NAME] if has_free_memory else images.image_names.tolist())


def test_study_on_cuda_machine_embeds_from_scan(tmp_path, monkeypatch, enable_workers):
    weights_toml = own_weights(tmp_path, timm.create_model("test_resnet", num_classes=0))
    study_path = write_image_study(tmp_path, f"[models.m]\nbackbone = 'test_resnet'\n{weights_toml}", count=4)
    expected_results = open_study(study_path, tmp_path / "expected")
    expected_features = expected_results.model_run().get_outputs(expected_results.sets["id"]).features
    enable_workers()
    monkeypatch.setattr(pixels, "may_use_cuda", lambda: True)
    monkeypatch.setattr(FileSource, "open", lambda *_: pytest.fail("an image was decoded outside the scan"))
    results = open_study(study_path, tmp_path / "actual")
    assert_array_equal(results.model_run().get_outputs(results.sets["id"]).features, expected_features)


def test_workers_accept_touched_file_and_reject_changed_file(tmp_path, enable_workers):
    enable_workers()
    directory = tmp_path / "images"
    directory.mkdir()
    for color in ("red", "blue"):
        Image.new("RGB", (8, 8), color).save(directory / f"{color}.png")
    images = open_set(directory, tmp_path / "cache")
    expected_pixels = load_pixels_sequentially(images)
    os.utime(directory / "red.png", (0, 0))
    assert_array_equal(read_pixels(images, RESIZE, True, np.arange(2)), expected_pixels)
    Image.new("RGB", (8, 8), "green").save(directory / "red.png")
    with pytest.raises(OodscopeError, match=r"red\.png was changed"):
        read_pixels(images, RESIZE, True, np.arange(2))
