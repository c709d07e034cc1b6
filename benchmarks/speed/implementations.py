"""The workloads that `library_comparison` times. They run in the directory that holds the input data.

Each `prepare_` function does the untimed setup, and returns the workload. A workload may return a function that
describes the quality of its result, which is not timed either. Imports are local, so that a process loads only the
libraries of its own implementation.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.synthetic_data import SET_NAMES
from oodscope import Results, open_study
from oodscope.data.outputs import normalize_rows
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import CPU_COUNT

Workload = Callable[[], Any]
QualityCheck = Callable[[], str]

# A subdirectory of the working directory that is empty at the start of each process.
SCRATCH_DIRECTORY = Path("scratch")
NEIGHBOR_COUNT = 100
MATMUL_BLOCK_ROWS = 1000

EMBEDDING_STUDY_TEMPLATE = """
[data]
train = "{data_directory}/photos/train"
id = "{data_directory}/photos/id"
ood.ood = "{data_directory}/photos/ood"

[models.model]
backbone = "{backbone}"
image_size = 224
crop = 0.875
fit = "none"
precision = "{precision}"
"""
TRAINING_STUDY_TEMPLATE = """
[data]
train = "{data_directory}/small.npz"
id = "{data_directory}/small.npz"

[models.model]
backbone = "{backbone}"
{stem_setting}
image_size = 32
fit = "scratch"
loss = "supcon"
augment = {{ crop = 0.2, flip = 0.5, jitter = [0.4, 0.4, 0.4, 0.1], greyscale = 0.2, blur = 0.5 }}
epochs = 1
batch_size = 256
optimizer = "sgd"
"""


def prepare_oodscope_table(study_name: str) -> Workload:
    """Prepare to compute the metrics table of the study `study_name`."""
    return lambda: _open_with_empty_cache(Path(f"{study_name}.toml")).table()


def prepare_pytorch_ood_scoring() -> Workload:
    """Prepare to fit and score pytorch-ood's KNN, Mahalanobis and RMD detectors."""
    import torch
    from pytorch_ood.detector import KNN, RMD, Mahalanobis
    from torch.nn.functional import normalize

    def score_queries() -> None:
        train, *query_sets = (np.load(f"{set_name}.npz") for set_name in SET_NAMES)
        features = torch.from_numpy(train["features"])
        labels = torch.from_numpy(train["labels"])
        queries = torch.from_numpy(np.vstack([query_set["features"] for query_set in query_sets]))
        KNN(None, k=10).fit_features(normalize(features), labels).predict_features(normalize(queries))
        for detector_class in (Mahalanobis, RMD):
            detector_class(None).fit_features(features, labels).predict_features(queries)

    return score_queries


def prepare_oodscope_search(preload_torch: bool) -> Workload:
    """Prepare oodscope's exact neighbour search. Without `preload_torch`, its import of torch is timed."""
    from oodscope.numerics.neighbors import find_nearest_neighbors

    if preload_torch:
        import torch  # noqa: F401

    return _prepare_search(lambda queries, train: find_nearest_neighbors(queries, train, NEIGHBOR_COUNT).indices)


def prepare_faiss_search() -> Workload:
    """Prepare faiss's exact neighbour search."""
    import faiss

    return _prepare_search(
        lambda queries, train: faiss.knn(queries, train, NEIGHBOR_COUNT, faiss.METRIC_INNER_PRODUCT)[1]
    )


def prepare_sklearn_search() -> Workload:
    """Prepare scikit-learn's brute-force neighbour search."""
    from sklearn.neighbors import NearestNeighbors

    def find_neighbors(queries: Array, train: Array) -> Array:
        _, indices = NearestNeighbors(algorithm="brute").fit(train).kneighbors(queries, NEIGHBOR_COUNT)
        return indices

    return _prepare_search(find_neighbors)


