"""The kinds of set that the Python entry points take, and the reading of torch loaders."""

import io
import random
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import oodscope
from oodscope import DataError, InvalidInputError, Outputs, UserCodeError, create_study
from support.torch_sets import TRANSFORM, ShapeDataset, SmallClassifier, make_shape_sets

DATASET = ShapeDataset((0, 1), 5, 5)
IMAGES = DATASET.images
PIXELS = np.stack(IMAGES)
LABELS = [DATASET.classes[label] for label in DATASET.labels]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return DATASET.write_files(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Return the settings of a small backbone with a weights file."""
    from safetensors.torch import save_file

    from oodscope.models.backbones.architectures import _create_small_cnn

    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(_create_small_cnn().state_dict(), path)
    preprocessing = {"image_size": 24, "mean": [0.5] * 3, "std": [0.25] * 3}
    return {"backbone": "oodscope:small-cnn", "weights": path, "fit": "none", **preprocessing}


@pytest.fixture(scope="module")
def results(small_model):
    return create_study(**make_shape_sets(transform=None), model=small_model, detectors=["knn-distance"])


@pytest.fixture(scope="module")
def guard(results, tmp_path_factory):
    return results.save_guard(tmp_path_factory.mktemp("guard") / "guard", detector="knn-distance")


def list_paths(directory):
    return sorted(directory.rglob("*.png"))


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


def make_hugging_face_dataset():
    import datasets

    features = {
        "img": datasets.Image(),
        "species": datasets.ClassLabel(names=DATASET.classes),
        "camera": datasets.Value("int32"),
    }
    columns = {"img": IMAGES, "species": DATASET.labels, "camera": list(range(10))}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def add_pixel_values(rows):
    return {"pixel_values": [transforms.functional.to_tensor(image) for image in rows["img"]], **rows}


class ShapeStream(torch_data.IterableDataset):
    def __init__(self, dataset=DATASET, shuffle=False):
        self.dataset = dataset
        self.shuffle = shuffle

    def __iter__(self):
        indices = range(len(self.dataset))
        return (self.dataset[index] for index in (random.sample(indices, len(indices)) if self.shuffle else indices))


SET_BUILDERS = {
    "directory": lambda directory: directory,
    "list of paths": list_paths,
    "list of pairs": lambda directory: list(zip(list_paths(directory), LABELS, strict=True)),
    "list of images": lambda _: IMAGES,
    "list of open images": lambda _: [Image.open(io.BytesIO(encode_png(image))) for image in IMAGES],
    "generator of bytes": lambda _: map(encode_png, IMAGES),
    "array": lambda _: PIXELS,
    "array and labels": lambda _: (PIXELS.transpose(0, 3, 1, 2), np.array(LABELS)),
    "float tensor": lambda _: torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255,
    "normalized dataset": lambda _: DATASET,
    "shuffling loader": lambda _: DataLoader(DATASET, 4, shuffle=True, drop_last=True),
    "image folder": ImageFolder,
    "transformed image folder": lambda directory: ImageFolder(directory, TRANSFORM),
    "data frame": lambda directory: pd.DataFrame(
        {"path": list_paths(directory), "label": LABELS}, index=range(10, 0, -1)
    ),
    "series": lambda directory: pd.Series(map(str, list_paths(directory))),
    "hugging face": pytest.param(lambda _: make_hugging_face_dataset(), marks=pytest.mark.slow),
    "hugging face in torch format": pytest.param(
        lambda _: DataLoader(make_hugging_face_dataset().with_format("torch"), 3), marks=pytest.mark.slow
    ),
    "hugging face with a transform": pytest.param(
        lambda _: make_hugging_face_dataset().with_transform(add_pixel_values), marks=pytest.mark.slow
    ),
    "hugging face stream": pytest.param(
        lambda _: make_hugging_face_dataset().to_iterable_dataset(), marks=pytest.mark.slow
    ),
}


@pytest.mark.parametrize("build_set", SET_BUILDERS.values(), ids=SET_BUILDERS)
def test_every_kind_of_set_gets_the_scores_of_its_files(results, guard, directory, build_set):
    expected = guard.check(list_paths(directory))["score"]
    audit = results.audit(build_set(directory), detector="knn-distance").sort_values("row")
    np.testing.assert_allclose(audit["score"], expected, atol=1e-5)
    np.testing.assert_allclose(guard.check(build_set(directory))["score"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "kind", ["list of pairs", "array and labels", "shuffling loader", "image folder", "data frame"]
)
def test_labels_are_read(small_model, directory, kind):
    results = create_study(SET_BUILDERS[kind](directory), IMAGES, model=small_model)
    assert results.sets["train"].labels.tolist() == LABELS


def test_further_columns_of_a_data_frame_are_metadata(small_model, directory):
    frame = pd.DataFrame({"file": list_paths(directory), "label": LABELS, "gain": pd.array([-1, None] * 5, "Int64")})
    results = create_study(IMAGES, frame, frame[["file"]].assign(site=["a", "b"] * 5), model=small_model)
    assert results.sets["id"].metadata.to_dict("list") == {"gain": [-1, None] * 5}
    assert results.sets["ood"].metadata.to_dict("list") == {"site": ["a", "b"] * 5}


@pytest.mark.slow
def test_hugging_face_dataset_has_class_names_and_metadata(small_model):
    train = create_study(make_hugging_face_dataset().select([9, 2]), IMAGES, model=small_model).sets["train"]
    assert train.labels.tolist() == [LABELS[9], LABELS[2]]
    assert train.metadata.to_dict("list") == {"camera": [9, 2]}


def test_options_of_a_study_file_apply_to_a_set_in_memory(small_model):
    everything = ShapeDataset((0, 1, 2), 4, 0, transform=None)
    novel = {"data": everything, "keep": ["shape 2"], "group": "near"}
    results = create_study({"data": everything, "drop": ["shape 2"]}, IMAGES, {"novel": novel}, model=small_model)
    assert results.sets["novel"].image_names.tolist() == [f"novel#{index}" for index in range(8, 12)]
    assert results.study.groups == {"near": ["novel"]}


def test_outputs_and_arrays_give_the_scores_of_the_score_function():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    weight = np.eye(3, 5)
    train, id_set, ood = (
        Outputs.from_classifier(rng.normal(size=(60, 5)) + shift * weight[labels], (weight, np.zeros(3)), labels=labels)
        for shift in (4, 4, 0)
    )
    pool = create_study(train, id_set, ood, detectors=["energy", "mahalanobis"]).pool()
    for detector in ("energy", "mahalanobis"):
        np.testing.assert_allclose(pool.scores(detector)[60:], oodscope.score(detector, train, ood), rtol=1e-5)
    results = create_study((train.features, labels), id_set.features, detectors="mahalanobis")
    audit = results.audit(torch.tensor(ood.features), detector="mahalanobis").sort_values("row")
    np.testing.assert_allclose(audit["score"], oodscope.score("mahalanobis", train, ood), rtol=1e-5)


def test_check_finds_a_duplicate_in_a_set_in_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    features = np.random.default_rng(0).normal(size=(40, 8))
    features[31] = features[7]
    issues = oodscope.check(features).query("problem == 'duplicate'")
    assert issues[["image", "suggestion"]].to_numpy().tolist() == [["train#31", "train#7"]]
    assert not list(tmp_path.iterdir())


def read_audit_set(data):
    """Return the names, labels and tensors of the set `data`, as a study of a module has them."""
    images = create_study(DATASET, DATASET, audit=data, model=SmallClassifier()).sets["audit"]
    tensors = np.stack([images.source.read_tensor(row) for row in images.source_rows])
    return images.image_names.tolist(), images.labels.tolist(), tensors


def stack_tensors(indices):
    return torch.stack([DATASET[index][0] for index in indices]).numpy()


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, range(10)),
        ({"batch_size": None, "shuffle": True}, range(10)),
        ({"batch_size": 2, "sampler": torch_data.SubsetRandomSampler([7, 1, 4]), "drop_last": True}, [1, 4, 7]),
        ({"batch_sampler": [[8, 2], [3]]}, [2, 3, 8]),
        ({"batch_sampler": torch_data.BatchSampler(torch_data.RandomSampler(DATASET), 4, True)}, range(10)),
    ],
)
def test_loader_gives_the_rows_that_its_sampler_selects_in_dataset_order(options, expected_indices):
    names, labels, tensors = read_audit_set(DataLoader(DATASET, **options))
    assert [int(name.partition("#")[2]) for name in names] == list(expected_indices)
    assert labels == [LABELS[index] for index in expected_indices]
    np.testing.assert_array_equal(tensors, stack_tensors(expected_indices))


def test_generator_of_a_loader_is_not_advanced():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    read_audit_set(DataLoader(DATASET, 3, shuffle=True, generator=generator))
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize(
    "sampler", [torch_data.WeightedRandomSampler([1] * 10, 10), torch_data.RandomSampler(DATASET, num_samples=4)]
)
def test_sampler_that_draws_a_random_subset_is_an_error(sampler):
    with pytest.raises(DataError, match="RandomSampler draws different images in each epoch"):
        read_audit_set(DataLoader(DATASET, sampler=sampler))


@pytest.mark.parametrize(
    "pack_batch",
    [
        lambda images, labels: (images, labels),
        lambda images, labels: [images, labels],
        lambda images, labels: {"labels": labels, "pixel_values": images, "epoch": 3},
        lambda images, labels: ({"pixel_values": images}, torch.eye(2)[labels]),
        lambda images, labels: list(zip(images, labels, strict=True)),
        lambda images, labels: (tuple(images), labels.tolist()),
    ],
)
def test_collate_function_is_applied(pack_batch):
    def collate(items):
        images, labels = torch_data.default_collate(items)
        return pack_batch(2 * images, labels)

    _, labels, tensors = read_audit_set(DataLoader(DATASET, 4, shuffle=True, collate_fn=collate))
    assert labels == list(map(str, DATASET.labels))
    np.testing.assert_array_equal(tensors, 2 * stack_tensors(range(10)))


def test_iterable_dataset_keeps_its_order_unless_it_shuffles():
    _, _, tensors = read_audit_set(DataLoader(ShapeStream(), 4, drop_last=True))
    np.testing.assert_array_equal(tensors, stack_tensors(range(10)))
    random.seed(0)
    first, second = (read_audit_set(ShapeStream(shuffle=True)) for _ in range(2))
    assert first[1] == second[1]
    np.testing.assert_array_equal(first[2], second[2])
    assert sorted(tensor.tobytes() for tensor in first[2]) == sorted(tensor.tobytes() for tensor in tensors)


@pytest.mark.parametrize(
    ("augmentation", "cause"),
    [
        (transforms.RandomCrop(24, padding=2), "because of RandomCrop"),
        (transforms.RandomVerticalFlip(p=0.02), "because of RandomVerticalFlip"),
        (lambda image: image.rotate(random.uniform(0, 90)), "it applies random augmentation"),
    ],
)
@pytest.mark.parametrize("wrap_dataset", [lambda dataset: DataLoader(dataset, 4), ShapeStream])
def test_random_augmentation_is_refused_with_its_cause(augmentation, cause, wrap_dataset):
    torch.manual_seed(0)
    random.seed(0)
    dataset = ShapeDataset((0, 1), 60, 0, transforms.Compose([augmentation, TRANSFORM]))
    with pytest.raises(DataError, match=f'Set "audit": it gives different values.*{cause}'):
        read_audit_set(wrap_dataset(dataset))


def test_random_transform_argument_is_refused():
    transform = transforms.Compose([transforms.ColorJitter(0.3), TRANSFORM])
    with pytest.raises(DataError, match=r"`transform` gives different tensors.*ColorJitter"):
        create_study(IMAGES, IMAGES, model=SmallClassifier(), transform=transform)


def test_transform_that_is_random_only_by_name_is_accepted():
    transform = transforms.Compose([transforms.RandomVerticalFlip(p=1), TRANSFORM])
    _, _, tensors = read_audit_set(ShapeDataset((0, 1), 5, 5, transform))
    np.testing.assert_array_equal(tensors, stack_tensors(range(10))[:, :, ::-1])


def test_error_in_a_dataset_names_the_set():
    with pytest.raises(UserCodeError, match='Set "audit": reading it failed: ZeroDivisionError'):
        read_audit_set(ShapeDataset((0,), 2, 0, lambda _: 1 / 0))


def test_guard_refuses_tensors_of_unknown_normalization(guard):
    with pytest.raises(DataError, match="Cannot check images#0"):
        guard.check(torch_data.TensorDataset(torch.tensor(stack_tensors(range(10)))))
    with pytest.raises(InvalidInputError, match="needs images"):
        guard.check(Outputs(np.ones((2, 3))))


@pytest.mark.slow
def test_loader_with_workers_gives_the_same_rows(monkeypatch):
    # The worker would execute `__main__`, which Streamlit's AppTest replaces with its last script.
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    loader = DataLoader(DATASET, 3, shuffle=True, num_workers=1)
    np.testing.assert_array_equal(read_audit_set(loader)[2], stack_tensors(range(10)))
