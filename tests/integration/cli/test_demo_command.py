"""`oodscope demo`: its shipped weights, `--retrain` and `--photos`, without a server."""

import tarfile
from collections import Counter
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image

from oodscope import analysis
from oodscope.demo import WEIGHTS_DIRECTORY, photos, write_demo
from oodscope.experiment.plan import Plan
from oodscope.models.spec import DEFAULT_BACKBONE
from support.factories import replace_in_study


@pytest.fixture
def open_demo(cli, monkeypatch, tmp_path):
    """Return a function that runs `oodscope demo`, and returns the results that it would serve."""
    served_results = []
    monkeypatch.setattr("oodscope_dashboard.server.main.serve", lambda results, *_: served_results.append(results))

    def run_command(*options):
        completed = cli("demo", tmp_path / "demo", *options)
        assert completed.returncode == 0, completed.stderr
        return served_results.pop()

    return run_command


@pytest.fixture
def imagenette_archive(monkeypatch, tmp_path):
    """Make torchvision extract a small archive with Imagenette's layout in place of its download."""
    from torchvision.datasets import imagenette
    from torchvision.datasets.utils import extract_archive

    rng = np.random.default_rng(0)
    dataset_directory = tmp_path / "stand-in"
    for wordnet_id in imagenette.Imagenette._WNID_TO_CLASS:
        for split in ("train", "val"):
            (dataset_directory / split / wordnet_id).mkdir(parents=True)
            for index in range(3):
                photo = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
                # ImageNet has landscape, portrait and greyscale photos.
                photo = photo.resize((213, 160) if index else (160, 240)).convert("L" if index == 2 else "RGB")
                photo.save(dataset_directory / split / wordnet_id / f"{wordnet_id}_{split}{index}.JPEG")
    archive_path = tmp_path / "imagenette2-160.tgz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(dataset_directory, "imagenette2-160")

    def extract_stand_in(url, root, md5):
        extract_archive(tmp_path / Path(url).name, root)

    monkeypatch.setattr(imagenette, "download_and_extract_archive", extract_stand_in)
    return archive_path


def train_models(results):
    Plan(job for model in results.models.values() for job in model.build_jobs(0, results.sets["train"])).run()


def test_demo_has_weights_for_exactly_its_models(open_demo):
    paths = [model.get_weights_path(0) for model in open_demo().models.values()]
    shipped_weights = {path.name: path.read_bytes() for path in WEIGHTS_DIRECTORY.iterdir()}
    assert sorted(path.name for path in paths) == sorted(shipped_weights), "Run examples/train_demo_weights.py."
    assert all(path.read_bytes() == shipped_weights[path.name] for path in paths)


@pytest.mark.slow
def test_retrain_replaces_only_the_weights_of_the_current_settings(open_demo, operation_counts, tmp_path):
    study_path = replace_in_study(write_demo(tmp_path / "demo"), "epochs = 12", "max_steps = 2\nbatch_size = 8")
    replace_in_study(study_path, '"demo-data/train.npz"', '{ path = "demo-data/train.npz", limit = 64 }')
    for options, expected_count in [((), 2), ((), 2), (("--retrain",), 4)]:
        train_models(open_demo(*options))
        assert operation_counts["trained"] == expected_count
    assert len(list(study_path.with_suffix(".saved").glob("weights/*.safetensors"))) == 4


@pytest.mark.slow
def test_photo_demo_runs_default_model_on_named_classes(open_demo, imagenette_archive, monkeypatch):
    from torchvision.datasets import Imagenette

    file_ranges = [range(3), range(2), range(2), range(2, 3), range(2, 3)]
    small_parts = [(*part[:3], file_range) for part, file_range in zip(photos.SET_PARTS, file_ranges, strict=True)]
    monkeypatch.setattr(photos, "SET_PARTS", small_parts)
    results = open_demo("--photos")
    assert {name: len(images) for name, images in results.sets.items()} == {
        "train": 21,
        "id": 14,
        "unseen-classes": 6,
        "incoming": 8,
    }
    assert set(Counter(results.sets["train"].labels.tolist()).values()) == {3}
    for image_set in (results.sets["train"], results.sets["unseen-classes"]):
        for image_name, label in zip(image_set.image_names, image_set.labels, strict=True):
            wordnet_id = Path(image_name).name.partition("_")[0]
            assert str(label) in ", ".join(Imagenette._WNID_TO_CLASS[wordnet_id])
    assert analysis.data_check(results).findings == []
    assert results.model_run().spec.backbone == DEFAULT_BACKBONE
    assert results.table()["auroc"].between(0, 1).all()


@pytest.mark.slow
def test_photo_demo_reports_failed_and_incomplete_downloads(cli, imagenette_archive, monkeypatch, tmp_path):
    def fail_download(url, root, md5):
        raise URLError("offline")

    with monkeypatch.context() as offline:
        offline.setattr("torchvision.datasets.imagenette.download_and_extract_archive", fail_download)
        assert "cannot be downloaded" in cli("demo", tmp_path / "demo", "--photos").stderr
    assert "has 3 images, and the demo needs 40" in cli("demo", tmp_path / "demo", "--photos").stderr
    assert not (tmp_path / "demo" / "photos.toml").exists()
