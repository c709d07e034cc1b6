"""Measure how well `patch-knn` detects and localizes defects, against image-level detectors.

Each split trains on 60% of the defect-free images, and holds out the rest. The pixel AUROC is computed over the
held-out and defective images together, with anomaly maps and masks resized to one size.

The mask of `DEFECT/a.jpg` is the file under --masks whose stem is `a` or `a_mask`. If --masks has a subdirectory named
DEFECT, the mask is in that subdirectory.
"""

import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.support.command_line import create_parser
from oodscope import evaluate, open_study
from oodscope.detectors import scoring
from oodscope.detectors.distance.patch_knn import PatchKnn
from oodscope.experiment import Pool
from oodscope.runtime.lazy_array import Array

TRAIN_FRACTION = 0.6
# The width and height, in pixels, at which anomaly maps are compared with masks.
MASK_SIZE = (192, 192)
IMAGE_LEVEL_DETECTORS = ["knn-combined", "knn-distance", "ssd-plus"]


def assign_groups(paths: list[Path], max_number_gap: int | None) -> Array:
    """Return a group index per path, so that images of the same physical part share a group.

    Files are grouped if the last numbers in their names differ by at most `max_number_gap`. With None, each file is
    its own group.
    """
    if max_number_gap is None:
        return np.arange(len(paths))
    numbers = np.array([int(re.findall(r"\d+", path.stem)[-1]) for path in paths])
    sorted_numbers = np.sort(numbers)
    group_starts = sorted_numbers[1:][np.diff(sorted_numbers) > max_number_gap]
    return np.searchsorted(group_starts, numbers, side="right")


def write_split(directory: Path, normal_directory: Path, max_number_gap: int | None, seed: int) -> None:
    """Copy the images in `normal_directory` to `train` and `id` in `directory`, keeping each group in one set."""
    paths = sorted(normal_directory.iterdir())
    groups = assign_groups(paths, max_number_gap)
    group_count = groups.max() + 1
    group_ranks = np.random.default_rng(seed).permutation(group_count)
    is_train = group_ranks[groups] < TRAIN_FRACTION * group_count
    for set_name, is_member in (("train", is_train), ("id", ~is_train)):
        (directory / set_name).mkdir()
        for index in np.flatnonzero(is_member):
            shutil.copy(paths[index], directory / set_name)


def write_study(directory: Path, defect_directories: list[Path], backbone: str | None) -> Path:
    """Copy `defect_directories` to `directory` as the OOD set, write the study file there, and return its path."""
    for defect_directory in defect_directories:
        shutil.copytree(defect_directory, directory / "defects" / defect_directory.name)
    study_text = '[data]\ntrain = "train"\nid = "id"\nood.defects = "defects"\n'
    if backbone:
        study_text += f'[models.custom]\nbackbone = "{backbone}"\n'
    study_path = directory / "study.toml"
    study_path.write_text(study_text)
    return study_path


def read_mask(image_path: Path, mask_directory: Path) -> Array:
    """Return the boolean defect mask of the image at `image_path`, resized to `MASK_SIZE`."""
    defect_subdirectory = mask_directory / image_path.parent.name
    search_directory = defect_subdirectory if defect_subdirectory.is_dir() else mask_directory
    mask_stems = (image_path.stem, f"{image_path.stem}_mask")
    mask_path = next(path for path in search_directory.iterdir() if path.stem in mask_stems)
    mask = Image.open(mask_path).convert("L").resize(MASK_SIZE, Image.Resampling.BOX)
    return np.asarray(mask) > 127


def compute_pixel_auroc(pool: Pool, mask_directory: Path) -> float:
    """Return the AUROC of `patch-knn` over all pixels of `pool`."""
    detector = scoring.fit_detector(PatchKnn(), pool.reference)
    anomaly_maps = []
    for index in range(len(pool)):
        anomaly_map = Image.fromarray(detector.compute_anomaly_map(pool.outputs, index))
        anomaly_maps.append(np.asarray(anomaly_map.resize(MASK_SIZE, Image.Resampling.BILINEAR)))
    pixel_scores = np.stack(anomaly_maps)
    is_defect = np.zeros(pixel_scores.shape, bool)
    is_defect[pool.is_target] = [read_mask(Path(name), mask_directory) for name in pool.target_set.image_names]
    return evaluate(pixel_scores[~is_defect], pixel_scores[is_defect])["auroc"]


def evaluate_detectors(study_path: Path, mask_directory: Path | None) -> list[dict[str, Any]]:
    """Return one row per detector. Its CPU time is per image of the study, and includes the forward passes."""
    results = open_study(study_path, study_path.parent / "cache")
    start_time = time.process_time()
    pool = results.pool()
    embedding_seconds = time.process_time() - start_time
    image_count = len(pool) + len(pool.train_set)
    defect_types = pool.target_set.labels

    rows = []
    for name in dict.fromkeys([pool.run.default_detector.label, *IMAGE_LEVEL_DETECTORS, PatchKnn.name]):
        start_time = time.process_time()
        id_scores, defect_scores = pool.split(pool.scores(name))
        seconds = embedding_seconds + time.process_time() - start_time
        row: dict[str, Any] = {"detector": name, "image AUROC": evaluate(id_scores, defect_scores)["auroc"]}
        for defect_type in np.unique(defect_types):
            row[defect_type] = evaluate(id_scores, defect_scores[defect_types == defect_type])["auroc"]
        row["CPU ms per image"] = 1000 * seconds / image_count
        if mask_directory and name == PatchKnn.name:
            row["pixel AUROC"] = compute_pixel_auroc(pool, mask_directory)
        rows.append(row)
    return rows


def main() -> None:
    """Print each detector's mean metrics over the splits."""
    parser = create_parser(__doc__)
    parser.add_argument("normal_directory", type=Path, help="the defect-free images")
    parser.add_argument("defect_directories", type=Path, nargs="+", help="one directory of images per defect type")
    parser.add_argument("--masks", type=Path, help="the directory of defect masks")
    parser.add_argument(
        "--same-within",
        type=int,
        help="keep defect-free images on one side of the split if the numbers in their names differ by at most this",
    )
    parser.add_argument("--backbone")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()

    rows = []
    for seed in range(options.splits):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_split(directory, options.normal_directory, options.same_within, seed)
            study_path = write_study(directory, options.defect_directories, options.backbone)
            rows += evaluate_detectors(study_path, options.masks)

    by_detector = pd.DataFrame(rows).groupby("detector", sort=False)
    auroc_ranges = by_detector["image AUROC"].agg(lowest="min", highest="max")
    print(f"Means over {options.splits} splits, and the range of the image AUROC:")
    print(by_detector.mean().join(auroc_ranges).to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
