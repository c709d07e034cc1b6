"""Readers of directories, arrays, lists, Parquet files and built-in datasets."""

import gzip
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save_file

from oodscope import OodscopeError
from oodscope.data.readers import array_files, builtin_datasets
from support.dataset_files import PIXELS, PNG, encoded, load_pixel_arrays, put, read, rotated_photo
from support.factories import PickleCanary, write_shapes

LABELS = np.array([1, 0, 2, 1, 0, 2], np.uint8)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_directory_is_read_in_image_folder_order_without_system_files(tmp_path):
    names = ["a b/1.JPG", "a b/z.jpeg", "a b/deep/0.webp", "a/x.tif", "猫 [1]/é.bmp"]
    ignored_names = [
        "a/._x.jpg",
        "__MACOSX/a/x.jpg",
        ".ipynb_checkpoints/x.png",
        "a/Thumbs.db",
        "README",
        "a/.DS_Store",
    ]
    for name in names + ignored_names:
        put(tmp_path / "set [2]" / name, PNG)
    (tmp_path / "set [2]/a/loop").symlink_to(tmp_path / "set [2]")
    images = read(tmp_path, "set [2]")
    assert images.image_names.tolist() == [names[3], *names[:3], names[4]]
    assert images.summary.classes == ["a", "a b", "猫 [1]"]
    assert read(tmp_path, r"set [2]\a b\*.JPG").image_names.tolist() == ["1.JPG"]


def test_unreadable_images_are_skipped_and_others_keep_rows_and_labels(tmp_path):
    jpeg = encoded(Image.fromarray(PIXELS[0]).resize((300, 300)), "jpeg")
    oversized_png = encoded(Image.new("1", (10_001, 10_001)))
    files = {"a/0.png": b"", "a/1.png": PNG, "a/2.jpg": jpeg[:4000], "b/3.png": oversized_png, "b/4.png": PNG}
    for name, data in files.items():
        put(tmp_path / "set" / name, data)
    images = read(tmp_path, "set")
    assert (images.source_rows.tolist(), images.labels.tolist()) == ([1, 4], ["a", "b"])
    reasons = dict(images.skipped_files)
    assert "empty" in reasons["a/0.png"]
    assert "truncated" in reasons["a/2.jpg"]
    assert "100 mega" in reasons["b/3.png"]


@pytest.mark.parametrize(
    ("data", "size", "top_right_pixel"),
    [
        (rotated_photo(), (8, 16), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((4, 4), 25_700, np.uint16))), (4, 4), (100, 100, 100)),
        (encoded(Image.fromarray(np.full((4, 4), 25_700, np.uint16)), "tiff"), (4, 4), (100, 100, 100)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (4, 4), (255, 255, 255)),
        (encoded(Image.new("LA", (4, 4), (0, 128))), (4, 4), (127, 127, 127)),
        (encoded(Image.new("P", (4, 4), 0), transparency=0), (4, 4), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "jpeg"), (4, 4), (255, 0, 0)),
        (encoded(Image.new("1", (4, 4), 1)), (4, 4), (255, 255, 255)),
        (
            encoded(Image.new("RGB", (4, 4), "red"), "gif", save_all=True, append_images=[Image.new("RGB", (4, 4))]),
            (4, 4),
            (255, 0, 0),
        ),
    ],
    ids=["exif", "png16", "tiff16", "rgba", "la", "palette", "cmyk", "1-bit", "gif"],
)
def test_image_mode_decodes_to_expected_rgb(tmp_path, data, size, top_right_pixel):
    put(tmp_path / "set/x.png", data)
    image = read(tmp_path, "set").load_image(0)
    assert image.size == size
    assert image.getpixel((size[0] - 1, 0)) == pytest.approx(top_right_pixel, abs=3)


def test_heic_is_skipped_with_install_hint_unless_pillow_heif_is_installed(tmp_path):
    put(tmp_path / "set/a.png", PNG)
    put(tmp_path / "set/b.HEIC", rotated_photo("heif"))
    script = """
import pathlib, sys
sys.modules["pillow_heif"] = None
from oodscope.cache.store import CacheStore
from oodscope.data import ImageSet, SetSpec, open_source
directory = pathlib.Path(sys.argv[1])
spec = SetSpec(path="set")
source = open_source(spec, directory, CacheStore(directory / "cache"))
print(ImageSet("x", "ood", source, spec).skipped_files)
"""
    assert "pip install pillow-heif" in subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    image = read(tmp_path, "set").load_image(1)
    assert image.size == (8, 16)
    assert (image.getpixel((7, 0))[0], image.getpixel((7, 15))[0]) == pytest.approx((255, 0), abs=5)


