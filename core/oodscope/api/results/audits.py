"""The methods of `Results` that flag and diagnose unlabelled images."""

import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

import pandas as pd
from cachetools import LRUCache, cached

from oodscope.api.results.base import ResultsBase
from oodscope.api.validation import check_name_list, check_type
from oodscope.audit.diagnosis import Diagnosis, diagnose_audit
from oodscope.audit.flags import AuditResult, FlagRule, run_audit
from oodscope.data.memory.capture import SetInput
from oodscope.detectors import Detector
from oodscope.evaluation.selection.expectation import RecallExpectation, build_expectation
from oodscope.experiment import Pool
from oodscope.quality.data_check import describe_read_issues
from oodscope.review.summary import add_verdict_columns, select_export_columns
from oodscope.runtime.errors import InvalidInputError
from oodscope.runtime.memoize import locked_cached_property, memoize

logger = logging.getLogger(__name__)

MAX_CACHED_AUDITS = 4


class AuditMethods(ResultsBase):
    """Flags and diagnoses of the audit sets."""

    @locked_cached_property
    def _run_audit(self) -> Callable[[list[Pool], Detector, FlagRule], AuditResult]:
        return cached(LRUCache(MAX_CACHED_AUDITS), _build_audit_key, threading.Lock())(run_audit)

    @property
    def missing_sets(self) -> Mapping[str, str]:
        """A message for each audit set whose path does not exist, by name. `sets` omits them."""
        return self.workspace.missing_sets

    def check_no_missing_sets(self) -> None:
        """Require that every audit set of the study exists, so that no audit passes by omitting one.

        Raises:
            DataError: If `missing_sets` is not empty.
        """
        self.workspace.check_no_missing_sets()

    def flag(
        self,
        *paths: SetInput,
        model: str | None = None,
        seed: int | None = None,
        detector: str | Detector | None = None,
        rule: FlagRule | None = None,
        sets: Sequence[str] = (),
    ) -> AuditResult:
        """Rank unlabelled images by their conformal p-values, and flag them at a given error rate.

        Args:
            *paths: Images, or sets of any kind that `create_study` takes. They take precedence over `sets`.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            detector: The detector to score with. Default: `fused-pool`.
            rule: The error rate to control. Default: a false-alarm rate of 0.05.
            sets: The names of the study's sets to flag. Default: every audit set.

        Returns:
            The ranking and its flags, which `diagnose` and `build_audit_table` take.

        Raises:
            InvalidInputError: If a name is unknown, or if there are no images to audit.
            DataError: If a path has no readable images.
        """
        if rule is None:
            rule = FlagRule()
        check_type(rule, FlagRule, "rule", "Pass oodscope.api.FlagRule(rate).")
        check_name_list(sets, "sets")
        if paths:
            pools = self._open_external_pools(paths, model, seed)
        else:
            pools = [self.pool(name, model, seed) for name in sets or self.list_pool_names("audit")]
        if not pools:
            raise InvalidInputError("There is nothing to audit. Pass paths, or add a set under [data.audit].")
        self._report_leaks()
        run = pools[0].run
        return self._run_audit(pools, run.get_detector(detector or run.default_audit_detector), rule)

    def _open_external_pools(self, paths: Sequence[SetInput], model: str | None, seed: int | None) -> list[Pool]:
        """Return one pool for each set in `paths`, and one for the single images among them."""
        image_sets = self.workspace.open_inputs(paths)
        for image_set in image_sets:
            for issue in describe_read_issues(image_set):
                logger.warning(issue)
        run = self.workspace.prepare_run(model, seed, image_sets)
        return [Pool(run, image_set) for image_set in image_sets]

    def audit(
        self,
        *paths: SetInput,
        model: str | None = None,
        seed: int | None = None,
        detector: str | Detector | None = None,
        false_alarm_rate: float | None = None,
        false_discovery_rate: float | None = None,
    ) -> pd.DataFrame:
        """Rank and flag unlabelled images, as `oodscope audit` does.

        Args:
            *paths: Images, or sets of any kind that `create_study` takes. Default: the study's audit sets.
            model: The model's name. Default: the first model.
            seed: One of the model's seeds. Default: the first.
            detector: The detector to score with. Default: `fused-pool`.
            false_alarm_rate: The fraction of ID images that may be flagged. Default: 0.05.
            false_discovery_rate: The expected fraction of flags that may be ID images, in place of `false_alarm_rate`.

        Returns:
            One row per image, most OOD first: `set`, `row`, `image`, `score`, `p_value`, `flagged`, `prediction`,
            `verdict`, `note` and, once a verdict names a class, `class`.

        Raises:
            InvalidInputError: If a name is unknown, if both rates are given, if a rate is not between 0 and 1, or if
                there are no images to audit.
            DataError: If a set has no readable images, or if one of the study's audit sets is missing.
        """
        rule = FlagRule.from_rates(false_alarm_rate, false_discovery_rate)
        if not paths:
            self.check_no_missing_sets()
        audit = self.flag(*paths, model=model, seed=seed, detector=detector, rule=rule)
        return self.build_audit_table(audit)

    def build_audit_table(self, audit: AuditResult) -> pd.DataFrame:
        """Join an audit's ranking with the stored verdicts, and log its summary and its expected recall.

        Args:
            audit: The result of `flag`.

        Returns:
            The table that the method `audit` returns.

        Raises:
            InvalidInputError: If `audit` is not a result of `flag`.
        """
        check_type(audit, AuditResult, "audit", "Pass the result of results.flag().")
        logger.info(f"{audit.detector.label}: {audit.summary}")
        logger.info(str(self.estimate_recall(audit)))
        return select_export_columns(add_verdict_columns(audit, self.verdicts.read_latest()))

    def estimate_recall(self, audit: AuditResult) -> RecallExpectation:
        """Estimate the fraction of an unseen class that an audit would flag, by holding out training classes in turn.

        It reads only the cached features of `train`, and its result is cached.

        Args:
            audit: The result of `flag`. Under a false discovery rate, the estimate is for the false-alarm rate that
                gives the same flags.

        Returns:
            The estimate with its interval and advice, or the reason why there is none.

        Raises:
            InvalidInputError: If `audit` is not a result of `flag`.
        """
        check_type(audit, AuditResult, "audit", "Pass the result of results.flag().")
        return memoize(
            audit.memo,
            "expectation",
            lambda: build_expectation(self.workspace, audit.run, audit.detector, audit.false_alarm_rate),
        )

    def diagnose(self, audit: AuditResult | None = None) -> list[Diagnosis]:
        """Test each audited set for covariate shift, novel classes and outliers.

        Args:
            audit: The result of `flag`. Default: `flag()`, which covers the study's audit sets.

        Returns:
            One diagnosis per set, whose attributes are the fields of `oodscope audit --summary`.

        Raises:
            InvalidInputError: If `audit` is not a result of `flag`, or if there are no images to audit.
        """
        if audit is None:
            audit = self.flag()
        check_type(audit, AuditResult, "audit", "Pass the result of results.flag().")
        return diagnose_audit(audit)


def _build_audit_key(pools: list[Pool], detector: Detector, rule: FlagRule) -> Hashable:
    return *pools, pools[0].cache.get_scores_key(detector).hash, rule
