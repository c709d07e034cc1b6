"""Cache keys. A key hashes a stage, the stage's version, its parameters and its parent keys."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

HASH_LENGTH = 32  # hexadecimal digits


@dataclass
class Stage:
    """One step of the pipeline, whose results share a cache directory.

    Attributes:
        name: The name of that directory, which is also hashed into every key.
        version: Increase this when a code change alters the stage's results. That also invalidates all later stages.
        is_study_defined: Whether a study's sets and models determine all keys of the stage. The results of other
            stages are computed on request.
        is_persistent: Whether the results, and all results derived from them, may be written to disk.
    """

    name: str
    version: int = 1
    is_study_defined: bool = False
    is_persistent: bool = True


FILES = Stage("files", is_study_defined=True)  # the digest of each file
SOURCES = Stage("sources", 2, is_study_defined=True)  # the digest of each image in those files
DECODED_IMAGES = Stage("decoding", 3, is_study_defined=True)  # image decoding
IMAGE_SCANS = Stage("scans", 2, is_study_defined=True)  # each image's size, decoding errors and pixel statistics
SETS = Stage("sets", is_study_defined=True)  # the images that a study selects, with their labels
BACKBONES = Stage("backbones", is_study_defined=True)  # network construction
EMBEDDINGS = Stage("embeddings", 2, is_study_defined=True)  # the frozen encoder's output for each image
FEATURES = Stage("features", is_study_defined=True)  # the trainable module's output for each image
OUTPUTS = Stage("outputs", 3, is_study_defined=True)  # one set's outputs under one model and seed
METADATA = Stage("metadata")  # small values that enter other keys as parameters
POOLS = Stage("pools")  # concatenated outputs
DETECTOR_FITS = Stage("fits")  # a detector's fitted state
MEASUREMENTS = Stage("measurements", 2)  # per-image values that several detectors share
INDEXES = Stage("indexes")
NEIGHBORS = Stage("neighbors")
SCORES = Stage("scores")
METRICS = Stage("metrics")
PROJECTIONS = Stage("projections")
VIEWS = Stage("views", is_persistent=False)  # results that are cheap to recompute
STAGES = {stage.name: stage for stage in list(globals().values()) if isinstance(stage, Stage)}


def hash_bytes(data: bytes) -> str:
    """Return the first `HASH_LENGTH` hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def hash_json(*values: Any) -> str:
    """Return a hash of the JSON-serializable `values` that does not depend on the order of dictionary keys."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())


class CacheKey:
    """The identifier of the result that `stage` computes from JSON `parameters` and the results of `parents`."""

    def __init__(self, stage: Stage, parameters: Any, *parents: CacheKey) -> None:
        self.stage = stage
        self.version = stage.version
        self.parents = parents
        self.is_persistent: bool = stage.is_persistent and all(parent.is_persistent for parent in parents)
        self.hash: str = hash_json(stage.name, stage.version, parameters, [parent.hash for parent in parents])

    def iter_lineage(self) -> Iterator[CacheKey]:
        """Yield this key and each of its ancestors once."""
        visited_hashes = set()
        stack = [self]
        while stack:
            key = stack.pop()
            if key.hash not in visited_hashes:
                visited_hashes.add(key.hash)
                stack += key.parents
                yield key

    def get_provenance(self) -> dict[str, Any]:
        """Return the record that pruning reads, for this key and its ancestors.

        "fixed" lists the hashes of those in study-defined stages, and "versions" maps stage names to versions.
        """
        lineage = list(self.iter_lineage())
        return {
            "fixed": [key.hash for key in lineage if key.stage.is_study_defined],
            "versions": {key.stage.name: key.version for key in lineage},
        }
