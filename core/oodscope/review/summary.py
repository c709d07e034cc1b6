"""Tables that join an audit's ranking with its verdicts, and statistics of the review."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from oodscope.audit.flags import AuditResult
from oodscope.data.class_names import apply_spellings
from oodscope.detectors import Detector
from oodscope.evaluation.image_columns import join_metadata
from oodscope.experiment import Pool
from oodscope.numerics.metrics import evaluate, p_values
from oodscope.review.verdicts import VERDICT_TITLES, Verdict
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import memoize

MAX_CLASS_NAME_LENGTH = 80
_NO_VERDICT = Verdict("", "")


def get_pool_identities(pool: Pool, pool_indices: Array) -> list[str]:
    """Return the identity (the verdict key) of each image at `pool_indices`. Images of the `id` set are skipped."""
    target_indices = pool_indices[pool.is_target[pool_indices]] - len(pool.id_set)
    return pool.target_set.identities[target_indices].tolist()


def get_ranked_identities(audit: AuditResult) -> pd.Series:
    """Return the identity of each image of `audit.ranking`."""

    def compute_ranked_identities() -> pd.Series:
        identities = pd.Series("", audit.ranking.index, dtype=object)
        for set_name, rows in audit.ranking.groupby("set"):
            identities[rows.index] = get_pool_identities(audit.pools[set_name], rows["position"].to_numpy())
        return identities

    return memoize(audit.memo, "ranked_identities", compute_ranked_identities)


def find_verdict_indices(audit: AuditResult, verdicts: Mapping[str, Verdict]) -> Array:
    """Return the index in `verdicts` of each ranked image's verdict, or -1 if it has none, shape (n_images,)."""
    if not verdicts:
        return np.full(len(audit.ranking), -1)
    return pd.Index(list(verdicts), dtype=object).get_indexer(get_ranked_identities(audit))


def add_verdict_columns(audit: AuditResult, verdicts: Mapping[str, Verdict]) -> pd.DataFrame:
    """Return `audit.ranking` with each image's `verdict`, `note` and `class` ("" if unreviewed), and its metadata."""
    columns: dict[str, str | list[str]] = dict.fromkeys(("verdict", "note", "class"), "")
    if verdicts:
        ranked_verdicts = [verdicts.get(identity, _NO_VERDICT) for identity in get_ranked_identities(audit).tolist()]
        columns = {
            "verdict": [verdict.verdict for verdict in ranked_verdicts],
            "note": [verdict.note for verdict in ranked_verdicts],
            "class": [verdict.label for verdict in ranked_verdicts],
        }
    metadata = memoize(audit.memo, "ranked_metadata", lambda: _build_ranked_metadata(audit))
    return pd.concat([audit.ranking.assign(**columns), metadata], axis=1)


def _build_ranked_metadata(audit: AuditResult) -> pd.DataFrame:
    """Return the metadata of each image of `audit.ranking`."""
    metadata = join_metadata([pool.target_set for pool in audit.pools.values()], audit.run)
    offset_by_set = {}
    first_row = 0
    for set_name, pool in audit.pools.items():
        offset_by_set[set_name] = first_row - pool.id_count
        first_row += len(pool.target_set)
    rows = audit.ranking["position"] + audit.ranking["set"].map(offset_by_set)
    return metadata.take(rows).set_axis(audit.ranking.index)


def select_export_columns(annotated_ranking: pd.DataFrame) -> pd.DataFrame:
    """Return `annotated_ranking` without the internal `position` column, and without `class` if that is empty."""
    has_classes = (annotated_ranking["class"] != "").any()
    return annotated_ranking.drop(columns=["position"] if has_classes else ["position", "class"])


def add_settings_columns(rows: pd.DataFrame, audit: AuditResult) -> pd.DataFrame:
    """Return `rows` with the `model`, `seed`, `detector`, `rule` and `rate` that produced the flags of `audit`."""
    return rows.assign(
        model=audit.run.name,
        seed=audit.run.seed,
        detector=audit.detector.label,
        rule=audit.rule.title,
        rate=audit.rule.rate,
    )


