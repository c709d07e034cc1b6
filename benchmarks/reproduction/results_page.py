"""Run the studies in examples/reproduction, and write docs/results.md and its two figures."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import StrictUndefined, Template

from benchmarks.reproduction import calibration
from benchmarks.reproduction.published_results import (
    KNN_PAPER_ACCURACIES,
    KNN_PAPER_AUROCS,
    KNN_PAPER_DETECTORS,
    KNN_PAPER_PAIRS,
    TYPICALITY_PAPER_AUROCS,
    TYPICALITY_PAPER_PURITY,
    TYPICALITY_PAPER_TINY_IMAGENET_AUROCS,
)
from benchmarks.reproduction.studies import CIFAR100_OOD_SETS, DATASET_TITLES, format_pair, open_reproduction_study
from benchmarks.support.command_line import create_parser
from benchmarks.support.screenshots import save_figures
from oodscope import NeighborDetector, Results, analysis
from oodscope.numerics.metrics import METRIC_NAMES
from oodscope_dashboard import figures

TEMPLATE_PATH = Path(__file__).with_name("results.md.jinja")
OUTPUT_PATH = Path(__file__).parents[2] / "docs" / "results.md"

KNN_PAPER_TABLE_MODELS = ["frozen", "default", "finetune"]
TYPICALITY_DETECTORS = ["typicality", "typicality-mean"]
TYPICALITY_TABLE_DETECTORS = ["msp", "mahalanobis", "knn-plus", "ssd-plus", *TYPICALITY_DETECTORS]
REPORTED_K_VALUES = [1, 2, 5, 10, 20, 50, 100]

Row = list[Any]


def format_markdown_table(rows: Iterable[Iterable[Any]], columns: list[str], decimals: int = 3) -> str:
    """Return a Markdown table. Floats are rounded to `decimals` places, and NaN is an empty cell."""

    def format_cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return "" if np.isnan(value) else f"{value:.{decimals}f}"

    lines = [columns, ["---"] * len(columns)]
    for row in rows:
        lines.append([format_cell(value) for value in row])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_true_count(outcomes: Iterable[bool]) -> str:
    """Return the number of true `outcomes`, such as "2 of 3"."""
    values = list(outcomes)
    return f"{sum(values)} of {len(values)}"


def format_auroc(metrics: pd.Series) -> str:
    """Format the AUROC in one row of `Results.table`, with its standard deviation and significance star."""
    text = f"{metrics['auroc']:.3f}"
    if metrics["seeds"] > 1:
        text += f" ± {metrics['auroc_sd']:.3f}"
    if metrics["auroc_star"]:
        text += "\\*"
    return text


def build_published_rows(ood_name: str) -> list[Row]:
    """Return the typicality paper's two rows for CIFAR-100 → `ood_name`, under `TYPICALITY_TABLE_DETECTORS`."""
    aurocs = TYPICALITY_PAPER_AUROCS.loc[ood_name]
    return [
        ["published, contrastive", "", "", aurocs["KNN+"], aurocs["SSD+"], "", aurocs["1D T"]],
        ["published, cross-entropy", aurocs["MSP"], aurocs["MD"], "", "", "", aurocs["1D T CE"]],
    ]


def build_measured_rows(results: Results, ood_name: str) -> list[Row]:
    """Return one row per model of `results` for `ood_name`, under `TYPICALITY_TABLE_DETECTORS`."""
    table = results.table().set_index(["ood", "model", "detector"])
    rows = []
    for model in results.models:
        cells = [format_auroc(table.loc[ood_name, model, detector]) for detector in TYPICALITY_TABLE_DETECTORS]
        rows.append([model, *cells])
    return rows


def add_title_column(title: str, rows: list[Row]) -> list[Row]:
    """Prepend a column that has `title` in the first row, and is empty in the others."""
    return [[title if index == 0 else "", *row] for index, row in enumerate(rows)]


