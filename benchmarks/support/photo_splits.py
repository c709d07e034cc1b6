"""Split a photo dataset, with one subdirectory per class, into a study in which some classes are held out."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from oodscope import Results, open_study

FALSE_POSITIVE_RATE = 0.05
FAR_OOD_COUNT = 100
NEAR_DUPLICATE_GROUP_COUNT = 20
NEAR_DUPLICATE_GROUP_SIZE = 6
STUDY_TEMPLATE = """
[data]
train = "train.csv"
id = "id.csv"
ood = {{ {ood_entries} }}

{model_tables}
"""
DEFAULT_MODEL_TABLES = '[models.default]\n\n[models.frozen]\nfit = "probe"'


@dataclass(frozen=True)
class PhotoSplit:
    """A study, and the photos that audit sets are drawn from.

    Attributes:
        results: The study. `train` has three fifths of the ID classes' photos, and `id` has one fifth.
        inlier_paths: The remaining fifth of the ID classes' photos.
        held_out_paths: The photos of the held-out classes.
    """

    results: Results
    inlier_paths: list[Path]
    held_out_paths: list[Path]

    def write_audit_set(self, name: str, paths: Sequence[Path]) -> Path:
        """List `paths` in `NAME.csv` in the study's directory, and return that file's path."""
        return write_image_list(self.results.study.directory / f"{name}.csv", paths)


def compute_outlier_count(prevalence: float, inlier_count: int) -> int:
    """Return the number of outliers, at least 1, that gives `prevalence` when added to `inlier_count` inliers."""
    return max(1, round(inlier_count * prevalence / (1 - prevalence)))


def list_photos(*dataset_directories: Path) -> list[Path]:
    """Return the absolute paths of the images in the class subdirectories, sorted within each dataset."""
    extensions = Image.registered_extensions()
    paths = []
    for directory in dataset_directories:
        paths += sorted(path for path in directory.resolve().glob("*/*") if path.suffix.lower() in extensions)
    return paths


def shuffle_paths(paths: Sequence[Path], rng: np.random.Generator) -> list[Path]:
    """Return `paths` in a random order."""
    return [paths[index] for index in rng.permutation(len(paths))]


def write_image_list(csv_path: Path, image_paths: Sequence[Path]) -> Path:
    """Write `image_paths` to `csv_path`, each labelled with its directory's name, and return `csv_path`."""
    with csv_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "label"))
        writer.writerows((path, path.parent.name) for path in image_paths)
    return csv_path


def create_split(
    directory: Path,
    other_directories: Sequence[Path],
    seed: int,
    work_directory: Path,
    model_tables: str = DEFAULT_MODEL_TABLES,
) -> PhotoSplit:
    """Hold out a random third of the classes in `directory`, and write the study under `work_directory`.

    The study's OOD sets are `inliers` (ID photos), `held-out` and, if there are `other_directories`, `far`.
    """
    rng = np.random.default_rng(seed)
    photos = list_photos(directory)
    classes = rng.permutation(sorted({path.parent.name for path in photos})).tolist()
    held_out_classes = classes[: max(1, round(len(classes) / 3))]
    photos = shuffle_paths(photos, rng)
    id_photos = [path for path in photos if path.parent.name not in held_out_classes]
    fifth = len(id_photos) // 5
    id_sets = {"id": id_photos[fifth : 2 * fifth], "train": id_photos[2 * fifth :]}
    ood_sets = {
        "inliers": id_photos[:fifth],
        "held-out": [path for path in photos if path.parent.name in held_out_classes],
    }
    far_photos = list_photos(*other_directories)
    if far_photos:
        ood_sets["far"] = shuffle_paths(far_photos, rng)[:FAR_OOD_COUNT]

    study_directory = work_directory / f"{directory.name}-{seed}"
    study_directory.mkdir(parents=True, exist_ok=True)
    for set_name, paths in (id_sets | ood_sets).items():
        write_image_list(study_directory / f"{set_name}.csv", paths)
    # The inliers are listed as an OOD set, although they have the training classes.
    ood_entries = ", ".join(f'{name} = {{ path = "{name}.csv", allow_shared_classes = true }}' for name in ood_sets)
    study_path = study_directory / "study.toml"
    study_path.write_text(STUDY_TEMPLATE.format(ood_entries=ood_entries, model_tables=model_tables))
    results = open_study(study_path, work_directory / "cache")
    return PhotoSplit(results, ood_sets["inliers"], ood_sets["held-out"])


def write_near_duplicates(split: PhotoSplit) -> Path:
    """Write slightly rotated, cropped and brightened copies of some inliers of `split`, and return their directory."""
    rng = np.random.default_rng(0)
    output_directory = split.results.study.directory / "near-duplicates"
    output_directory.mkdir(exist_ok=True)
    for group_index, path in enumerate(split.inlier_paths[:NEAR_DUPLICATE_GROUP_COUNT]):
        photo = Image.open(path).convert("RGB")
        for copy_index in range(NEAR_DUPLICATE_GROUP_SIZE):
            crop_fraction, brightness, angle_degrees = rng.uniform([0.88, 0.92, -2], [0.95, 1.08, 2])
            top_left = (1 - crop_fraction) * rng.uniform(0.3, 0.7, 2) * photo.size
            bottom_right = top_left + crop_fraction * np.array(photo.size)
            cropped = photo.rotate(angle_degrees, Image.Resampling.BICUBIC).crop((*top_left, *bottom_right))
            brightened = ImageEnhance.Brightness(cropped).enhance(brightness)
            brightened.save(output_directory / f"{group_index}-{copy_index}.jpg", quality=95)
    return output_directory
