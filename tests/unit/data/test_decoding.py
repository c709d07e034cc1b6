"""Spectral bands, no-data values, DICOM scales, ICC profiles and min-is-white TIFFs."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from oodscope.data.decoding.images import decode_image, open_image
from support.dataset_files import encoded, load_pixel_arrays, read
from support.image_encodings import (
    COLOUR,
    COLOUR_SPACES,
    GREY,
    PHOTO,
    TWELVE,
    convert_photo,
    dicom,
    put_all,
    tiff,
)


def decode_bytes(data):
    return np.asarray(decode_image(open_image(io.BytesIO(data))))


@pytest.mark.parametrize(
    ("white_level", "dtype"), [(255, np.uint8), (4095, np.uint16), (65535, np.uint16), (1, np.float32)]
)
def test_infrared_band_is_not_alpha_in_tiffs_or_arrays(tmp_path, white_level, dtype):
    infrared = np.random.default_rng(0).integers(20, 200, (*GREY.shape, 1))
    scaled = np.concatenate([COLOUR, infrared], axis=3) * (white_level / 255)
    samples = (scaled if white_level == 1 else np.rint(scaled)).astype(dtype)
    put_all(tmp_path / "set", (tiff(image, photometric="rgb") for image in samples))
    np.save(tmp_path / "set.npy", samples)
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set")), COLOUR)
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set.npy")), COLOUR)


@pytest.mark.parametrize(("factor", "dtype"), [(1, np.uint8), (257, np.uint16)])
def test_alpha_band_of_a_tiff_is_still_composited(factor, dtype):
    alpha = np.zeros((48, 48, 1), np.uint8)
    alpha[10:30] = 255
    samples = np.dstack([PHOTO, alpha]).astype(dtype) * dtype(factor)
    assert np.array_equal(decode_bytes(tiff(samples, photometric="rgb")), np.where(alpha, PHOTO, 255))


@pytest.mark.parametrize(
    ("nodata", "white_level", "dtype"),
    [(-9999, 1, np.float32), (-9999.9, 1, np.float32), (-32768, 4095, np.int16), (65535, 4095, np.uint16)],
)
def test_nodata_values_are_black_and_excluded_from_the_range(tmp_path, nodata, white_level, dtype):
    tiles = (GREY * (white_level / 255)).astype(dtype)
    expected = GREY.copy()
    for region in (np.s_[::4, :8], 1):
        tiles[region] = nodata
        expected[region] = 0
    put_all(tmp_path / "set", (tiff(tile, extratags=[(42113, "s", 0, str(nodata))]) for tile in tiles))
    assert_allclose(load_pixel_arrays(read(tmp_path, "set"))[..., 0], expected, atol=1)


def test_tiles_of_only_nodata_do_not_extend_the_range(tmp_path):
    tiles = (GREY / 255 * 20 + 280).astype(np.float32)
    tiles[:3] = -9999
    put_all(tmp_path / "set", (tiff(tile, extratags=[(42113, "s", 0, "-9999")]) for tile in tiles))
    assert_allclose(read(tmp_path, "set").pixel_range, (280, 300), atol=1)


@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize(("white_level", "dtype"), [(65535, np.uint16), (1, np.float32)])
def test_min_is_white_tiff_equals_its_8_bit_form(byteorder, white_level, dtype):
    stored = (GREY[0] / 255 * white_level).astype(dtype)
    expected = decode_bytes(tiff(GREY[0], photometric="miniswhite"))
    assert np.array_equal(expected[..., 0], 255 - GREY[0])
    assert_allclose(decode_bytes(tiff(stored, photometric="miniswhite", byteorder=byteorder)), expected, atol=1)


@pytest.mark.parametrize("keyword", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_enhanced_ct_equals_classic_ct(tmp_path, keyword):
    rescale = pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = 0.5, -1024
    group = pydicom.Dataset()
    group.PixelValueTransformationSequence = [rescale]
    classic = [dicom(image, RescaleSlope=0.5, RescaleIntercept=-1024) for image in TWELVE]
    put_all(tmp_path / "set", [*classic, dicom(TWELVE[0], **{keyword: [group]})], "dcm")
    assert_allclose(load_pixel_arrays(read(tmp_path, "set"))[..., 0], [*GREY, GREY[0]], atol=3)


@pytest.mark.parametrize(
    ("tags", "offset"),
    [
        ({"RescaleSlope": None, "RescaleIntercept": -1024}, 1024),
        ({"RescaleSlope": None, "RescaleIntercept": None}, 0),
        ({"RescaleIntercept": -1024}, 1024),
    ],
)
def test_empty_rescale_slope_is_one(tags, offset):
    assert np.array_equal(decode_bytes(dicom(TWELVE[0] + offset, bits=16, **tags))[..., 0], GREY[0])


@pytest.mark.parametrize("colour_space", COLOUR_SPACES)
@pytest.mark.parametrize("image_format", ["jpeg", "png", "tiff", "webp"])
def test_icc_profile_is_converted_to_srgb_once(colour_space, image_format):
    samples, profile = convert_photo(colour_space)
    data = encoded(Image.fromarray(samples), image_format, icc_profile=profile, quality=100, subsampling=0, lossless=1)
    decoded = decode_image(open_image(io.BytesIO(data)))
    assert np.abs(np.asarray(decoded, int) - PHOTO).mean() < 1.5
    assert np.array_equal(decode_image(decoded.copy()), decoded)


@pytest.mark.parametrize("band_count", [3, 4])
def test_icc_profile_of_a_16_bit_tiff_is_converted_to_srgb(band_count):
    samples, profile = convert_photo("prophoto", np.uint16)
    samples = np.dstack([samples, np.full((48, 48), 65535, np.uint16)])[..., :band_count]
    decoded = decode_bytes(tiff(samples, photometric="rgb", iccprofile=profile))
    assert np.abs(decoded.astype(int) - PHOTO).mean() < 0.5


def test_icc_conversion_keeps_alpha():
    samples, profile = convert_photo("adobe")
    alpha = np.zeros((48, 48, 1), np.uint8)
    alpha[10:30] = 255
    data = encoded(Image.fromarray(np.dstack([samples, alpha])), icc_profile=profile)
    assert_allclose(decode_bytes(data), np.where(alpha, PHOTO, 255), atol=3)


@pytest.mark.parametrize("profile_name", ["srgb", "sgray", "lab4", None])
def test_srgb_mismatched_or_invalid_profile_changes_no_pixel(profile_name):
    profile = imagecodecs.cms_profile(profile_name) if profile_name else b"invalid"
    assert np.array_equal(decode_bytes(encoded(Image.fromarray(COLOUR[0]), icc_profile=profile)), COLOUR[0])
