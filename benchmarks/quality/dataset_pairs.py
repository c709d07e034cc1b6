"""Evaluate the default model and detectors on the small-image datasets of examples/reproduction."""

import tomllib

import numpy as np
import pandas as pd
import tomlkit
from cleanlab.outlier import OutOfDistribution

from benchmarks.reproduction.published_results import KNN_PAPER_PAIRS
from benchmarks.reproduction.studies import (
    CIFAR100_OOD_SETS,
    DATASET_TITLES,
    STUDY_DIRECTORY,
    format_pair,
    open_reproduction_study,
)
from benchmarks.support.command_line import create_parser
from oodscope import Outputs, Results, open_study, p_values
from oodscope.audit.flags import FlagRule
from oodscope.detectors import scoring

DETECTORS = ("fused", "knn-combined")

# With --sample: the maximum sizes of each study's `train` and `id` sets, and of any OOD set.
SAMPLE_LIMITS = {"cifar100": (20_000, 10_000), "cifar10": (5000, 2000), "mnist": (3000, 1000), "fashion": (3000, 1000)}
OOD_SAMPLE_LIMIT = 1000

# The ranking experiment has few draws, because each needs a new neighbour search.
RANKING_DRAW_COUNT = 5
RANKING_SET_SIZES = {"id": 9800, "cifar10": 100, "mnist": 100}
TOP_COUNT = 100

FDR_DRAW_COUNT = 1000
FDR_AUDIT_SIZE = 2000
FDR_PREVALENCES = (0.01, 0.05, 0.2)
FDR_RULE = FlagRule(0.1, discovery=True)


def open_sampled_study(name: str) -> Results:
    """Write a copy of the study `name` with limits on its sets' sizes to the subdirectory `samples`, and open it."""

    def limit_set(entry: str | dict[str, str], limit: int | None) -> dict[str, str | int]:
        path = f"../{entry if isinstance(entry, str) else entry['path']}"
        return {"path": path} if limit is None else {"path": path, "limit": limit}

    data = tomllib.loads((STUDY_DIRECTORY / f"{name}.toml").read_text())["data"]
    train_limit, id_limit = SAMPLE_LIMITS.get(name, (None, None))
    sampled_data = {
        "train": limit_set(data["train"], train_limit),
        "id": limit_set(data["id"], id_limit),
        "ood": {set_name: limit_set(entry, OOD_SAMPLE_LIMIT) for set_name, entry in data["ood"].items()},
    }
    study_path = STUDY_DIRECTORY / "samples" / f"{name}.toml"
    study_path.parent.mkdir(exist_ok=True)
    study_path.write_text(tomlkit.dumps({"data": sampled_data, "models": {"default": {}, "frozen": {"fit": "probe"}}}))
    return open_study(study_path)


def compute_aurocs(studies: dict[str, Results]) -> pd.DataFrame:
    """Return the default model's AUROC for each dataset pair and detector. `studies` is keyed by ID dataset."""
    aurocs = {}
    for id_name, ood_name in [*KNN_PAPER_PAIRS, ("cifar100", "mnist")]:
        pool = studies[id_name].pool(ood_name, "default")
        aurocs[format_pair(id_name, ood_name)] = [pool.compute_curve(name).compute_metrics()[0] for name in DETECTORS]
    return pd.DataFrame.from_dict(aurocs, orient="index", columns=list(DETECTORS))


def count_top_outliers(results: Results, model: str) -> pd.Series:
    """Return each detector's mean number of outliers in its top `TOP_COUNT`, in audit sets of `RANKING_SET_SIZES`."""
    rng = np.random.default_rng(0)
    run = results.model_run(model)
    outputs_by_set = {set_name: run.get_outputs(run.sets[set_name]) for set_name in RANKING_SET_SIZES}
    cleanlab_detector = OutOfDistribution()
    cleanlab_detector.fit(features=run.reference.train.features, verbose=False)
    rows = []
    for _ in range(RANKING_DRAW_COUNT):
        parts = [
            (outputs, rng.permutation(len(outputs))[: RANKING_SET_SIZES[set_name]])
            for set_name, outputs in outputs_by_set.items()
        ]
        audit_outputs = Outputs.join(*parts)
        scores_by_detector = {
            name: scoring.compute_scores(run.get_detector(name), run.reference, audit_outputs)
            for name in ("fused-pool", *DETECTORS)
        }
        scores_by_detector["cleanlab"] = -cleanlab_detector.score(features=audit_outputs.features)
        row = {}
        for name, scores in scores_by_detector.items():
            top_indices = np.argsort(-scores, stable=True)[:TOP_COUNT]
            row[name] = (top_indices >= RANKING_SET_SIZES["id"]).sum()
        rows.append(row)
    return pd.DataFrame(rows).mean().rename(model)


def measure_false_discovery_rates(results: Results, model: str, ood_names: list[str]) -> pd.DataFrame:
    """Return the observed false discovery rate and recall of `FDR_RULE`, for each OOD set and prevalence.

    Each audit set has `FDR_AUDIT_SIZE` images. The ID images after the first `FDR_AUDIT_SIZE` are the calibration set.
    """
    rng = np.random.default_rng(0)
    rows = []
    for ood_name in ood_names:
        pool = results.pool(ood_name, model)
        id_scores, ood_scores = pool.split(pool.scores())
        for prevalence in FDR_PREVALENCES:
            is_ood = np.arange(FDR_AUDIT_SIZE) < FDR_AUDIT_SIZE * prevalence
            trials = []
            for _ in range(FDR_DRAW_COUNT):
                shuffled_id_scores = rng.permutation(id_scores)
                outlier_scores = rng.choice(ood_scores, is_ood.sum(), replace=False)
                audit_scores = np.r_[outlier_scores, shuffled_id_scores[: (~is_ood).sum()]]
                is_flagged = FDR_RULE.compute_flags(p_values(audit_scores, shuffled_id_scores[FDR_AUDIT_SIZE:]))
                false_discovery_proportion = (is_flagged & ~is_ood).sum() / max(is_flagged.sum(), 1)
                trials.append((false_discovery_proportion, is_flagged[is_ood].mean()))
            rows.append((DATASET_TITLES[ood_name], f"{prevalence:.0%}", *np.mean(trials, axis=0)))
    return pd.DataFrame(rows, columns=["OOD set", "prevalence", "false discovery rate", "recall"])


def main() -> None:
    """Print the outlier counts, the false discovery rates and the AUROCs."""
    parser = create_parser(__doc__)
    parser.add_argument("--sample", action="store_true", help="use samples that two slow cores embed in about an hour")
    open_named_study = open_sampled_study if parser.parse_args().sample else open_reproduction_study
    studies = {name: open_named_study(name) for name in DATASET_TITLES}

    outlier_counts = [count_top_outliers(studies["cifar100"], model) for model in ("default", "frozen")]
    print(pd.DataFrame(outlier_counts).to_markdown(), end="\n\n")
    false_discovery_rates = measure_false_discovery_rates(studies["cifar100"], "default", CIFAR100_OOD_SETS)
    print(false_discovery_rates.round(3).to_markdown(index=False), end="\n\n")
    print(compute_aurocs(studies).round(3).to_markdown())


if __name__ == "__main__":
    main()
