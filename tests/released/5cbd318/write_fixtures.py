"""Write the archives in this directory. Only commit 5cbd318 may run this script, or the fixtures would prove nothing.

Put that commit on PYTHONPATH, and run the script in an empty directory.
"""

import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from oodscope import Need, built_in, load_guard, open_study
from oodscope.audit.review import identities

RANDOM = np.random.default_rng(0)
CLASS_COLORS = {"red": (60, 0, 0), "green": (0, 60, 0), "blue": (0, 0, 60), "yellow": (60, 60, 0)}
NETWORK_SOURCE = """from torch import nn


def build():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Sequential(*blocks), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
MODEL_TABLE = """
[models.small]
backbone = "block_network:build"
weights = "backbone.safetensors"
fit = "head"
projection = 16
epochs = 30
image_size = 16
mean = [0.5, 0.5, 0.5]
std = [0.25, 0.25, 0.25]
"""
SCRATCH_MODEL_TABLE = '[models.small]\nbackbone = "block_network:build"\nfit = "scratch"\nimage_size = 16\nepochs = 5\n'
DETECTORS_TABLE = '[detectors]\nuse = ["msp", "knn-distance", "fused", "fused-pool"]\n'


def write_images(directory, class_name, image_count, copy_count=1):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for image_index in range(image_count):
        pattern = RANDOM.integers(0, 160, (4, 4, 3)).repeat(4, axis=0).repeat(4, axis=1) + CLASS_COLORS[class_name]
        for copy_index in range(copy_count):
            pixels = (pattern + copy_index).astype(np.uint8)
            Image.fromarray(pixels).save(f"{directory}/{class_name}-{image_index}-{copy_index}.png")


def write_guard(results, name, detector):
    results.save_guard(f"guards/{name}", detector=detector)
    guard = load_guard(f"guards/{name}", trust_code=True)
    guard.check(sorted(Path("incoming").glob("*.png"))).to_csv(f"guards/{name}.csv", index=False)


def write_refitted_study(name, data_table, model_table):
    study_path = Path(f"{name}.toml")
    study_path.write_text(f'[data]\n{data_table}\naudit.incoming = "incoming"\n{model_table}{DETECTORS_TABLE}')
    results = open_study(study_path)
    audit = results.flag()
    identity_of = dict(zip(audit.ranking["image"], identities(audit), strict=True))
    yellow_identities = [identity_of[f"yellow-{index}-0.png"] for index in range(8)]
    results.verdicts.record(yellow_identities, "ood", 'Größe, "猫" ✓', label="yellow")
    results.verdicts.record([identity_of["red-0-0.png"]], "unsure", "ask again")
    results.verdicts.undo(results.verdicts.record([identity_of["red-1-0.png"]], "id", label="red"))
    results.add_to_training()
    results = open_study(study_path)
    results.scores().to_csv(f"{name}-scores.csv", index=False)
    results.audit().to_csv(f"{name}-audit.csv", index=False)
    Path(f"{name}-changes.txt").write_text("\n".join(results.what_changed()), "utf-8")


def create_model_with_periodic_weights(name, pretrained=False, create_model=timm.create_model, **options):
    """Build the default backbone with weights that repeat, so that its 88 MB compress to a few kilobytes."""
    options.pop("pretrained_cfg_overlay", None)
    model = create_model(name, **options)
    period = torch.from_numpy(np.random.default_rng(1).normal(0, 0.03, 1009).astype(np.float32))
    for parameter in model.parameters():
        if pretrained and parameter.ndim > 1:
            parameter.data = period[torch.arange(parameter.numel()) % len(period)].reshape(parameter.shape)
    return model


def write_archive(path, member_paths):
    def reset_metadata(member):
        is_needed = not member.name.endswith((".lock", "__pycache__"))
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False) if is_needed else None

    with tarfile.open(path, "w:xz") as archive:
        for member_path in member_paths:
            archive.add(member_path, filter=reset_metadata)


# Class sizes differ tenfold, so that the guards store strata.
for class_name, image_count in {"red": 60, "green": 30, "blue": 6}.items():
    write_images(f"train/{class_name}", class_name, image_count)
    write_images(f"id/{class_name}", class_name, 25)
    write_images(f"bursts/{class_name}", class_name, 14, copy_count=3)
write_images("incoming", "red", 6)
write_images("incoming", "yellow", 10)
Path("block_network.py").write_text(NETWORK_SOURCE)
namespace = {}
exec(NETWORK_SOURCE, namespace)
torch.manual_seed(0)
save_file(namespace["build"]().state_dict(), "backbone.safetensors")

write_refitted_study("own-id", 'train = "train"\nid = "id"', MODEL_TABLE)
write_refitted_study("held-out", 'train = "bursts"', SCRATCH_MODEL_TABLE)
Path("guards.toml").write_text(f'[data]\ntrain = "train"\nid = "id"\n{MODEL_TABLE}')
results = open_study("guards.toml")
for name, detector_class in built_in().items():
    if Need.POOL not in detector_class.needs and name in [*results.model_run().detectors, "odin", "patch-knn"]:
        write_guard(results, name, name)
for path in ("cache", "guards.saved"):
    shutil.rmtree(path)
Path("guards.toml").unlink()
write_archive("studies.tar.xz", sorted(Path().iterdir()))

int8_model_table = '[models.default]\nfit = "probe"\nprecision = "int8"\nimage_size = 32\n'
Path("int8.toml").write_text(f'[data]\ntrain = "train"\nid = "id"\n{int8_model_table}')
with mock.patch("timm.create_model", create_model_with_periodic_weights):
    write_guard(open_study("int8.toml"), "int8", "knn-distance")
write_archive("int8-guard.tar.xz", ["guards/int8", "guards/int8.csv"])
