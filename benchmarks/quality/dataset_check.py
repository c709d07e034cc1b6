"""Inject outliers, duplicates and label errors into photo datasets, and compare `oodscope check` with cleanlab.

Each dataset has one subdirectory per class. Outliers come from the other datasets. cleanlab's Datalab gets the frozen
backbone's features and the labels, with default settings. It runs a second time with the probabilities of a
cross-validated logistic regression, as its guide advises. A reported row is one issue of one image. A duplicate counts
as detected if either image of the pair is reported.
"""

import contextlib
import csv
import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cleanlab import Datalab
from PIL import Image, ImageEnhance, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from benchmarks.support.command_line import create_parser
from benchmarks.support.photo_splits import list_photos, shuffle_paths
from oodscope import Outputs
from oodscope.quality.issues import find_issues, get_outputs_to_check, open_check_workspace

PHOTO_COUNT = 600
OUTLIER_COUNT = 10
DUPLICATE_COUNT = 10
LABEL_ERROR_COUNT = 15
# Each duplicate gets one of these transforms, and is then encoded as JPEG again.
DUPLICATE_TRANSFORMS: list[Callable[[Image.Image], Image.Image]] = [
    lambda photo: photo,
    lambda photo: ImageOps.scale(photo, 0.7),
    lambda photo: ImageEnhance.Brightness(photo).enhance(1.1),
    lambda photo: ImageOps.crop(photo, min(photo.size) // 30),
    ImageOps.mirror,
]
# Maps cleanlab's issue types to the values of the `problem` column of `oodscope check`.
CLEANLAB_ISSUE_TYPES = {"outlier": "stranger", "near_duplicate": "duplicate", "label": "label"}


@dataclass(frozen=True)
class CorruptedDataset:
    """A list of labelled images with injected issues.

    Attributes:
        csv_path: The list's file.
        injected_issues: For each issue type, one set of image names per issue. Reporting any of them detects it.
    """

    csv_path: Path
    injected_issues: dict[str, list[set[str]]]


def inject_issues(directory: Path, other_directories: list[Path], seed: int, work_directory: Path) -> CorruptedDataset:
    """Sample photos from `directory`, and add label errors, duplicates, and outliers from `other_directories`."""
    rng = np.random.default_rng(seed)
    output_directory = work_directory / f"corrupted-{directory.name}-{seed}"
    output_directory.mkdir(parents=True, exist_ok=True)
    photos = shuffle_paths(list_photos(directory), rng)[:PHOTO_COUNT]
    labels = {path: path.parent.name for path in photos}
    classes = sorted(set(labels.values()))

    outliers = shuffle_paths(list_photos(*other_directories), rng)[:OUTLIER_COUNT]
    for path in outliers:
        labels[path] = str(rng.choice(classes))

    mislabeled_photos = photos[:LABEL_ERROR_COUNT]
    for path in mislabeled_photos:
        wrong_classes = [name for name in classes if name != path.parent.name]
        labels[path] = str(rng.choice(wrong_classes))

    duplicate_pairs = []
    for index, path in enumerate(photos[LABEL_ERROR_COUNT : LABEL_ERROR_COUNT + DUPLICATE_COUNT]):
        transform = DUPLICATE_TRANSFORMS[index % len(DUPLICATE_TRANSFORMS)]
        copy_path = output_directory / f"copy-{index}.jpg"
        transform(Image.open(path).convert("RGB")).save(copy_path, quality=80)
        labels[copy_path] = labels[path]
        duplicate_pairs.append({str(path), str(copy_path)})

    csv_path = output_directory / "set.csv"
    with csv_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *sorted(labels.items())])
    injected_issues = {
        "stranger": [{str(path)} for path in outliers],
        "duplicate": duplicate_pairs,
        "label": [{str(path)} for path in mislabeled_photos],
    }
    return CorruptedDataset(csv_path, injected_issues)


