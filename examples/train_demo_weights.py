"""Train the demo's models, and replace the weights that the package ships: python train_demo_weights.py.

Run it after changing the demo's training set or model settings. Training is not bit-identical between machines.
"""

import shutil
import tempfile
from pathlib import Path

from oodscope import open_study
from oodscope.demo import WEIGHTS_DIRECTORY, write_demo

with tempfile.TemporaryDirectory() as directory:
    study_path = write_demo(Path(directory))
    trained_directory = study_path.with_suffix(".saved") / "weights"
    shutil.rmtree(trained_directory)
    open_study(study_path).run(pages=False)
    shutil.rmtree(WEIGHTS_DIRECTORY)
    shutil.copytree(trained_directory, WEIGHTS_DIRECTORY, ignore=shutil.ignore_patterns("*.lock"))
