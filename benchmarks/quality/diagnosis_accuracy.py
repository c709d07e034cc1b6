"""Measure how often `diagnose` gives an audit set of photos the expected finding.

Each dataset has one subdirectory per class. A split holds out one class, and divides the other photos into `train`,
`id`, and a third from which audit sets of 100 to 150 photos are drawn. Outliers come from the other datasets, each
from a different class.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.support.command_line import create_parser
from benchmarks.support.photo_splits import PhotoSplit, list_photos, write_image_list
from oodscope import evaluate, open_study
from oodscope.runtime.lazy_array import Array

# With fewer than 20 classes the default detectors read only the backbone's layers, so the head needs no training.
STUDY_TEXT = '[data]\ntrain = "train.csv"\nid = "id.csv"\n[models.frozen]\nfit = "probe"\nmax_steps = 1\n'
# Novel classes that the detector separates with a lower AUROC are reported in a separate row.
MIN_NOVEL_CLASS_AUROC = 0.9
OUTLIER_COUNT = 5
OVERSAMPLING_WEIGHT = 20.0


@dataclass(frozen=True)
class CovariateShift:
    """A change to every photo of an audit set.

    Attributes:
        transform: The function that changes one photo.
        expected_word: A word that the diagnosis must contain.
        jpeg_quality: The quality to save at. By default, the photo keeps its quantization tables.
    """

    transform: Callable[[Image.Image], Image.Image]
    expected_word: str
    jpeg_quality: int | None = None


SHIFTS = {
    "darker": CovariateShift(lambda photo: ImageEnhance.Brightness(photo).enhance(0.75), "darker"),
    "bluer": CovariateShift(lambda photo: photo.convert("RGB", (0.88, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1.12, 0)), "bluer"),
    "blurred": CovariateShift(lambda photo: photo.filter(ImageFilter.GaussianBlur(max(photo.size) / 150)), "blurred"),
    "halved": CovariateShift(lambda photo: photo.reduce(2), "smaller"),
    "compressed": CovariateShift(lambda photo: photo, "compressed", jpeg_quality=30),
}


@dataclass(frozen=True)
class AuditCase:
    """An audit set, the finding that it should get, and a word that the finding's sentence should contain."""

    title: str
    paths: list[Path]
    expected_finding: str
    expected_word: str = ""


def write_shifted_photo(path: Path, shift_name: str, work_directory: Path) -> Path:
    """Apply `SHIFTS[shift_name]` to the photo at `path`, and return the result's path under `work_directory`."""
    shift = SHIFTS[shift_name]
    output_path = _prepare_output_path(path, work_directory / shift_name)
    if not output_path.exists():
        with Image.open(path) as photo:
            save_options: dict[str, Any] = {"qtables": getattr(photo, "quantization", None)}
            if shift.jpeg_quality:
                save_options = {"quality": shift.jpeg_quality}
            shift.transform(photo.convert("RGB")).save(output_path, **save_options)
    return output_path


def copy_photos(paths: Sequence[Path], output_directory: Path) -> list[Path]:
    """Copy the files at `paths` under `output_directory`, and return the copies' paths."""
    return [shutil.copyfile(path, _prepare_output_path(path, output_directory)) for path in paths]


def _prepare_output_path(path: Path, output_directory: Path) -> Path:
    """Return `output_directory/DATASET/CLASS/FILE` for the photo at `path`, and create its parent directories."""
    output_path = output_directory.joinpath(*path.parts[-3:])
    output_path.parent.mkdir(parents=True, exist_ok=True)
    return output_path


def create_one_class_split(directory: Path, split_index: int, work_directory: Path) -> PhotoSplit:
    """Hold out the class at `split_index`, and reserve every third photo of the other classes as an inlier."""
    rng = np.random.default_rng(split_index)
    photos = list_photos(directory)
    classes = sorted({path.parent.name for path in photos})
    held_out_class = classes[split_index % len(classes)]
    held_out_paths = [path for path in photos if path.parent.name == held_out_class]
    inlier_paths = [path for path in photos[::3] if path.parent.name != held_out_class]
    unreserved_paths = [photos[index] for index in rng.permutation(len(photos)) if index % 3]
    study_photos = [path for path in unreserved_paths if path.parent.name != held_out_class]

    study_directory = work_directory / f"{directory.name}-{split_index}"
    study_directory.mkdir(parents=True, exist_ok=True)
    id_count = len(study_photos) // 4
    write_image_list(study_directory / "id.csv", study_photos[:id_count])
    write_image_list(study_directory / "train.csv", study_photos[id_count:])
    study_path = study_directory / "study.toml"
    study_path.write_text(STUDY_TEXT)
    return PhotoSplit(open_study(study_path, work_directory / "cache"), inlier_paths, held_out_paths)