def resolve_class_verdict(name: str, train_classes: Sequence[str], existing_labels: Iterable[str]) -> tuple[str, str]:
    """Return "id" if `name` is one of `train_classes` and otherwise "ood", and `name` in its existing spelling."""
    collapsed_name = " ".join(name.split())
    label = str(apply_spellings(np.array([collapsed_name]), [*existing_labels, *train_classes])[0])
    if not label or not label.isprintable() or len(label) > MAX_CLASS_NAME_LENGTH:
        raise InvalidInputError(f"A class needs a name of 1 to {MAX_CLASS_NAME_LENGTH} printable characters.")
    verdict = "id" if label in train_classes else "ood"
    return verdict, label


def compute_review_progress(annotated_ranking: pd.DataFrame) -> pd.DataFrame:
    """Return, for each set, the number of `flagged` images and the number of those with a verdict (`done`)."""
    is_done = annotated_ranking["flagged"] & (annotated_ranking["verdict"] != "")
    return annotated_ranking.assign(done=is_done).groupby("set")[["flagged", "done"]].sum()


def count_confirmed_flags(annotated_ranking: pd.DataFrame) -> tuple[int, int]:
    """Return the number of flagged images with an "ood" verdict, and the number with an "ood" or "id" verdict."""
    verdicts = annotated_ranking.loc[annotated_ranking["flagged"], "verdict"]
    confirmed_count = int((verdicts == "ood").sum())
    decided_count = int(verdicts.isin(["ood", "id"]).sum())
    return confirmed_count, decided_count


def describe_review_status(annotated_ranking: pd.DataFrame) -> str:
    """Return sentences with the number of reviewed flags and their precision."""
    flagged_count, reviewed_count = compute_review_progress(annotated_ranking).sum()
    text = f"{reviewed_count:,} of {flagged_count:,} flags are reviewed."
    confirmed_count, decided_count = count_confirmed_flags(annotated_ranking)
    if not decided_count:
        return text
    precision = confirmed_count / decided_count
    return f"{text} {confirmed_count:,} of the {decided_count:,} judged OOD or ID were right ({precision:.0%})."


def count_verdicts(annotated_ranking: pd.DataFrame) -> pd.DataFrame:
    """Return the number of `images` for each combination of `set`, `verdict` and `class`."""
    reviewed_rows = annotated_ranking[annotated_ranking["verdict"] != ""].replace({"verdict": VERDICT_TITLES})
    return reviewed_rows.groupby(["set", "verdict", "class"]).size().reset_index(name="images")


def compute_detector_agreement(audit: AuditResult, annotated_ranking: pd.DataFrame) -> pd.DataFrame:
    """Return each `detector` and its `auroc` against the verdicts, best first.

    The table is empty unless there are both "ood" and "id" verdicts.
    """
    columns = ["detector", "auroc"]
    decided_rows = annotated_ranking[annotated_ranking["verdict"].isin(["ood", "id"])]
    if decided_rows["verdict"].nunique() < 2:
        return pd.DataFrame(columns=columns)
    is_ood = decided_rows["verdict"] == "ood"
    aurocs = []
    for label, detector in audit.run.detectors.items():
        ranks = _rank_across_pools(audit, decided_rows, detector)
        aurocs.append((label, evaluate(ranks[~is_ood], ranks[is_ood])["auroc"]))
    return pd.DataFrame(aurocs, columns=columns).sort_values("auroc", ascending=False, ignore_index=True)


def _rank_across_pools(audit: AuditResult, rows: pd.DataFrame, detector: Detector) -> pd.Series:
    """Return a dense rank for each of the ranking's `rows` under `detector`. Higher means more likely OOD.

    P-values take precedence over scores, because the scale of a transductive score differs between pools.
    """
    key_columns = ["negative_p_value", "score"]
    sort_keys = pd.DataFrame(0.0, rows.index, key_columns)
    for set_name, set_rows in rows.groupby("set"):
        pool = audit.pools[set_name]
        pool_scores = pool.scores(detector)
        id_scores, _ = pool.split(pool_scores)
        scores = pool_scores[set_rows["position"]]
        sort_keys.loc[set_rows.index] = np.column_stack([-p_values(scores, id_scores), scores])
    return sort_keys.groupby(key_columns).ngroup()
