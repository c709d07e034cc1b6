"""Conformal flags, which control either the false positive rate or the false discovery rate (FDR)."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from oodscope.audit.added_classes import AddedClassMix, adjust_for_added_classes, estimate_added_class_mix
from oodscope.audit.strata import ClassSizeStrata, compute_stratified_p_values
from oodscope.data import ImageSet
from oodscope.detectors import Detector
from oodscope.experiment import Pool, Run
from oodscope.numerics import metrics
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import Memo, locked_cached_property

DEFAULT_FALSE_ALARM_RATE = 0.05
# The probability that the lower bound on the OOD count is too high. It is below the stated 5%, as a safety margin.
LOWER_BOUND_ERROR_RATE = 0.04
LOWER_BOUND_P_VALUE_LEVELS = (0.01, 0.05, 0.2, 0.5)
MIN_STRATUM_SIZE = 100  # ID images
MIN_STRATUM_TAIL_COUNT = 5  # ID images of a stratum that score above its threshold
MIN_IMAGE_COUNT_FOR_PERCENTAGE = 20
RANKING_COLUMNS = ["set", "row", "image", "score", "p_value", "flagged", "prediction", "position"]


@dataclass(frozen=True)
class FlagRule:
    """The error rate that flags control.

    Attributes:
        rate: The expected fraction of ID images that are flagged or, with `discovery`, of flags that are ID images.
        discovery: Whether `rate` is a false discovery rate.
    """

    rate: float = DEFAULT_FALSE_ALARM_RATE
    discovery: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise InvalidInputError(f"The {self.title} is {self.rate:g}, but must lie between 0 and 1, such as 0.05.")

    @classmethod
    def from_rates(cls, false_alarm_rate: float | None, false_discovery_rate: float | None) -> FlagRule:
        """Build the rule for whichever rate is not None, or the default rule if both are None."""
        if false_discovery_rate is None:
            return cls(DEFAULT_FALSE_ALARM_RATE if false_alarm_rate is None else false_alarm_rate)
        if false_alarm_rate is not None:
            raise InvalidInputError("Give a false-alarm rate or a false discovery rate, not both.")
        return cls(false_discovery_rate, discovery=True)

    @property
    def title(self) -> str:
        """The name of the controlled rate."""
        return "false discovery rate" if self.discovery else "false-alarm rate"

    @property
    def min_stratum_size(self) -> float:
        """The minimum number of ID images in a stratum.

        It is infinite for FDR control, which needs the very small p-values that only the whole `id` set can give.
        """
        return math.inf if self.discovery else max(MIN_STRATUM_SIZE, MIN_STRATUM_TAIL_COUNT / self.rate)

    def compute_flags(self, p_values: Array) -> Array:
        """Return whether each of the `p_values` is flagged, shape (n_images,). FDR uses Benjamini-Hochberg."""
        if not self.discovery:
            return p_values <= self.rate * (1 + 1e-12)  # 1.1 / 100 differs from 11 / 1000 in floating point
        sorted_p_values = np.sort(p_values)
        critical_values = self.rate * np.arange(1, len(p_values) + 1) / len(p_values)
        threshold = sorted_p_values[sorted_p_values <= critical_values].max(initial=0)
        return p_values <= threshold

    def explain_no_flags(self, p_values: Array, id_count: int) -> str:
        """Return a sentence on why none of the `p_values`, computed from `id_count` ID images, is flagged."""
        above_all_count = int((p_values <= 1 / (1 + id_count)).sum())
        target = f"a {self.title} of {100 * self.rate:g}%"
        multiplicity = len(p_values) / max(above_all_count, 1) if self.discovery else 1
        required_id_count = math.ceil(multiplicity / self.rate - 1e-9) - 1
        if required_id_count > id_count and (above_all_count or not self.discovery):
            if self.discovery:
                target += f" on the {above_all_count} that score above every ID image"
            shortfall = f'needs {required_id_count:,} images in "id", which has {id_count:,}'
            return f"Nothing can be flagged: {target} {shortfall}."
        return f"Nothing is flagged: no image stands out enough from the ID images for {target}."


@dataclass(frozen=True, eq=False)
class AuditResult:
    """The ranked and flagged images of one or more audit sets.

    Attributes:
        ranking: One row for each image, in order of increasing p-value, with the `RANKING_COLUMNS`. `position` is the
            image's index in its pool.
        pools: The pool of each audit set, by name.
        detector: The detector that scored the images.
        rule: The rule that flagged them.
        calibration_counts: The number of ID images behind each p-value of `ranking`, shape (n_images,).
    """

    ranking: pd.DataFrame
    pools: dict[str, Pool]
    detector: Detector
    rule: FlagRule
    calibration_counts: Array
    # Values derived from this audit, for `memoize`.
    memo: Memo = field(default_factory=dict, init=False, repr=False)

    @property
    def run(self) -> Run:
        """The run that all the pools share."""
        return next(iter(self.pools.values())).run

    @property
    def id_count(self) -> int:
        """The number of images in the calibration set, `id`."""
        return len(self.run.sets["id"])

    @property
    def false_alarm_rate(self) -> float:
        """The rate of `rule` or, for an FDR, the p-value threshold of Benjamini-Hochberg for at least one flag."""
        if not self.rule.discovery:
            return self.rule.rate
        return self.rule.rate * max(1, int(self.ranking["flagged"].sum())) / len(self.ranking)

    def locate(self, rank: int) -> tuple[ImageSet, int]:
        """Return the set of the image at `rank`, and the image's index in that set."""
        pool = self.pools[self.ranking["set"].iat[rank]]
        return pool.locate(int(self.ranking["position"].iat[rank]))

    @locked_cached_property
    def ood_count_lower_bound(self) -> int:
        """A 95% lower confidence bound on the number of OOD images in all the audit sets."""
        scores_by_pool = [pool.split(pool.scores(self.detector)) for pool in self.pools.values()]
        p_values = np.concatenate([metrics.p_values(scores, id_scores) for id_scores, scores in scores_by_pool])
        lower_bound = compute_ood_count_lower_bound(p_values, self.id_count)
        mixes = [mix for pool in self.pools.values() if (mix := estimate_added_class_mix(pool))]
        return min(lower_bound, compute_weighted_lower_bound(mixes, scores_by_pool)) if mixes else lower_bound

    @locked_cached_property
    def summary(self) -> str:
        """Sentences with the number of flags and, if it is positive, the `ood_count_lower_bound`."""
        flagged_count = int(self.ranking["flagged"].sum())
        image_count = len(self.ranking)
        if flagged_count:
            target = f"a {self.rule.title} of {100 * self.rule.rate:g}%"
            text = f"{flagged_count:,} of {image_count:,} images are flagged at {target}."
        else:
            explanation = self.rule.explain_no_flags(self.ranking["p_value"].to_numpy(), self.id_count)
            text = f"{explanation} The ranking still holds."
        ood_count = self.ood_count_lower_bound
        if not ood_count:
            return text
        percent = 100 * ood_count // image_count
        percentage = f" ({percent}%)" if percent and image_count >= MIN_IMAGE_COUNT_FOR_PERCENTAGE else ""
        verb = "is" if ood_count == 1 else "are"
        return f"{text} With 95% confidence, at least {ood_count:,} of the {image_count:,}{percentage} {verb} OOD."


