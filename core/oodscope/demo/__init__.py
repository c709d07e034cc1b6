"""The demo studies: `demo.toml` on Fashion-MNIST, with trained weights, and `photos.toml` on Imagenette."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from oodscope.cache.files import create_temporary_directory, open_atomic
from oodscope.demo.fashion import write_fashion_sets
from oodscope.demo.photos import write_photo_sets
from oodscope.experiment import Workspace
from oodscope.experiment.providers.network import NetworkModel
from oodscope.runtime.errors import StorageError

_PACKAGE_DIRECTORY = Path(__file__).parent
# `examples/train_demo_weights.py` writes these files. Each is named by the hash of its model's description.
WEIGHTS_DIRECTORY = _PACKAGE_DIRECTORY / "weights"


def write_demo(directory: Path, *, photos: bool = False) -> Path:
    """Write a demo's study file, datasets and trained weights, keeping any that already exist.

    Args:
        directory: The output directory.
        photos: Whether to write the demo on colour photos, whose dataset is downloaded as the built-in ones are.

    Returns:
        The path of the study file.

    Raises:
        StorageError: If `directory` cannot be written.
        ResourceError: If the photos cannot be downloaded.
    """
    study_path = directory / ("photos.toml" if photos else "demo.toml")
    data_directory = directory / f"{study_path.stem}-data"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (data_directory.exists() and study_path.exists()):
            download_directory = directory / os.environ.get("OODSCOPE_DATA", "datasets")
            write_sets = partial(write_photo_sets, download_directory) if photos else write_fashion_sets
            _write_missing_sets(data_directory, write_sets)
        if not study_path.exists():
            if not photos:
                _copy_missing_weights(study_path.with_suffix(".saved") / "weights")
            _copy_file(_PACKAGE_DIRECTORY / study_path.name, study_path)
    except OSError as error:
        raise StorageError(
            f"Cannot write the demo to {directory}: {error.strerror}. Choose another directory."
        ) from error
    return study_path


def delete_trained_weights(study_path: Path, cache: Path | None = None) -> None:
    """Delete the weights of the models in `study_path`, so that its next run trains them again.

    Args:
        study_path: The path that `write_demo` returned. The weights of its earlier settings are kept.
        cache: The cache directory, as for `open_study`.
    """
    for run in Workspace(study_path, cache).list_runs():
        if isinstance(run.model, NetworkModel) and run.model.strategy.is_trainable:
            run.model.get_weights_path(run.seed).unlink(missing_ok=True)


def _write_missing_sets(data_directory: Path, write_sets: Callable[[Path], None]) -> None:
    with create_temporary_directory(data_directory.parent) as staging_directory:
        write_sets(staging_directory)
        data_directory.mkdir(exist_ok=True)
        for path in list(staging_directory.iterdir()):
            _move_if_missing(path, data_directory / path.name)


def _move_if_missing(source: Path, target: Path) -> None:
    try:
        if not target.exists():
            source.rename(target)
    except OSError:
        if not target.exists():  # Otherwise a concurrent run has written the same content.
            raise


def _copy_missing_weights(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in WEIGHTS_DIRECTORY.glob("*.safetensors"):
        if not (output_directory / path.name).exists():
            _copy_file(path, output_directory / path.name)


def _copy_file(source: Path, target: Path) -> None:
    with open_atomic(target, durable=True) as file:
        file.write(source.read_bytes())
