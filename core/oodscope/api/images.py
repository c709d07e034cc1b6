"""Access to images: stable IDs for URLs, and the decoding of uploads."""

from PIL import Image

from oodscope.api.results import Results
from oodscope.data import ImageSet
from oodscope.display.thumbnails import read_upload
from oodscope.experiment import Pool, Run


def get_content_id(collection: ImageSet | Pool) -> str:
    """Identify a dataset or pool by its content, so that a URL with this ID can be cached.

    Args:
        collection: A dataset, or a pool. A pool's ID also depends on its model and seed.

    Returns:
        An opaque string that is safe in a URL.
    """
    key = collection.cache.key if isinstance(collection, Pool) else collection.key
    return key.hash


def find_image_set(results: Results, content_id: str) -> ImageSet | None:
    """Look up a dataset by its `get_content_id`.

    Args:
        results: The study.
        content_id: The dataset's ID.

    Returns:
        The dataset, or None if the study has none with that ID.
    """
    return results.workspace.find_set_by_key(content_id)


def has_labels(image_set: ImageSet) -> bool:
    """Check whether a dataset has class labels.

    Args:
        image_set: The dataset.

    Returns:
        Whether any image has a label.
    """
    return bool(image_set.summary.classes)


def check_has_network(run: Run) -> None:
    """Require a model that can score new images.

    Args:
        run: The result of `Results.model_run`.

    Raises:
        OodscopeError: If the model consists of precomputed outputs.
    """
    if not run.has_network:
        raise run.model.build_no_network_error()


def decode_upload(pool: Pool, content: bytes) -> Image.Image:
    """Decode an uploaded file with the pixel range, bands and bit depth of a pool's ID images.

    Args:
        pool: The pool that the image is to be compared with.
        content: The file's content.

    Returns:
        The image, downscaled if it is large.

    Raises:
        OodscopeError: If `content` is not a readable image.
    """
    id_set = pool.id_set
    return read_upload(content, id_set.pixel_range, id_set.bands, id_set.bit_depth)
