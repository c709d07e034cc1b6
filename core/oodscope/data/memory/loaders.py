"""Reading of torch datasets and loaders in a reproducible order, with detection of random augmentation."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from oodscope.data.memory.hugging_face import read_class_names
from oodscope.data.memory.samples import LABEL_COLUMN, Sample, parse_batch, parse_item, parse_item_or_batch
from oodscope.data.memory.snapshots import ANY_COLUMN, ImageSnapshot, PathTableSnapshot, SetSnapshot
from oodscope.data.memory.spool import Spool, compute_image_digest
from oodscope.data.memory.transform import (
    REPEAT_COUNT,
    THOROUGH_REPEAT_COUNT,
    build_augmentation_error,
    find_dataset_transform,
    list_random_transforms,
)
from oodscope.data.source import to_label_names
from oodscope.runtime.errors import DataError, OodscopeError, UserCodeError
from oodscope.runtime.progress import open_progress_bar

_DEFAULT_BATCH_SIZE = 64
_DEFAULT_COLLATE_FUNCTIONS = (torch_data.default_collate, torch_data.default_convert)
_AUGMENTATION_SYMPTOM = "it gives different values each time that an image is read"


def capture_loader(data: Any, progress_label: str) -> SetSnapshot:
    """Copy the images of a `DataLoader` or a dataset. Those of a map-style dataset are in the order of its indices."""
    with _translate_dataset_errors():
        is_loader = isinstance(data, torch_data.DataLoader)
        loader = data if is_loader else torch_data.DataLoader(data, _DEFAULT_BATCH_SIZE)
        if isinstance(loader.dataset, torch_data.IterableDataset):
            return _capture_iterable(loader, progress_label)
        return _capture_indexed(loader, progress_label)


@contextmanager
def _translate_dataset_errors() -> Iterator[None]:
    try:
        yield
    except OodscopeError:
        raise
    except Exception as error:
        raise UserCodeError(f"reading it failed: {type(error).__name__}: {error}") from error


def _capture_indexed(loader: Any, progress_label: str) -> SetSnapshot:
    indices = _list_sampled_indices(loader)
    base_dataset, base_indices = _unwrap_subsets(loader.dataset, indices)
    has_default_collation = loader.collate_fn in _DEFAULT_COLLATE_FUNCTIONS
    file_names = _list_file_names(base_dataset, base_indices)
    if file_names and has_default_collation and _yields_unchanged_files(base_dataset):
        labels = [base_dataset.classes[base_dataset.samples[index][1]] for index in base_indices]
        columns = {"path": file_names, LABEL_COLUMN: labels}
        return PathTableSnapshot("the ImageFolder", columns, Path(base_dataset.root).absolute())

    image_names = dict(zip(indices, file_names or [f"#{index}" for index in indices], strict=True))
    batch_size = 1 if loader.batch_sampler is None else loader.batch_size or _DEFAULT_BATCH_SIZE
    index_batches = [list(batch) for batch in batched(indices, batch_size, strict=False)]
    repeated_batch_numbers = _select_repeated_batches(loader, len(index_batches), batch_size)
    # The repeated batches follow in the same pass, so that worker processes start only once.
    requested_batches = index_batches + [index_batches[number] for number in repeated_batch_numbers]
    sample_batches = _iter_sample_batches(loader, batch_sampler=requested_batches)
    batch_starts = [0]

    def iter_samples() -> Iterator[Sample]:
        with open_progress_bar(progress_label, len(indices)) as advance:
            for batch_indices, samples in zip(index_batches, sample_batches, strict=False):
                batch_starts.append(batch_starts[-1] + len(samples))
                if len(samples) == len(batch_indices):  # A `collate_fn` may drop items.
                    pairs = zip(samples, batch_indices, strict=True)
                    samples = [replace(sample, name=image_names[index]) for sample, index in pairs]
                yield from samples
                advance(len(batch_indices))

    spool = Spool(iter_samples())
    for number, samples in zip(repeated_batch_numbers, sample_batches, strict=True):
        expected = [image.digest for image in spool.images[batch_starts[number] : batch_starts[number + 1]]]
        if [compute_image_digest(sample.image) for sample in samples] != expected:
            raise build_augmentation_error(_AUGMENTATION_SYMPTOM, [loader.dataset, loader.collate_fn])

    snapshot = ImageSnapshot(spool, spool.images, _find_class_names(base_dataset, has_default_collation))
    if not (snapshot.has_tensors and has_default_collation):
        return snapshot
    return replace(snapshot, transform=find_dataset_transform(base_dataset, base_indices[0], snapshot.tensor_shape))


def _capture_iterable(loader: Any, progress_label: str) -> SetSnapshot:
    batch_size = loader.batch_size or 1

    def iter_samples() -> Iterator[Sample]:
        return chain.from_iterable(_iter_sample_batches(loader, batch_size=batch_size))

    def track_samples() -> Iterator[Sample]:
        with open_progress_bar(progress_label, 1, unit=None) as advance:
            for sample in iter_samples():
                yield sample
                advance(0)

    spool = Spool(track_samples())
    digests = [image.digest for image in spool.images]
    repeated_samples = islice(iter_samples(), _get_repeat_count(loader))
    repeated_digests = [compute_image_digest(sample.image) for sample in repeated_samples]
    if not set(digests).issuperset(repeated_digests):
        raise build_augmentation_error(_AUGMENTATION_SYMPTOM, [loader.dataset, loader.collate_fn])
    is_shuffled = repeated_digests != digests[: len(repeated_digests)]
    images = spool.images
    if is_shuffled:
        images = sorted(images, key=lambda image: (image.digest, repr(image.columns)))
    return ImageSnapshot(spool, images, read_class_names(loader.dataset))


def _get_repeat_count(loader: Any) -> int:
    return THOROUGH_REPEAT_COUNT if list_random_transforms(loader.dataset) else REPEAT_COUNT


def _select_repeated_batches(loader: Any, batch_count: int, batch_size: int) -> list[int]:
    """Return the numbers of the batches to read again, spread over the dataset. A small one is read several times."""
    repeated_count = -(-_get_repeat_count(loader) // batch_size)
    # A `ConcatDataset` may have augmentation in one part only, so more than one batch is needed.
    repeated_count = max(repeated_count, min(batch_count, 3))
    return np.linspace(0, batch_count - 1, repeated_count).round().astype(int).tolist() if batch_count else []


def _iter_sample_batches(loader: Any, **batching: Any) -> Iterator[list[Sample]]:
    """Iterate over the dataset of `loader` with its workers and `collate_fn`, but with the options in `batching`."""
    collate = None if loader.collate_fn in _DEFAULT_COLLATE_FUNCTIONS else loader.collate_fn
    ordered_loader = torch_data.DataLoader(
        loader.dataset,
        collate_fn=partial(_parse_items, collate, loader.batch_sampler is not None),
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        # With its own generator, a loader does not advance the global random state.
        generator=torch.Generator().manual_seed(np.random.default_rng().integers(2**63).item()),
        **batching,
    )
    return iter(ordered_loader)


def _parse_items(collate: Callable[[Any], Any] | None, is_batched: bool, items: list[Any]) -> list[Sample]:
    if not is_batched:
        (item,) = items
        return parse_item_or_batch(collate(item) if collate else item)
    return parse_batch(collate(items)) if collate else [parse_item(item) for item in items]


def _list_sampled_indices(loader: Any) -> list[int]:
    """Return the sorted dataset indices that `loader` draws, including those that `drop_last` would omit."""
    sampler = loader.batch_sampler or loader.sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    indices = _draw_indices(sampler, seed=0)
    if _draw_indices(sampler, seed=1) != indices:
        raise DataError(
            f"its {type(sampler).__name__} draws different images in each epoch, so the results would be random. "
            "Pass the loader's `dataset`, or a `Subset` of it."
        )
    return indices


def _draw_indices(sampler: Iterable[Any], seed: int) -> list[int]:
    """Return the distinct indices of one epoch in increasing order, without advancing any torch generator."""
    private_sampler: Any = copy.copy(sampler)
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        private_sampler.generator = torch.Generator().manual_seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        draws = list(private_sampler)
    indices = chain.from_iterable(draws) if draws and np.ndim(draws[0]) else draws
    return sorted(set(map(int, indices)))


def _unwrap_subsets(dataset: Any, indices: Sequence[int]) -> tuple[Any, Sequence[int]]:
    """Return the dataset inside any number of plain `Subset` objects, and `indices` as indices into it."""
    while type(dataset) is torch_data.Subset:
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _has_torchvision_items(dataset: Any) -> bool:
    return getattr(type(dataset).__getitem__, "__module__", "").startswith("torchvision.datasets.")


def _list_file_names(dataset: Any, indices: Sequence[int]) -> list[str]:
    """Return the paths of the images at `indices` of an `ImageFolder`, relative to its root. Others have none."""
    if not (_has_torchvision_items(dataset) and hasattr(dataset, "imgs") and hasattr(dataset, "samples")):
        return []
    paths = [Path(dataset.samples[index][0]).absolute() for index in indices]
    root = Path(dataset.root).absolute()
    return [(path.relative_to(root) if path.is_relative_to(root) else path).as_posix() for path in paths]


def _yields_unchanged_files(image_folder: Any) -> bool:
    has_default_loader = getattr(image_folder.loader, "__module__", "").startswith("torchvision.datasets.")
    return has_default_loader and image_folder.transform is None and image_folder.target_transform is None


def _find_class_names(dataset: Any, has_default_collation: bool) -> dict[str, Sequence[str]]:
    """Return the names that the integer labels of `dataset` index, by column, unless the labels are remapped."""
    classes = getattr(dataset, "classes", None)
    has_plain_labels = has_default_collation and getattr(dataset, "target_transform", None) is None
    if has_plain_labels and isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        return {ANY_COLUMN: to_label_names(classes)}
    return read_class_names(dataset)
