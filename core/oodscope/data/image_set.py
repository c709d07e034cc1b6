"""`ImageSet`: the readable images that a study selects from a source, with their labels and content hashes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, override

import numpy as np
from PIL import Image

from oodscope.cache.keys import METADATA, SETS, CacheKey, hash_bytes, hash_json
from oodscope.cache.rows import CachedRows
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data.class_names import apply_spellings, find_canonical_spellings, normalize_class_name
from oodscope.data.decoding.bit_depth import PixelRange, compute_set_extent, find_bit_depth, infer_pixel_range
from oodscope.data.decoding.errors import UnreadableImageError
from oodscope.data.decoding.images import decode_image
from oodscope.data.decoding.rasters import Bands
from oodscope.data.readers.file_names import compile_exclude_patterns
from oodscope.data.readers.outputs_file import OutputsFile
from oodscope.data.scan import build_scan_key, scan_images
from oodscope.data.set_spec import Role, SetSpec
from oodscope.data.source import UNLABELED, Source, get_file_digests
from oodscope.runtime.errors import ConfigError, DataError, format_suggestion
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.memoize import locked_cached_property

if TYPE_CHECKING:
    import pandas as pd

# A listing is the cached result of `ImageSet._compute_listing`. These of its arrays have one row for each image.
_PER_IMAGE_LISTING_KEYS = ("rows", "images", "labels", "extents", "bit_depths")


@dataclass(frozen=True)
class SetSummary:
    """The properties of a set that can be read from the cache without loading its per-image arrays."""

    image_count: int
    source_image_count: int
    classes: list[str]
    # The interval of values in the high-bit-depth images, or None if there are none.
    extent: PixelRange | None
    # The most frequent `Raster.bit_depth` of those images, or 0.
    bit_depth: int
    # Maps each variant spelling of a class to the more frequent spelling that replaced it.
    merged_spellings: dict[str, str]
    # (name, reason) for each image that cannot be decoded.
    unreadable_images: list[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """The readable images that `spec` selects from `source`. Every property is computed on first use."""

    name: str
    role: Role
    source: Source
    spec: SetSpec
    # The set whose class spellings, bands and pixel range this set inherits. It is None for `train` itself.
    train_set: ImageSet | None = None
    configured_pixel_range: PixelRange | None = None

    @locked_cached_property
    def listing_key(self) -> CacheKey:
        """The cache key of the selection of images. Unlike `key`, it omits pixel scaling and class spellings."""
        selection = self.spec.model_dump(include={"limit", "seed", "keep", "drop", "exclude"})
        return CacheKey(SETS, selection, self.source.key, build_scan_key(self.bands))

    @locked_cached_property
    def key(self) -> CacheKey:
        """The cache key of the set's images, their labels and their pixel scaling."""
        spellings = None if self.train_set is None else self.train_set.summary.classes
        return CacheKey(SETS, (spellings, self.pixel_range, self.bit_depth), self.listing_key)

    @property
    def store(self) -> CacheStore:
        """The cache that holds the set's results."""
        return self.source.store

    @property
    def full_set(self) -> ImageSet:
        """The set in the study file of which this is a subset, or else this set."""
        return self

    @property
    def has_pixels(self) -> bool:
        """Whether the source contains images, as opposed to precomputed features."""
        return not isinstance(self.source, OutputsFile)

    @locked_cached_property
    def summary(self) -> SetSummary:
        """The set's size, classes, value extent and unreadable images."""
        entry = self.store.get_or_compute(CacheKey(METADATA, "summary", self.listing_key), self._compute_summary)
        return SetSummary(
            image_count=entry["size"],
            source_image_count=entry["source_size"],
            classes=entry["classes"],
            extent=entry["extent"],
            bit_depth=entry["bit_depth"],
            merged_spellings=entry["respelled"],
            unreadable_images=entry["unreadable"],
        )

    def _compute_summary(self) -> CacheEntry:
        listing = self._listing
        extents = listing["extents"][self._is_high_bit_depth]
        bit_depths = listing["bit_depths"][self._is_high_bit_depth]
        return {
            "size": len(listing["rows"]),
            "source_size": int(listing["source_size"]),
            "classes": listing["classes"].tolist(),
            "extent": compute_set_extent(extents, bit_depths) if len(extents) else None,
            "bit_depth": find_bit_depth(bit_depths, extents),
            "respelled": dict(listing["respelled"].tolist()),
            "unreadable": listing["unreadable"].tolist(),
        }

    def __len__(self) -> int:
        return self.summary.image_count

    @property
    def source_rows(self) -> Array:
        """Each image's row index in the source, shape (N,)."""
        return self._listing["rows"]

    @property
    def image_names(self) -> Array:
        """Each image's name, such as its relative path, shape (N,)."""
        return self._listing["images"]

    @locked_cached_property
    def labels(self) -> Array:
        """Each image's class name as `train` spells it, or `UNLABELED`, shape (N,)."""
        labels = self._listing["labels"]
        return labels if self.train_set is None else apply_spellings(labels, self.train_set.summary.classes)

    @locked_cached_property
    def metadata(self) -> pd.DataFrame:
        """The source's further columns, with one row per image. No cache holds them, so they are never stale."""
        return self.full_set._source_metadata.take(self.source_rows).reset_index(drop=True)

    @locked_cached_property
    def _source_metadata(self) -> pd.DataFrame:
        """The metadata of every row of the source, so that no column's type depends on the selected images."""
        from oodscope.data.metadata import build_metadata_frame  # imports pandas

        # Added images come last, and get missing values.
        return build_metadata_frame(self.source.base_source.read_metadata(), self.summary.source_image_count)

    @property
    def original_classes(self) -> list[str]:
        """The set's classes, excluding those that `refit` added."""
        if not self.source.added_count:
            return list(self.summary.classes)
        is_original = self.source_rows < self.summary.source_image_count - self.source.added_count
        original_labels = set(self.labels[is_original].tolist())
        return [name for name in self.summary.classes if name in original_labels]

    @property
    def skipped_files(self) -> list[tuple[str, str]]:
        """A (name, reason) pair for each file that is not read."""
        return [(name, reason) for name, reason in (*self.summary.unreadable_images, *self.source.skipped_files)]

    @property
    def notes(self) -> list[str]:
        """Messages about input that is ignored, such as masks and excluded files."""
        source = self.source.base_source
        notes = list(source.notes)
        if self.spec.exclude:
            excluded_count = source.excluded_count + int(self.full_set._listing["excluded_count"])
            notes.append(f"Files that match `exclude` are left out: {excluded_count:,}.")
        return [f'Set "{self.name}": {note}' for note in notes]

    @property
    def bands(self) -> Bands:
        """The bands that are read from the set's TIFFs (default: those of `train`)."""
        if self.spec.bands is not None:
            return self.spec.bands
        return () if self.train_set is None else self.train_set.bands

    @locked_cached_property
    def pixel_range(self) -> PixelRange | None:
        """The values of black and white in high-bit-depth images: those of `train`, or else inferred from this set."""
        pixel_range = self.configured_pixel_range if self.train_set is None else self.train_set.pixel_range
        if pixel_range is None:
            if self.summary.extent is None:
                return None
            pixel_range = infer_pixel_range(*self.summary.extent)
        low, high = pixel_range
        return float(low), float(high)

    @locked_cached_property
    def bit_depth(self) -> int:
        """The DICOM `BitsStored` that `pixel_range` refers to, or 0 if images are not converted to one."""
        if self.train_set is not None and self.train_set.pixel_range:
            return self.train_set.bit_depth
        return self.summary.bit_depth

    @locked_cached_property
    def digests(self) -> Array:
        """A hash of each image's content and decoding parameters, under which per-image results are cached."""
        digests = self.source_digests[self.source_rows]
        scaling_bytes = repr((self.pixel_range, self.bit_depth)).encode()
        is_scaled = self._is_high_bit_depth
        digests[is_scaled] = [hash_bytes(digest + scaling_bytes) for digest in digests[is_scaled]]
        if self.bands:
            band_bytes = repr(self.bands).encode()
            digests[:] = [hash_bytes(digest + band_bytes) for digest in digests]
        return digests

    @property
    def _is_high_bit_depth(self) -> Array:
        return ~np.isnan(self._listing["extents"][:, 0])

    @locked_cached_property
    def source_digests(self) -> Array:
        """The content hash of every image in the source, including those that the set does not select."""
        return self.source.get_digests()

    @locked_cached_property
    def identities(self) -> Array:
        """The hash that identifies each image in verdicts and weights: that of its file, or else of its values."""
        identities = self.source.compute_identities(self.source_digests)[self.source_rows].astype(str)
        if isinstance(self.source, OutputsFile):
            image_files = map(self.source.find_image_file, self.source_rows)
            file_by_index = {index: file for index, file in enumerate(image_files) if file is not None}
            if file_by_index:
                identities[list(file_by_index)] = get_file_digests(list(file_by_index.values()), self.store)
        return identities

    @locked_cached_property
    def content_order(self) -> Array:
        """The indices that sort the images by identity and label, independently of their file names."""
        return np.lexsort((self.labels, self.identities))

    def sample_indices(self, count: int) -> Array:
        """Return the indices of at most `count` images, in a random order that depends only on their content."""
        permutation = np.random.default_rng(0).permutation(len(self))
        return self.content_order[permutation[:count]]

    @locked_cached_property
    def content_hash(self) -> str:
        """A hash of the images and labels, used to name weights files. It omits file names, which may change."""
        key = CacheKey(METADATA, "content", self.key)
        return self.store.get_or_compute(key, lambda: {"hash": self._compute_content_hash()})["hash"]

    def _compute_content_hash(self) -> str:
        order = self.content_order
        joined_identities = "".join(self.identities[order].tolist())
        image_hash = hash_bytes(joined_identities.encode())
        content_hash = hash_json(image_hash, self.labels[order].tolist(), self.summary.classes)
        if self.bands:
            content_hash = hash_json(content_hash, self.bands)
        if self.role == "train" and self.has_pixels and self.scan.read("is_corrected").any():
            content_hash = hash_json(content_hash, "corrected")
        if not self._has_default_pixel_range():
            content_hash = hash_json(content_hash, self.pixel_range)
        return content_hash

    def _has_default_pixel_range(self) -> bool:
        """Return whether the images' dtype implies `pixel_range`, which then adds nothing to `content_hash`."""
        if self.summary.extent is None or self.pixel_range in ((0, 1), (0, 65535)):
            return True
        modes = self.scan.read("mode").astype(str)
        return self.pixel_range == (0, 255) and not any(mode == "I" or ";16" in mode for mode in modes)

    @locked_cached_property
    def scan(self) -> CachedRows:
        """Each image's format and pixel statistics, as `scan_images` describes them."""
        return scan_images(
            self.source,
            self.source_rows,
            self.digests,
            f"Checking {self.name}",
            self.bands,
            self.pixel_range,
            self.bit_depth,
        )

    def load_image(self, index: int, size: int | None = None) -> Image.Image:
        """Decode the image at `index` to 8-bit RGB. A JPEG is downscaled to no less than twice `size` pixels a side."""
        try:
            image = self.source.open(int(self.source_rows[index]))
            return decode_image(image, size, self.pixel_range, self.bands, self.bit_depth)
        except UnreadableImageError as error:
            raise UnreadableImageError(
                f'Set "{self.name}": cannot read {self.image_names[index]}, which is {error}.'
            ) from error

    @locked_cached_property
    def _listing(self) -> CacheEntry:
        return self.store.get_or_compute(self.listing_key, self._compute_listing)

    def _compute_listing(self) -> CacheEntry:
        """Select the set's rows of the source, scan them, and drop those that cannot be decoded."""
        contents = self.source.read_contents()
        image_names = np.asarray(contents.image_names, str)
        raw_labels = np.asarray(contents.labels, str)
        labels = apply_spellings(raw_labels, find_canonical_spellings(raw_labels))

        # Added images are always included: the options of `spec` apply to the original images only.
        original_count = len(labels) - self.source.added_count
        exclude_pattern = compile_exclude_patterns(self.spec.exclude)
        original_names = image_names[:original_count].tolist()
        is_excluded = np.array([bool(exclude_pattern.match(name)) for name in original_names], bool)
        original_rows = self._select_rows(labels[:original_count], list(contents.classes), is_excluded)
        rows = np.concatenate([original_rows, np.arange(original_count, len(labels))])

        if self.has_pixels:
            scan = scan_images(self.source, rows, self.source_digests[rows], f"Checking {self.name}", self.bands)
            errors = scan.read("problem").astype(str)
            extents = scan.read("extent")
            bit_depths = scan.read("bit_depth")
        else:
            errors = np.full(len(rows), "")
            extents = np.full((len(rows), 2), np.nan)
            bit_depths = np.zeros(len(rows), np.uint8)
        is_readable = errors == ""
        if not is_readable.any():
            raise DataError(
                f'Set "{self.name}": none of its {len(rows)} images can be read. {image_names[rows[0]]} is {errors[0]}.'
            )

        readable_rows = rows[is_readable]
        unreadable_rows = rows[~is_readable]
        return {
            "rows": readable_rows,
            "images": image_names[readable_rows],
            "labels": labels[readable_rows],
            "extents": extents[is_readable],
            "bit_depths": bit_depths[is_readable],
            "classes": _select_present_classes(np.array(contents.classes, str), labels[readable_rows]),
            "respelled": np.column_stack([raw_labels, labels])[raw_labels != labels],
            "unreadable": np.column_stack([image_names[unreadable_rows], errors[~is_readable]]),
            "source_size": len(image_names),
            "excluded_count": int(is_excluded.sum()),
        }

    def _select_rows(self, labels: Array, classes: list[str], is_excluded: Array) -> Array:
        """Return the sorted source rows that remain after the set's `keep`, `drop`, `exclude` and `limit`."""
        spec = self.spec
        normalized_classes = set(map(normalize_class_name, classes))
        for class_name in (*(spec.keep or ()), *spec.drop):
            if normalize_class_name(class_name) not in normalized_classes:
                suggestion = format_suggestion(class_name, classes) if classes else "It has no labels."
                raise ConfigError(f'Set "{self.name}": it has no class "{class_name}". {suggestion}')
        has_selected_class = ~np.isin(apply_spellings(labels, spec.drop), spec.drop)
        if spec.keep is not None:
            has_selected_class &= np.isin(apply_spellings(labels, spec.keep), spec.keep)
        rows = np.flatnonzero(has_selected_class & ~is_excluded)
        if has_selected_class.any() and not len(rows):
            raise ConfigError(f'Set "{self.name}": exclude = {list(spec.exclude)} matches all of its images.')
        if not len(rows):
            qualifier = " of the chosen classes" if len(labels) else ""
            raise DataError(f'Set "{self.name}": "{spec.path}" holds no images{qualifier}.')
        if spec.limit is not None and spec.limit < len(rows):
            rng = np.random.default_rng(spec.seed)
            rows = np.sort(rng.choice(rows, spec.limit, replace=False))
        return rows

    def check_labels(self) -> None:
        """Raise `DataError` if only some of the images have labels, which a training set does not allow."""

        def find_unlabeled_examples() -> CacheEntry:
            if not self.summary.classes:
                return {"names": []}
            return {"names": self.image_names[self.labels == UNLABELED][:3].tolist()}

        key = CacheKey(METADATA, "unlabelled", self.key)
        example_names = self.store.get_or_compute(key, find_unlabeled_examples)["names"]
        if example_names:
            raise DataError(
                f'Set "{self.name}": some images have a class and others none, such as {", ".join(example_names)}. '
                "Move each unlabelled image to a class directory, label it under its exact name in the list or "
                "metadata file, or remove it."
            )


@dataclass(frozen=True, eq=False)
class ImageSubset(ImageSet):
    """The images of `train_set` at `get_indices()`, which raises `NotReadyError` until a job has computed them."""

    train_set: ImageSet = field(kw_only=True)
    get_indices: Callable[[], Array] = field(kw_only=True)

    @locked_cached_property
    @override
    def listing_key(self) -> CacheKey:
        index_hash = hash_bytes(self.get_indices().astype(np.int64).tobytes())
        return CacheKey(SETS, (self.role, index_hash), self.train_set.listing_key)

    @property
    @override
    def full_set(self) -> ImageSet:
        return self.train_set

    @property
    @override
    def skipped_files(self) -> list[tuple[str, str]]:
        return self.train_set.skipped_files if self.role == "train" else []

    @override
    def _compute_listing(self) -> CacheEntry:
        listing = dict(self.train_set._listing)
        indices = self.get_indices()
        for key in _PER_IMAGE_LISTING_KEYS:
            listing[key] = listing[key][indices]
        listing["classes"] = _select_present_classes(listing["classes"], listing["labels"])
        return listing


def _select_present_classes(classes: Array, labels: Array) -> Array:
    return classes[np.isin(classes, np.unique(labels))]
