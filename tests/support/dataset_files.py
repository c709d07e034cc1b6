"""Writers and readers of small datasets in each supported file format."""

import io
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image

from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source
from oodscope.experiment import Workspace
from support.factories import write_study

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)


def read(directory, path, **options):
    """Return the ImageSet at `path`, relative to `directory`. `options` are fields of `SetSpec`."""
    spec = SetSpec(path=path, **options)
    source = open_source(spec, directory, CacheStore(directory / "cache"))
    return ImageSet("x", "ood", source, spec)


def load_pixel_arrays(image_set):
    """Return the decoded pixels of `image_set`, shape (n_images, height, width, 3)."""
    return np.array([image_set.load_image(index) for index in range(len(image_set))])


def encoded(image, image_format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


PNG = encoded(Image.fromarray(PIXELS[0]))


def rotated_photo(image_format="jpeg"):
    """Return a 16 × 8 image file with a white left half, whose EXIF orientation is 90° clockwise."""
    image = Image.new("RGB", (16, 8), "black")
    image.paste("white", (0, 0, 8, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(image, image_format, exif=exif.tobytes())


def pack(path, files, links=()):
    """Write a zip or tar archive. `files` maps member names to bytes, and `links` maps them to symlink targets."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
            for name, target in dict(links).items():
                link = zipfile.ZipInfo(name)
                link.external_attr = 0o120777 << 16
                archive.writestr(link, target)
        return path
    compression = path.name.partition(".tar")[2].lstrip(".")
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target in dict(links).items():
            link = tarfile.TarInfo(name)
            link.type = tarfile.SYMTYPE
            link.linkname = target
            archive.addfile(link)
    return path


PETS = ["cat", "dog"] * 3


def sets_of(directory, train='"set"', other=None):
    """Return the sets of a study whose `train` and `id` have the TOML values `train` and `other`."""
    return Workspace(write_study(directory, f"train = {train}\nid = {other or train}")).sets


def put_images(directory, *names):
    for name in names:
        put(directory / name, PNG)


def put_shard(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    image_files = [encoded(Image.fromarray(pixels)) for pixels in PIXELS]
    pq.write_table(pa.table({"img": image_files, **columns}), path)
