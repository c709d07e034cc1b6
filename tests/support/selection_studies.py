"""Studies without an OOD set, whose training classes differ in how easy they are to detect when unseen."""

import numpy as np

from support.factories import write_head_model, write_shapes, write_study

FEATURE_DIM = 12
# "twin-a" and "twin-b" have one distribution, so either hides the other. The other classes are far from all the rest.
CLASS_AXES = {"twin-a": 0, "twin-b": 0, "far-c": 1, "far-d": 2}
DETECTORS_TOML = '[detectors]\nuse = ["fused-pool", "knn-distance", "msp"]'


def sample_features(class_axes, count, rng, separation=9):
    labels = np.repeat(list(class_axes), count)
    means = separation * np.eye(FEATURE_DIM)[[class_axes[label] for label in labels]]
    return {"features": 1 + means + rng.normal(size=means.shape), "labels": labels}


def write_features_study(directory, class_axes=CLASS_AXES, separation=9, extra=DETECTORS_TOML, seed=0):
    rng = np.random.default_rng(seed)
    for name, count in {"train": 50, "id": 25, "incoming": 10}.items():
        np.savez(directory / f"{name}.npz", **sample_features(class_axes, count, rng, separation))
    return write_study(directory, 'train = "train.npz"\nid = "id.npz"\naudit.incoming = "incoming.npz"', extra)


def write_shapes_study(directory, shapes_by_class, count):
    write_shapes(directory / "train", shapes_by_class, count, 0)
    write_shapes(directory / "id", shapes_by_class, count // 2, 1)
    return write_study(directory, 'train = "train"\nid = "id"', f"{write_head_model(directory)}\n{DETECTORS_TOML}")
