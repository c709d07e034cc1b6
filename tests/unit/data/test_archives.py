"""A zip or tar archive is read like its extracted directory."""

import gzip
import math
import os
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oodscope import OodscopeError, open_study
from oodscope.data import source
from oodscope.data.readers import archive_readers, archives
from oodscope.experiment import Workspace
from oodscope.experiment.cache_maintenance import prune_cache
from support.dataset_files import PIXELS, PNG, encoded, load_pixel_arrays, pack, put, read, sets_of
from support.factories import replace_in_study, write_study

ARCHIVE_FORMATS = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"]
NAMES = ["dog/1.png", "cat/deep/é.png", "cat/z.png", "cat b/0.png", "dog/plain", "dog/0.PNG"]
FILES = {name: encoded(Image.fromarray(pixels)) for name, pixels in zip(NAMES, PIXELS, strict=True)}
NON_IMAGE_FILES = {
    "README": b"x",
    "__MACOSX/cat/._z.png": b"x",
    "cat/.DS_Store": b"x",
    "cat/raw.cr3": b"x",
    "dog/2.png": b"",
}


def add_prefix(prefix, files):
    return {prefix + name: data for name, data in files.items()}


@pytest.mark.parametrize("prefix", ["", "./", "pets/all/"])
@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_archive_equals_extracted_directory_and_writes_no_member(tmp_path, archive_format, prefix):
    for name, data in (FILES | NON_IMAGE_FILES).items():
        put(tmp_path / "extracted/set" / name, data)
    pack(tmp_path / f"set.{archive_format}", add_prefix(prefix, FILES | NON_IMAGE_FILES) | {"LICENSE": b"x"})
    archive_set = read(tmp_path, f"set.{archive_format}")
    directory_set = read(tmp_path / "extracted", "set")
    for attribute in ("image_names", "labels", "source_rows", "identities"):
        assert getattr(archive_set, attribute).tolist() == getattr(directory_set, attribute).tolist()
    assert (archive_set.skipped_files, archive_set.summary.classes) == (
        directory_set.skipped_files,
        ["cat", "cat b", "dog"],
    )
    assert np.array_equal(load_pixel_arrays(archive_set), load_pixel_arrays(directory_set))
    for images in (archive_set, directory_set):
        originals = [images.source.read_original_bytes(row) for row in images.source_rows]
        assert originals == [FILES[name] for name in images.image_names]
    assert {path.name for path in tmp_path.iterdir()} == {"extracted", "cache", f"set.{archive_format}"}
    assert not any(PNG in path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file())


@pytest.mark.parametrize("prefix", ["", "pets/"])
def test_path_selects_split_inside_archive(tmp_path, prefix):
    pack(tmp_path / "set.zip", add_prefix(f"{prefix}train/", FILES) | {f"{prefix}test/cat/0.png": PNG})
    with pytest.raises(OodscopeError, match=r'splits: test, train\. Name one, by ending the path in "/test"'):
        sets_of(tmp_path, '"set.zip"')
    sets = sets_of(tmp_path, f'"set.zip/{prefix}train"', '"set.zip/test"')
    assert (len(sets["train"]), sets["id"].labels.tolist()) == (6, ["cat"])
    assert read(tmp_path, "set.zip/*/dog/*.png").image_names.tolist() == ["1.png"]
    with pytest.raises(OodscopeError, match=f'holds no "trian". (Did you mean|Choose from).*{prefix}train'):
        read(tmp_path, "set.zip/trian")


def test_labels_come_from_metadata_or_list_inside_or_outside_archive(tmp_path):
    labels = b"id,breed\na,pug\nb,collie\n"
    metadata = b"file_name,label\nim/a.png,pug\nim/b.png,collie"
    pack(tmp_path / "set.tar.gz", {"im/a.png": PNG, "im/b.png": PNG, "labels.csv": labels, "metadata.csv": metadata})
    put(tmp_path / "labels.csv", labels)
    for path, root in (("set.tar.gz", None), ("set.tar.gz/labels.csv", None), ("labels.csv", "set.tar.gz")):
        images = read(tmp_path, path, root=root)
        assert (images.image_names.tolist(), images.labels.tolist()) == (["im/a.png", "im/b.png"], ["pug", "collie"])


