"""The sets of `photos.toml`: a sample of Imagenette, ten classes of ImageNet photos, at 160 pixels."""

from pathlib import Path

from PIL import Image, ImageOps

from oodscope.data.readers import builtin_datasets
from oodscope.runtime.errors import DataError

IMAGE_SIDE_PIXELS = 160
JPEG_QUALITY = 92
# Class name -> WordNet ID, which names the class's directory.
ID_CLASSES = {
    "tench": "n01440764",
    "springer spaniel": "n02102040",
    "chain saw": "n03000684",
    "church": "n03028079",
    "French horn": "n03394916",
    "garbage truck": "n03417042",
    "golf ball": "n03445777",
}
OOD_CLASSES = {"cassette player": "n02979186", "gas pump": "n03425413", "parachute": "n03888257"}
# For each part of a set: the set's name, the source split, the classes, and the range of each class's sorted files.
SET_PARTS = [
    ("train", "train", ID_CLASSES, range(40)),
    ("id", "val", ID_CLASSES, range(30)),
    ("unseen", "val", OOD_CLASSES, range(40)),
    ("incoming", "val", ID_CLASSES, range(30, 40)),
    ("incoming", "val", {"parachute": OOD_CLASSES["parachute"]}, range(40, 55)),
]


def write_photo_sets(download_directory: Path, output_directory: Path) -> None:
    """Write each set as a directory of JPEG files, after downloading Imagenette unless `download_directory` has it."""
    builtin_datasets.load_torchvision_dataset("Imagenette", download_directory, size="160px")
    dataset_directory = download_directory / "imagenette2-160"
    for set_name, split, classes, file_range in SET_PARTS:
        for class_name, wordnet_id in classes.items():
            paths = sorted((dataset_directory / split / wordnet_id).glob("*.JPEG"))
            if len(paths) < file_range.stop:
                raise DataError(
                    f"{dataset_directory} is incomplete: {split}/{wordnet_id} has {len(paths)} images, and the demo "
                    f"needs {file_range.stop}. Delete the directory to download it again."
                )
            # The audit set has no labels.
            class_directory = output_directory / set_name / ("" if set_name == "incoming" else class_name)
            class_directory.mkdir(parents=True, exist_ok=True)
            for index in file_range:
                _write_square_crop(paths[index], class_directory / f"{paths[index].stem}.jpg")


def _write_square_crop(source_path: Path, output_path: Path) -> None:
    """Write the central square of a photo in RGB, so that neither its shape nor its colour mode reveals its set."""
    try:
        with Image.open(source_path) as photo:
            crop = ImageOps.fit(photo.convert("RGB"), (IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS))
    except OSError as error:
        raise DataError(f"Cannot read {source_path} ({error}). Delete the dataset to download it again.") from error
    crop.save(output_path, quality=JPEG_QUALITY)
