"""Generators of the features, images and study files that the speed benchmarks run on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import oodscope.demo
from oodscope import open_study
from oodscope.runtime.parallel import split_into_blocks

THREE_DETECTORS = ["knn-plus", "mahalanobis", "rmd"]
TWELVE_DETECTORS = [
    *THREE_DETECTORS,
    "msp",
    "entropy",
    "isolation-forest",
    "knn-distance",
    "knn-distpred",
    "knn-prediction",
    "ssd-plus",
    "typicality",
    "typicality-mean",
]
SET_NAMES = ("train", "id", "ood")
MAX_CLASSES_WITH_LOGITS = 100
BLOCK_ROWS = 10_000

PHOTOS_PER_SET = 200
# The typical size of an ImageNet image, in pixels.
PHOTO_WIDTH = 500
PHOTO_HEIGHT = 375
SMALL_IMAGE_COUNT = 2048


def write_blobs(
    directory: Path, train: int = 50_000, queries: int = 20_000, width: int = 512, classes: int = 100, rank: int = 0
) -> None:
    """Write Gaussian features for each of `SET_NAMES`, and the study files, to `directory`.

    The queries are divided equally between the ID and OOD sets. The OOD set has its own classes, half as many as the
    ID set. Logits are included for up to `MAX_CLASSES_WITH_LOGITS` classes. If `rank` is not 0, most of the variance
    lies in a subspace of that dimension, as it does for a network's features.
    """
    rng = np.random.default_rng(0)
    latent_dim = rank or width
    total_class_count = classes + classes // 2
    centers = rng.normal(0, 8 / np.sqrt(latent_dim), (total_class_count, latent_dim)).astype(np.float32)
    basis = np.linalg.qr(rng.normal(size=(width, latent_dim))).Q.T.astype(np.float32)
    for set_name, row_count in zip(SET_NAMES, (train, queries // 2, queries // 2), strict=True):
        label_range = (classes, total_class_count) if set_name == "ood" else (0, classes)
        labels = rng.integers(*label_range, size=row_count)
        arrays: dict[str, Any] = {"features": np.empty((row_count, width), np.float32), "labels": labels}
        if classes <= MAX_CLASSES_WITH_LOGITS:
            arrays["logits"] = np.empty((row_count, classes), np.float32)
        for block in split_into_blocks(row_count, BLOCK_ROWS):
            block_labels = labels[block]
            points = centers[block_labels] + rng.standard_normal((len(block_labels), latent_dim), np.float32)
            if "logits" in arrays:
                arrays["logits"][block] = points @ centers[:classes].T / 8
            if rank:
                points = points @ basis + rng.standard_normal((len(points), width), np.float32) / 10
            arrays["features"][block] = points
        np.savez(directory / set_name, **arrays)
    _write_study_files(directory)


def write_study_outputs(directory: Path, study_path: Path, model: str | None) -> None:
    """Write the real outputs of `model` on a study's `train`, `id` and first OOD set, and the study files."""
    pool = open_study(study_path).pool(model=model)
    image_sets = (pool.run.sets["train"], pool.id_set, pool.target_set)
    for set_name, image_set in zip(SET_NAMES, image_sets, strict=True):
        outputs = pool.run.get_outputs(image_set)
        logits = outputs.logits_float64.astype(np.float32)
        labels = np.unique_inverse(image_set.labels).inverse_indices
        np.savez(directory / set_name, features=outputs.features, logits=logits, labels=labels)
    _write_study_files(directory)


def write_images(directory: Path, copy_count: int = 1) -> None:
    """Write two image datasets made from the demo's Fashion-MNIST sample, with each image `copy_count` times.

    `photos/` has 600 noisy JPEG files with ImageNet's typical dimensions and file size. `small.npz` has 2,048 labelled
    images of 32 × 32 pixels.
    """
    rng = np.random.default_rng(0)
    with np.load(Path(oodscope.demo.__file__).with_name("fashion.npz")) as fashion:
        for set_name, images in zip(SET_NAMES, (fashion["train"], fashion["id"], fashion["unseen"]), strict=True):
            set_directory = directory / "photos" / set_name
            set_directory.mkdir(parents=True, exist_ok=True)
            sample = list(rng.permutation(images)[:PHOTOS_PER_SET])
            for index, pixels in enumerate(sample * copy_count):
                enlarged = Image.fromarray(pixels).resize((PHOTO_WIDTH, PHOTO_HEIGHT))
                noise = rng.normal(0, 8, (PHOTO_HEIGHT, PHOTO_WIDTH, 3))
                noisy_pixels = (np.asarray(enlarged)[..., None] + noise).clip(0, 255).astype(np.uint8)
                Image.fromarray(noisy_pixels).save(set_directory / f"{index:03}.jpg", quality=95)

        indices = rng.permutation(len(fashion["train"]))[:SMALL_IMAGE_COUNT]
        small_images = [Image.fromarray(pixels).resize((32, 32)).convert("RGB") for pixels in fashion["train"][indices]]
        labels = np.tile(fashion["train_labels"][indices], copy_count)
        np.savez(directory / "small", images=np.array(small_images * copy_count), labels=labels)


def _write_study_files(directory: Path) -> None:
    """Write `default.toml`, and `three.toml` and `twelve.toml`, which select that many detectors."""
    data_table = '[data]\ntrain = "train.npz"\nid = "id.npz"\nood.ood = "ood.npz"\n'
    (directory / "default.toml").write_text(data_table)
    for study_name, detectors in (("three", THREE_DETECTORS), ("twelve", TWELVE_DETECTORS)):
        (directory / f"{study_name}.toml").write_text(f"{data_table}[detectors]\nuse = {json.dumps(detectors)}")
