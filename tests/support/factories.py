"""Small, seeded sets and studies."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_image

from oodscope import Outputs
from oodscope.detectors.checks import make_blob_outputs

# Names that Markdown, HTML, LaTeX or a spreadsheet would interpret as markup or as a formula.
SPECIAL_CHARACTER_NAMES = ["![x](http:__127.0.0.1:9_x)", "<b>x<_b>", "=1+1", "a_b & 5%"]
CLUSTER_SIZE = 8
FULL_PHOTO_BOUNDS = (0, 0), (267, 480)  # for `make_photo_crops`


class PickleCanary:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def concatenate_outputs(*sets):
    parts = [(outputs, slice(None)) for outputs in sets]
    return replace(Outputs.join(*parts), labels=None, parts=())


def save_outputs(path, outputs, **changes):
    arrays = {field: getattr(outputs, field) for field in ("features", "logits", "labels", "head_weight", "head_bias")}
    np.savez(path, **{name: values for name, values in (arrays | changes).items() if values is not None})


def write_outputs_study(directory, extra="", query_count=120, **options):
    train, id_outputs, ood_outputs = make_blob_outputs(query_count=2 * query_count, **options)
    save_outputs(directory / "train.npz", train)
    parts_by_set = {
        "id": [(id_outputs, slice(query_count))],
        "far": [(ood_outputs, slice(query_count))],
        "incoming": [(id_outputs, slice(query_count, None)), (ood_outputs, slice(-10, None))],
    }
    for name, parts in parts_by_set.items():
        save_outputs(directory / f"{name}.npz", Outputs.join(*parts))
    sets = 'train = "train.npz"\nid = "id.npz"\nood.far = "far.npz"\naudit.incoming = "incoming.npz"'
    return write_study(directory, sets, extra)


def write_clusters_study(directory):
    """Write a study whose audit set has two tight clusters of `CLUSTER_SIZE` images, followed by ID images.

    Under `knn-distance`, the first cluster is just below the flag threshold, except for its first image. The second
    cluster is just above it.
    """
    rng = np.random.default_rng(0)

    def sample_id_features(count):
        return np.c_[rng.normal(size=(count, 96)), np.zeros(count)]

    train_features = sample_id_features(400)
    id_features = sample_id_features(200)
    id_scores = np.sort(cdist(id_features, train_features, "cosine"))[:, :10].mean(axis=1)
    centers = id_features[id_scores.argsort()[[172, 196]]]
    cluster_features = np.repeat(centers, CLUSTER_SIZE, axis=0) + sample_id_features(2 * CLUSTER_SIZE) / 100
    cluster_features[0, -1] = 4
    audit_features = np.r_[cluster_features, sample_id_features(150)]
    for name, features in (("train", train_features), ("id", id_features), ("incoming", audit_features)):
        np.savez(directory / f"{name}.npz", features=features)
    sets = 'train = "train.npz"\nid = "id.npz"\naudit.incoming = "incoming.npz"'
    return write_study(directory, sets, '[detectors]\nuse = ["knn-distance"]')


def write_seeds_study(directory):
    """Write a study of a model `m` with three seeds. The OOD features' offset from ID increases with the seed."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 300), ("id", 150), ("far", 150)):
        labels = np.arange(count) % 2
        shared_features = rng.normal(size=(count, 6))
        for seed in range(3):
            offset = (name == "far") * (0.4 + seed) * np.array([1, -1, 1, -1, 0, 0])
            features = 3 + shared_features + rng.normal(0, 0.5, shared_features.shape) + labels[:, None] + offset
            np.savez(directory / f"{name}{seed}.npz", features=features, labels=labels)
    return write_study(
        directory,
        'train = "train0.npz"\nid = "id0.npz"\nood.far = "far0.npz"',
        '[detectors]\nuse = ["knn-distance", "rmd", "typicality"]\n'
        '[models.m]\noutputs = "{set}{seed}.npz"\nseeds = [0, 1, 2]',
    )