def prepare_matrix_products() -> Workload:
    """Prepare only the matrix products of a search, in this machine's fastest precision, as a lower bound."""
    import torch

    from oodscope.runtime.device import select_precision

    train, queries = _load_normalized_features()
    if select_precision() == "float32":
        products = np.empty((MATMUL_BLOCK_ROWS, len(train)), np.float32)
        block_count = len(queries) // MATMUL_BLOCK_ROWS
        return lambda: [np.matmul(block, train.T, out=products) for block in np.split(queries, block_count)]
    train_tensor = torch.from_numpy(train).bfloat16()
    query_tensor = torch.from_numpy(queries).bfloat16()
    product_tensor = query_tensor[:MATMUL_BLOCK_ROWS] @ train_tensor.T
    query_blocks = query_tensor.split(MATMUL_BLOCK_ROWS)
    return lambda: [torch.mm(block, train_tensor.T, out=product_tensor) for block in query_blocks]


def prepare_neighbor_metrics(detector_name: str, sweep_k: bool) -> Workload:
    """Prepare to compute a neighbour detector's metrics: at every K if `sweep_k`, and otherwise at its default K."""
    from oodscope import NeighborDetector

    def compute_metrics() -> None:
        pool = _open_with_empty_cache(Path("default.toml")).pool()
        detector = pool.run.get_detector(detector_name)
        assert isinstance(detector, NeighborDetector)
        if sweep_k:
            pool.compute_metrics_by_k(detector)
        else:
            pool.compute_metrics(detector)

    return compute_metrics


def prepare_oodscope_embedding(backbone: str, precision: str = "auto") -> Workload:
    """Prepare to embed the photos with oodscope."""
    import timm  # noqa: F401

    study_path = _write_study(EMBEDDING_STUDY_TEMPLATE, backbone=backbone, precision=precision)

    def embed_photos() -> QualityCheck:
        run = _open_with_empty_cache(study_path).model_run()
        features_by_set = [run.get_outputs(run.sets[set_name]).features for set_name in SET_NAMES]
        return partial(_describe_auroc, *features_by_set)

    return embed_photos


def prepare_baseline_embedding(backbone: str) -> Workload:
    """Prepare to embed the photos with timm and a `DataLoader`, in float32."""
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    from oodscope.runtime.device import get_device

    def embed_photos() -> QualityCheck:
        size_options: dict[str, Any] = {"img_size": 224} if "vit" in backbone else {}
        network = timm.create_model(backbone, pretrained=True, num_classes=0, **size_options).eval().to(get_device())
        dataset = ImageFolder("photos", timm.data.create_transform(224, interpolation="bicubic"))
        with torch.inference_mode():
            feature_batches = [network(images) for images, _ in _iter_batches(dataset, batch_size=32)]
            features = torch.cat(feature_batches).cpu().numpy()
        set_indices = np.array(dataset.targets)
        features_by_set = [features[set_indices == dataset.class_to_idx[set_name]] for set_name in SET_NAMES]
        return partial(_describe_auroc, *features_by_set)

    return embed_photos


def prepare_oodscope_epoch(backbone: str) -> Workload:
    """Prepare one epoch of supervised contrastive training with oodscope."""
    import timm  # noqa: F401

    stem_setting = "small_stem = true" if "resnet" in backbone else ""
    study_path = _write_study(TRAINING_STUDY_TEMPLATE, backbone=backbone, stem_setting=stem_setting)
    results = _open_with_empty_cache(study_path)

    def train_epoch() -> None:
        training_job = results.models["model"].build_jobs(0, results.sets["train"])[0]
        training_job.run()

    return train_epoch


def prepare_baseline_epoch(backbone: str) -> Workload:
    """Prepare one epoch of supervised contrastive training with torchvision's transforms and a `DataLoader`."""
    import torch
    from PIL import Image

    from benchmarks.support.contrastive_views import collate_two_views
    from oodscope.models.backbones.factory import build_backbone
    from oodscope.models.spec import ModelSpec
    from oodscope.models.training.losses import compute_supcon_loss
    from oodscope.models.training.trainable_module import TrainableModule
    from oodscope.runtime.device import get_device

    spec = ModelSpec(backbone=backbone, small_stem="resnet" in backbone, fit="scratch")
    built_backbone = build_backbone(spec, Path())
    arrays = np.load("small.npz")
    dataset = list(zip(map(Image.fromarray, arrays["images"]), arrays["labels"].tolist(), strict=True))

    def train_epoch() -> None:
        # 8 classes, and a projection of dimension 128.
        network = TrainableModule(built_backbone.network, built_backbone.feature_dim, 8, 128).train().to(get_device())
        optimizer = torch.optim.SGD(network.parameters(), lr=0.003, momentum=0.9)
        for images, labels in _iter_batches(dataset, batch_size=256, shuffle=True, collate_fn=collate_two_views):
            optimizer.zero_grad()
            compute_supcon_loss(network(images), labels, temperature=0.1).backward()
            optimizer.step()

    return train_epoch


