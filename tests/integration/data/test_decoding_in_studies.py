"""Decoding that depends on the training set: DICOM bit depths, and which trained weights stay valid."""

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from oodscope import open_study
from oodscope.cache.keys import hash_bytes, hash_json
from support.dataset_files import encoded, load_pixel_arrays, put, sets_of
from support.factories import write_head_model, write_image_study
from support.image_encodings import COLOUR, GREY, TWELVE, convert_photo, dicom, put_all, tiff


def encode_dicom(image, bit_depth):
    return dicom(np.rint(image * ((2**bit_depth - 1) / 255)).astype(np.uint16), bits=bit_depth)


@pytest.mark.parametrize(("train_bits", "other_bits"), [(12, 14), (14, 12), (12, 16), (16, 10)])
def test_dicom_of_another_bit_depth_decodes_to_the_same_image(tmp_path, train_bits, other_bits):
    put_all(tmp_path / "set", (encode_dicom(image, train_bits) for image in GREY), "dcm")
    put_all(tmp_path / "other", (encode_dicom(image, other_bits) for image in GREY), "dcm")
    assert np.array_equal(load_pixel_arrays(sets_of(tmp_path, other='"other"')["id"])[..., 0], GREY)


def test_training_set_of_mixed_bit_depths_decodes_to_its_originals(tmp_path):
    put_all(tmp_path / "set", map(encode_dicom, GREY, [12, 12, 14] * 4, strict=True), "dcm")
    assert np.array_equal(load_pixel_arrays(sets_of(tmp_path)["train"])[..., 0], GREY)


@pytest.mark.parametrize(
    ("train_tags", "other_tags"),
    [({"bits": 12}, {"bits": 16}), ({"bits": 16}, {"bits": 12}), ({"bits": 12}, {"bits": 14, "Modality": "MR"})],
)
def test_equal_values_are_not_scaled_by_an_uninformative_bit_depth(tmp_path, train_tags, other_tags):
    put_all(tmp_path / "set", (dicom(image, **train_tags) for image in TWELVE), "dcm")
    put_all(tmp_path / "other", (dicom(image, **other_tags) for image in TWELVE), "dcm")
    assert np.array_equal(load_pixel_arrays(sets_of(tmp_path, other='"other"')["id"])[..., 0], GREY)


def test_guard_converts_dicom_to_the_training_bit_depth(tmp_path):
    study_path = write_image_study(tmp_path, write_head_model(tmp_path) + 'precision = "float32"', count=8)
    for path in list(tmp_path.rglob("*.png")):
        red_channel = np.asarray(Image.open(path))[..., 0]
        put(path.with_suffix(".dcm"), encode_dicom(red_channel, 12))
        path.unlink()
    guard = open_study(study_path).save_guard(tmp_path / "guard")
    scores = guard.check([encode_dicom(GREY[0], 12), encode_dicom(GREY[0], 14)])["score"]
    assert_allclose(scores[1], scores[0], rtol=1e-4)


ADOBE_PHOTO, ADOBE_PROFILE = convert_photo("adobe")
WHITE_DRAWING = np.dstack([np.full_like(GREY[0], 255), np.eye(24, dtype=np.uint8) * 255])
# An encoded training image, and whether its pixels differ from those that the previous release decoded.
RETRAINING_CASES = {
    "srgb": (encoded(Image.fromarray(COLOUR[0]), icc_profile=imagecodecs.cms_profile("srgb")), False),
    "opaque alpha": (encoded(Image.fromarray(COLOUR[0]).convert("RGBA")), False),
    "16 bits": (tiff(COLOUR[0] * np.uint16(257)), False),
    "adobe rgb": (encoded(Image.fromarray(ADOBE_PHOTO), icc_profile=ADOBE_PROFILE), True),
    "white drawing": (encoded(Image.fromarray(WHITE_DRAWING)), True),
    "infrared": (tiff(np.dstack([COLOUR[0], GREY[1] // 2 + 1]) * np.uint16(257)), True),
    "min-is-white": (tiff(GREY[0] * np.uint16(257), photometric="miniswhite"), True),
}


@pytest.mark.parametrize(("content", "is_retrained"), RETRAINING_CASES.values(), ids=RETRAINING_CASES)
def test_weights_are_renamed_only_if_a_training_image_is_corrected(tmp_path, content, is_retrained):
    put(tmp_path / "set/image.png", content)
    released_hash = hash_json(hash_bytes(hash_bytes(content).encode()), [""], [])
    assert (sets_of(tmp_path)["train"].content_hash != released_hash) == is_retrained