class ResultsPage:
    """The studies' results. Each `format_` method returns one table or phrase for the template."""

    def __init__(self) -> None:
        self.studies = {name: open_reproduction_study(name) for name in DATASET_TITLES}
        self.cifar100 = self.studies["cifar100"]
        tables = [results.table().assign(id=name) for name, results in self.studies.items()]
        self.aurocs = pd.concat(tables).set_index(["id", "ood", "model", "detector"]).sort_index()["auroc"]

    def format_typicality_table(self) -> str:
        """Tabulate the published and measured AUROCs with CIFAR-100 as ID."""
        rows = []
        for ood_name in CIFAR100_OOD_SETS:
            published_rows = build_published_rows(ood_name) if ood_name in TYPICALITY_PAPER_AUROCS.index else []
            measured_rows = build_measured_rows(self.cifar100, ood_name)
            rows += add_title_column(DATASET_TITLES[ood_name], published_rows + measured_rows)
        return format_markdown_table(rows, ["OOD", "Model", *TYPICALITY_TABLE_DETECTORS])

    def format_odin_table(self) -> str:
        """Tabulate the AUROCs of ODIN and MSP on a sample, and the published AUROC of ODIN."""
        aurocs = self._compute_odin_aurocs()
        rows = []
        for ood_name in CIFAR100_OOD_SETS:
            published_auroc = TYPICALITY_PAPER_AUROCS["ODIN"].get(ood_name, "")
            rows.append([DATASET_TITLES[ood_name], *aurocs.loc[ood_name, ["odin", "msp"]], published_auroc])
        return format_markdown_table(rows, ["OOD", "odin", "msp, on the same sample", "Published ODIN"])

    def format_typicality_claims(self) -> str:
        """Tabulate the number of OOD sets on which each claim of the typicality paper holds."""
        odin_aurocs = self._compute_odin_aurocs()["odin"]
        baseline_models = {"knn-plus": "default", "ssd-plus": "default", "msp": "head-ce", "mahalanobis": "head-ce"}

        def get_auroc(ood_name: str, model: str, detector: str) -> float:
            return float(self.aurocs["cifar100", ood_name, model, detector])

        def beats_baselines(detector: str, ood_name: str) -> bool:
            baseline_aurocs = [get_auroc(ood_name, model, baseline) for baseline, model in baseline_models.items()]
            return get_auroc(ood_name, "default", detector) > max(*baseline_aurocs, odin_aurocs[ood_name])

        def gains_from_contrastive_loss(detector: str, ood_name: str) -> bool:
            return get_auroc(ood_name, "default", detector) > get_auroc(ood_name, "head-ce", detector)

        def rises_then_plateaus(detector: str, ood_name: str) -> bool:
            auroc_by_k = self._compute_metrics_by_k(ood_name, detector)["auroc"]
            return bool(auroc_by_k[10] > auroc_by_k[1] and abs(auroc_by_k[100] - auroc_by_k[50]) < 0.01)

        claims = {
            "AUROC exceeds `knn-plus` and `ssd-plus`, and `head-ce`'s `msp`, `mahalanobis` and `odin`": beats_baselines,
            "Contrastive features help: `default` beats `head-ce`": gains_from_contrastive_loss,
            "AUROC rises from K = 1 to 10, and changes by at most 0.01 from K = 50 to 100": rises_then_plateaus,
        }
        rows = []
        for claim, check_claim in claims.items():
            row = [claim]
            for detector in TYPICALITY_DETECTORS:
                row.append(format_true_count(check_claim(detector, ood_name) for ood_name in CIFAR100_OOD_SETS))
            rows.append(row)
        return format_markdown_table(rows, ["Claim", *TYPICALITY_DETECTORS])

    def format_k_sensitivity_table(self) -> str:
        """Tabulate the AUROC at `REPORTED_K_VALUES`, and save the figure `k-curves.png`."""
        figures_by_title = {}
        rows = []
        for ood_name in CIFAR100_OOD_SETS:
            sweeps = []
            for detector in (*TYPICALITY_DETECTORS, "knn-distance"):
                sweep = self._compute_metrics_by_k(ood_name, detector)
                sweeps.append(sweep.assign(detector=detector, k=sweep.index, auroc_sd=np.nan))
                rows.append([DATASET_TITLES[ood_name], detector, *sweep["auroc"][REPORTED_K_VALUES]])
            figures_by_title[format_pair("cifar100", ood_name)] = figures.k_sensitivity(pd.concat(sweeps), height=340)
        save_figures("k-curves", figures_by_title)
        return format_markdown_table(rows, ["OOD", "Detector", *(f"K = {k}" for k in REPORTED_K_VALUES)])

    def format_purity_table(self) -> str:
        """Tabulate the measured and published neighbour purity at K = 10."""
        purity = analysis.purity(self.cifar100, "default").query("k == 10").set_index("ood")
        rows = []
        for ood_name in CIFAR100_OOD_SETS:
            published_purity = TYPICALITY_PAPER_PURITY.get(ood_name, ("", ""))
            rows.append([DATASET_TITLES[ood_name], *purity.loc[ood_name, ["id_ood", "ood_ood"]], *published_purity])
        columns = ["OOD", "ID-OOD %", "OOD-OOD %", "Published ID-OOD %", "Published OOD-OOD %"]
        return format_markdown_table(rows, columns, decimals=2)

    def format_prevalence_table(self) -> str:
        """Tabulate the AUROC and neighbour purity by OOD prevalence, and save the figure `rare-ood.png`."""
        pool = self.cifar100.pool("cifar10", "default")
        metrics = analysis.rarity(pool, [*TYPICALITY_DETECTORS, "knn-distance"])
        purity = analysis.purity_by_share(pool)
        figures_by_title = {"CIFAR-100 → CIFAR-10": figures.rarity(metrics), "Purity": figures.purity_by_share(purity)}
        save_figures("rare-ood", figures_by_title)
        rows = [[detector, *detector_metrics["auroc"]] for detector, detector_metrics in metrics.groupby("detector")]
        rows.append(["OOD-OOD %", *(f"{value:.1f}" for value in purity["ood_ood"])])
        return format_markdown_table(rows, ["", *(f"{100 * prevalence:g}%" for prevalence in purity["share"])])

    def format_tiny_imagenet_table(self) -> str:
        """Tabulate the published and measured AUROCs with Tiny ImageNet as OOD, and then as ID."""
        published_rows = build_published_rows("tiny-imagenet")
        measured_rows = build_measured_rows(open_reproduction_study("cifar100-tiny-sample"), "tiny-imagenet")
        rows = add_title_column("CIFAR-100 → Tiny ImageNet", published_rows + measured_rows)

        tiny_imagenet = open_reproduction_study("tiny-imagenet-sample")
        for ood_name, auroc in TYPICALITY_PAPER_TINY_IMAGENET_AUROCS.items():
            published_rows = [["published, contrastive", "", "", "", "", "", auroc]]
            measured_rows = build_measured_rows(tiny_imagenet, ood_name)
            rows += add_title_column(f"Tiny ImageNet → {DATASET_TITLES[ood_name]}", published_rows + measured_rows)
        return format_markdown_table(rows, ["ID → OOD", "Model", *TYPICALITY_TABLE_DETECTORS])

    def format_knn_paper_table(self) -> str:
        """Tabulate the published and measured AUROCs on the KNN Distance paper's dataset pairs."""
        detectors = [*KNN_PAPER_DETECTORS, *TYPICALITY_DETECTORS]
        rows = []
        for pair_index, pair in enumerate(KNN_PAPER_PAIRS):
            pair_rows: list[Row] = []
            for backbone, aurocs in KNN_PAPER_AUROCS.items():
                pair_rows.append([f"published {backbone}", *aurocs[pair_index], "", ""])
            # The typicality table already has these detectors' results on this pair.
            omitted = TYPICALITY_TABLE_DETECTORS if pair == ("cifar100", "cifar10") else []
            for model in KNN_PAPER_TABLE_MODELS:
                cells = ["above" if name in omitted else self.aurocs[*pair, model, name] for name in detectors]
                pair_rows.append([model, *cells])
            rows += add_title_column(format_pair(*pair), pair_rows)
        return format_markdown_table(rows, ["ID → OOD", "Model", *detectors], decimals=4)

    def format_knn_paper_claims(self) -> str:
        """Tabulate the number of dataset pairs on which each claim of the KNN Distance paper holds."""
        aurocs = self.aurocs.xs("finetune", level="model").unstack().loc[KNN_PAPER_PAIRS, KNN_PAPER_DETECTORS]
        knn_aurocs = aurocs["knn-distance"]
        beats_predictions = knn_aurocs > aurocs[["msp", "entropy", "knn-prediction"]].max(axis=1)
        is_best = knn_aurocs >= aurocs.max(axis=1) - 0.002
        best_summary = f"{format_true_count(is_best)}; `{aurocs.mean().idxmax()}` is best on average"
        rows = [
            ["`entropy` beats `msp`", format_true_count(aurocs["entropy"] > aurocs["msp"])],
            ["`knn-distance` beats `msp`, `entropy` and `knn-prediction`", format_true_count(beats_predictions)],
            ["`knn-distance` is the best of the paper's eight, within 0.002", best_summary],
        ]
        return format_markdown_table(rows, ["Claim", "Pairs"])

    def format_resnet50_table(self) -> str:
        """Tabulate the AUROCs and ID accuracy of the ResNet-50 that is fine-tuned on the Roman numerals."""
        table = open_reproduction_study("roman-resnet50").table().set_index("detector")
        row = [*table.loc[KNN_PAPER_DETECTORS, "auroc"], table["accuracy"].iloc[0]]
        return format_markdown_table([row], [*KNN_PAPER_DETECTORS, "ID accuracy"], decimals=4)

    def format_dinov2_table(self) -> str:
        """Tabulate the AUROCs on frozen DINOv2 features."""
        detectors = ["knn-distance", "knn-combined", *TYPICALITY_DETECTORS]
        aurocs = open_reproduction_study("dinov2").table().pivot_table("auroc", "ood", "detector")
        rows = aurocs[detectors].rename(DATASET_TITLES).reset_index().to_numpy()
        return format_markdown_table(rows, ["OOD", *detectors])

    def format_false_positive_range(self) -> str:
        """Return a phrase with the range of the detectors' false positive rates."""
        rates = calibration.measure_false_positive_rates(self.cifar100.model_run("default"))
        return f"between {rates.min():.2%} and {rates.max():.2%} for each of the study's {len(rates)} detectors"

    def format_coverage_table(self) -> str:
        """Tabulate the coverage of the confidence intervals."""
        coverage = calibration.measure_interval_coverage(self.cifar100, "default")
        return format_markdown_table(coverage.reset_index().to_numpy(), ["Scores", *coverage.columns])

    def format_training_table(self) -> str:
        """Tabulate each study's size, and each model's ID accuracy and median training time per seed."""
        rows = []
        for name, results in self.studies.items():
            seconds_by_seed = analysis.training_curves(results).groupby(["model", "seed"])["seconds"].sum()
            median_seconds = seconds_by_seed.groupby("model").median()
            set_sizes = f"{len(results.sets['train']):,} + {len(results.sets['id']):,}"
            resnet_accuracy, swin_accuracy = KNN_PAPER_ACCURACIES[name]
            row = [f"`{name}.toml`", set_sizes, f"{resnet_accuracy:.3f} / {swin_accuracy:.3f}"]
            for model in KNN_PAPER_TABLE_MODELS:
                accuracy = results.table(model)["accuracy"][0]
                row.append(f"{accuracy:.3f}, {median_seconds[model]:,.0f} s")
            rows.append(row)
        return format_markdown_table(
            rows, ["Study", "Images, train + id", "Published accuracy", *KNN_PAPER_TABLE_MODELS]
        )

    def _compute_odin_aurocs(self) -> pd.DataFrame:
        """Return the AUROCs of the study `odin`, with one row per OOD set and one column per detector."""
        return open_reproduction_study("odin").table().pivot_table("auroc", "ood", "detector")

    def _compute_metrics_by_k(self, ood_name: str, detector_name: str) -> pd.DataFrame:
        """Return the metrics of the default CIFAR-100 model, indexed by K from 1."""
        pool = self.cifar100.pool(ood_name, "default")
        detector = pool.run.get_detector(detector_name)
        assert isinstance(detector, NeighborDetector)
        metrics = pool.compute_metrics_by_k(detector)
        return pd.DataFrame(metrics, index=range(1, len(metrics) + 1), columns=list(METRIC_NAMES))


def describe_hardware() -> str:
    """Return a phrase with this machine's core count and CPU model."""
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    cpu_model = match[1] if match else platform.processor()
    return f"{os.cpu_count()} cores of an {cpu_model}"


def main() -> None:
    """Render the template to docs/results.md."""
    create_parser(__doc__).parse_args()
    template = Template(TEMPLATE_PATH.read_text("utf-8"), undefined=StrictUndefined, keep_trailing_newline=True)
    version = importlib.metadata.version("oodscope")
    OUTPUT_PATH.write_text(template.render(page=ResultsPage(), hardware=describe_hardware(), version=version), "utf-8")


if __name__ == "__main__":
    main()
