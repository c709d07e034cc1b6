"""The commands that flag images and act on the verdicts. A command's docstring is its `--help` text."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from oodscope import InvalidInputError
from oodscope.cli.console import open_study_with_warnings, write_stdout
from oodscope.cli.options import (
    CacheDirectory,
    DetectorLabel,
    FalseAlarmRate,
    ModelName,
    NewDirectory,
    RowFormat,
    Seed,
    StudyFile,
)

if TYPE_CHECKING:
    from oodscope.api import Diagnosis

logger = logging.getLogger(__name__)

FAILED_AUDIT_STATUS = 1


def audit_images(
    study: StudyFile,
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Image files or datasets. Default: the study's audit sets.")
    ] = None,
    model: ModelName = None,
    seed: Seed = None,
    detector: DetectorLabel = None,
    false_alarm_rate: FalseAlarmRate = None,
    false_discovery_rate: Annotated[
        float | None, typer.Option(help="Control the FDR instead: the expected fraction of flags that are ID images.")
    ] = None,
    row_format: RowFormat = "text",
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Write each set's diagnosis to this file.")
    ] = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION", help="Exit with status 1 if a larger fraction of any set is flagged or unreadable."
        ),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FINDING,...",
            help='Exit with status 1 if any set has one of these findings, such as "shift" (covariate shift), '
            '"new kind" (a novel class) or "strangers" (outliers).',
        ),
    ] = None,
    cache: CacheDirectory = None,
) -> None:
    """Flag OOD images at a given error rate.

    Ranks unlabelled images by conformal p-value, most OOD first, and tests each set for covariate shift, novel classes
    and outliers.
    """
    from oodscope.api import FlagRule, build_summary_table, render_table

    if fail_above is not None and not 0 <= fail_above < 1:
        raise InvalidInputError(f"--fail-above is {fail_above:g}, but must be at least 0 and below 1, such as 0.2.")
    failing_findings = _parse_findings(fail_on or [])
    rule = FlagRule.from_rates(false_alarm_rate, false_discovery_rate)
    results = open_study_with_warnings(study, cache)
    with results.open_output_file(summary, ".json") if summary else nullcontext() as summary_file:
        if not paths:
            results.check_no_missing_sets()
        audit = results.flag(*(paths or []), model=model, seed=seed, detector=detector, rule=rule)
        diagnoses = results.diagnose(audit)
        if summary_file:
            summary_file.write(render_table(build_summary_table(diagnoses), "json").encode())
    write_stdout(render_table(results.build_audit_table(audit), row_format))
    for diagnosis in diagnoses:
        logger.info(
            f"{diagnosis.set}: {diagnosis.finding}. {diagnosis.sentence} "
            f"Flagged: {diagnosis.flagged:,} of {diagnosis.images:,}."
        )
    failures = _list_failures(diagnoses, fail_above, failing_findings)
    for failure in failures:
        logger.error(f"Failed: {failure}.")
    if failures:
        raise typer.Exit(FAILED_AUDIT_STATUS)


def _parse_findings(values: list[str]) -> list[str]:
    """Return the findings in the comma-separated `values` of --fail-on."""
    from oodscope.api import Finding, format_suggestion

    valid_findings = get_args(Finding)
    findings = [name.strip() for value in values for name in value.split(",")]
    for finding in findings:
        if finding not in valid_findings:
            raise InvalidInputError(
                f'--fail-on has the unknown finding "{finding}". {format_suggestion(finding, valid_findings)}'
            )
    return findings


def _list_failures(
    diagnoses: list[Diagnosis], max_flagged_fraction: float | None, failing_findings: list[str]
) -> list[str]:
    """Return a clause for each set that exceeds `max_flagged_fraction`, or has one of `failing_findings`."""
    failures = []
    for diagnosis in diagnoses:
        if max_flagged_fraction is not None and diagnosis.flagged_fraction > max_flagged_fraction:
            failures.append(f'{diagnosis.flagged_fraction:.1%} of "{diagnosis.set}" is flagged or unreadable')
        if diagnosis.finding in failing_findings:
            failures.append(f'"{diagnosis.set}" has the finding "{diagnosis.finding}"')
    return failures


def check_dataset(
    target: Annotated[
        Path, typer.Argument(metavar="DATASET|STUDY", help="A dataset, or a study file whose train set is checked.")
    ],
    row_format: RowFormat = "text",
    cache: CacheDirectory = None,
) -> None:
    """Find outliers, duplicates and label errors in one dataset."""
    from oodscope.api import check, render_table

    write_stdout(render_table(check(target, cache), row_format))


def sort_images(study: StudyFile, directory: NewDirectory, cache: CacheDirectory = None) -> None:
    """Copy reviewed images into directories by verdict and class."""
    from oodscope.api import describe_sort_result

    manifest = open_study_with_warnings(study, cache).sort(directory)
    logger.info(describe_sort_result(manifest, directory))


def refit_study(study: StudyFile, cache: CacheDirectory = None) -> None:
    """Add the reviewed images that have a class to train, and refit.

    Prints how the classes, the findings and the flags changed.
    """
    from oodscope.api import open_study, replace_control_characters

    open_study_with_warnings(study, cache).add_to_training()
    sentences = open_study(study, cache).what_changed()
    write_stdout("".join(f"{replace_control_characters(sentence)}\n" for sentence in sentences))


def save_guard(
    study: StudyFile,
    directory: NewDirectory,
    model: ModelName = None,
    seed: Seed = None,
    detector: DetectorLabel = None,
    false_alarm_rate: FalseAlarmRate = None,
    cache: CacheDirectory = None,
) -> None:
    """Save a fitted and calibrated detector for deployment.

    oodscope.load_guard loads it, and flags images without the study.
    """
    results = open_study_with_warnings(study, cache)
    guard = results.save_guard(directory, model, seed, detector, false_alarm_rate)
    trust_argument = ", trust_code=True" if guard.has_user_code else ""
    logger.info(
        f"Saved {guard.detector.label}, at a false-alarm rate of {100 * guard.rule.rate:g}%. "
        f"Load it with oodscope.load_guard({directory.as_posix()!r}{trust_argument})."
    )
