"""Detector plugins: cache invalidation when their code changes, and isolation from other detectors."""

import ast
import sys

import numpy as np
import pytest

from oodscope import OodscopeError, open_study
from oodscope.runtime.syntax import normalize_syntax_tree
from support.factories import write_outputs_study
from support.processes import run_forked_python

PLUGIN_TEMPLATE = """
from dataclasses import dataclass
from oodscope import Detector
{imports}

@dataclass(frozen=True)
class Custom(Detector):
    name = "custom"

    def score(self, reference, outputs):
        {statement}
        return {sign} * reference.neighbors(outputs).distances[:, 0]
"""


def write_plugin_study(directory, sign="+1", imports="", statement="pass"):
    """Write a study whose plugin runs `statement`, then multiplies positive scores by the expression `sign`."""
    directory.mkdir(exist_ok=True)
    (directory / "custom.py").write_text(PLUGIN_TEMPLATE.format(sign=sign, imports=imports, statement=statement))
    return write_outputs_study(directory, '[detectors]\nuse = ["custom:Custom", "knn-distance"]')


def compute_score_sign(results):
    return np.sign(results.pool().scores("custom")[0])


def compute_score_sign_in_subprocess(study_path):
    script = "import sys, oodscope; print(oodscope.open_study(sys.argv[1]).pool().scores('custom')[0])"
    process = run_forked_python("-c", script, study_path)
    assert process.returncode == 0, process.stderr
    return np.sign(float(process.stdout))


@pytest.mark.parametrize(
    ("relative_path", "imports", "statement"),
    [
        ("helper.py", "from helper import SIGN", "pass"),
        ("helper.py", "", "from helper import SIGN"),
        ("helper.py", "import importlib", "SIGN = importlib.import_module('helper').SIGN"),
        ("tools/inner/signs.py", "", "from tools.inner import signs; SIGN = signs.SIGN"),
        (
            "src/external.py",
            "import sys; sys.path.insert(0, __file__.removesuffix('custom.py') + 'src'); from external import SIGN",
            "pass",
        ),
    ],
    ids=["module-level", "function-level", "importlib", "subpackage", "sys.path"],
)
@pytest.mark.slow
def test_editing_imported_module_invalidates_scores(tmp_path, monkeypatch, relative_path, imports, statement):
    monkeypatch.setattr(sys, "path", list(sys.path))
    study_path = write_plugin_study(tmp_path, "SIGN", imports, statement)
    module_path = tmp_path / relative_path
    module_path.parent.mkdir(parents=True, exist_ok=True)
    module_path.write_text("SIGN = +1")
    assert compute_score_sign_in_subprocess(study_path) == 1

    module_path.write_text("SIGN = -1")
    assert compute_score_sign_in_subprocess(study_path) == -1
    assert compute_score_sign(open_study(study_path)) == -1

    module_path.write_text("SIGN = +2")
    assert compute_score_sign(open_study(study_path)) == 1


def test_open_study_does_not_cache_old_code_under_new_hash(tmp_path):
    (tmp_path / "helper.py").write_text("SIGN = +1")
    study_path = write_plugin_study(tmp_path, "SIGN", statement="from helper import SIGN")
    stale_results = open_study(study_path)
    (tmp_path / "helper.py").write_text("SIGN = -1")
    plugin_path = tmp_path / "custom.py"
    plugin_path.write_text(plugin_path.read_text().replace("SIGN *", "2 * SIGN *"))

    assert compute_score_sign(stale_results) == 1
    assert compute_score_sign_in_subprocess(study_path) == -1
    assert compute_score_sign(open_study(study_path)) == -1


def test_modules_with_same_name_are_isolated_between_studies(tmp_path):
    studies = []
    for sign in (1, -1):
        study_path = write_plugin_study(tmp_path / str(sign), "SIGN", statement="from helper import SIGN")
        study_path.with_name("helper.py").write_text(f"SIGN = {sign}")
        studies.append(open_study(study_path, tmp_path / "cache"))
    assert [compute_score_sign(results) for results in studies] == [1, -1]


@pytest.mark.parametrize(
    "array_expression",
    [
        "outputs.features",
        "outputs.unit",
        "outputs.logits",
        "outputs.probabilities",
        "reference.train.features",
        "reference.train.unit",
        "reference.train.head_weight",
        "reference.neighbors(outputs).distances",
        "reference.find_pool_neighbors(outputs)",
    ],
)
def test_writing_to_shared_array_raises_and_preserves_other_scores(tmp_path, array_expression):
    study_path = write_plugin_study(tmp_path, statement=f"{array_expression}[:] = 0")
    pool = open_study(study_path).pool()
    with pytest.raises(OodscopeError, match=r'Detector "custom".*`\.copy\(\)`'):
        pool.scores("custom")
    expected_pool = open_study(study_path, tmp_path / "other-cache").pool()
    for label in ("knn-distance", "rmd", "msp", "vim"):
        assert np.array_equal(pool.scores(label), expected_pool.scores(label))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "array_expression", ["reference.train.features", "outputs.unit", "reference.neighbors(outputs).distances"]
)
def test_writing_through_tensor_raises_and_preserves_cache(tmp_path, array_expression):
    statement = f"torch.from_numpy({array_expression}).sub_(0.5)"
    study_path = write_plugin_study(tmp_path, imports="import torch", statement=statement)
    pool = open_study(study_path).pool()
    for label in ("custom", "knn-distance"):
        with pytest.raises(OodscopeError, match='Detector "custom"'):
            pool.scores(label)
    actual = open_study(study_path).pool().scores("knn-distance")
    expected = open_study(study_path, tmp_path / "other-cache").pool().scores("knn-distance")
    assert np.array_equal(actual, expected)


def test_normalized_syntax_tree_is_independent_of_python_version():
    # Its hash is part of the names of weights files.
    expected = ["Module", ("body", [["Import", ("names", [["alias", ("name", "torch")]])]])]
    assert normalize_syntax_tree(ast.parse("import torch")) == expected
