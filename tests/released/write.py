"""How `written/` was made. Only release 0.1.0 (commit 757a566) may run this, or the tests would show nothing.

With that release on PYTHONPATH, run it in a folder that holds only `tiny_network.py`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from oodscope import analysis, open_study

DETECTORS = '\n[detectors]\nuse = ["msp", "knn-distance", "knn-combined", "mahalanobis"]\n'
TINY = 'backbone = "tiny_network:build"\nmean = [0.5, 0.5, 0.5]\nstd = [0.25, 0.25, 0.25]\n'
FITS = {
    "probe": 'fit = "probe"',
    "head": 'fit = "head"\nprojection = 8',
    "finetune": 'fit = "finetune"',
    "blocks": 'fit = "finetune"\nblocks = 1',
    "scratch": 'fit = "scratch"',
}
random = np.random.default_rng(0)


def pictures(labels):
    """Noise, with the label's colour channel brighter."""
    return (random.integers(0, 200, (len(labels), 8, 8, 3)) + 50 * np.eye(4, 3)[labels, None, None]).astype(np.uint8)


def oodscope(*arguments):
    return subprocess.run([sys.executable, "-m", "oodscope", *arguments], check=True, stdout=subprocess.PIPE).stdout


def write(name, sets, models):
    study = Path(f"{name}.toml")
    oodscope("new", study, "--train", "train.npz", *sets.split())
    tables = (f'\n[models.{model}]\n{keys}\nimage_size = 8\nprecision = "float32"\n' for model, keys in models.items())
    study.write_text(study.read_text() + DETECTORS + "".join(tables))
    oodscope("export", study, f"{name}-scores.csv")

    results = open_study(study)
    audit, verdicts = results.flag(), results.verdicts
    images = analysis.review.identities(audit)[audit.ranking["row"].argsort()].tolist()
    verdicts.record(images[:2], "ood")
    verdicts.record(images[2:3], "ood", "replaced")
    verdicts.record(images[2:3], "id", 'Größe, "猫" ✓')
    verdicts.record(images[3:4], "unsure", "ask again")
    verdicts.undo(verdicts.record(images[3:5], "id", "undone"))
    Path(f"{name}-audit.csv").write_bytes(oodscope("audit", study, "--format", "csv"))
    Path(f"{name}.saved").rename(f"{name}-saved")  # git ignores *.saved
    for lock in Path().glob("*-saved/weights/*.lock"):
        lock.unlink()
    shutil.rmtree("cache")


for name, labels in {"train": np.arange(240) % 3, "id": np.arange(24) % 3, "novel": np.full(8, 3)}.items():
    np.savez(f"{name}.npz", images=pictures(labels), labels=labels)
Path("heap").mkdir()
for number, pixels in enumerate(pictures([3, 3, 0, 1, 2, 3])):
    Image.fromarray(pixels).convert("RGB" if number else "L").save(f"heap/{number}.{'png' if number else 'pgm'}")

write("fits", "--id id.npz --ood novel.npz --audit heap", {name: TINY + keys for name, keys in FITS.items()})
write("held-out", "--audit novel.npz", {"small": 'backbone = "oodscope:small-cnn"'})
