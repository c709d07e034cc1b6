"""WebDataset shards: tars in which `KEY.cls` holds the label of `KEY.jpg`."""

from collections.abc import Sequence
from pathlib import Path

from oodscope.cache.keys import METADATA, CacheKey
from oodscope.cache.store import CacheEntry, CacheStore
from oodscope.data.decoding.images import ALL_IMAGE_SUFFIXES
from oodscope.data.readers.archives import Archive, ArchiveMember, build_file_source
from oodscope.data.readers.file_names import escape_file_name
from oodscope.data.readers.masks import find_masks
from oodscope.data.readers.table_labels import normalize_labels
from oodscope.data.source import UNLABELED, Source, SourceContents, list_classes


def has_label_files(archive: Archive) -> bool:
    """Return whether `archive` contains a `.cls` file."""
    return any(name.endswith(".cls") for name in archive.members)


def read_shards(shards: Sequence[Archive], root: Path, store: CacheStore, use_labels: bool, keep_masks: bool) -> Source:
    """Read the images of `shards`. Each is named by its shard's path from `root`, followed by its member name."""
    images: list[ArchiveMember] = []
    labels: list[str] = []
    mask_count = 0
    for shard in shards:
        members = [member for member in shard.root.list_files() if member.suffix.lower() in ALL_IMAGE_SUFFIXES]
        masks = set() if keep_masks else find_masks(members, shard.root)
        shard_images = [member for member in members if member not in masks]
        labels_by_key = _read_labels(shard, store) if use_labels else {}
        images += shard_images
        labels += [labels_by_key.get(_get_sample_key(image), UNLABELED) for image in shard_images]
        mask_count += len(masks)
    names = [escape_file_name(Path(image).relative_to(root).as_posix()) for image in images]
    source = build_file_source(images, SourceContents(names, labels, list_classes(labels)), store)
    notes = []
    if mask_count:
        notes.append(f"Segmentation masks are left out: {mask_count:,}. keep_masks = true reads them.")
    if use_labels and not any(labels):
        notes.append("The shards have no KEY.cls files, so the images have no labels.")
    source.notes = notes
    return source


def _get_sample_key(member: ArchiveMember) -> str:
    """Return the member's path up to the first dot in its file name, which is WebDataset's definition of a key."""
    return member.with_name(member.name.partition(".")[0]).member_name


def _read_labels(shard: Archive, store: CacheStore) -> dict[str, str]:
    def read_label_files() -> CacheEntry:
        label_files = [member for member in shard.root.list_files() if member.suffix == ".cls"]
        labels = normalize_labels(file.read_bytes().decode(errors="backslashreplace") for file in label_files)
        return {"labels": dict(zip(map(_get_sample_key, label_files), labels, strict=True))}

    key = CacheKey(METADATA, "webdataset labels", shard.key)
    return dict(store.get_or_compute(key, read_label_files)["labels"])
