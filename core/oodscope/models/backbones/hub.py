"""Settings of the Hugging Face Hub client, lookups in its local cache, and the errors of downloads."""

import json
import os
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from oodscope.runtime.errors import ResourceError, StorageError

# Users may set a timeout of months to disable it, but such a value makes the client's connections fail.
MAX_ETAG_TIMEOUT_SECONDS = 86_400


def configure_hub_client() -> None:
    """Cap the client's metadata timeout, and disable its telemetry unless HF_HUB_DISABLE_TELEMETRY is set."""
    # The client reads its environment variables once, on import, which the caller may already have triggered.
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True


def find_cached_file(repository_id: str | None, filename: str) -> str | None:
    """Return the local path of `filename` if it is already downloaded, without asking the Hub for a newer version."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository_id, filename) if repository_id else None
    if not isinstance(path, str):
        return None
    check_cached_file(Path(path))
    return path


def check_cached_file(path: Path) -> None:
    """Raise `StorageError` if `path` is a safetensors or JSON file that is truncated or cannot be parsed."""
    try:
        if path.suffix == ".safetensors":
            safe_open(path, framework="numpy")
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (SafetensorError, ValueError) as error:
        raise build_corrupt_download_error(path) from error


def build_corrupt_download_error(path: Path) -> StorageError:
    """Return the error for a corrupt download. It names the target of a link, which the Hub client would link again."""
    return StorageError(f"The downloaded file {path.name} is corrupt. Delete {path.resolve()} and run again.")


def build_download_error(name: str, error: Exception, remedy: str) -> ResourceError:
    """Return the error for a failed download of the model `name`, with the first sentence of `error`."""
    first_sentence = re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")
    return ResourceError(
        f'The weights of "{name}" cannot be downloaded ({type(error).__name__}: {first_sentence}). {remedy}'
    )
