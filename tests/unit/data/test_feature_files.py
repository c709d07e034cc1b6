"""Feature files: supported formats, array names, and additional arrays that become layers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy.spatial.distance import cdist

from oodscope import OodscopeError, open_study
from support.dataset_files import PIXELS, read
from support.factories import PickleCanary, write_outputs_study

FEATURES = np.random.default_rng(0).integers(-99, 99, (6, 5)).astype(np.float32)
LABELS = np.array([1, 0, 2, 1, 0, 2])
TENSORS = torch.tensor(FEATURES), torch.tensor(LABELS)
DETECTORS_TOML = '[detectors]\nuse = ["fused", "knn-distance", "mahalanobis", "knn-combined"]'


def save_arrays(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".pt":
        torch.save({name: torch.tensor(values) for name, values in arrays.items()}, path)
    else:
        save_file({name: np.ascontiguousarray(values) for name, values in arrays.items()}, path)


def read_outputs(directory, name):
    images = read(directory, name)
    return images.source.read_outputs(images.source_rows, labels=images.labels)


@pytest.mark.parametrize("suffix", ["npz", "pt", "safetensors"])
@pytest.mark.parametrize("names", [("embeddings", "labels"), ("X", "y"), ("arr_0", "arr_1"), ("feats", "targets")])
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 1, 1)])
def test_features_are_read_under_common_array_names(tmp_path, suffix, names, shape):
    save_arrays(tmp_path / f"z.{suffix}", dict(zip(names, (FEATURES.reshape(shape), LABELS), strict=True)))
    outputs = read_outputs(tmp_path, f"z.{suffix}")
    assert (outputs.features.tolist(), outputs.labels.tolist()) == (FEATURES.tolist(), list("102102"))
    assert not outputs.layers


def test_file_with_images_and_embeddings_is_read_as_images(tmp_path):
    np.savez(tmp_path / "z.npz", images=PIXELS, embeddings=FEATURES)
    assert read(tmp_path, "z.npz").has_pixels


@pytest.mark.parametrize(
    "contents",
    [
        TENSORS,
        list(TENSORS),
        {"features": TENSORS[0].bfloat16().requires_grad_(), "targets": LABELS.tolist(), "model": "resnet"},
        {"features": np.asfortranarray(FEATURES.astype(">f8")), "labels": list(LABELS)},
        {"features": list(TENSORS[0]), "labels": LABELS.astype(str).astype(object)},
    ],
)
def test_pt_file_supports_common_containers(tmp_path, contents):
    torch.save(contents, tmp_path / "z.pt")
    outputs = read_outputs(tmp_path, "z.pt")
    assert (outputs.features.tolist(), outputs.labels.tolist()) == (FEATURES.tolist(), list("102102"))


def test_pt_file_executes_no_code_and_reports_invalid_contents(tmp_path):
    paths = [Path(f"im/{index}.png") for index in range(6)]
    torch.save({"features": TENSORS[0], "paths": paths}, tmp_path / "z.pt")
    assert read(tmp_path, "z.pt").image_names.tolist() == [path.as_posix() for path in paths]
    torch.save({"features": TENSORS[0], "notes": PickleCanary(tmp_path / "ran")}, tmp_path / "z.pt")
    with pytest.raises(OodscopeError, match="holds more than tensors"):
        read_outputs(tmp_path, "z.pt")
    assert not (tmp_path / "ran").exists()
    torch.save(TENSORS[0], tmp_path / "z.pt")
    assert read_outputs(tmp_path, "z.pt").features.tolist() == FEATURES.tolist()
    torch.save({"vectors": TENSORS[0]}, tmp_path / "z.pt")
    with pytest.raises(OodscopeError, match=r'named "features" .* It holds: vectors \(6, 5\)'):
        read_outputs(tmp_path, "z.pt")
    torch.save({"features": TENSORS[0], "labels": [[1], [2, 3]]}, tmp_path / "z.pt")
    with pytest.raises(OodscopeError, match='"labels" must be one tensor'):
        read_outputs(tmp_path, "z.pt")


def rewrite_study_files(directory, suffix, transform):
    """Return a study's scores, and the study reopened on files rewritten by `transform(set_name, arrays)`."""
    study = write_outputs_study(directory, DETECTORS_TOML, query_count=40)
    scores = open_study(study).scores()
    for path in list(directory.glob("*.npz")):
        with np.load(path) as file:
            arrays = dict(file)
        save_arrays(path.with_suffix(f".{suffix}"), transform(path.stem, arrays))
    study.write_text(study.read_text().replace(".npz", f".{suffix}"))
    return scores, open_study(study)


def test_tiny_pooled_features_in_pt_file_keep_ranking(tmp_path):
    def scale_down_features(_, arrays):
        labels = {"y": arrays["labels"]} if "labels" in arrays else {}
        return {"X": (arrays["features"] * 1e-30).astype(np.float32)[..., None, None], **labels}

    expected, results = rewrite_study_files(tmp_path, "pt", scale_down_features)
    for detector in ("fused", "knn-distance", "mahalanobis"):
        assert results.scores()[detector].corr(expected[detector], "spearman") > 0.9999


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt"])
def test_extra_arrays_become_layers_without_changing_scores(tmp_path, suffix, capsys):
    rng = np.random.default_rng(0)

    def add_extra_arrays(name, arrays):
        count = len(arrays["features"])
        extras = {layer: rng.normal(size=(count, 3)) for layer in ("block2", "early", "late", "frozen", "pixels")}
        extras |= {"loss": np.arange(count), "mean": np.ones(3), "maps": np.ones((count, 2, 2, 2))}
        extras |= {"broken": np.full((count, 2), np.nan), f"only in {name}": np.ones((count, 2))}
        return arrays | extras | {"of any width": np.ones((count, len(name)))}

    expected, results = rewrite_study_files(tmp_path, suffix, add_extra_arrays)
    columns = [column for column in expected if column != "image"]
    pd.testing.assert_frame_equal(results.scores()[columns], expected[columns])
    pool = results.pool()
    layers = pool.outputs.layers
    train_layers = pool.run.reference.train.layers
    assert set(layers) == {"block2", "loss", "given:early", "given:late", "given:frozen", "given:pixels"}
    assert layers["loss"].ravel().tolist() == [*range(40), *range(40)]
    nearest_distances = pool.run.reference.neighbors(pool.outputs, 1, "block2").distances[:, 0]
    assert_allclose(nearest_distances, cdist(layers["block2"], train_layers["block2"], "cosine").min(axis=1), atol=1e-5)
    assert "is not used as a layer, since it holds NaN" in capsys.readouterr().err


def test_layers_follow_selected_rows_and_object_arrays_are_not_unpickled(tmp_path):
    objects = np.array([PickleCanary(tmp_path / "ran")] * 6, object)
    np.savez(tmp_path / "z.npz", features=FEATURES, twice=2 * FEATURES, y=LABELS, ids=list("abcdef"), objects=objects)
    images = read(tmp_path, "z.npz", limit=3)
    outputs = images.source.read_outputs(images.source_rows)
    assert (set(outputs.layers), images.summary.classes) == ({"twice", "y"}, [])
    assert outputs.layers["twice"].tolist() == (2 * outputs.features).tolist()
    assert not (tmp_path / "ran").exists()
