"""A small study of non-square JPEG photos, for models that bring their own preprocessing."""

from PIL import Image

from oodscope import open_study
from support.factories import make_photo_crops, write_study

# Pillow can decode the last of these at a reduced size, even for an input of 224 pixels.
PHOTO_SIZES = ((160, 90), (70, 150), (1000, 920))


def write_photo_study(directory, model, class_names=("cat", "dog")):
    """Write a study whose sets have one photo of each of `PHOTO_SIZES` per class. `model` is its model's TOML."""
    for set_index, set_name in enumerate(("train", "id")):
        for class_index, class_name in enumerate(class_names):
            class_directory = directory / set_name / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            photos = make_photo_crops(len(PHOTO_SIZES), seed=10 * set_index + class_index)
            for photo, size in zip(photos, PHOTO_SIZES, strict=True):
                photo.resize(size).save(class_directory / f"{size[0]}.jpg")
    return write_study(directory, 'train = "train"\nid = "id"', f"[models.m]\n{model}")


def read_id_outputs(study_path):
    """Return the model's run, the outputs of the "id" set, and the images of that set as Pillow opens them."""
    results = open_study(study_path)
    id_set = results.sets["id"]
    run = results.model_run()
    images = [Image.open(study_path.parent / "id" / name) for name in id_set.image_names]
    return run, run.get_outputs(id_set), [image.convert("RGB") for image in images]
