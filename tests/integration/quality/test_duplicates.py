"""Duplicates within one set, and leakage between sets."""

import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy.ndimage import gaussian_filter

from oodscope import analysis, check, open_study
from oodscope.data import ImageSet
from support.factories import write_head_model, write_study

EXPECTED_LEAK = 'Leak: 24 of the 64 images of "id" are in "train" too (4 exact and 20 near duplicates).'

EDITS = {
    "lossless": lambda image: image,
    "resized": lambda image: ImageOps.scale(image, 0.7),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: ImageOps.crop(image, 4),
    "rotated": lambda image: image.rotate(90, expand=True),
    "tilted": lambda image: image.rotate(4, Image.Resampling.BICUBIC),
}


def generate_photo(seed, size=(80, 64)):
    """Return coloured noise with structure at several scales."""
    noise = np.random.default_rng(seed).normal(size=(3, size[1], size[0], 3))
    pixels = np.zeros(noise.shape[1:])
    for sigma, layer in zip((1, 3, 8), noise, strict=True):
        pixels += sigma * gaussian_filter(layer, (sigma, sigma, 1))
    return Image.fromarray(np.clip(128 + 40 * pixels / pixels.std(), 0, 255).astype(np.uint8))


def generate_form(seed):
    form = Image.new("RGB", (400, 500), "white")
    draw = ImageDraw.Draw(form)
    font = ImageFont.load_default(11)
    rng = np.random.default_rng(seed)
    draw.rectangle((20, 15, 380, 50), "navy")
    for top in range(70, 460, 65):
        draw.rectangle((20, top, 300, top + 40), outline="black", width=2)
        draw.text((30, top + 14), f"Account {rng.integers(10**8)}", "black", font)
    return form


def save_images(directory, images_by_name):
    for name, image in images_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name, quality=85)


def find_duplicates(directory):
    """Return the image to keep for each duplicate that `check` lists in `directory / "train"`."""
    study = write_study(directory, 'train = "train"\nid = "train"', write_head_model(directory))
    duplicates = check(study).query("problem == 'duplicate'")
    return dict(zip(duplicates["image"], duplicates["suggestion"], strict=True))


def save_originals(directory, images_by_name):
    """Save the images with the earliest modification time, so that `check` prefers them to their duplicates."""
    save_images(directory, images_by_name)
    for name in images_by_name:
        os.utime(directory / name, (0, 0))


@pytest.mark.parametrize(("photo_count", "qualities"), [(48, [80]), (2, range(60, 96, 3))])
def test_check_finds_every_duplicate_when_all_images_have_one(tmp_path, photo_count, qualities):
    photos = {f"{seed}.png": generate_photo(seed) for seed in range(photo_count)}
    save_originals(tmp_path / "train", photos)
    expected = {}
    for name, photo in photos.items():
        for quality in qualities:
            photo.save(tmp_path / "train" / f"{name}-{quality}.jpg", quality=quality)
            expected[f"{name}-{quality}.jpg"] = name
    assert find_duplicates(tmp_path) == expected


@pytest.mark.parametrize("copy_count", [1, 5])
def test_check_finds_every_duplicate_feature_vector_when_all_have_one(tmp_path, copy_count):
    rng = np.random.default_rng(0)
    features = np.tile(rng.normal(size=(48, 32)), (copy_count + 1, 1))
    np.savez(tmp_path / "set.npz", features=features + rng.normal(0, 0.02, features.shape))
    duplicates = check(tmp_path / "set.npz", tmp_path / "cache").query("problem == 'duplicate'")
    expected = {f"set.npz#{row}": f"set.npz#{row % 48}" for row in range(48, len(features))}
    assert dict(zip(duplicates["image"], duplicates["suggestion"], strict=True)) == expected


def test_check_lists_reencoded_form_but_not_forms_with_different_text(tmp_path):
    save_originals(tmp_path / "train", {f"{seed}.png": generate_form(seed) for seed in range(12)})
    save_images(tmp_path / "train", {"reencoded.jpg": generate_form(3)})
    save_images(tmp_path / "train", {f"photo-{seed}.png": generate_photo(seed) for seed in range(20)})
    assert find_duplicates(tmp_path) == {"reencoded.jpg": "3.png"}


def test_check_distinguishes_white_drawings_on_transparent_background(tmp_path):
    drawings = {f"{side_count}.png": Image.new("RGBA", (96, 96), (255, 255, 255, 0)) for side_count in range(3, 13)}
    for side_count, drawing in enumerate(drawings.values(), start=3):
        ImageDraw.Draw(drawing).regular_polygon((48, 48, 40), side_count, outline="white", width=3)
    save_images(tmp_path / "train", drawings)
    assert find_duplicates(tmp_path) == {}


