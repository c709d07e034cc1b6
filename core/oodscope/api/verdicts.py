"""Recording verdicts, and the tables that join them with an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from oodscope.api.results import Results
from oodscope.audit.flags import AuditResult
from oodscope.review import refit
from oodscope.review.summary import (
    add_settings_columns,
    add_verdict_columns,
    resolve_class_verdict,
    select_export_columns,
)
from oodscope.review.verdicts import Verdict


@dataclass(frozen=True)
class RecordedVerdict:
    """The outcome of `record_verdict`.

    Attributes:
        action_id: The ID that `results.verdicts.undo` takes.
        saved_image_ids: The images that received the verdict.
        verdict: The verdict that was saved.
        label: The class that was saved, in its established spelling, or an empty string.
    """

    action_id: str
    saved_image_ids: list[str]
    verdict: str
    label: str


def list_training_classes(results: Results) -> list[str]:
    """List the classes of `train`. This works even before `id` has been held out.

    Args:
        results: The study.

    Returns:
        The class names.
    """
    return results.workspace.input_sets["train"].summary.classes


def record_verdict(
    results: Results,
    image_ids: Sequence[str],
    verdict: str,
    *,
    note: str,
    label: str,
    seen_verdicts: Mapping[str, Verdict],
    clears_note: bool = False,
) -> RecordedVerdict:
    """Save one verdict for several images, as one action that can be undone.

    Args:
        results: The study.
        image_ids: The images' content hashes.
        verdict: `"ood"`, `"id"` or `"unsure"`. It is ignored if there is a `label`.
        note: The reviewer's note.
        label: A class name, or an empty string. A class of `train` implies `"id"`, and any other implies `"ood"`.
        seen_verdicts: The verdicts that the reviewer saw, by image ID. An image is skipped if another reviewer has
            since given it a conflicting verdict.
        clears_note: Whether an empty `note` removes the images' notes. By default they keep them.

    Returns:
        What was saved.

    Raises:
        InvalidInputError: If `verdict` or `label` is invalid.
        StorageError: If the verdict database cannot be written.
    """
    store = results.verdicts
    if label:
        verdict, label = resolve_class_verdict(label, list_training_classes(results), store.list_labels())
    action_id = store.record(image_ids, verdict, note, seen_verdicts, label, clears_note)
    return RecordedVerdict(action_id, store.get_action_images(action_id), verdict, label)


def build_review_table(results: Results, audit: AuditResult) -> pd.DataFrame:
    """Join an audit's ranking with the stored verdicts.

    Args:
        results: The study.
        audit: The result of `Results.flag`.

    Returns:
        `audit.ranking` with the columns `verdict`, `note` and `class`, which are empty for unreviewed images.
    """
    return add_verdict_columns(audit, results.verdicts.read_latest())


def build_export_table(results: Results, audit: AuditResult) -> pd.DataFrame:
    """Build a self-contained table of an audit's flags and verdicts.

    Args:
        results: The study.
        audit: The result of `Results.flag`.

    Returns:
        The columns of `Results.audit`, followed by the `model`, `seed`, `detector`, `rule` and `rate` of the flags.
    """
    return add_settings_columns(select_export_columns(build_review_table(results, audit)), audit)


def count_pending_changes(results: Results) -> dict[str, int]:
    """Count the images that `Results.add_to_training` would add, remove or relabel.

    Args:
        results: The study.

    Returns:
        The number of images for each of "add", "remove" and "update" that has any.
    """
    return refit.count_pending_changes(results.workspace, results.verdicts.read_latest())
