"""The spatial layout of a layer's output, inferred from its shape and the height and width of the input image."""

import math


def has_channels_last(shape: tuple[int, ...], image_shape: tuple[int, int], default: bool) -> bool:
    """Return whether `shape`, of one image's output, is (rows, columns, channels), or `default` if ambiguous."""
    first, middle, last = shape
    if not _has_image_aspect_ratio(first, middle, image_shape):
        return False
    return default or not _has_image_aspect_ratio(middle, last, image_shape)


def _has_image_aspect_ratio(row_count: int, column_count: int, image_shape: tuple[int, int]) -> bool:
    height, width = image_shape
    if height == width:
        return row_count == column_count
    # A stride rounds each of the two counts by less than one.
    return abs(row_count * width - column_count * height) < height + width


def infer_token_grid(token_count: int, image_shape: tuple[int, int]) -> tuple[int, int]:
    """Return the rows and columns of the largest grid of square patches that has at most `token_count` cells.

    The remaining tokens are class or register tokens, which a user's transformer does not declare.
    """
    height, width = image_shape
    if height == width:
        return math.isqrt(token_count), math.isqrt(token_count)
    grids = [
        (max(1, round_count(height / stride)), max(1, round_count(width / stride)))
        for stride in range(1, max(image_shape) + 1)
        for round_count in (math.floor, math.ceil)
    ]
    return max((grid for grid in grids if math.prod(grid) <= token_count), key=math.prod)
