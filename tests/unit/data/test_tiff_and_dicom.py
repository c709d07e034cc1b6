"""Decoding of multi-band TIFF and DICOM files."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from oodscope import OodscopeError, open_study
from oodscope.data.decoding.images import decode_image, load_pixels, open_image
from support.dataset_files import encoded, load_pixel_arrays, put, read, sets_of
from support.factories import replace_in_study, write_head_model, write_image_study
from support.image_encodings import COLOUR, GREY, TWELVE, dicom, put_all, tiff

DICOM_SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data/test_files"


def make_sentinel_bands(rgb):
    """Return 13 bands in Sentinel-2 order, with the blue, green and red of `rgb` as bands 2 to 4."""
    bands = np.random.default_rng(0).integers(0, 4096, (*rgb.shape[:2], 13), np.uint16)
    bands[..., [3, 2, 1]] = np.rint(rgb * (4095 / 255))
    return bands


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"},
        {"photometric": "minisblack", "planarconfig": "separate", "first": True, "tile": (16, 16)},
        {"photometric": "minisblack"},
        {"photometric": "minisblack", "first": True, "bigtiff": True, "byteorder": ">"},
        {"imagej": True, "metadata": {"axes": "CYX"}, "first": True},
        {"ome": True, "metadata": {"axes": "CYX"}, "first": True},
    ],
    ids=["GDAL", "planes", "bands last", "bands first", "ImageJ", "OME"],
)
def test_13_band_tiff_requires_bands_and_other_sets_inherit_them(tmp_path, options):
    put_all(tmp_path / "set", (tiff(make_sentinel_bands(rgb), **options) for rgb in COLOUR))
    with pytest.raises(OodscopeError, match=r"00\.tif is a TIFF of 13 bands: choose .* bands = \[3, 2, 1\]"):
        len(sets_of(tmp_path)["train"])
    sets = sets_of(tmp_path, '{ path = "set", bands = [4, 3, 2] }', '"set"')
    assert np.array_equal(load_pixel_arrays(sets["id"]), COLOUR)
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set", bands=[4])), COLOUR[..., [0, 0, 0]])
    with pytest.raises(OodscopeError, match="13 bands, so it has no band 14"):
        len(read(tmp_path, "set", bands=[14]))


@pytest.mark.parametrize(
    ("white_level", "dtype", "options"),
    [
        (1, np.float32, {"photometric": "rgb"}),
        (1, np.float64, {"photometric": "rgb", "planarconfig": "separate", "first": True}),
        (1, np.float16, {"photometric": "rgb"}),
        (4095, np.uint16, {"photometric": "minisblack", "planarconfig": "contig"}),
        (4095, np.int16, {"photometric": "minisblack", "planarconfig": "separate", "first": True}),
        (255, np.uint8, {"photometric": "minisblack", "planarconfig": "separate", "first": True}),
    ],
)
def test_three_band_tiff_of_any_dtype_is_rgb(tmp_path, white_level, dtype, options):
    scaled = COLOUR * (white_level / 255)
    samples = (scaled if white_level == 1 else np.rint(scaled)).astype(dtype)
    put_all(tmp_path / "set", (tiff(image, **options) for image in samples))
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set")), COLOUR)


@pytest.mark.parametrize(("factor", "dtype"), [(1, np.uint8), (257, np.uint16)])
def test_infrared_band_is_not_alpha_and_can_be_selected(tmp_path, factor, dtype):
    rgbi_bands = np.dstack([COLOUR[0], GREY[1]]).astype(dtype) * dtype(factor)
    put(tmp_path / "set/a.tif", tiff(rgbi_bands, photometric="rgb", extrasamples=["unspecified"]))
    put(tmp_path / "set/b.png", encoded(Image.fromarray(COLOUR[2])))
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set")), COLOUR[[0, 2]])
    false_colour = np.dstack([GREY[1], COLOUR[0, ..., :2]])
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set", bands=[4, 1, 2])), [false_colour, COLOUR[2]])


def test_multi_page_tiff_decodes_first_page_unless_bands_are_set(tmp_path):
    first_page, *other_pages = map(Image.fromarray, GREY[:4])
    put(tmp_path / "set/a.tif", encoded(first_page, "tiff", save_all=True, append_images=other_pages))
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set"))[0, ..., 0], GREY[0])
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set", bands=[4, 1, 2]))[0], np.dstack(GREY[[3, 0, 1]]))


@pytest.mark.parametrize("bands", ["[0, 1, 2]", "[1, 2]"])
def test_bands_must_be_one_or_three_one_based_indices(tmp_path, bands):
    with pytest.raises(OodscopeError, match=r"one band, or three .* counted from 1"):
        sets_of(tmp_path, f'{{ path = "set", bands = {bands} }}')


def test_changing_bands_recomputes_outputs_and_keeps_identities(tmp_path):
    study = write_image_study(tmp_path, write_head_model(tmp_path) + 'precision = "float32"', 8)
    for path in list(tmp_path.rglob("*.png")):
        bands = make_sentinel_bands(np.asarray(Image.open(path)))
        put(path.with_suffix(".tif"), tiff(bands, photometric="minisblack", planarconfig="contig"))
        path.unlink()
    replace_in_study(study, 'train = "train"', 'train = { path = "train", bands = [4, 3, 2] }')
    before = open_study(study).pool()
    replace_in_study(study, "[4, 3, 2]", "[2, 3, 4]")
    after = open_study(study).pool()
    for layer in ("frozen", "pixels"):
        assert not np.allclose(before.outputs.layers[layer], after.outputs.layers[layer])
    assert len(list(tmp_path.glob("study.saved/weights/*.safetensors"))) == 2
    assert before.target_set.identities.tolist() == after.target_set.identities.tolist()
    results = open_study(study)
    audit = results.audit(detector="fused")
    guard = results.save_guard(tmp_path / "guard")
    guard_result = guard.check([tmp_path / "incoming" / name for name in audit["image"]])
    assert_allclose(guard_result["score"], audit["score"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("suffix", ["dcm", "2.840.1"])
@pytest.mark.parametrize(
    "encode",
    [
        dicom,
        lambda values: dicom(4095 - values, "MONOCHROME1"),
        lambda values: dicom(np.stack([values, values // 2])),
        lambda values: dicom((values + 1024).astype(np.int16), bits=16, RescaleSlope=1, RescaleIntercept=-1024),
    ],
    ids=["plain", "inverted", "two frames", "rescaled"],
)
def test_dicom_equals_8_bit_original(tmp_path, encode, suffix):
    put_all(tmp_path / "set", map(encode, TWELVE), suffix)
    assert np.array_equal(load_pixel_arrays(read(tmp_path, "set"))[..., 0], GREY)


def test_ct_padding_is_excluded_from_pixel_range(tmp_path):
    values = np.rint(GREY / 255 * 900 - 1000).astype(np.int16)
    values[:, :4] = -2000
    put_all(tmp_path / "set", (dicom(image, bits=16, PixelPaddingValue=-2000) for image in values), "dcm")
    assert_allclose(read(tmp_path, "set").pixel_range, (-1000, -100), atol=10)


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        *(
            (f"MR_small_{encoding}.dcm", "MR_small.dcm")
            for encoding in ("jpeg_ls_lossless", "jp2klossless", "RLE", "bigendian")
        ),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm"),
        *((name, name) for name in ("J2K_pixelrep_mismatch.dcm", "JPEG2000.dcm", "examples_jpeg2k.dcm")),
    ],
)
def test_compressed_dicom_matches_pydicom(name, reference_name):
    actual = np.asarray(load_pixels(open_image(DICOM_SAMPLE_DIRECTORY / name))).squeeze()
    reference = pydicom.dcmread(DICOM_SAMPLE_DIRECTORY / reference_name)
    expected = pydicom.pixels.apply_modality_lut(reference.pixel_array, reference)
    is_measured = ~np.isnan(actual)
    assert is_measured.mean() > 0.5
    assert np.array_equal(actual[is_measured], expected[is_measured])


def test_color_dicom_decodes_and_invalid_dicom_reports_cause(tmp_path):
    put(tmp_path / "set/a.dcm", dicom(COLOUR[0], "RGB", 8))
    put(tmp_path / "set/b.dcm", (DICOM_SAMPLE_DIRECTORY / "rtplan.dcm").read_bytes())
    put(tmp_path / "set/c.dcm", dicom(TWELVE[0])[:-200])
    images = read(tmp_path, "set")
    assert np.array_equal(load_pixel_arrays(images), COLOUR[:1])
    reasons = dict(images.skipped_files)
    assert list(reasons) == ["b.dcm", "c.dcm"]
    assert reasons["b.dcm"].startswith("a DICOM file with no image")
    assert reasons["c.dcm"].startswith("corrupt: The number of bytes")
    assert len(decode_image(open_image(DICOM_SAMPLE_DIRECTORY / "examples_palette.dcm")).getcolors(2**16)) > 100
