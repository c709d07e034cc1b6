"""Weights files keep their names. Each expected name is the one that release 0.1.0 gave for the same study."""

import hashlib
import shutil

import numpy as np
import pytest

from oodscope import open_study
from support.factories import SMALL_MODEL_TOML, write_study

# The images depend on no image encoder or random generator, since a new version of either could change them.
PIXELS = np.frombuffer(hashlib.shake_128(b"oodscope").digest(200 * 64), np.uint8).reshape(200, 8, 8)
NETWORK_SOURCE = (
    "from torch import nn\n\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 9), nn.ReLU())\n"
)


def write_pgm_files(directory, is_16_bit=False):
    for image_index, pixels in enumerate(PIXELS):
        (directory / "set" / "ab"[image_index % 2]).mkdir(parents=True, exist_ok=True)
        data = (pixels.astype(">u2") * 257).astype(">u2").tobytes() if is_16_bit else pixels.tobytes()
        (directory / "set" / "ab"[image_index % 2] / f"{image_index}.pgm").write_bytes(
            b"P5 8 8 %d\n" % (65535 if is_16_bit else 255) + data
        )
    return "set"


def write_float_array(directory):
    np.savez(directory / "set.npz", images=PIXELS / 255, labels=np.arange(200) % 2)
    return "set.npz"


def train_and_list_weights(study):
    open_study(study).model_run()
    return sorted(path.stem for path in study.with_suffix(".saved").glob("weights/*.safetensors"))


@pytest.mark.parametrize(
    ("write_set", "has_id", "expected_name"),
    [
        (write_pgm_files, True, "1efb7f382cf8f4878f90542410986be8"),
        (write_pgm_files, False, "1e35cb36f61905eaa6a9c4009cd4269c"),
        (lambda directory: write_pgm_files(directory, is_16_bit=True), False, "f046dae20d2a16db85653f3b2d82e8ea"),
        (write_float_array, False, "0c31b89f038ca138577b1e3fddcbae2c"),
    ],
    ids=["files", "held out", "16 bits", "floats"],
)
def test_weights_file_name_is_stable_across_releases(tmp_path, write_set, has_id, expected_name):
    path = write_set(tmp_path)
    study = write_study(tmp_path, f'train = "{path}"\n' + (f'id = "{path}"' if has_id else ""), SMALL_MODEL_TOML)
    assert train_and_list_weights(study) == [expected_name]


def test_user_backbone_weights_load_under_legacy_name_and_survive_comment_edits(tmp_path, operation_counts):
    """The name is a hash of the code's syntax tree. Release 0.1.0 hashed its text."""
    (module := tmp_path / "released_network.py").write_text(NETWORK_SOURCE)
    model = '[models.m]\nbackbone = "released_network:build"\nfit = "scratch"\nimage_size = 8\nepochs = 1'
    study = write_study(tmp_path, f'train = "{write_pgm_files(tmp_path)}"', model)
    assert train_and_list_weights(study) == ["b8e45106b0c857e024b6ec2147f47650"]
    (path,) = tmp_path.glob("study.saved/weights/*.safetensors")
    path.rename(path.with_stem("f127775e354b12ea09dc9bee46eb219c"))
    shutil.rmtree(tmp_path / "cache")
    train_and_list_weights(study)
    module.write_text(f'"""A network."""\n# With a comment.\n{NETWORK_SOURCE}')
    train_and_list_weights(study)
    assert operation_counts["trained"] == 1
    module.write_text(NETWORK_SOURCE.replace("ReLU", "Tanh"))
    train_and_list_weights(study)
    assert operation_counts["trained"] == 2
