"""The manual's code and commands, run as written."""

import re
import shutil
from functools import partial

import pandas as pd

from support.factories import write_shapes
from support.manual import read_code_blocks, run_block_in_subprocess, run_code_blocks

run_as_written = partial(run_code_blocks, run_block=run_block_in_subprocess)


def test_comparison_guide_writes_latex_table_with_custom_detectors(tmp_path):
    run_as_written(read_code_blocks("docs/guides/comparing-detectors.md"), tmp_path)
    rows = re.findall(r"^given & novel & (\S+) & \D*(0\.\d+)", (tmp_path / "table.tex").read_text(), re.MULTILINE)
    assert {name for name, _ in rows} == {
        "msp",
        "knn-distance",
        r"typicality$^\dagger$",
        "margin(weight=0.05)",
        "spread",
    }
    assert float(dict(rows)["margin(weight=0.05)"]) > 0.8


def test_python_guide_runs(image_study):
    # The first two blocks need the reader's own model and a browser.
    _, _, study_code, array_code, estimator_code = (code for _, code in read_code_blocks("docs/guides/python.md"))
    study_code += "assert len(roc.data) == 3 and len(flags) == 33 and len(ranking) == len(table)"
    array_code += "assert ood_scores.mean() > id_scores.mean()\n"
    estimator_code += "assert (id_predictions == -1).mean() < 0.1 and (ood_predictions == -1).mean() > 0.5"
    run_as_written([("python", study_code), ("python", array_code + estimator_code)], image_study.parent)


def test_guard_guide_flags_only_the_blank_image(image_study):
    shutil.copy(image_study.parent / "incoming/0-000.png", image_study.with_name("photo.png"))
    command, (_, code) = read_code_blocks("docs/guides/guard.md")
    run_as_written(
        [command, ("python", code + "assert result['flagged'].tolist() == [False, True, False]")], image_study.parent
    )


def test_auditing_guide_ranks_outliers_first(tmp_path, shared_cache):
    write_shapes(tmp_path / "known", {"round": 0, "square": 1}, 110, 0)
    write_shapes(tmp_path / "incoming", {"": 0}, 20, 1)
    write_shapes(tmp_path / "incoming", {"": 5}, 3, 1)
    # The guide's scheduled job must exit with status 0 on ID images.
    write_shapes(tmp_path / "today", {"round": 0, "square": 1}, 10, 2)
    run_as_written(read_code_blocks("docs/guides/auditing.md"), tmp_path)
    top_rows = pd.read_csv(tmp_path / "flags.csv").head(3)
    assert (top_rows["image"].str.startswith("5-") & top_rows["flagged"]).all()
