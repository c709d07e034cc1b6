"""What the Review page queues, what the Verdicts page offers to change, and what the check lists."""

import shutil

import numpy as np
import pytest

from oodscope import InvalidInputError, open_study
from oodscope.api import ReviewSession
from oodscope_dashboard.server.review_routes import ReviewFilters, _handle_verdict, _VerdictRequest, get_study_id
from support.headless_dashboard import HeadlessSession


def test_review_opens_with_unflagged_images_of_novel_class(tmp_path):
    rng = np.random.default_rng(0)
    class_means = 4 * np.eye(16)
    for set_name, class_sizes in {"train": [150] * 3, "id": [60] * 3, "incoming": [30, 30, 30, 18]}.items():
        labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
        features = class_means[labels] + rng.normal(0, 0.3, (len(labels), 16))
        logits = rng.normal(size=(len(labels), 3))  # `msp` flags at random.
        np.savez(tmp_path / f"{set_name}.npz", features=features, logits=logits, labels=np.minimum(labels, 2))
    study_path = tmp_path / "study.toml"
    study_path.write_text('[data]\ntrain = "train.npz"\nid = "id.npz"\naudit.incoming = "incoming.npz"')
    results = open_study(study_path)
    workbench_data = HeadlessSession(results).open_url("review?flagged-by=msp").component_data["review"]
    assert workbench_data["auditSets"][0]["diagnosis"].startswith("18 similar images")

    filters = ReviewFilters(**workbench_data["filters"])
    session = ReviewSession(results, filters.flag_settings.run_audit(results))
    queue = session.build_export_table(filters.to_queue_filters(), [])
    novel_rows = queue.query("row >= 90")
    assert len(novel_rows) == 18
    assert novel_rows["flagged"].sum() < 9
    assert queue.query("row < 90")["flagged"].all()


def test_refit_button_distinguishes_additions_removals_and_updates(image_study):
    results = open_study(image_study)
    identities = results.sets["incoming"].identities
    first_class, second_class = results.sets["train"].summary.classes[:2]
    results.verdicts.record(identities[:3], "id", label=first_class)
    results.add_to_training()

    results = open_study(image_study)
    results.verdicts.record(identities[:2], "unsure")
    session = HeadlessSession(results).open_url("verdicts")
    assert session.app_test.button("refit").label == "Remove 2 images and refit"

    results.verdicts.record(identities[2:4], "id", label=second_class)
    assert session.rerun().app_test.button("refit").label == "Add 1 image, remove 2 images, update 1 image and refit"


def test_verdict_for_another_study_is_refused(outputs_study):
    results = open_study(outputs_study)
    other_results = open_study(shutil.copy(outputs_study, outputs_study.with_name("other.toml")))
    body = {"image_ids": ["0" * 32], "verdict": "ood", "note": "", "seen_verdicts": {}}
    request = _VerdictRequest(**body, study_id=get_study_id(results))
    with pytest.raises(InvalidInputError, match="another study"):
        _handle_verdict(other_results, request)
    _handle_verdict(open_study(outputs_study), request)
    assert list(results.verdicts.read_latest()) == ["0" * 32]
    assert not other_results.verdicts.read_latest()


def test_check_lists_every_unreadable_file(image_study):
    class_directory = next(path for path in image_study.with_name("train").iterdir() if path.is_dir())
    file_names = [f"broken-{index}.png" for index in range(8)]
    for file_name in file_names:
        (class_directory / file_name).write_text(file_name)
    csv_text = (
        HeadlessSession(open_study(image_study))
        .open_url("data?section=Training set check")
        .download_file("unreadable.csv")
    )
    assert all(file_name in csv_text for file_name in file_names)