@pytest.mark.parametrize("name", ["../x.png", "cat/../../x.png", "/x.png", "C:/x.png", "..\\x.png"])
@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_member_path_outside_archive_is_rejected(tmp_path, archive_format, name):
    pack(tmp_path / f"set.{archive_format}", FILES | {name: PNG})
    with pytest.raises(OodscopeError, match="names a path outside itself"):
        read(tmp_path, f"set.{archive_format}")


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_links_and_lists_resolve_only_to_members(tmp_path, archive_format):
    outside_path = tmp_path / "outside.png"
    put(outside_path, PNG)
    links = {
        "b/in.png": "../a/0.png",
        "b/up.png": "../../outside.png",
        "b/far.png": str(outside_path),
        "c": str(tmp_path),
    }
    lists = {"up.csv": b"path\n../outside.png", "far.csv": f"path\n{outside_path}".encode()}
    pack(tmp_path / f"set.{archive_format}", {"a/0.png": PNG, **lists}, links)
    images = read(tmp_path, f"set.{archive_format}")
    assert images.image_names.tolist() == ["a/0.png", "b/in.png"]
    assert dict(images.skipped_files) == dict.fromkeys(
        ["b/far.png", "b/up.png", "c"], "a link to no file in the archive"
    )
    for name in lists:
        with pytest.raises(OodscopeError, match=r"no image .*outside\.png"):
            read(tmp_path, f"set.{archive_format}/{name}")


@pytest.mark.parametrize(("size", "message"), [(2**29, "200 times its size"), (2**41, "1 TiB")])
def test_declared_size_above_limit_is_rejected(tmp_path, size, message):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.png", PNG)
        archive.filelist[0].file_size = size
    for name, member_type in (("file", tarfile.REGTYPE), ("name", tarfile.GNUTYPE_LONGNAME)):
        member = tarfile.TarInfo("a.png")
        member.size = size
        member.type = member_type
        put(tmp_path / f"{name}.tgz", gzip.compress(member.tobuf(tarfile.GNU_FORMAT)))
    for name in ("set.zip", "file.tgz"):
        with pytest.raises(OodscopeError, match=f"more than the limit of {message}"):
            read(tmp_path, name)
    with pytest.raises(OodscopeError, match=r"name\.tgz"):
        read(tmp_path, "name.tgz")


def test_total_member_size_and_in_memory_size_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_readers, "RATIO_CHECK_THRESHOLD_BYTES", 2**20)
    with pytest.raises(OodscopeError, match="200 times its size"):
        read(tmp_path, pack(tmp_path / "a.tar.gz", {f"{index}.bmp": bytes(2**17) for index in range(20)}).name)
    monkeypatch.setattr(archive_readers, "MAX_IN_MEMORY_BYTES", 10_000)
    with pytest.raises(OodscopeError, match=r"convert it to \.zip"):
        read(tmp_path, pack(tmp_path / "b.tar.xz", FILES).name)


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_truncated_archive_is_rejected(tmp_path, archive_format):
    content = pack(tmp_path / f"set.{archive_format}", FILES).read_bytes()
    second_header_offset = 512 + math.ceil(len(FILES[NAMES[0]]) / 512) * 512
    for length in (second_header_offset, second_header_offset + 100, len(content) // 2):
        put(tmp_path / f"set.{archive_format}", content[:length])
        with pytest.raises(OodscopeError, match="not a complete zip or tar"):
            read(tmp_path, f"set.{archive_format}")


@given(st.sampled_from(["zip", "tar", "tar.gz", "tar.zst"]), st.floats(0, 0.999), st.integers(1, 255))
def test_mutated_archive_is_read_completely_or_raises_oodscope_error(
    tmp_path_factory, archive_format, relative_offset, xor_mask
):
    directory = tmp_path_factory.mktemp("mutated")
    small_png = encoded(Image.new("L", (2, 2)))
    path = pack(directory / f"set.{archive_format}", {"a/0.png": small_png, "b/1.png": small_png})
    data = bytearray(path.read_bytes())
    data[int(relative_offset * min(len(data), 2048))] ^= xor_mask
    put(path, data)
    try:
        images = read(directory, path.name)
        file_count = len(load_pixel_arrays(images)) + len(images.skipped_files)
    except OodscopeError:
        return
    assert file_count == 2


@pytest.mark.parametrize(
    ("record_offset", "value"),
    [(28, 128), (32, 128), (48, ord(".")), (51, ord("o")), (52, ord("/"))],
    ids=["name length", "comment length", "hidden name", "unknown suffix", "directory name"],
)
def test_corrupt_zip_directory_record_is_rejected(tmp_path, record_offset, value):
    path = pack(tmp_path / "set.zip", {"a/0.png": PNG, "b/1.png": PNG})
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + record_offset] = value
    put(path, data)
    with pytest.raises(OodscopeError, match="corrupt list of members"):
        read(tmp_path, "set.zip")


