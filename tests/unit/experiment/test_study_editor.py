"""Adding sets to a study file, and removing them."""

import tomllib

import pytest

from oodscope import OodscopeError
from oodscope.experiment.study_editor import add_set, remove_set
from support.factories import write_shapes

MODEL_TOML = '\n[models.m]  # mine\nbackbone = "oodscope:small-cnn"\n'
LAYOUTS = {
    "no audit": '# top\n[data]\ntrain = "images"  # trusted\n',
    "table": '# top\n[data]\ntrain = "images"  # trusted\n\n[data.audit]\n# days\nold = "images"\n',
    "empty table": '# top\n[data]\ntrain = "images"  # trusted\n[data.audit]\n# days\n[data.ood]\n',
    "dotted keys": '# top\n[data]\naudit.old = "images"\ntrain = "images"  # trusted\naudit.older = "images"\n',
    "one dotted key": '# top\n[data]\naudit.old = "images"\ntrain = "images"  # trusted\n',
    "inline": '# top\n[data]\naudit = { old = "images" }\ntrain = "images"  # trusted\n',
    "table per set": '# top\n[data]\ntrain = "images"  # trusted\n[data.audit.old]\npath = "images"\n',
    "no table header": '# top\ndata.train = "images"  # trusted\n',
    "all inline": '# top\ndata = { train = "images" }  # trusted\n',
    "non-adjacent tables": '# top\n[data]\ntrain = "images"  # trusted\n[detectors]\n[data.ood]\nold = "images"\n',
}


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "images", {"round": 0, "square": 1}, 10, 0)
    write_shapes(tmp_path / "day 2", {"": 0}, 2, 1)
    return tmp_path / "study.toml"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["", 'x"\n[models.y]\nbackbone = "os:abort'])
def test_add_set_appends_and_remove_set_preserves_comments_and_permissions(study, layout, name):
    text = LAYOUTS[layout] + MODEL_TOML
    study.write_text(text)
    study.chmod(0o600)
    expected = tomllib.loads(text)
    expected_entry = {"path": "day 2"} if layout == "table per set" else "day 2"
    expected["data"].setdefault("audit", {})[name or "day 2"] = expected_entry

    added_name = add_set(study, study.with_name("cache"), "audit", "day 2", name)
    actual = tomllib.loads(study.read_text())
    assert actual == expected
    assert list(actual["data"]["audit"])[-1] == added_name

    remove_set(study, added_name)
    final_text = study.read_text()
    assert added_name not in tomllib.loads(final_text)["data"].get("audit", {})
    for comment in ("# top", "# trusted", "# mine", "# days"):
        assert final_text.count(comment) == text.count(comment)
    assert study.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("set_path", "name", "message"),
    [("missing", "", "does not exist"), ("empty", "", "can be read"), ("day 2", "Train", "is already in use")],
)
def test_add_set_rejects_invalid_set_and_leaves_file_unchanged(study, set_path, name, message):
    text = LAYOUTS["table"] + MODEL_TOML
    study.write_text(text)
    study.with_name("empty").mkdir()
    (study.parent / "empty/a.png").touch()
    with pytest.raises(OodscopeError, match=message):
        add_set(study, study.with_name("cache"), "ood", set_path, name)
    assert study.read_text() == text