def test_parquet_shards_provide_images_names_and_class_names(tmp_path):
    info = {"info": {"features": {"label": {"names": ["zebra", "ant", "moth"]}}}}
    for shard_index, rows in enumerate((slice(0, 4), slice(4, 6))):
        cells = [
            {"bytes": encoded(Image.fromarray(pixels)), "path": f"{pixels[0, 0, 0]}.png"} for pixels in PIXELS[rows]
        ]
        table = pa.table({"img": cells, "label": LABELS[rows]}, metadata={"huggingface": json.dumps(info)})
        pq.write_table(table, tmp_path / f"train-{shard_index}.parquet", row_group_size=3)
    images = read(tmp_path, "train-*.parquet")
    assert np.array_equal(load_pixel_arrays(images), PIXELS)
    assert images.labels.tolist() == ["ant", "zebra", "moth"] * 2
    assert (images.summary.classes, images.image_names[5]) == (["zebra", "ant", "moth"], f"{PIXELS[5, 0, 0, 0]}.png")
    assert read(tmp_path, "train-*.parquet", keep=["ant", "moth"], drop=["moth"]).source_rows.tolist() == [0, 3]
    with pytest.raises(OodscopeError, match='Did you mean "zebra"'):
        len(read(tmp_path, "train-*.parquet", keep=["zebar"]))


def test_idx_images_are_paired_with_their_labels_file(tmp_path):
    put(tmp_path / "t10k-images-idx3-ubyte.gz", gzip.compress(encode_idx(PIXELS[..., 0])))
    put(tmp_path / "t10k-labels-idx1-ubyte.gz", gzip.compress(encode_idx(LABELS)))
    images = read(tmp_path, "t10k-images-idx3-ubyte.gz")
    assert np.array_equal(load_pixel_arrays(images)[..., 2], PIXELS[..., 0])
    assert images.labels.tolist() == list("102102")


@given(st.integers(0, 15), st.integers(1, 255))
def test_mutated_idx_header_raises_oodscope_error(tmp_path_factory, byte_index, xor_mask):
    directory = tmp_path_factory.mktemp("idx")
    data = bytearray(encode_idx(PIXELS[..., 0]))
    data[byte_index] ^= xor_mask
    put(directory / "images-idx3-ubyte", data)
    with pytest.raises(OodscopeError, match="images-idx3-ubyte"):
        len(read(directory, "images-idx3-ubyte"))


@pytest.mark.parametrize("array", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype(np.int64)])
def test_image_array_layouts_decode_to_equal_pixels(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    np.save(tmp_path / "y.npy", LABELS)
    np.savez(tmp_path / "x.npz", images=array, labels=LABELS)
    for images in (read(tmp_path, "x.npy", labels="y.npy"), read(tmp_path, "x.npz")):
        assert np.array_equal(load_pixel_arrays(images), PIXELS)
        assert images.labels.tolist() == list("102102")


@pytest.mark.parametrize("name", ["z.npy", "z.npz", "z.safetensors", "z.parquet"])
def test_features_are_read_from_each_format(tmp_path, name):
    features = PIXELS[:, 0, :, 0].astype(np.float32)
    np.save(tmp_path / "z.npy", features)
    np.savez(tmp_path / "z.npz", features=features)
    save_file({"features": features}, tmp_path / "z.safetensors")
    pq.write_table(pa.table({"embedding": features.tolist()}), tmp_path / "z.parquet")
    images = read(tmp_path, name)
    assert np.array_equal(images.source.read_outputs(images.source_rows).features, features)


def test_numpy_object_arrays_are_never_unpickled(tmp_path):
    canaries = np.array([PickleCanary(tmp_path / "ran")], object)
    np.savez(tmp_path / "z.npz", features=np.ones((1, 2)), labels=canaries)
    np.save(tmp_path / "z.npy", canaries)
    for name in ("z.npz", "z.npy"):
        with pytest.raises(OodscopeError, match="Python objects"):
            len(read(tmp_path, name))
    assert not (tmp_path / "ran").exists()


def test_npz_above_unpacked_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "MAX_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "z.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("features.npy", bytes(2000))
    with pytest.raises(OodscopeError, match="above the limit"):
        read(tmp_path, "z.npz")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("l.csv", "path,label\nim/é 1.png,3\nim/b.png,-1\n", "utf-8"),
        ("l.csv", "My images\r\n\r\nLabel;File Name\r\n3,0;im\\é 1.png\r\n;\r\n;im\\b.png\r\n", "cp1252"),
        ("l.csv", 'PATH\tLABEL\r"im/é 1.png"\t3\rim/b.png\t\r', "utf-16"),
        ("l.csv", "path,label\nim/e\u0301 1.png,3\nim/b.png,−1\n", "utf-8"),
        ("l.txt", "im/é 1.png 3\nim/b.png -1\n", "utf-8-sig"),
        ("l.txt", "Test list\n\nim\\é 1.png\t3\r\n  im/b.png   -1  \n\n", "cp1252"),
    ],
)
def test_path_list_is_read_in_any_encoding_and_dialect(tmp_path, name, text, encoding):
    put(tmp_path / "im/é 1.png", PNG)
    put(tmp_path / "im/b.png", PNG)
    put(tmp_path / name, text.encode(encoding))
    images = read(tmp_path, name)
    assert (images.image_names.tolist(), images.labels.tolist()) == (["im/é 1.png", "im/b.png"], ["3", ""])