def test_corrupt_member_is_skipped_and_unsupported_zip_reports_cause(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.png", FILES[NAMES[1]])
        archive.writestr("b.png", PNG)
    put(tmp_path / "set.zip", (tmp_path / "set.zip").read_bytes().replace(PNG[99:120], bytes(21)))
    assert read(tmp_path, "set.zip").skipped_files == [("b.png", "corrupt: Bad CRC-32 for file 'b.png'")]
    for field, value, message in (("flag_bits", 1, "needs a password"), ("compress_type", 9, "with deflate64")):
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            archive.writestr("a.png", PNG)
            setattr(archive.filelist[0], field, value)
        with pytest.raises(OodscopeError, match=message):
            read(tmp_path, "set.zip")


@pytest.mark.parametrize("archive_format", ["zip", "tar", "tar.gz", "tar.zst"])
def test_concurrent_reads_return_correct_members(tmp_path, archive_format):
    rng = np.random.default_rng(0)
    files = {f"{index:03}.png": rng.bytes(rng.integers(40_000)) for index in rng.permutation(150)}
    images = read(tmp_path, pack(tmp_path / f"set.{archive_format}", files).name)
    rows = rng.integers(150, size=600)
    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(images.source.read_original_bytes, rows)) == [files[f"{row:03}.png"] for row in rows]


def test_modified_archive_is_detected_and_touched_archive_is_hashed_once(tmp_path, monkeypatch):
    path = pack(tmp_path / "set.tar", FILES)
    workspace = Workspace(write_study(tmp_path, 'train = "set.tar"\nid = "set.tar"'))
    images = workspace.sets["train"]
    assert len(images) == 6
    digest_spy = Mock(wraps=source.compute_file_digest)
    monkeypatch.setattr(source, "compute_file_digest", digest_spy)
    os.utime(path, (1, 1))
    assert len(load_pixel_arrays(images)) == 6
    assert digest_spy.call_count == 1
    assert workspace.describe_changes() == []
    pack(path, FILES | {NAMES[0]: FILES[NAMES[1]]})
    with pytest.raises(OodscopeError, match="was changed"):
        images.source.read_original_bytes(0)
    assert workspace.describe_changes()[0] == 'Set "train" has changed (1 edited).'


def test_archiving_sets_reuses_cache_and_prune_keeps_member_index(image_study, operation_counts, monkeypatch):
    expected = open_study(image_study).audit()
    for name in ("train", "incoming"):
        shutil.make_archive(image_study.parent / name, "gztar", image_study.parent, name)
        shutil.rmtree(image_study.parent / name)
        replace_in_study(image_study, f'= "{name}"', f'= "{name}.tar.gz"')
    assert open_study(image_study).audit().equals(expected)
    assert (operation_counts["trained"], operation_counts["embedded"]) == (0, 0)
    prune_cache(Workspace(image_study))
    monkeypatch.setattr(archives.Archive, "_index_members", lambda _: pytest.fail("The archive was indexed again."))
    assert open_study(image_study).audit().equals(expected)
