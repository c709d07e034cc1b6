"""The URLs that browsers request, which start with the server's base path."""

# Streamlit runs one server per process, so the base path is process-wide too.
_base_path = ""


def set_base_path(base_path: str) -> None:
    """Set the prefix that `build_url` adds: "", or a path with a leading slash and no trailing slash."""
    global _base_path
    _base_path = base_path


def build_url(path: str) -> str:
    """Return the URL at which a browser reaches `path`, which starts with "/". Routes are declared without it."""
    return _base_path + path