def generate_cases(
    split: PhotoSplit, far_paths: list[Path], shift_names: Sequence[str], work_directory: Path, seed: int
) -> Iterator[AuditCase]:
    """Yield one random audit set of each type from `split`. Outliers are drawn from `far_paths`."""
    rng = np.random.default_rng(seed)
    inliers = split.inlier_paths

    def sample_paths(paths: Sequence[Path], count: int, probabilities: Array | None = None) -> list[Path]:
        indices = rng.choice(len(paths), min(count, len(paths)), replace=False, p=probabilities)
        return [paths[index] for index in indices]

    size = int(rng.integers(100, 151))
    yield AuditCase("normal", sample_paths(inliers, size), "normal")

    class_directory = sample_paths(inliers, 1)[0].parent
    weights = np.array([OVERSAMPLING_WEIGHT if path.parent == class_directory else 1 for path in inliers])
    yield AuditCase("normal, one class oversampled", sample_paths(inliers, 100, weights / weights.sum()), "normal")

    outlier_by_class = {path.parent: path for path in sample_paths(far_paths, 200)}
    outliers = list(outlier_by_class.values())[:OUTLIER_COUNT]
    if outliers:
        paths = sample_paths(inliers, size - OUTLIER_COUNT) + outliers
        yield AuditCase(f"{OUTLIER_COUNT} outliers", paths, "strangers")

    novel_count = size // 5
    paths = sample_paths(inliers, size - novel_count) + sample_paths(split.held_out_paths, novel_count)
    yield AuditCase("novel class, 20%", paths, "new kind")
    yield AuditCase("novel class, all", sample_paths(split.held_out_paths, size), "new kind")

    paths = [path for path in inliers if path.parent == class_directory]
    yield AuditCase("normal, one class only", paths, "normal")

    # The reader merges repeated paths in a list, so the duplicates must be separate files.
    originals = sample_paths(inliers, size)
    first_copies = copy_photos(originals, work_directory / "copy-1")
    second_copies = copy_photos(originals, work_directory / "copy-2")
    yield AuditCase("normal, each image 3 times", originals + first_copies + second_copies, "normal")

    for shift_name in shift_names:
        paths = [write_shifted_photo(path, shift_name, work_directory) for path in sample_paths(inliers, size)]
        yield AuditCase(shift_name, paths, "shift", SHIFTS[shift_name].expected_word)


def evaluate_case(split: PhotoSplit, case: AuditCase) -> dict[str, Any]:
    """Diagnose `case` with the study of `split`, and return a row with the finding and whether it is correct."""
    audit = split.results.flag(split.write_audit_set("audit", case.paths))
    (diagnosis,) = split.results.diagnose(audit)
    title = case.title
    if case.expected_finding == "new kind":
        (pool,) = audit.pools.values()
        id_scores, audit_scores = pool.split(pool.scores(audit.detector))
        is_novel = np.isin(np.array(case.paths), np.array(split.held_out_paths))
        if evaluate(id_scores, audit_scores[is_novel])["auroc"] < MIN_NOVEL_CLASS_AUROC:
            title += f", AUROC under {MIN_NOVEL_CLASS_AUROC}"
    is_correct = diagnosis.finding == case.expected_finding and case.expected_word in diagnosis.sentence
    return {"audit set": title, "finding": diagnosis.finding, "correct": is_correct}


def main() -> None:
    """Print the findings by type of audit set, and the accuracy by dataset."""
    parser = create_parser(__doc__)
    parser.add_argument("work_directory", type=Path, help="keeps the studies, the changed photos and the cache")
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--splits", type=int, default=5, help="the number of splits per dataset")
    parser.add_argument("--draws", type=int, default=4, help="the number of audit sets per type and split")
    parser.add_argument("--changes", nargs="*", choices=SHIFTS, default=list(SHIFTS), help="the covariate shifts")
    options = parser.parse_args()
    work_directory: Path = options.work_directory.resolve()
    datasets: list[Path] = options.datasets

    rows = []
    for dataset in datasets:
        far_paths = list_photos(*(other for other in datasets if other != dataset))
        for split_index in range(options.splits):
            split = create_one_class_split(dataset, split_index, work_directory)
            for draw_index in range(options.draws):
                seed = split_index * options.draws + draw_index
                for case in generate_cases(split, far_paths, options.changes, work_directory, seed):
                    rows.append({"dataset": dataset.name} | evaluate_case(split, case))

    table = pd.DataFrame(rows)
    finding_counts = pd.crosstab(table["audit set"], table["finding"])
    accuracy = table.groupby("audit set")["correct"].agg(sets="size", accuracy="mean")
    print(finding_counts.join(accuracy).round(3).to_markdown(), end="\n\n")
    print(table.pivot_table("correct", "audit set", "dataset").round(2).to_markdown())


if __name__ == "__main__":
    main()
