"""Export of figures to PDF, SVG and PNG files."""

from pathlib import Path

from plotly.graph_objects import Figure

from oodscope import InvalidInputError, ResourceError, StorageError

_SUPPORTED_SUFFIXES = (".pdf", ".svg", ".png")


def save(figure: Figure, file: str | Path, width: int = 700, height: int | None = None) -> None:
    """Render a figure with Chrome or Chromium, and write it to a file.

    Args:
        figure: Any Plotly figure.
        file: The output path. Its suffix selects the format: `.pdf`, `.svg` or `.png`.
        width: The width in pixels, at 96 pixels per inch.
        height: The height in pixels. Default: the figure's own height.

    Raises:
        InvalidInputError: If `file` has another suffix.
        ResourceError: If the `figures` extra or the browser is not installed.
        StorageError: If `file` cannot be written.
    """
    path = Path(file).expanduser()
    suffix = path.suffix.lower()
    if suffix not in _SUPPORTED_SUFFIXES:
        raise InvalidInputError(f"{path} must end in {' or '.join(_SUPPORTED_SUFFIXES)}.")
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError as error:
        raise ResourceError('Saving a figure needs an extra: pip install ".[figures]"') from error
    options = {"format": suffix.removeprefix("."), "width": width, "height": height or figure.layout.height}
    try:
        # With MathJax, Kaleido would access the network, and would parse a name with two "$" signs as a formula.
        content = kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False})
        path.write_bytes(content)
    except ChromeNotFoundError as error:
        raise ResourceError(
            "Saving a figure needs Chrome or Chromium. Install one, or run `plotly_get_chrome`."
        ) from error
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
