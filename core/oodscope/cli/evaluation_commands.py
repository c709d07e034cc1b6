"""The commands that print or export metrics and scores. A command's docstring is its `--help` text."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from oodscope import InvalidInputError
from oodscope.cli.console import open_study_with_warnings, write_stdout
from oodscope.cli.options import CacheDirectory, FalseAlarmRate, ModelName, StudyFile, TableFormat

_BIBTEX_HEADER = b"% Written by oodscope, which replaces this file."


def print_table(
    study: StudyFile,
    table_format: TableFormat = "text",
    model: ModelName = None,
    intervals: Annotated[bool, typer.Option("--intervals", help="Add 95% confidence intervals.")] = False,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Print the metrics for each value of a metadata column, or of brightness."),
    ] = None,
    layout: Annotated[
        Literal["long", "paper"],
        typer.Option(help="long: one row per detector and OOD set. paper: one row per detector, with sets as columns."),
    ] = "long",
    metrics: Annotated[
        str | None, typer.Option(help="The metrics of the paper layout, such as auroc,fpr95,accuracy.")
    ] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", help="An OOD set or group to show in the paper layout. Repeatable.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Write the package versions, file hashes and parameters to this .json file.")
    ] = None,
    bibtex: Annotated[Path | None, typer.Option(help="Write the detectors' citations to this .bib file.")] = None,
    cache: CacheDirectory = None,
) -> None:
    """Print each detector's metrics on each OOD set."""
    if bibtex:
        _check_bibtex_is_replaceable(bibtex)
    results = open_study_with_warnings(study, cache)
    metric_names = metrics.split(",") if metrics else None
    with ExitStack() as output_files:
        # The files are opened first, so that an invalid path fails before the computation.
        record_file = output_files.enter_context(results.open_output_file(record, ".json")) if record else None
        bibtex_file = output_files.enter_context(results.open_output_file(bibtex, ".bib")) if bibtex else None
        text = results.formatted_table(table_format, model, intervals, layout, metric_names, sets, by=by)
        if record_file:
            record_json = json.dumps(results.record(model), indent=2, ensure_ascii=False)
            record_file.write(f"{record_json}\n".encode())
        if bibtex_file:
            bibtex_file.write(_BIBTEX_HEADER + f"\n\n{results.bibtex(model)}".encode())
    write_stdout(text)


def _check_bibtex_is_replaceable(path: Path) -> None:
    """Refuse to overwrite a .bib file that oodscope did not write, since it may be the user's bibliography."""
    expanded_path = path.expanduser()
    if expanded_path.is_file() and not expanded_path.read_bytes().startswith(_BIBTEX_HEADER):
        raise InvalidInputError(f"{path} was not written by oodscope, and was not overwritten. Choose another name.")


def compare_detectors(
    study: StudyFile,
    first: Annotated[str, typer.Argument(help="The label of the detector to test.")],
    second: Annotated[
        str | None, typer.Argument(help="The label of the baseline. Default: each of the study's other detectors.")
    ] = None,
    model: ModelName = None,
    metric: Annotated[str, typer.Option(help="The metric to compare, such as auroc or fpr95.")] = "auroc",
    table_format: TableFormat = "text",
    cache: CacheDirectory = None,
) -> None:
    """Run a paired test of detectors, over images and seeds."""
    from oodscope.api import render_table

    gains = open_study_with_warnings(study, cache).gains(first, second, model, metric.lower())
    write_stdout(render_table(gains, table_format))


def select_detector(
    study: StudyFile,
    table_format: TableFormat = "text",
    model: ModelName = None,
    false_alarm_rate: FalseAlarmRate = None,
    cache: CacheDirectory = None,
) -> None:
    """Rank detectors and models without an OOD set.

    Holds out the training classes in turn as OOD, or pastes marks on ID images if there are no classes.
    """
    from oodscope.api import FlagRule, render_table

    rule = FlagRule.from_rates(false_alarm_rate, None)
    table = open_study_with_warnings(study, cache).select(model, rule.rate)
    write_stdout(render_table(table, table_format))


def export_scores(
    study: StudyFile,
    file: Annotated[Path, typer.Argument(help="The output file, .csv or .parquet.")],
    cache: CacheDirectory = None,
) -> None:
    """Write every image's OOD score under every detector, and its metadata."""
    open_study_with_warnings(study, cache).export(file)


def export_report(
    study: StudyFile,
    file: Annotated[Path, typer.Argument(help="The output file, .html.")],
    cache: CacheDirectory = None,
) -> None:
    """Write a self-contained HTML report."""
    from oodscope_dashboard.report import write_report

    write_report(open_study_with_warnings(study, cache), file)