def find_issues_with_cleanlab(outputs: Outputs, use_classifier: bool) -> pd.DataFrame:
    """Return the issues that Datalab finds in `outputs`, with the columns `image` and `problem`."""
    features = np.array(outputs.features)
    labels = np.asarray(outputs.labels).tolist()
    probabilities = None
    if use_classifier:
        probabilities = cross_val_predict(LogisticRegression(max_iter=1000), features, labels, method="predict_proba")

    datalab = Datalab({"label": labels}, label_name="label", verbosity=0)
    issue_options: dict[str, dict[str, object]] = {issue_type: {} for issue_type in CLEANLAB_ISSUE_TYPES}
    # One process is faster than several at this size.
    issue_options["label"] = {"clean_learning_kwargs": {"find_label_issues_kwargs": {"n_jobs": 1}}}
    with contextlib.redirect_stdout(io.StringIO()):
        datalab.find_issues(features=features, pred_probs=probabilities, issue_types=issue_options)

    issues = datalab.get_issues()
    image_names = np.asarray(outputs.image_names)
    rows = []
    for cleanlab_type, issue_type in CLEANLAB_ISSUE_TYPES.items():
        has_issue = issues[f"is_{cleanlab_type}_issue"]
        rows += [(image_name, issue_type) for image_name in image_names[has_issue]]
    return pd.DataFrame(rows, columns=["image", "problem"])


def count_detected_issues(reported_issues: pd.DataFrame, dataset: CorruptedDataset) -> dict[str, int]:
    """Return the number of detected issues of each type, and the total number of reported `rows`."""
    counts = {}
    for issue_type, issues in dataset.injected_issues.items():
        reported_images = set(reported_issues.loc[reported_issues["problem"] == issue_type, "image"])
        counts[issue_type] = sum(bool(image_names & reported_images) for image_names in issues)
    return counts | {"rows": len(reported_issues)}


def compare_tools(dataset: CorruptedDataset, cache_directory: Path) -> list[dict[str, Any]]:
    """Return each tool's issue counts on `dataset`, and its run time after embedding."""
    workspace = open_check_workspace(dataset.csv_path, cache_directory)
    outputs = get_outputs_to_check(workspace)
    tools = {
        "oodscope": partial(find_issues, workspace),
        "cleanlab": partial(find_issues_with_cleanlab, outputs, use_classifier=False),
        "cleanlab with a classifier": partial(find_issues_with_cleanlab, outputs, use_classifier=True),
    }
    rows = []
    for tool_name, run_tool in tools.items():
        start_time = time.perf_counter()
        reported_issues = run_tool()
        seconds = time.perf_counter() - start_time
        rows.append({"tool": tool_name, **count_detected_issues(reported_issues, dataset), "seconds": seconds})
    return rows


def main() -> None:
    """Print the counts of each draw, and their means."""
    parser = create_parser(__doc__)
    parser.add_argument("work_directory", type=Path, help="keeps the corrupted datasets and the cache")
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--draws", type=int, default=3, help="the number of corrupted samples per dataset")
    options = parser.parse_args()
    work_directory: Path = options.work_directory.resolve()
    datasets: list[Path] = options.datasets

    rows = []
    for dataset in datasets:
        other_datasets = [other for other in datasets if other != dataset]
        for seed in range(options.draws):
            corrupted_dataset = inject_issues(dataset, other_datasets, seed, work_directory)
            for row in compare_tools(corrupted_dataset, work_directory / "cache"):
                rows.append({"dataset": dataset.name, "draw": seed, **row})

    table = pd.DataFrame(rows).rename(columns={"stranger": "outlier"})
    print(table.round(1).to_markdown(index=False), end="\n\n")
    means = table.drop(columns="draw").groupby(["dataset", "tool"]).mean()
    print(means.round(1).reset_index().to_markdown(index=False))


if __name__ == "__main__":
    main()
