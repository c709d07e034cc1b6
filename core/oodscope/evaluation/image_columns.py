"""The per-image columns that results can be grouped by: the sets' metadata, and appearance statistics."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry
from oodscope.data import ImageSet
from oodscope.data.metadata import concatenate_metadata
from oodscope.evaluation.binning import BinnedColumn, bin_column
from oodscope.experiment import Pool, Run
from oodscope.numerics.metrics import METRIC_NAMES
from oodscope.runtime.errors import InvalidInputError, format_suggestion
from oodscope.runtime.memoize import memoize

APPEARANCE_COLUMNS = ("brightness", "contrast", "sharpness", "size")
# The columns of `Pool.images` that can be grouped by.
_IMAGE_TABLE_COLUMNS = ("label", "prediction", "set")
# The columns of the tables that metadata is added to. A metadata column with one of these names gets a prefix.
_RESERVED_NAMES = frozenset(
    {"model", "seed", "pool", "set", "row", "image", "label", "prediction", "position", "detector", "warning"}
    | {"score", "p_value", "flagged", "verdict", "note", "class", "like", "rule", "rate"}
    | {"ood", "id_images", "ood_images", "seeds", "uses_pool", "compared_with"}
    | {
        metric + suffix
        for metric in (*METRIC_NAMES, "miss_rate", "false_alarm_rate")
        for suffix in ("", "_low", "_high")
    }
)
# The columns of `compute_pixel_statistics`. The gradients are logarithms, vertical and then horizontal.
_MEAN_LUMA_COLUMN = 0
_LUMA_STD_COLUMN = 1
_ONE_PIXEL_GRADIENT_COLUMNS = [14, 15]
_FOUR_PIXEL_GRADIENT_COLUMNS = [18, 19]
# A column of categories identifies images, and does not group them, if its number of values reaches both limits.
_MAX_CATEGORIES_PER_IMAGE = 0.5
_MIN_IDENTIFIER_COUNT = 20


def join_metadata(image_sets: Sequence[ImageSet], run: Run) -> pd.DataFrame:
    """Return the metadata of `image_sets`, one after another, under names that no table of results of `run` uses."""
    metadata = concatenate_metadata([image_set.metadata for image_set in image_sets])
    reserved_names = {*_RESERVED_NAMES, *run.detectors, *run.unsupported_detectors}
    return _rename_collisions(metadata, reserved_names, "metadata_")


def _rename_collisions(frame: pd.DataFrame, reserved_names: Iterable[str], prefix: str) -> pd.DataFrame:
    """Prepend `prefix` to each column of `frame` that is among `reserved_names`, repeatedly until it is unique."""
    reserved_names = set(reserved_names)
    used_names = reserved_names | set(frame.columns)
    new_names = {}
    for name in sorted(reserved_names.intersection(frame.columns)):
        new_name = name
        while new_name in used_names:
            new_name = prefix + new_name
        used_names.add(new_name)
        new_names[name] = new_name
    return frame.rename(columns=new_names)


def get_pool_metadata(pool: Pool) -> pd.DataFrame:
    """Return the metadata and the appearance statistics of a pool's images.

    Args:
        pool: The pool of an OOD set or an audit set.

    Returns:
        One row per image, indexed by position like `Pool.images`. The metadata columns of the pool's sets come first,
        with missing values for a set that lacks one. `brightness`, `contrast`, `sharpness` and `size` follow, unless
        the sets are precomputed features.
    """

    def build_table() -> pd.DataFrame:
        metadata = join_metadata(pool.sets, pool.run)
        if not all(image_set.has_pixels for image_set in pool.sets):
            return metadata
        appearance = pd.concat(map(_get_appearance_table, pool.sets), ignore_index=True)
        # A name has the same meaning in every pool of the study.
        all_sets = [*pool.sets, *(pool.run.sets[name] for name in pool.run.pool_names)]
        metadata_names = [name for image_set in all_sets for name in image_set.metadata]
        return metadata.join(_rename_collisions(appearance, metadata_names, "image_"))

    return memoize(pool.run.memo, (pool, "metadata"), build_table).copy(deep=False)


def _get_appearance_table(image_set: ImageSet) -> pd.DataFrame:
    """Return the `APPEARANCE_COLUMNS` of `image_set`. They come from the image scan, so no image is decoded."""

    def compute_columns() -> CacheEntry:
        statistics = image_set.scan.read("statistics")
        fine_gradients = statistics[:, _ONE_PIXEL_GRADIENT_COLUMNS].mean(axis=1)
        coarse_gradients = statistics[:, _FOUR_PIXEL_GRADIENT_COLUMNS].mean(axis=1)
        return {
            "brightness": statistics[:, _MEAN_LUMA_COLUMN].copy(),
            "contrast": statistics[:, _LUMA_STD_COLUMN].copy(),
            "sharpness": np.exp(fine_gradients - coarse_gradients),
            "size": image_set.scan.read("size").max(axis=1),
        }

    columns = image_set.store.get_or_compute(CacheKey(METADATA, "appearance columns", image_set.key), compute_columns)
    return pd.DataFrame({name: columns[name] for name in APPEARANCE_COLUMNS})


def list_column_names(pool: Pool) -> list[str]:
    """Return every name that `bin_pool_column` accepts for `pool`."""
    return [*get_pool_metadata(pool).columns, *_IMAGE_TABLE_COLUMNS]


def bin_pool_column(pool: Pool, column: str) -> BinnedColumn:
    """Divide a pool's images into the bins of one column.

    Args:
        pool: The pool of an OOD set or an audit set.
        column: A column of `get_pool_metadata`, or `"label"`, `"prediction"` or `"set"`.

    Returns:
        Each image's bin index in `codes`, and each bin's name in `labels`. `get_mask(label)` selects a bin's images.

    Raises:
        InvalidInputError: If the pool has no such column.
    """
    check_column_name(column, [pool])
    table = pool.images if column in _IMAGE_TABLE_COLUMNS else get_pool_metadata(pool)
    return memoize(pool.run.memo, (pool, "bins", column), lambda: bin_column(table[column]))


def check_column_name(column: str, pools: Sequence[Pool]) -> None:
    """Raise `InvalidInputError` unless one of `pools` has `column`."""
    valid_names = list(dict.fromkeys(name for pool in pools for name in list_column_names(pool)))
    if column not in valid_names:
        renamed_column = f"metadata_{column}"
        suggestion = format_suggestion(renamed_column if renamed_column in valid_names else str(column), valid_names)
        raise InvalidInputError(f'The images have no column "{column}". {suggestion}')


def list_slice_columns(pool: Pool) -> list[str]:
    """List the columns that divide a pool's images into groups.

    Args:
        pool: The pool of an OOD set or an audit set.

    Returns:
        `"label"` and the columns of `get_pool_metadata`, except those that are constant and those that identify
        single images, such as captions.
    """

    def has_groups(column: str) -> bool:
        table = pool.images if column == "label" else get_pool_metadata(pool)
        values = table[column]
        if pd.api.types.is_string_dtype(values.dtype):
            # Counting is much cheaper than sorting the values into bins.
            max_category_count = max(_MIN_IDENTIFIER_COUNT, _MAX_CATEGORIES_PER_IMAGE * values.count())
            if values.nunique() >= max_category_count:
                return False
        return len(bin_pool_column(pool, column).labels) > 1

    names = ["label", *get_pool_metadata(pool).columns]
    return list(memoize(pool.run.memo, (pool, "slice columns"), lambda: list(filter(has_groups, names))))