def write_protocol_study(directory, detectors, seeds=(0, 1, 2)):
    """Write a study of an imperfect classifier `m`, with two OOD groups, a shifted set and validation sets."""
    head_outputs = make_blob_outputs()[0]
    head = head_outputs.head_weight, head_outputs.head_bias
    train, id_outputs, ood_outputs = make_blob_outputs(class_sizes=(90, 90, 90), query_count=360)
    # Each set's source, its rows in that source, and the standard deviation of the noise added to them.
    sources_by_set = {
        "id": (id_outputs, slice(0, 90), 1.2),
        "blurred": (id_outputs, slice(90, 180), 2),
        "tune-id": (id_outputs, slice(180, 270), 1.2),
        "train": (train, slice(None), 1),
        "a": (ood_outputs, slice(0, 90), 1),
        "b": (ood_outputs, slice(90, 180), 1.5),
        "c": (ood_outputs, slice(180, 270), 3),
        "tune-ood": (ood_outputs, slice(270, 360), 1),
    }
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for name, (source, rows, noise_std) in sources_by_set.items():
            features = np.abs(source.features[rows] + rng.normal(0, noise_std, source.features[rows].shape))
            outputs = Outputs.from_classifier(features, head, labels=source.labels[rows])
            save_outputs(directory / f"{name}{seed}.npz", outputs)
    sets = (
        'train = "train0.npz"\nid = "id0.npz"\nshifted.blurred = "blurred0.npz"\n'
        'ood.a = { path = "a0.npz", group = "near" }\nood.c = { path = "c0.npz", group = "far" }\n'
        'ood.b = { path = "b0.npz", group = "near" }\ntune = { id = "tune-id0.npz", ood = "tune-ood0.npz" }'
    )
    model = f'[models.m]\noutputs = "{{set}}{{seed}}.npz"\nseeds = {list(seeds)}'
    return write_study(directory, sets, f"{model}\n[detectors]\n{detectors}")