def test_no_break_space_in_label_is_normalized(tmp_path):
    for name in "abc":
        put(tmp_path / f"{name}.png", PNG)
    put(tmp_path / "l.csv", "path,label\na.png,red fox\nb.png,red\u00a0fox\nc.png,red\u202ffox\n".encode())
    assert read(tmp_path, "l.csv").labels.tolist() == ["red fox"] * 3


def test_path_list_error_names_line_of_missing_image(tmp_path):
    put(tmp_path / "l.csv", b"path\n\nmissing.png\n")
    with pytest.raises(OodscopeError, match=r'line 3: no image "missing\.png"'):
        read(tmp_path, "l.csv")


def test_limit_selects_seeded_sample_with_source_rows(tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    images = read(tmp_path, "x.npy", limit=3)
    assert np.array_equal(load_pixel_arrays(images), PIXELS[images.source_rows])
    assert len(images) == 3
    assert images.source_rows.tolist() != read(tmp_path, "x.npy", limit=3, seed=1).source_rows.tolist()


@pytest.mark.parametrize("dataset", ["CIFAR10", "CIFAR100", "SVHN", "MNIST", "FashionMNIST", "KMNIST"])
def test_torchvision_datasets_are_read_from_their_published_layout(tmp_path, monkeypatch, dataset):
    root = tmp_path / "datasets"
    dataset_class = getattr(torchvision.datasets, dataset)
    # These small files do not have the published checksums.
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *_, **__: True)
    expected = PIXELS
    if dataset.startswith("CIFAR"):
        batch = {
            "data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1),
            "labels" if dataset == "CIFAR10" else "fine_labels": LABELS.tolist(),
        }
        for name, _ in dataset_class.train_list + dataset_class.test_list:
            put(root / dataset_class.base_folder / name, pickle.dumps(batch))
        put(
            root / dataset_class.base_folder / dataset_class.meta["filename"],
            pickle.dumps({dataset_class.meta["key"]: ["a", "b", "c"]}),
        )
        names = ["b", "a", "c"]
    elif dataset == "SVHN":
        root.mkdir()
        scipy.io.savemat(
            root / "test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
        )
        names = ["1", "0", "2"]
    else:
        for split in ("train", "t10k"):
            put(root / dataset / f"raw/{split}-images-idx3-ubyte", encode_idx(PIXELS[..., 0]))
            put(root / dataset / f"raw/{split}-labels-idx1-ubyte", encode_idx(LABELS))
        expected = PIXELS[..., :1].repeat(3, axis=3)
        names = [dataset_class.classes[label] for label in (1, 0, 2)]
    images = read(tmp_path, f"torchvision:{dataset}/test")
    assert np.array_equal(load_pixel_arrays(images), expected)
    assert images.labels.tolist() == names * 2


def test_caltech_test_split_has_one_fifth_of_each_class(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin_datasets, "CALTECH_IMAGE_COUNT", 20)
    write_shapes(tmp_path / "datasets/caltech256/256_ObjectCategories", {"001.ak47": 0, "257.clutter": 1}, 10, 0)
    train, test = (read(tmp_path, f"torchvision:Caltech256/{split}") for split in ("train", "test"))
    assert test.labels.tolist() == ["001.ak47"] * 2 + ["257.clutter"] * 2
    assert len({*train.image_names, *test.image_names}) == len(train) + len(test) == 20


def test_tiny_imagenet_validation_labels_come_from_annotations(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin_datasets, "TINY_IMAGENET_IMAGE_COUNTS", {"train": 1, "val": 2})
    root = tmp_path / "datasets/tiny-imagenet-200"
    for name in (
        "train/n01/images/n01_0.JPEG",
        "train/n01/n01_boxes.txt",
        "val/images/val_0.JPEG",
        "val/images/val_1.JPEG",
    ):
        put(root / name, PNG)
    put(root / "val/val_annotations.txt", b"val_1.JPEG\tn01\t0\t0\t9\t9\nval_0.JPEG\tn02\t0\t0\t9\t9\n")
    assert read(tmp_path, "tiny-imagenet:train").labels.tolist() == ["n01"]
    assert read(tmp_path, "tiny-imagenet:val").labels.tolist() == ["n02", "n01"]
