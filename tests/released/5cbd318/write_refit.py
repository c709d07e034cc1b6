"""Generate `refit/`, a study with a refit in format 1. Only commit 5cbd318 may run this script.

With that commit on PYTHONPATH, run it in a directory that contains `train.npz`, `id.npz`, `novel.npz` and
`tiny_network.py` from `written/`.
"""

from pathlib import Path

from oodscope import open_study

STUDY_TEXT = """[data]
train = "train.npz"
id = "id.npz"
audit.novel = "novel.npz"

[models.probe]
backbone = "tiny_network:build"
mean = [0.5, 0.5, 0.5]
std = [0.25, 0.25, 0.25]
fit = "probe"
image_size = 8
precision = "float32"

[detectors]
use = ["msp", "knn-distance"]
"""

study_path = Path("refit.toml")
study_path.write_text(STUDY_TEXT)
results = open_study(study_path)
results.verdicts.record(results.sets["novel"].identities[:6], "ood", label="grey")
results.add_to_training()
open_study(study_path).export("refit-scores.csv")
for lock_path in Path("refit.saved").rglob("*.lock"):
    lock_path.unlink()
Path("refit.saved").rename("refit-saved")  # git ignores *.saved
