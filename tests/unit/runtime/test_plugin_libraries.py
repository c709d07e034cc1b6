"""Libraries on PYTHONPATH are not part of a plugin's code."""

import sys

import pytest

from oodscope.runtime import plugins
from support.dataset_files import put

PLUGIN_SOURCE = b"def build():\n    import target_library.layers, checked_out_helper\n    return target_library"


@pytest.fixture
def import_root(tmp_path, monkeypatch):
    """Return a directory on `sys.path` with a library from `pip install --target`, and a module of the user's."""
    root = tmp_path / "packages"
    put(root / "target_library/__init__.py", b"")
    put(root / "target_library/layers.py", b"")
    put(root / "target_library-1.0.dist-info/RECORD", b"target_library/__init__.py,,\ntarget_library/layers.py,,\n")
    put(root / "checked_out_helper.py", b"")
    put(root / "checked_out_helper.egg-info/top_level.txt", b"checked_out_helper")
    monkeypatch.syspath_prepend(root)
    yield root
    for name in ("target_library", "target_library.layers", "checked_out_helper"):
        sys.modules.pop(name, None)


def test_installed_library_is_not_parsed_but_user_module_is(tmp_path, import_root):
    put(tmp_path / "study/library_user.py", PLUGIN_SOURCE)
    build = plugins.load_plugin("library_user:build", tmp_path / "study")
    with plugins.activate_plugin(build):
        assert build().layers
    assert plugins.get_source_files(build).keys() == {"library_user.py", "checked_out_helper.py"}


def test_source_checkout_of_transformers_is_not_parsed(tmp_path, import_root):
    put(import_root / "transformers/__init__.py", b"")
    put(tmp_path / "study/transformers_user.py", b"def build():\n    import transformers")
    build = plugins.load_plugin("transformers_user:build", tmp_path / "study")
    assert plugins.get_source_files(build).keys() == {"transformers_user.py"}


def test_package_of_plugin_is_user_code(tmp_path, import_root):
    put(import_root / "target_library/layers.py", b"def build(): ...")
    build = plugins.load_plugin("target_library.layers:build", tmp_path)
    assert plugins.get_source_files(build).keys() == {"target_library/__init__.py", "target_library/layers.py"}
