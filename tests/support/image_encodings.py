"""Sample pixel arrays, and their TIFF, DICOM and ICC encodings."""

import io

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image

from support.dataset_files import put
from support.factories import draw_shape

RANDOM = np.random.default_rng(0)

COLOUR = np.array([draw_shape(index % 6, RANDOM) for index in range(12)])

GREY = COLOUR[..., 0]


def tiff(values, first=False, **options):
    """Return `values` as a TIFF file, with the channel axis first if `first` is true."""
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.moveaxis(values, 2, 0) if first else values, **options)
    return buffer.getvalue()


def put_all(directory, files, suffix="tif"):
    for index, data in enumerate(files):
        put(directory / f"{index:02}.{suffix}", data)


def dicom(values, photometric_interpretation="MONOCHROME2", bits=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.set_pixel_data(values, photometric_interpretation, bits)
    for name, value in tags.items():
        setattr(dataset, name, value)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


TWELVE = np.rint(GREY * (4095 / 255)).astype(np.uint16)

D50 = (0.3457, 0.3585)

PROPHOTO_PRIMARIES = (0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001)

# Linear sRGB to each space's linear RGB, from their published primaries, and that space's gamma and profile.
COLOUR_SPACES = {
    "adobe": (
        [[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]],
        563 / 256,
        imagecodecs.cms_profile("adobergb"),
    ),
    "prophoto": (
        [[0.5293, 0.3301, 0.1406], [0.0984, 0.8735, 0.0281], [0.0169, 0.1177, 0.8654]],
        1.8,
        imagecodecs.cms_profile("rgb", whitepoint=D50, primaries=PROPHOTO_PRIMARIES, gamma=1.8),
    ),
}

PHOTO = np.asarray(Image.fromarray(np.random.default_rng(0).integers(60, 220, (3, 3, 3), np.uint8)).resize((48, 48)))


def convert_photo(colour_space, dtype=np.uint8):
    """Return `PHOTO` encoded in `colour_space`, and that space's ICC profile."""
    matrix, gamma, profile = COLOUR_SPACES[colour_space]
    linear = ((PHOTO / 255 + 0.055) / 1.055) ** 2.4
    converted = (linear @ np.transpose(matrix)) ** (1 / gamma)
    return np.rint(converted * np.iinfo(dtype).max).astype(dtype), profile