def run_audit(pools: Sequence[Pool], detector: Detector, rule: FlagRule) -> AuditResult:
    """Rank the audit images of all `pools` by conformal p-value, and apply `rule` to them jointly."""
    frames = []
    for pool in pools:
        id_scores, scores = pool.split(pool.scores(detector))
        id_strata, strata = pool.split(_assign_size_strata(pool))
        p_values, calibration_counts = compute_stratified_p_values(
            scores, strata, id_scores, id_strata, rule.min_stratum_size
        )
        p_values = adjust_for_added_classes(pool, detector, p_values)
        images = pool.images[pool.is_target]
        frames.append(
            images.assign(score=scores, p_value=p_values, position=images.index, calibration_count=calibration_counts)
        )
    ranking = pd.concat(frames).sort_values(["p_value", "score"], ascending=[True, False], ignore_index=True)
    ranking["flagged"] = rule.compute_flags(ranking["p_value"].to_numpy())
    pools_by_name = {pool.name: pool for pool in pools}
    return AuditResult(ranking[RANKING_COLUMNS], pools_by_name, detector, rule, ranking["calibration_count"].to_numpy())


def compute_ood_count_lower_bound(p_values: Array, id_count: int) -> int:
    """Return a 95% lower confidence bound on the number of OOD images, from unstratified conformal `p_values`.

    At each of a few p-value levels, it finds the smallest OOD count for which chance explains the remaining p-values
    below that level. The hypergeometric test is exact for any `id_count`, because ID images are exchangeable.
    """
    log_factorials = np.r_[0, np.log(np.arange(1, len(p_values) + id_count + 1)).cumsum()]
    id_ranks = {max(1, int(level * (id_count + 1))) for level in LOWER_BOUND_P_VALUE_LEVELS}
    bonferroni_level = LOWER_BOUND_ERROR_RATE / len(id_ranks)

    def compute_log_binomial(n: int, k: Array | int) -> Array:
        return log_factorials[n] - log_factorials[k] - log_factorials[n - k]

    def compute_tail_probability(inlier_count: int, exceedance_count: int, id_rank: int) -> float:
        """Return P(at least `exceedance_count` of `inlier_count` new ID images outscore the one at `id_rank`)."""
        top_count = exceedance_count + id_rank - 1
        # The possible numbers of calibration images among the `top_count` highest scores.
        top_id_counts = np.arange(max(0, top_count - inlier_count), id_rank)
        log_probabilities = (
            compute_log_binomial(id_count, top_id_counts)
            + compute_log_binomial(inlier_count, top_count - top_id_counts)
            - compute_log_binomial(id_count + inlier_count, top_count)
        )
        return np.exp(log_probabilities).sum()

    def find_min_ood_count(id_rank: int) -> int:
        exceedance_count = int((np.rint(p_values * (id_count + 1)) <= id_rank).sum())

        def compute_p_value(ood_count: int) -> float:
            return compute_tail_probability(len(p_values) - ood_count, exceedance_count - ood_count, id_rank)

        return bisect(range(exceedance_count), bonferroni_level, key=compute_p_value)

    return max(map(find_min_ood_count, id_ranks))


def compute_weighted_lower_bound(mixes: Sequence[AddedClassMix], scores_by_pool: Sequence[tuple[Array, Array]]) -> int:
    """Return `compute_ood_count_lower_bound`, with `id` weighted by the added classes' frequency in each audit set.

    `mixes` has each pool's weights, and `scores_by_pool` its (ID scores, audit scores). The calibration count is the
    smallest effective sample size of `mixes`.
    """
    effective_count = min(mix.effective_count for mix in mixes)
    p_values_by_pool = [
        mix.compute_p_values(scores, id_scores, effective_count)
        for mix, (id_scores, scores) in zip(mixes, scores_by_pool, strict=True)
    ]
    return compute_ood_count_lower_bound(np.concatenate(p_values_by_pool), effective_count)


def _assign_size_strata(pool: Pool) -> Array:
    """Return the cached class size stratum of each image of `pool`."""

    def assign_strata() -> Array:
        return ClassSizeStrata.fit(pool.reference.train).assign_strata(pool.outputs)

    return pool.cache.get_or_compute_array(
        "size strata", assign_strata, pool.cache.key, pool.run.get_outputs_key(pool.train_set)
    )
