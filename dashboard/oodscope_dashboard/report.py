"""A study's results as one self-contained HTML file, which opens offline."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from oodscope import Detector, Results, analysis
from oodscope.api import (
    Array,
    AuditResult,
    Diagnosis,
    Pool,
    Verdict,
    build_review_table,
    build_summary_table,
    describe_review_status,
    encode_thumbnail,
    get_description,
    rank_detectors,
    select_evenly_spaced_indices,
    summarize_metrics_table,
    to_data_url,
)
from oodscope_dashboard import figures
from oodscope_dashboard.display_names import add_detector_titles, build_detector_titles, format_column_heading
from oodscope_dashboard.figures.style import format_finding

# Each image's data URL, or None if it has no thumbnail, and its caption.
Gallery = list[tuple[str | None, str]]

MAX_GALLERY_IMAGES = 48  # per audit set and verdict
_MAX_EXAMPLE_IMAGES = 12
_MAX_PLOTTED_DETECTORS = 4
_MAX_PROJECTION_POINTS = 5000
_METRIC_GRID_WIDTH_PIXELS = 1150


@dataclass(frozen=True)
class ReportSection:
    """A heading and a paragraph, optionally followed by a table, figures and titled galleries."""

    title: str
    text: str
    figures: list[Figure] = field(default_factory=list)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    table: pd.DataFrame | None = None


def write_report(results: Results, file: str | Path) -> None:
    """Write an HTML report with every model's metrics, figures and audit diagnoses, under the default flag settings.

    Args:
        results: The study, from `oodscope.open_study`. Results that are not cached yet are computed.
        file: The output path, which must end in `.html`.

    Raises:
        OodscopeError: If `file` is not a valid output path or cannot be written, or a result cannot be computed.
    """
    with results.open_output_file(file, ".html") as output:
        output.write(render_report(results).encode())


def render_report(results: Results, warning: str = "", audit: AuditResult | None = None) -> str:
    """Render the report. It shows the flags of `audit`, or each model's default flags if `audit` is None."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    sections = [*_iter_comparison_sections(results), *_iter_audit_sections(results, audit)]
    warnings = [warning] if warning else []
    warnings += [text for text in results.list_warnings() if text not in warning]
    has_figures = any(section.figures for section in sections)
    return environment.get_template("report.html").render(
        title=results.study.name,
        warnings=warnings,
        sections=sections,
        data_check=analysis.data_check(results),
        detectors=results.study.detectors if results.list_pool_names("ood") else [],
        detector_titles=build_detector_titles(results.study),
        get_description=get_description,
        format_column_heading=format_column_heading,
        provenance=json.dumps(results.record(), indent=1, ensure_ascii=False),
        plotly_source=get_plotlyjs() if has_figures else "",
    )


def _iter_comparison_sections(results: Results) -> Iterator[ReportSection]:
    """Yield each model's metrics table, followed by one section per OOD set."""
    ood_names = results.list_pool_names("ood")
    if not ood_names:
        return
    for model_name in results.models:
        table = add_detector_titles(results.table(model_name), results.study)
        summary = summarize_metrics_table(table.assign(detector=table["title"]))
        sentences = [summary, *results.describe_group_leaders(model_name)]
        figure = figures.metric_grid(table, width=_METRIC_GRID_WIDTH_PIXELS)
        yield ReportSection(f"Model {model_name}", " ".join(sentences), [figure])
        for ood_name in ood_names:
            yield _build_ood_set_section(results, results.pool(ood_name, model_name))


def _build_ood_set_section(results: Results, pool: Pool) -> ReportSection:
    model_name = pool.run.name
    top_detectors = rank_detectors(pool)[:_MAX_PLOTTED_DETECTORS]
    best_detector = top_detectors[0]
    best_title = _format_detector(results, best_detector)
    add_titles = partial(add_detector_titles, study=results.study)
    curves = add_titles(analysis.curves(pool, top_detectors))
    outcome = analysis.at_threshold(pool, best_detector)
    ranking = add_titles(results.intervals(pool.name, model_name))
    low_prevalence_metrics = results.compute_low_prevalence_metrics(pool.name, model_name)
    section_figures = [
        figures.intervals(ranking, rare=low_prevalence_metrics),
        figures.rarity(add_titles(analysis.rarity(pool, top_detectors))),
        figures.roc(curves),
        figures.precision_recall(curves),
    ]
    k_sweep = analysis.k_sensitivity(results, pool.name, model_name)
    if len(k_sweep):
        section_figures.append(figures.k_sensitivity(add_titles(k_sweep)))
    indices = select_evenly_spaced_indices(pool, _MAX_PROJECTION_POINTS)
    section_figures.append(figures.image_map(pool.images.iloc[indices], pool.coordinates[indices], height=400))

    galleries = {
        f"Worst false positives of {best_title}": _build_example_gallery(pool, outcome.false_alarms),
        f"Worst false negatives of {best_title}": _build_example_gallery(pool, outcome.misses),
    }
    text = (
        "Bars are 95% intervals, ◆ is statistically tied with the best after Holm's correction, "
        "and † is transductive: it uses the other images being scored."
    )
    seed_count = len(results.list_seeds(model_name))
    if seed_count > 1:
        text += f" The ranking and K are means over {seed_count} seeds, and the rest is seed {pool.run.seed}'s."
    return ReportSection(f"{model_name} against {pool.name}", text, section_figures, galleries)


