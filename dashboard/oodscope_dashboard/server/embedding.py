"""Running Streamlit inside a user's process, which Streamlit otherwise assumes that it owns.

These functions use private members of Streamlit and `threading`. Streamlit is imported only when one is called.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import plotly.io

from oodscope import ResourceError

_MATPLOTLIB_BACKEND_VARIABLE = "MPLBACKEND"


@contextmanager
def preserve_plotting_defaults() -> Iterator[None]:
    """Restore Plotly's default template and Matplotlib's backend, which importing Streamlit replaces."""
    template = plotly.io.templates.default
    backend = os.environ.get(_MATPLOTLIB_BACKEND_VARIABLE)
    try:
        yield
    finally:
        plotly.io.templates.default = template
        if backend is None:
            os.environ.pop(_MATPLOTLIB_BACKEND_VARIABLE, None)
        else:
            os.environ[_MATPLOTLIB_BACKEND_VARIABLE] = backend


@cache
def prepare_process(before_exit: Callable[[], None]) -> None:
    """Prepare this process for its first server, and call `before_exit` when the main thread finishes."""
    from streamlit import runtime
    from streamlit.runtime.scriptrunner import script_runner

    if runtime.exists():
        raise ResourceError("show() cannot run inside a Streamlit app, since a process has only one Streamlit server.")
    # After each page, Streamlit would close the user's Matplotlib figures and clear their Keras session.
    script_runner._clean_problem_modules = lambda: None

    # Python shuts down every thread pool and process pool before it waits for non-daemon threads or calls `atexit`
    # functions. The dashboard needs those pools, so `before_exit` has to run earlier.
    shut_down_threads = threading._shutdown  # type: ignore[attr-defined]

    def run_exit_hooks() -> None:
        try:
            before_exit()
        finally:
            shut_down_threads()

    threading._shutdown = run_exit_hooks  # type: ignore[attr-defined]


def has_script_finished() -> bool:
    """Return whether the exiting main program is a script that raised no exception, and not a console or a kernel."""
    ipython = sys.modules.get("IPython")
    is_interactive = hasattr(sys, "ps1") or (ipython is not None and ipython.get_ipython() is not None)
    return not is_interactive and not hasattr(sys, "last_exc")


def configure_streamlit(settings: dict[str, Any]) -> dict[str, Any]:
    """Apply `settings`, and return Streamlit's arguments for Uvicorn.

    `st.App.run` does this too, but it also changes `sys.path` and `sys.argv`, and its server cannot be stopped.
    """
    from streamlit import config
    from streamlit.web.server.starlette.starlette_server import _get_uvicorn_config_kwargs

    # Otherwise Streamlit warns that a server's options have changed while it runs.
    config._config_options = None
    config.get_config_options(options_from_flags=settings)
    return _get_uvicorn_config_kwargs()


def discard_streamlit_runtime() -> None:
    """Discard the runtime of a stopped server and the components registered with it, so that another can start."""
    from streamlit.runtime import Runtime

    from oodscope_dashboard.components import get_component

    Runtime._instance = None
    get_component.cache_clear()
