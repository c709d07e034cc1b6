"""The `sort` and `refit` commands, which copy reviewed images and add them to `train`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from oodscope import OodscopeError, open_study
from support.factories import (
    SPECIAL_CHARACTER_NAMES,
    append_to_study,
    replace_in_study,
    write_defect_study,
    write_shapes,
)


def record_verdict(study_path, name_prefix, verdict, label="", note=""):
    """Record `verdict` for the audit images whose names start with `name_prefix` (a string or a tuple of strings)."""
    results = open_study(study_path)
    images = results.sets["incoming"]
    is_selected = [image_name.startswith(name_prefix) for image_name in images.image_names]
    results.verdicts.record(images.identities[is_selected], verdict, note, label=label)


def read_files(directory):
    """Return the content of each file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_sort_copies_reviewed_images_and_lists_absolute_paths(cli, image_study):
    audit_directory = image_study.with_name("incoming")
    output_directory = image_study.parent / "out/sorted"
    write_shapes(audit_directory, {"more": 4}, 1, 8)
    originals = read_files(audit_directory)
    record_verdict(image_study, ("4-000", "more/"), "ood", "crosses")
    record_verdict(image_study, "5-000", "ood", "../..")
    record_verdict(image_study, "0-001", "id", note="=1+1")

    assert cli("sort", image_study, output_directory).returncode == 0
    copies = read_files(output_directory)
    assert sorted(copies) == [
        "id/0-001.png",
        "ood/_._._/5-000.png",
        "ood/crosses/4-000-2.png",
        "ood/crosses/4-000.png",
        "sorted.csv",
    ]
    manifest = pd.read_csv(output_directory / "sorted.csv", keep_default_na=False)
    assert [Path(path).read_bytes() for path in manifest["copy"]] == [originals[name] for name in manifest["image"]]
    assert manifest["source"].tolist() == [str(audit_directory / name) for name in manifest["image"]]
    assert manifest.iloc[0][["verdict", "note"]].tolist() == ["id", "'=1+1"]
    assert read_files(audit_directory) == originals
    assert list(output_directory.parent.iterdir()) == [output_directory]

    messages_by_directory = {
        output_directory: "already exists",
        audit_directory / "sorted": 'inside the set "incoming"',
    }
    for invalid_directory, message in messages_by_directory.items():
        completed = cli("sort", image_study, invalid_directory)
        assert completed.returncode == 2
        assert message in completed.stderr
    assert read_files(output_directory) == copies
    assert read_files(audit_directory) == originals


def test_sort_without_verdicts_raises(image_study, tmp_path):
    with pytest.raises(OodscopeError, match="nothing to sort"):
        open_study(image_study).sort(tmp_path / "out/sorted")


def test_failed_sort_leaves_no_files(image_study, tmp_path):
    record_verdict(image_study, "", "unsure")
    results = open_study(image_study)
    (image_study.parent / "incoming/blank-4.png").write_bytes(b"changed")
    with pytest.raises(OodscopeError, match=r"blank-4\.png was changed"):
        results.sort(tmp_path / "out/sorted")
    assert list((tmp_path / "out").iterdir()) == []


def test_sort_writes_array_images_as_files(image_study, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 24, 24, 3), np.uint8)
    np.savez(image_study.with_name("incoming.npz"), images=pixels)
    replace_in_study(image_study, 'incoming = "incoming"', 'incoming = "incoming.npz"')
    record_verdict(image_study, "", "ood")
    copy_paths = open_study(image_study).sort(tmp_path / "sorted")["copy"]
    assert np.array_equal([np.asarray(Image.open(path)) for path in copy_paths], pixels)


def test_precomputed_outputs_are_listed_by_sort_and_rejected_by_refit(outputs_study, tmp_path):
    record_verdict(outputs_study, "incoming.npz#12", "ood", "x")
    results = open_study(outputs_study)
    assert set(results.sort(tmp_path / "sorted")["copy"]) == {""}
    with pytest.raises(OodscopeError, match="only outputs and no network"):
        results.add_to_training()


@pytest.mark.slow
def test_refit_learns_new_class_that_persists_after_audit_set_is_removed(cli, image_study):
    audit_directory = image_study.with_name("incoming")
    train_directory = image_study.with_name("train")
    train_files = read_files(train_directory)
    new_class = "a/b: crosses"
    write_shapes(audit_directory, {"": 4}, 40, 3)
    replace_in_study(image_study, 'train = "train"', 'train = { path = "train", limit = 150 }')
    assert "nothing to add" in cli("refit", image_study).stderr
    record_verdict(image_study, ("4-00", "4-01", "4-02"), "ood", new_class)
    record_verdict(image_study, "0-001", "id", SPECIAL_CHARACTER_NAMES[0])
    record_verdict(image_study, "5-", "ood")

    stdout = cli("refit", image_study).stdout
    assert f'"train" went from 150 images to 171.\nNew among its classes: "{new_class}".' in stdout
    assert 'Among the 38 images of "incoming" that were not added' in stdout
    results = open_study(image_study)
    ranking = results.audit()
    unreviewed_crosses = ranking.query("image.str.startswith('4-03')")
    assert (unreviewed_crosses["prediction"] == new_class).mean() >= 0.8
    assert set(ranking["class"]) == {"", new_class, SPECIAL_CHARACTER_NAMES[0]}
    assert "nothing to add" in cli("refit", image_study).stderr

    record_verdict(image_study, "0-001", "unsure")
    results.add_to_training()
    assert results.changes() == ["added.json has changed."]

    shutil.rmtree(audit_directory)
    train = open_study(replace_in_study(image_study, 'audit.incoming = "incoming"', "")).sets["train"]
    assert len(train) == 170
    assert train.skipped_files == []
    assert read_files(train_directory) == train_files

    shutil.rmtree(image_study.with_suffix(".saved") / "added")
    assert len(open_study(image_study).sets["train"]) == 150


def test_refit_rejects_id_set_images_and_new_class_for_fixed_class_list(image_study):
    shutil.copy(image_study.parent / "id/=1+1/2-000.png", image_study.parent / "incoming/id-copy.png")
    record_verdict(image_study, "id-copy", "id", "=1+1")
    with pytest.raises(OodscopeError, match="nothing to add"):
        open_study(image_study).add_to_training()

    append_to_study(image_study, f"classes = {sorted(SPECIAL_CHARACTER_NAMES)}")
    record_verdict(image_study, "4-", "ood", "crosses")
    with pytest.raises(OodscopeError, match='fixed list of classes, which "crosses"'):
        open_study(image_study).add_to_training()
    assert not (image_study.with_suffix(".saved") / "added").exists()


def test_refit_adds_id_verdict_without_class_if_train_is_unlabelled(tmp_path):
    study_path = write_defect_study(tmp_path)
    record_verdict(study_path, "at the right", "id")
    record_verdict(study_path, "at the bottom", "ood")
    open_study(study_path).add_to_training()
    train = open_study(study_path).sets["train"]
    assert len(train) == 31
    assert train.image_names[-1] == "added from incoming/at the right.png"
    assert train.summary.classes == []