def _iter_audit_sections(results: Results, selected_audit: AuditResult | None) -> Iterator[ReportSection]:
    """Yield a summary and one section per audit set, for `selected_audit` or else for each model's default audit."""
    if not results.list_pool_names("audit"):
        return
    audits = [selected_audit] if selected_audit else (results.flag(model=model_name) for model_name in results.models)
    for audit in audits:
        title_suffix = f" ({audit.run.name})" if len(results.models) > 1 else ""
        diagnoses = results.diagnose(audit)
        review_table = build_review_table(results, audit)
        detector_title = _format_detector(results, audit.detector)
        settings = f'Model "{audit.run.name}", seed {audit.run.seed}, detector {detector_title}'
        text = f"{settings}: {audit.summary} {results.estimate_recall(audit)} {describe_review_status(review_table)}"
        trends = []
        if len(diagnoses) > 1:
            false_positive_rate = None if audit.rule.discovery else audit.rule.rate
            trends = [figures.plot_flag_trend(diagnoses, false_positive_rate), figures.plot_appearance_trend(diagnoses)]
        yield ReportSection(f"Audit sets{title_suffix}", text, trends, table=build_summary_table(diagnoses))
        for diagnosis in diagnoses:
            set_rows = review_table[review_table["set"] == diagnosis.set]
            yield _build_audit_set_section(audit.pools[diagnosis.set], diagnosis, set_rows, title_suffix)
    sentences = results.what_changed()
    if sentences:
        yield ReportSection("What adding images to training changed", " ".join(sentences))


def _build_audit_set_section(
    pool: Pool, diagnosis: Diagnosis, review_table: pd.DataFrame, title_suffix: str
) -> ReportSection:
    galleries = {"Examples": _build_example_gallery(pool, len(pool.id_set) + diagnosis.examples)}

    def add_gallery(title: str, rows: pd.DataFrame) -> None:
        displayed_rows = rows.head(MAX_GALLERY_IMAGES)
        note_suffixes = (": " + displayed_rows["note"]).where(displayed_rows["note"] != "", "")
        captions = (displayed_rows["image"] + note_suffixes).tolist()
        is_truncated = len(rows) > MAX_GALLERY_IMAGES
        count_text = f"the first {MAX_GALLERY_IMAGES} of {len(rows):,}" if is_truncated else str(len(rows))
        galleries[f"{title} ({count_text})"] = _build_gallery(pool, displayed_rows["position"].to_numpy(), captions)

    is_reviewed = review_table["verdict"] != ""
    for (verdict, class_name), rows in review_table[is_reviewed].groupby(["verdict", "class"]):
        add_gallery(f"Reviewed as {Verdict(verdict, '', class_name).title}", rows)
    pending_rows = review_table[review_table["flagged"] & ~is_reviewed]
    if len(pending_rows):
        add_gallery("Flagged, and not reviewed", pending_rows)
    title = f"{diagnosis.set}: {format_finding(diagnosis.finding)}{title_suffix}"
    text = f"{diagnosis.sentence} {describe_review_status(review_table)}"
    return ReportSection(title, text, galleries=galleries)


def _format_detector(results: Results, detector: Detector) -> str:
    return build_detector_titles(results.study).get(detector.label, detector.label)


def _build_example_gallery(pool: Pool, pool_indices: Array) -> Gallery:
    """Build a gallery of the first few `pool_indices`, captioned with their labels or else their file names."""
    displayed_indices = pool_indices[:_MAX_EXAMPLE_IMAGES]
    captions = []
    for pool_index in displayed_indices:
        image_set, index = pool.locate(pool_index)
        captions.append(image_set.labels[index] or image_set.image_names[index])
    return _build_gallery(pool, displayed_indices, captions)


def _build_gallery(pool: Pool, pool_indices: Array, captions: Sequence[str]) -> Gallery:
    gallery: Gallery = []
    for pool_index, caption in zip(pool_indices, captions, strict=True):
        image_set, index = pool.locate(pool_index)
        gallery.append((to_data_url(encode_thumbnail(image_set, index)), caption))
    return gallery