def test_check_distinguishes_images_by_local_defect_or_color(tmp_path):
    photos = {f"{seed}.png": generate_photo(seed, (160, 160)) for seed in range(8)}
    photos["defect.png"] = photos["0.png"].copy()
    ImageDraw.Draw(photos["defect.png"]).circle((60, 90), 3, "black")
    for color in ("#e06060", "#40a0e0"):
        photos[f"{color}.png"] = ImageOps.colorize(generate_photo(9).convert("L"), "black", "white", color)
    save_images(tmp_path / "train", photos)
    assert find_duplicates(tmp_path) == {}


@pytest.mark.parametrize("class_size", [4, 20])
def test_check_lists_mislabelled_duplicate_even_if_older(tmp_path, class_size):
    photos = {
        f"{color}/{index}.png": ImageOps.colorize(generate_photo([len(color), index]).convert("L"), "black", color)
        for color in ("red", "blue")
        for index in range(class_size)
    }
    save_images(tmp_path / "train", photos)
    original_names = {"blue/mislabelled.png": "red/0.png", "red/mislabelled.png": "blue/0.png"}
    save_originals(tmp_path / "train", {name: photos[original_name] for name, original_name in original_names.items()})
    assert find_duplicates(tmp_path) == original_names


@pytest.fixture(scope="module")
def leaking_study(tmp_path_factory):
    """Return a study whose `id` has 40 new photos and 4 training photos under each of `EDITS`."""
    directory = tmp_path_factory.mktemp("leakage")
    save_images(directory / "train", {f"{seed % 2}/{seed}.png": generate_photo(seed) for seed in range(60)})
    save_images(directory / "id", {f"{seed % 2}/{seed}.png": generate_photo(seed) for seed in range(100, 140)})
    for seed, name in enumerate(list(EDITS) * 4):
        suffix = "bmp" if name == "lossless" else "jpg"
        save_images(directory / "id", {f"{seed % 2}/{seed}.{suffix}": EDITS[name](generate_photo(seed))})
    for name, seeds in (("far", range(200, 220)), ("incoming", range(300, 320))):
        save_images(directory / name, {f"{seed}.png": generate_photo(seed) for seed in seeds})
    sets = 'train = "train"\nid = "id"\nood.far = "far"\naudit.incoming = "incoming"'
    return write_study(directory, sets, f'{write_head_model(directory)}[detectors]\nuse = ["msp", "knn-distance"]')


def test_data_check_pairs_each_edited_training_photo_with_its_original(leaking_study):
    results = open_study(leaking_study)
    duplicates = analysis.data_check(results).duplicates
    pairs = {
        (results.sets[name].image_names[index], results.sets[reference_name].image_names[reference_index], is_exact)
        for name, index, reference_name, reference_index, is_exact in duplicates.itertuples(index=False)
    }
    assert pairs == {
        (f"{seed % 2}/{seed}.{'jpg' if seed % 6 else 'bmp'}", f"{seed % 2}/{seed}.png", seed % 6 == 0)
        for seed in range(24)
    }


@pytest.mark.parametrize(
    "arguments",
    [["table"], ["compare", "msp"], ["audit"], ["export", "scores.csv"], ["guard", "saved-guard"]],
    ids=" ".join,
)
def test_commands_report_leak_once(cli, leaking_study, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    completed = cli(arguments[0], leaking_study, *arguments[1:])
    assert completed.returncode == 0
    assert completed.stderr.count(EXPECTED_LEAK) == 1


@pytest.mark.parametrize("method_name", ["table", "pool", "scores", "flag"])
def test_results_methods_report_leak(leaking_study, capsys, method_name):
    getattr(open_study(leaking_study), method_name)()
    assert EXPECTED_LEAK in capsys.readouterr().err


@pytest.mark.parametrize("table_format", ["text", "markdown", "latex", "csv", "json"])
def test_formatted_table_contains_leak_warning(leaking_study, table_format):
    assert "Leak: 24 of the 64 images" in open_study(leaking_study).formatted_table(table_format)


def test_cached_leak_check_decodes_no_images(leaking_study, monkeypatch):
    open_study(leaking_study).table()
    monkeypatch.delattr(ImageSet, "load_image")
    assert "Leak: 24 of the 64 images" in open_study(leaking_study).formatted_table()
