"""Decoding of large or slightly corrupt photos, and the errors for unreadable files."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from oodscope import OodscopeError
from oodscope.data.decoding.images import decode_image, open_image
from support.dataset_files import PIXELS, PNG, encoded, put, read, rotated_photo

PHOTO = Image.fromarray(PIXELS[0]).resize((200, 150))
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"quality": 98, "subsampling": 0}]


def decode_bytes(data, size=None):
    return decode_image(open_image(io.BytesIO(data)), size)


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_without_end_marker_decodes_completely(options, size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for pixels in PIXELS:
        jpeg = encoded(Image.fromarray(pixels).resize((200, 150)), "jpeg", exif=exif, **options)
        for missing_byte_count in (1, 2):
            assert np.array_equal(decode_bytes(jpeg[:-missing_byte_count], size), decode_bytes(jpeg, size))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_with_missing_rows_is_rejected_at_every_size(options):
    jpeg = encoded(PHOTO, "jpeg", **options)
    lengths = [len(jpeg) - 40, *np.random.default_rng(0).integers(700, len(jpeg) - 40, 20)]
    if "restart_marker_rows" in options:
        lengths += [jpeg.rindex(b"\xff\xd3") + step for step in range(3)]
    for length in lengths:
        for size in (None, 8):
            with pytest.raises(OodscopeError, match="corrupt"):
                decode_bytes(jpeg[:length], size)


def build_exif(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


ORIENTATION_ENTRY = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (b"Exif\0\0nonsense", (200, 150)),
        (b"Exif\0\0II*\0\xff\xff", (200, 150)),
        (build_exif(ORIENTATION_ENTRY, struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")), (150, 200)),
        (build_exif(ORIENTATION_ENTRY, struct.pack("<HHII", 0x8769, 4, 1, 10**6)), (150, 200)),
    ],
    ids=["no header", "truncated", "wrong tag type", "invalid offset"],
)
def test_corrupt_exif_keeps_image_and_readable_orientation(image_format, exif, size):
    assert decode_bytes(encoded(PHOTO, image_format, exif=exif)).size == size


def test_exif_orientation_is_applied_once():
    assert decode_image(decode_bytes(rotated_photo()).copy()).size == (8, 16)


def test_png_with_large_text_or_icc_profile_decodes():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 2**21, zip=True)
    for options in ({"pnginfo": text}, {"icc_profile": bytes(2**21)}):
        assert np.array_equal(decode_bytes(encoded(PHOTO, **options)), PHOTO)


def build_grey_jpeg(width, height):
    """Return a mid-grey JPEG without the gigabyte that encoding needs. After the header, each block is six bits."""
    one_block_jpeg = encoded(Image.new("L", (8, 8), 128), "jpeg")
    header = one_block_jpeg[: one_block_jpeg.index(b"\xff\xda") + 10]
    header = header.replace(b"\x08\0\x08\0\x08", struct.pack(">BHH", 8, height, width))
    return header + b"\x28\xa2\x8a" * (width * height // 256) + b"\xff\xd9"


def test_200_megapixel_jpeg_is_decoded_at_reduced_size(tmp_path):
    put(tmp_path / "set/a.jpg", build_grey_jpeg(16_320, 12_240))
    put(tmp_path / "set/b.jpg", build_grey_jpeg(16_000, 16_000))
    images = read(tmp_path, "set")
    assert images.skipped_files == [("b.jpg", "larger than the limit of 100 megapixels (250 for a JPEG)")]
    assert images.scan.read("size").tolist() == [[16_320, 12_240]]
    assert images.load_image(0, 224).getcolors() == [(2040 * 1530, (128, 128, 128))]
    assert images.load_image(0).size == (8160, 6120)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "none of JPEG, PNG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer"),
        (b"\x08\0\x05\0\n\0\0\0ISO_IR 100", "perhaps DICOM with no file header"),
        (PNG[:12] + bytes(40), "a PNG file whose header is corrupt"),
        (b"II*\0" + bytes(40), "a TIFF file whose header is corrupt"),
    ],
)
def test_unreadable_file_is_skipped_with_its_cause(tmp_path, data, cause):
    put(tmp_path / "set/a.png", PNG)
    put(tmp_path / "set/b.png", data)
    assert dict(read(tmp_path, "set").skipped_files)["b.png"].startswith(cause)
