"""Fixture data that is built once per run, however many xdist workers need it."""

import os
import shutil

from filelock import FileLock


def get_run_directory(tmp_path_factory):
    """Return the temporary directory that all of this run's workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


def copy_shared_directory(tmp_path_factory, name, build):
    """Return a private copy of the directory `name`, which the first caller of the run fills by `build(directory)`."""
    run_directory = get_run_directory(tmp_path_factory)
    shared_directory = run_directory / f"shared-{name}"
    completion_marker = run_directory / f"shared-{name}.complete"
    with FileLock(run_directory / f"shared-{name}.lock"):
        if not completion_marker.exists():
            shutil.rmtree(shared_directory, ignore_errors=True)
            shared_directory.mkdir()
            build(shared_directory)
            completion_marker.touch()
    return shutil.copytree(shared_directory, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