def prepare_projection(use_oodscope: bool, empty_numba_cache: bool) -> Workload:
    """Prepare a UMAP projection of the queries, with oodscope or umap-learn.

    UMAP's import is timed, because every new process pays for it. With `empty_numba_cache`, so is numba's compilation,
    as in the first projection after installation.
    """
    if empty_numba_cache:
        os.environ["NUMBA_CACHE_DIR"] = str(SCRATCH_DIRECTORY.resolve())
    _, queries = _load_normalized_features()

    def describe_trustworthiness(coordinates: Array) -> str:
        from sklearn.manifold import trustworthiness

        return f"trustworthiness {trustworthiness(queries[::4], coordinates[::4], n_neighbors=15):.3f}"

    def project_queries() -> QualityCheck:
        if use_oodscope:
            coordinates = _open_with_empty_cache(Path("three.toml")).pool().coordinates
        else:
            from umap import UMAP

            coordinates = UMAP().fit_transform(queries)
        return partial(describe_trustworthiness, coordinates)

    return project_queries


def prepare_command(*arguments: str) -> Workload:
    """Prepare to run Python with `arguments`. An untimed first run fills the cache, if the command has one."""

    def run_command() -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    run_command()
    return run_command


def _write_study(template: str, **settings: str) -> Path:
    """Fill in `template`, and write it to the scratch directory, which has no saved weights."""
    study_path = SCRATCH_DIRECTORY / "study.toml"
    study_path.write_text(template.format(data_directory=Path.cwd().as_posix(), **settings))
    return study_path


def _open_with_empty_cache(study_path: Path) -> Results:
    return open_study(study_path, Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY), "cache"))


def _load_normalized_features() -> tuple[Array, Array]:
    """Return the L2-normalized features of the training set, and of the ID and OOD sets together."""
    train, *query_sets = (normalize_rows(np.load(f"{set_name}.npz")["features"]) for set_name in SET_NAMES)
    return train, np.vstack(query_sets)


def _prepare_search(find_neighbors: Callable[[Array, Array], Array]) -> Workload:
    """Prepare `find_neighbors(queries, train)`, which returns indices of shape (n_queries, NEIGHBOR_COUNT)."""
    train, queries = _load_normalized_features()

    def describe_error(neighbor_indices: Array) -> str:
        sample = slice(None, None, 200)
        similarities = queries[sample].astype(np.float64) @ train.T
        expected = np.sort(similarities, axis=1)[:, ::-1][:, :NEIGHBOR_COUNT]
        actual = np.take_along_axis(similarities, neighbor_indices[sample], axis=1)
        return f"neighbours within {np.abs(expected - actual).max():.0e} of float64's"

    return lambda: partial(describe_error, find_neighbors(queries, train))


def _describe_auroc(train_features: Array, id_features: Array, ood_features: Array) -> str:
    from oodscope import evaluate, score

    id_scores = score("knn-distance", train_features, id_features)
    ood_scores = score("knn-distance", train_features, ood_features)
    return f"AUROC {evaluate(id_scores, ood_scores)['auroc']:.4f}"


def _iter_batches(dataset: Any, batch_size: int, **loader_options: Any) -> Iterator[tuple[Any, Any]]:
    """Yield batches on oodscope's device. With a GPU, the otherwise idle cores load them in worker processes."""
    from torch.utils.data import DataLoader

    from oodscope.runtime.device import get_device

    device = get_device()
    if device.type != "cpu":
        loader_options |= {"num_workers": CPU_COUNT, "multiprocessing_context": "fork", "pin_memory": True}
    for inputs, labels in DataLoader(dataset, batch_size, **loader_options):
        yield inputs.to(device), labels.to(device)