def draw_shape(shape_index, rng, size=24):
    """Return a bright shape on dark noise.

    `shape_index` selects a disc (0), square (1), horizontal line (2), vertical line (3), cross (4) or only noise (5).
    """
    image = Image.fromarray(rng.integers(0, 50, (size, size, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    x, y = rng.integers(2, 8, 2).tolist()
    color = tuple(rng.integers(150, 256, 3).tolist())
    box = (x, y, x + 14, y + 14)
    match shape_index:
        case 0:
            draw.ellipse(box, color)
        case 1:
            draw.rectangle(box, color)
        case 2:
            draw.line((x, y + 7, x + 14, y + 7), color, 3)
        case 3:
            draw.line((x + 7, y, x + 7, y + 14), color, 3)
        case 4:
            draw.line(box, color, 2)
            draw.line((x + 14, y, x, y + 14), color, 2)
        case _:
            image = Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8))
    return image


def make_photo_crops(count, seed, corner_bounds=((130, 70), (190, 130))):
    """Return crops of one photograph. With the default `corner_bounds`, their appearance statistics are similar."""
    photo = load_sample_image("china.jpg")
    corners = np.random.default_rng(seed).integers(*corner_bounds, (count, 2))
    return [Image.fromarray(photo[y : y + 160, x : x + 160]) for y, x in corners]


def write_shapes(directory, shapes_by_class, count, seed):
    """Write `count` images per class. `shapes_by_class` maps class directories to indices for `draw_shape`."""
    rng = np.random.default_rng(seed)
    for class_name, shape_index in shapes_by_class.items():
        class_directory = directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        for image_index in range(count):
            draw_shape(shape_index, rng).save(class_directory / f"{shape_index}-{image_index:03}.png")


SMALL_MODEL_TOML = '[models.small]\nbackbone = "oodscope:small-cnn"\nimage_size = 16\nepochs = 12\nbatch_size = 32\n'


def write_head_model(directory, seeds=(0,)):
    """Save random backbone weights, and return the TOML table of a model that trains a head on them."""
    import torch
    from safetensors.torch import save_file

    from oodscope.models.backbones.factory import build_backbone
    from oodscope.models.spec import SMALL_CNN, ModelSpec

    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build_backbone(ModelSpec(backbone=SMALL_CNN), directory).network[1]
    save_file(network.state_dict(), directory / "frozen.safetensors")
    return (
        f'[models.head]\nbackbone = "{SMALL_CNN}"\nweights = "frozen.safetensors"\nfit = "head"\nepochs = 6\n'
        f"batch_size = 32\nimage_size = 16\nmean = [0.5, 0.5, 0.5]\nstd = [0.2, 0.2, 0.2]\nseeds = {list(seeds)}\n"
    )


def write_image_study(directory, models=SMALL_MODEL_TOML, count=40):
    classes = dict(zip(SPECIAL_CHARACTER_NAMES, range(4), strict=True))
    write_shapes(directory / "train", classes, count, 0)
    write_shapes(directory / "id", classes, count * 3 // 4, 1)
    write_shapes(directory / "novel", {"cross": 4, "noise": 5}, count, 2)
    for shape_index, image_count in ((0, count // 2), (4, 4), (5, 4)):
        write_shapes(directory / "incoming", {"": shape_index}, image_count, 3)
    for index in range(5):
        Image.new("RGB", (24, 24), (250, 250, 250 + index)).save(directory / "incoming" / f"blank-{index}.png")
    study = directory / "study.toml"
    study.write_text(
        f'[data]\ntrain = "train"\nid = "id"\nood.novel = "novel"\naudit.incoming = "incoming"\n\n{models}'
    )
    return study


def write_study(directory, data, extra=""):
    """Write study.toml with the lines `data` under [data], followed by `extra`, and return its path."""
    study = directory / "study.toml"
    study.write_text(f"[data]\n{data}\n{extra}\n", "utf-8")
    return study


def append_to_study(study, text):
    study.write_text(f"{study.read_text()}\n{text}\n")
    return study


def replace_in_study(study, old, new):
    assert old in study.read_text()
    study.write_text(study.read_text().replace(old, new))
    return study


# The (x, y) position of the defect in each defective image of 120 × 72 pixels, by image name.
DEFECT_LOCATIONS = {"at the upper left": (12, 10), "at the right": (110, 36), "at the bottom": (60, 62)}


def write_defect_study(directory, settings="", fit="none", count=30):
    """Write a study of grey noise images and a frozen backbone. Each audit image has one dark defect."""
    rng = np.random.default_rng(0)
    image_names_by_set = {"train": range(count), "id": range(count), "incoming": DEFECT_LOCATIONS}
    for set_name, image_names in image_names_by_set.items():
        (directory / set_name).mkdir()
        for name in image_names:
            image = Image.fromarray(rng.integers(150, 180, (72, 120), np.uint8))
            if name in DEFECT_LOCATIONS:
                ImageDraw.Draw(image).circle(DEFECT_LOCATIONS[name], 4, 0)
            image.save(directory / set_name / f"{name}.png")
    write_head_model(directory)  # writes frozen.safetensors
    model = (
        '[models.frozen]\nbackbone = "oodscope:small-cnn"\nweights = "frozen.safetensors"\nimage_size = 32\n'
        f"mean = [0.5, 0.5, 0.5]\nstd = [0.2, 0.2, 0.2]\nfit = '{fit}'\n{settings}"
    )
    return write_study(directory, 'train = "train"\nid = "id"\naudit.incoming = "incoming"', model)


def large_study(directory):
    write_shapes(directory / "train", {"round": 0, "square": 1}, 250, 0)
    write_shapes(directory / "id", {"round": 0, "square": 1}, 60, 1)
    write_shapes(directory / "incoming", {"usual": 0, "noise": 5}, 250, 2)
    return write_study(
        directory, 'train = "train"\nid = "id"\naudit.incoming = "incoming"', write_head_model(directory)
    )
