"""The sets of `demo.toml`: a sample of Fashion-MNIST as ID data, against printed digits and patches of photographs.

The `camera` and `date` columns are simulated. They are random, and the images of one camera are then made hazy.
"""

import shutil
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oodscope.runtime.lazy_array import Array

IMAGE_SIDE_PIXELS = 28
CROP_SIDE_PIXELS = 200
# A digit is drawn at this size and then reduced, which smooths its edges.
DIGIT_CANVAS_SIDE_PIXELS = 84
# These sizes determine how soon the first chart appears.
ID_SET_SIZE = 1000
NEAR_OOD_SET_SIZE = 400
FAR_OOD_SET_SIZE = 250
# The two photographs together give one OOD set, and four spare patches.
PATCHES_PER_PHOTO = FAR_OOD_SET_SIZE // 2 + 2
CAMERA_PROBABILITIES = {"A": 0.3, "B": 0.25, "C": 0.08, "D": 0.22, "E": 0.15}
HAZY_CAMERA = "C"
# The fraction of white that haze mixes into each pixel.
HAZE_OPACITY = 0.09
FIRST_DATE = np.datetime64("2026-03-02")
DAY_COUNT = 28
_PACKAGE_DIRECTORY = Path(__file__).parent


def write_fashion_sets(output_directory: Path) -> None:
    """Write each set as an .npz file."""
    shutil.copy(_PACKAGE_DIRECTORY / "FASHION-MNIST-LICENSE", output_directory)
    rng = np.random.default_rng(0)
    with np.load(_PACKAGE_DIRECTORY / "fashion.npz") as file:
        fashion = dict(file)
    class_names = fashion["classes"]
    # The names of the shipped weights files depend on these pixels and labels.
    np.savez(output_directory / "train", images=fashion["train"], labels=class_names[fashion["train_labels"]])

    digit_labels = np.arange(FAR_OOD_SET_SIZE) % 10
    patches = _sample_photo_patches(rng)
    test_sets = {
        "id": (fashion["id"][:ID_SET_SIZE], class_names[fashion["id_labels"][:ID_SET_SIZE]]),
        "unseen": (fashion["unseen"][:NEAR_OOD_SET_SIZE], class_names[fashion["unseen_labels"][:NEAR_OOD_SET_SIZE]]),
        "digits": (_draw_digits(digit_labels.tolist(), rng), digit_labels),
        "photos": (patches[:FAR_OOD_SET_SIZE], np.resize(["temple", "flower"], FAR_OOD_SET_SIZE)),
    }
    for name, (images, labels) in test_sets.items():
        camera_images, cameras = _simulate_cameras(images, rng)
        dates = FIRST_DATE + rng.integers(DAY_COUNT, size=len(images))
        np.savez(output_directory / name, images=camera_images, labels=labels, camera=cameras, date=dates)

    # The audit sets share no image with the other sets.
    id_images = fashion["incoming"]
    blank_scans = rng.normal(235, 2, (3, IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS)).astype(np.uint8)
    outliers = [fashion["strangers"], _draw_digits([4, 7], rng), patches[FAR_OOD_SET_SIZE:][:2], blank_scans]
    audit_sets = {
        "monday": [id_images[:100], *outliers],
        "tuesday": [id_images[100:200], _draw_digits([0] * 25, rng)],  # A novel class.
        "wednesday": [(0.75 * id_images[200:]).astype(np.uint8)],  # Covariate shift.
    }
    for name, parts in audit_sets.items():
        camera_images, cameras = _simulate_cameras(rng.permutation(np.concatenate(parts)), rng)
        np.savez(output_directory / name, images=camera_images, camera=cameras)


def _simulate_cameras(images: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Assign a random camera to each image. Return the images, with haze for `HAZY_CAMERA`, and the cameras."""
    cameras = rng.choice(list(CAMERA_PROBABILITIES), len(images), p=list(CAMERA_PROBABILITIES.values()))
    camera_images = images.copy()
    is_hazy = cameras == HAZY_CAMERA
    camera_images[is_hazy] = (1 - HAZE_OPACITY) * images[is_hazy] + HAZE_OPACITY * 255
    return camera_images, cameras


def _draw_digits(digits: list[int], rng: np.random.Generator) -> Array:
    """Return an image of each of `digits`, with a random size, position, brightness and rotation."""
    images = []
    for digit in digits:
        canvas = Image.new("L", (DIGIT_CANVAS_SIDE_PIXELS, DIGIT_CANVAS_SIDE_PIXELS))
        center = DIGIT_CANVAS_SIDE_PIXELS / 2 + rng.uniform(-4, 4, 2)
        font = ImageFont.load_default(int(rng.integers(76, 88)))
        brightness = int(rng.integers(215, 256))
        draw = ImageDraw.Draw(canvas)
        draw.text(tuple(center), str(digit), brightness, font, anchor="mm", stroke_width=2)
        images.append(_resize_image(canvas.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)))
    return np.array(images)


def _sample_photo_patches(rng: np.random.Generator) -> Array:
    """Return patches that alternate between scikit-learn's two photographs."""
    # Importing scikit-learn for its `load_sample_images` would delay the first chart by seconds.
    photo_directory = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images")))
    photos = [Image.open(photo_directory / name).convert("L") for name in ("china.jpg", "flower.jpg")]
    patches_by_photo = [_sample_patches(photo, PATCHES_PER_PHOTO, rng) for photo in photos]
    return np.stack(patches_by_photo, axis=1).reshape(-1, IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS)


def _sample_patches(photo: Image.Image, count: int, rng: np.random.Generator) -> Array:
    """Return `count` random crops of `photo`, shape (count, 28, 28).

    They are the higher-contrast half of twice as many, since a patch of sky looks like an image that failed to load.
    """
    corners = rng.integers(0, np.array(photo.size) - CROP_SIDE_PIXELS, (2 * count, 2)).tolist()
    crops = [photo.crop((left, top, left + CROP_SIDE_PIXELS, top + CROP_SIDE_PIXELS)) for left, top in corners]
    patches = np.array([_resize_image(crop) for crop in crops])
    contrast_order = np.argsort(patches.std(axis=(1, 2)))
    return patches[np.sort(contrast_order[count:])]


def _resize_image(image: Image.Image) -> Array:
    return np.asarray(image.resize((IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS), Image.Resampling.BICUBIC))
