"""Verdicts, refits, changed files and the dashboard for studies from `create_study`, and missing audit sets."""

import pytest
from PIL import Image

from oodscope import DataError, InvalidInputError, create_study, open_study
from oodscope.api import remove_set
from support.factories import write_outputs_study
from support.torch_sets import ShapeDataset, SmallClassifier, make_shape_sets

SCRATCH_MODEL = {"backbone": "oodscope:small-cnn", "image_size": 16, "max_steps": 2}


def record_verdicts(results, indices, label):
    results.verdicts.record(results.sets["audit"].identities[indices], "ood", label=label)


def test_verdicts_and_refit_persist_in_the_directory(tmp_path):
    arguments = {
        "train": ShapeDataset((0, 1), 30, 0),
        "audit": ShapeDataset((3,), 6, 1),
        "model": SCRATCH_MODEL,
        "detectors": ["msp"],
        "directory": tmp_path / "run",
    }
    results = create_study(**arguments)
    record_verdicts(results, [1, 4], "new")
    manifest = results.sort(tmp_path / "sorted")
    assert [Image.open(path).tobytes() for path in manifest["copy"]] == [
        arguments["audit"].images[index].tobytes() for index in (1, 4)
    ]
    results.add_to_training()
    assert results.changes() == ["added.json has changed."]

    refitted = create_study(**arguments)
    assert refitted.audit().query("verdict == 'ood'")["row"].sort_values().tolist() == [1, 4]
    assert refitted.what_changed()[:2] == ['"train" went from 60 images to 62.', 'New among its classes: "new".']
    assert len(refitted.sets["train"]) + len(refitted.sets["id"]) == 62


def test_studies_without_a_directory_share_verdicts_only_if_train_is_equal():
    def create_audit(train_seed):
        return create_study(ShapeDataset((0, 1), 3, train_seed), audit=ShapeDataset((3,), 2, 1), model=SCRATCH_MODEL)

    record_verdicts(create_audit(101), [0], "")
    assert len(create_audit(101).verdicts.read_latest()) == 1
    assert not create_audit(102).verdicts.read_latest()


def test_refit_of_a_module_needs_images_and_sends_them_through_the_transform(tmp_path):
    incoming = ShapeDataset((0,), 4, 7)
    arguments = make_shape_sets() | {"model": SmallClassifier(), "detectors": ["msp"], "directory": tmp_path}
    results = create_study(**arguments, audit=incoming)
    record_verdicts(results, [2], "shape 0")
    with pytest.raises(InvalidInputError, match='Set "audit" holds tensors'):
        results.add_to_training()

    results = create_study(**arguments, audit=incoming.images)
    record_verdicts(results, [2], "shape 0")
    results.add_to_training()
    source = open_study(results.study, results.cache_directory).sets["train"].source
    assert (source.read_tensor(0) == arguments["train"][0][0].numpy()).all()
    assert (source.read_tensor(48) == incoming[2][0].numpy()).all()


def test_changes_reports_only_the_sets_on_disk(tmp_path):
    ShapeDataset((3,), 3, 0).write_files(tmp_path)
    paths = sorted(tmp_path.rglob("*.png"))
    results = create_study(**make_shape_sets(), audit={"list": paths[:2], "all": tmp_path}, model=SmallClassifier())
    assert results.changes() == []
    paths[0].write_bytes(paths[2].read_bytes())
    assert results.changes() == ['Set "list" has changed (1 edited).', 'Set "all" has changed (1 edited).']


@pytest.mark.slow
def test_every_page_and_the_report_render_for_a_study_of_a_module(tmp_path):
    from oodscope_dashboard import report
    from support.headless_dashboard import VIEWS_BY_PATH, HeadlessSession

    results = create_study(
        **make_shape_sets(),
        audit=ShapeDataset((0, 3), 8, 3),
        model=SmallClassifier(),
        detectors=["msp", "knn-distance"],
        directory=tmp_path / "shapes",
    )
    results.run(pages=False)
    record_verdicts(results, [9], "")
    session = HeadlessSession(results)
    errors = {path: session.open_url(path).get_notices("error") for path in VIEWS_BY_PATH if path != "start"}
    assert not {path: messages for path, messages in errors.items() if messages}
    report.write_report(results, tmp_path / "report.html")
    assert "shapes" in (tmp_path / "report.html").read_text()


@pytest.fixture
def study_with_moved_set(tmp_path):
    path = write_outputs_study(tmp_path)
    path.write_text('[data]\ntrain = "train.npz"\nid = "id.npz"\naudit = { moved = "incoming", kept = "id.npz" }\n')
    return path


def test_other_sets_open_when_an_audit_set_has_been_moved(study_with_moved_set):
    results = open_study(study_with_moved_set)
    assert results.missing_sets == {
        "moved": f'Set "moved": {study_with_moved_set.with_name("incoming")} does not exist.'
    }
    assert set(results.flag().ranking["set"]) == {"kept"}
    assert results.changes() == []
    study_with_moved_set.with_name("incoming").mkdir()
    assert results.changes() == ['Set "moved" exists again.']


def test_audit_fails_until_the_missing_set_is_removed(study_with_moved_set, cli):
    with pytest.raises(DataError, match=r'Set "moved".*does not exist'):
        open_study(study_with_moved_set).audit()
    assert cli("audit", study_with_moved_set).returncode != 0
    remove_set(study_with_moved_set, "moved")
    assert set(open_study(study_with_moved_set).audit()["set"]) == {"kept"}
