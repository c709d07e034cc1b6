"""Images with more than 8 bits per sample, and with extreme aspect ratios."""

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image, ImageOps

from oodscope import OodscopeError, analysis, open_study
from oodscope.data.decoding.images import decode_image, open_image
from oodscope.display import thumbnails
from oodscope.evaluation.image_analysis import distort_image
from oodscope.experiment import Workspace
from support.dataset_files import encoded, load_pixel_arrays, put
from support.factories import replace_in_study, write_head_model, write_image_study, write_study
from support.image_encodings import COLOUR, GREY


def write_sample_sets(directory, train, other, encode=imagecodecs.tiff_encode):
    for name, images in (("train", train), ("other", other)):
        for index, samples in enumerate(images):
            put(directory / f"{name}/{index:02}.png", encode(np.ascontiguousarray(samples)))
    return Workspace(write_study(directory, 'train = "train"\nid = "other"')).sets


def encode_planar_tiff(samples):
    return imagecodecs.tiff_encode(np.moveaxis(samples, 2, 0).copy(), photometric="rgb", planarconfig="separate")


@pytest.mark.parametrize(
    ("original", "white_level", "dtype", "encode"),
    [
        (GREY, 1023, np.uint16, imagecodecs.png_encode),
        (GREY, 4095, np.uint16, imagecodecs.png_encode),
        (COLOUR, 4095, np.uint16, imagecodecs.png_encode),
        (COLOUR, 4095, np.uint16, imagecodecs.tiff_encode),
        (COLOUR, 4095, np.uint16, encode_planar_tiff),
        (GREY, 255, np.int32, imagecodecs.tiff_encode),
        (GREY, 255, np.float32, imagecodecs.tiff_encode),
    ],
)
def test_high_bit_depth_images_equal_8_bit_originals_in_every_set(tmp_path, original, white_level, dtype, encode):
    samples = np.rint(original * (white_level / 255)).astype(dtype)
    sets = write_sample_sets(tmp_path, samples, samples[:2] // 8, encode)
    expected = np.broadcast_to(original.reshape(12, 24, 24, -1), COLOUR.shape)
    assert np.array_equal(load_pixel_arrays(sets["train"]), expected)
    assert_allclose(load_pixel_arrays(sets["id"]), expected[:2] / 8, atol=1)  # a dark set stays dark


@pytest.mark.parametrize("white_level", [1, 4095])
def test_hot_pixel_does_not_extend_pixel_range(tmp_path, white_level):
    samples = (GREY * (white_level / 255)).astype(np.float32 if white_level == 1 else np.uint16)
    samples[0, 0, 0] = 1.02 if white_level == 1 else 65535
    np.save(tmp_path / "x.npy", samples)
    file_set = write_sample_sets(tmp_path, samples, samples)["train"]
    array_set = Workspace(write_study(tmp_path, 'train = "x.npy"\nid = "x.npy"')).sets["train"]
    for images in (file_set, array_set):
        assert_allclose(load_pixel_arrays(images)[:, 1:, :, 0], GREY[:, 1:], atol=1)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-1000, -100, np.int16), (-128, 127, np.int8), (29_000, 31_000, np.uint16), (2**31 - 500, 2**31 + 500, np.uint32)],
)
def test_signed_and_narrow_values_are_scaled_to_full_range(tmp_path, low, high, dtype):
    samples = np.rint(low + GREY / 255 * (high - low)).astype(dtype)
    assert_allclose(load_pixel_arrays(write_sample_sets(tmp_path, samples, samples)["id"])[..., 0], GREY, atol=3)


def test_pixel_range_is_reported_and_configurable(cli, tmp_path):
    study = write_image_study(tmp_path, write_head_model(tmp_path), 8)
    for path in tmp_path.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 16).save(path)
    assert "with 0 as black and 4095 as white" in cli("audit", study).stderr
    before = open_study(study).pool()
    after = open_study(replace_in_study(study, "[data]", "[data]\npixel_range = [0, 8190]")).pool()
    assert_allclose(load_pixel_arrays(after.target_set), load_pixel_arrays(before.target_set) / 2, atol=1)
    assert not np.allclose(after.run.reference.train.layers["frozen"], before.run.reference.train.layers["frozen"])
    assert after.outputs.layers["pixels"][:, 0].mean() < 0.6 * before.outputs.layers["pixels"][:, 0].mean()
    assert len(list(tmp_path.glob("study.saved/weights/*.safetensors"))) == 2
    with pytest.raises(OodscopeError, match="then a higher white level"):
        open_study(replace_in_study(study, "[0, 8190]", "[9, 0]"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_png_orientation_matches_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    png_8_bit = encoded(Image.fromarray(COLOUR[0, :10]), exif=exif)
    put(tmp_path / "8.png", png_8_bit)
    chunk_start = png_8_bit.index(b"eXIf") - 4
    data_length = int.from_bytes(png_8_bit[chunk_start : chunk_start + 4])
    exif_chunk = png_8_bit[chunk_start : chunk_start + 12 + data_length]
    png_16_bit = imagecodecs.png_encode(COLOUR[0, :10].astype(np.uint16) * 257)
    put(tmp_path / "16.png", png_16_bit[:33] + exif_chunk + png_16_bit[33:])  # the IHDR chunk ends at byte 33
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "8.png"))
    assert np.array_equal(decode_image(open_image(tmp_path / "16.png")), expected)


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGBA", "I;16"])
def test_pil_image_in_any_mode_has_features_of_its_rgb_conversion(trained_study, mode):
    pool = open_study(trained_study).pool()
    grey = Image.fromarray(GREY[0])
    image = Image.fromarray(GREY[0].astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    rgb_image = (grey if mode == "I;16" else image).convert("RGB")
    actual = analysis.Subject.of_picture(pool, image).outputs.features
    expected = analysis.Subject.of_picture(pool, rgb_image).outputs.features
    assert_allclose(actual, expected)


@pytest.mark.parametrize("crop", ["", "crop = 0.875"])
def test_extreme_aspect_ratios_are_scored(tmp_path, crop):
    study = write_image_study(tmp_path, write_head_model(tmp_path) + crop, 8)
    sizes_by_name = {"wide.png": (5000, 2), "tall.png": (2, 5000), "pixel.png": (1, 1)}
    for name, size in sizes_by_name.items():
        Image.new("RGB", size, "red").save(tmp_path / "incoming" / name)
    results = open_study(study)
    is_flagged = results.audit().set_index("image")["flagged"]
    audit_set = results.sets["incoming"]
    for name in sizes_by_name:
        assert is_flagged[name], name
        assert thumbnails.encode_thumbnail(audit_set, audit_set.image_names.tolist().index(name))
        upload = thumbnails.read_upload((tmp_path / "incoming" / name).read_bytes())
        subject = analysis.Subject.of_picture(results.pool(), distort_image(upload, blur=5, rotation=30))
        assert np.isfinite(subject.percentiles()["score"]).all(), name
