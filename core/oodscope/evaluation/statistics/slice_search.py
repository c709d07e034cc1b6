"""The search for slices with a raised error rate, with control of the family-wise error rate.

A slice is one bin of one column. Each is compared with all other images by Fisher's one-sided exact test, and the
p-values get a Bonferroni correction, which holds however the slices overlap.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oodscope.evaluation.metrics_table import SIGNIFICANCE_LEVEL
from oodscope.runtime.lazy_array import Array

# A slice is tested only if it and its complement each have this many images.
MIN_SLICE_SIZE = 5
MAX_SLICES_PER_SAMPLE = 10


@dataclass(frozen=True)
class ErrorSample:
    """Images on which a detector can make one kind of error.

    Attributes:
        is_error: Whether the detector is wrong on each image, shape (n_images,).
        codes_by_column: Each image's bin index in each column, shape (n_images,).
    """

    is_error: Array
    codes_by_column: Mapping[str, Array]


@dataclass(frozen=True)
class SignificantSlice:
    """The bin `code` of `column` in the sample at `sample_index`, whose error rate is higher than elsewhere."""

    sample_index: int
    column: str
    code: int
    image_count: int
    error_count: int
    rate_elsewhere: float
    p_value: float
    p_corrected: float
    # The test's statistic, which orders slices whose p-values underflow to 0.
    log_likelihood_ratio: float


@dataclass(frozen=True)
class _SliceCounts:
    """The images and errors in each slice of a sample, shape (n_slices,), and in the whole sample."""

    image_counts: Array
    error_counts: Array
    total_image_count: int
    total_error_count: int

    def __sub__(self, other: _SliceCounts) -> _SliceCounts:
        return _SliceCounts(
            self.image_counts - other.image_counts,
            self.error_counts - other.error_counts,
            self.total_image_count - other.total_image_count,
            self.total_error_count - other.total_error_count,
        )

    @property
    def is_testable(self) -> Array:
        return np.minimum(self.image_counts, self.total_image_count - self.image_counts) >= MIN_SLICE_SIZE

    def compute_p_values(self, is_selected: Array) -> Array:
        """Return the p-value of Fisher's one-sided test for the slices that `is_selected`, and 1 for the others."""
        from scipy.stats import hypergeom

        is_tested = is_selected & self.is_testable
        # Small slices have few distinct tables, and each tail probability is slow in a large sample.
        tables, table_indices = np.unique(
            [self.error_counts[is_tested], self.image_counts[is_tested]], axis=1, return_inverse=True
        )
        error_counts, image_counts = tables
        tails = hypergeom.sf(error_counts - 1, self.total_image_count, self.total_error_count, image_counts)
        p_values = np.ones(len(is_tested))
        p_values[is_tested] = tails[table_indices]
        return p_values

    def compute_log_likelihood_ratios(self) -> Array:
        """Return each slice's gain in log-likelihood from having separate error rates inside and outside it."""
        outside_image_counts = self.total_image_count - self.image_counts
        outside_error_counts = self.total_error_count - self.error_counts
        return (
            _compute_log_likelihood(self.error_counts, self.image_counts)
            + _compute_log_likelihood(outside_error_counts, outside_image_counts)
            - _compute_log_likelihood(self.total_error_count, self.total_image_count)
        )


def _compute_log_likelihood(error_counts: Array | int, image_counts: Array | int) -> Array:
    from scipy.special import xlogy

    rates = error_counts / np.maximum(image_counts, 1)
    return xlogy(error_counts, rates) + xlogy(image_counts - error_counts, 1 - rates)


class _SampleSearch:
    """The slices of one sample, numbered consecutively through its columns."""

    def __init__(self, sample: ErrorSample, sample_index: int) -> None:
        self._sample = sample
        self._sample_index = sample_index
        self._bin_counts = {column: int(codes.max()) + 1 for column, codes in sample.codes_by_column.items()}
        self._slices = [(column, code) for column, count in self._bin_counts.items() for code in range(count)]
        self.counts = self._count_slices(slice(None))

    def _count_slices(self, image_indices: Array | slice) -> _SliceCounts:
        is_error = self._sample.is_error[image_indices]
        error_indices = np.flatnonzero(is_error)
        image_counts = []
        error_counts = []
        for column, bin_count in self._bin_counts.items():
            codes = self._sample.codes_by_column[column][image_indices]
            image_counts.append(np.bincount(codes, minlength=bin_count))
            error_counts.append(np.bincount(codes[error_indices], minlength=bin_count))
        return _SliceCounts(
            np.concatenate(image_counts), np.concatenate(error_counts), len(is_error), len(error_indices)
        )

    def iter_significant_slices(self, test_count: int) -> Iterator[SignificantSlice]:
        """Yield the most significant slice, then the most significant one among the other images, and so on.

        A slice that is significant only through its overlap with an earlier one is therefore omitted.
        """
        counts = self.counts
        max_p_value = SIGNIFICANCE_LEVEL / test_count
        p_values = counts.compute_p_values(counts.is_testable)
        ratios = counts.compute_log_likelihood_ratios()
        is_significant = p_values <= max_p_value
        remaining_counts = counts
        is_remaining = np.ones(counts.total_image_count, bool)
        for _ in range(MAX_SLICES_PER_SAMPLE):
            remaining_p_values = remaining_counts.compute_p_values(is_significant)
            best_index = np.lexsort((-remaining_counts.compute_log_likelihood_ratios(), remaining_p_values))[0]
            if remaining_p_values[best_index] > max_p_value:
                return
            column, code = self._slices[best_index]
            image_count = int(counts.image_counts[best_index])
            error_count = int(counts.error_counts[best_index])
            yield SignificantSlice(
                sample_index=self._sample_index,
                column=column,
                code=code,
                image_count=image_count,
                error_count=error_count,
                rate_elsewhere=(counts.total_error_count - error_count) / (counts.total_image_count - image_count),
                p_value=float(p_values[best_index]),
                p_corrected=float(p_values[best_index]) * test_count,
                log_likelihood_ratio=float(ratios[best_index]),
            )
            removed_indices = np.flatnonzero(is_remaining & (self._sample.codes_by_column[column] == code))
            is_remaining[removed_indices] = False
            remaining_counts -= self._count_slices(removed_indices)


def search_slices(samples: Sequence[ErrorSample]) -> list[SignificantSlice]:
    """Return the significant slices of `samples`, most significant first, corrected for the slices of all of them."""
    searches = [_SampleSearch(sample, index) for index, sample in enumerate(samples) if sample.codes_by_column]
    test_count = sum(int(search.counts.is_testable.sum()) for search in searches)
    if not test_count:
        return []
    slices = [result for search in searches for result in search.iter_significant_slices(test_count)]
    return sorted(slices, key=lambda result: (result.p_value, -result.log_likelihood_ratio))
