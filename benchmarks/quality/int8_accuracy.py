"""Compare the AUROC of int8 and float32 inference on real photos.

The splits are those of `photo_audit`. Each AUROC separates the held-out classes' photos from the inliers, and is a mean
over ten audit sets that each contain a tenth of the held-out photos.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.support.command_line import create_parser
from benchmarks.support.photo_splits import PhotoSplit, create_split
from oodscope import Outputs, evaluate, open_study
from oodscope.detectors import scoring
from oodscope.experiment import Run

PRECISIONS = ("float32", "int8")
DETECTORS = ("fused-pool", "fused", "knn-distance")
AUDIT_SET_COUNT = 10


def write_precision_study(split: PhotoSplit) -> Path:
    """Write a study with the data of `split` and one model per precision, and return its path."""
    original_path = split.results.study.path
    assert original_path is not None
    study_text = original_path.read_text().partition("[models")[0]
    for precision in PRECISIONS:
        study_text += f'[models.{precision}]\nfit = "probe"\nmax_steps = 1\nprecision = "{precision}"\n'
    study_path = original_path.with_name("precisions.toml")
    study_path.write_text(study_text)
    return study_path


def compute_mean_aurocs(run: Run) -> dict[str, float]:
    """Return each detector's mean AUROC over `AUDIT_SET_COUNT` audit sets, on the outputs of `run`."""
    id_outputs, inliers, outliers = (run.get_outputs(run.sets[name]) for name in ("id", "inliers", "held-out"))
    aurocs: dict[str, list[float]] = {name: [] for name in DETECTORS}
    for offset in range(AUDIT_SET_COUNT):
        outlier_rows = slice(offset, None, AUDIT_SET_COUNT)
        pool = Outputs.join((id_outputs, slice(None)), (inliers, slice(None)), (outliers, outlier_rows))
        for name in DETECTORS:
            scores = scoring.compute_scores(run.get_detector(name), run.reference, pool)
            inlier_scores, outlier_scores = np.split(scores[len(id_outputs) :], [len(inliers)])
            aurocs[name].append(evaluate(inlier_scores, outlier_scores)["auroc"])
    return {name: float(np.mean(values)) for name, values in aurocs.items()}


def main() -> None:
    """Print the mean AUROC for each dataset, detector and precision."""
    parser = create_parser(__doc__)
    parser.add_argument("work_directory", type=Path, help="keeps the studies and the cache")
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--choices", type=int, default=5, help="the number of random choices of held-out classes")
    options = parser.parse_args()
    work_directory: Path = options.work_directory.resolve()
    datasets: list[Path] = options.datasets

    rows = []
    for dataset in datasets:
        for seed in range(options.choices):
            study_path = write_precision_study(create_split(dataset, [], seed, work_directory))
            for precision in PRECISIONS:
                run = open_study(study_path, work_directory / "cache").model_run(precision)
                rows.append({"dataset": dataset.name, "precision": precision, **compute_mean_aurocs(run)})

    means = pd.DataFrame(rows).groupby(["dataset", "precision"]).mean().unstack()
    means.loc["mean"] = means.mean()
    print(means.round(4).to_string())


if __name__ == "__main__":
    main()
