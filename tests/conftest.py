import gc
import inspect
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks.support.dashboard_driver import VIEWPORT, get_chromium_options
from oodscope import open_study
from oodscope.cli.main import main
from oodscope.numerics.neighbors import exact
from support.factories import write_image_study, write_outputs_study
from support.fast_projection import replace_umap_with_pca
from support.shared_directories import copy_shared_directory, get_run_directory

E2E_DIRECTORY = Path(__file__).with_name("e2e")
BROWSER_TIMEOUT_MS = 60_000
FAKE_CAMERA_ARGUMENTS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
# Without a GPU, each frame of Streamlit's animations is composited on the CPU.
DISABLE_ANIMATIONS_SCRIPT = """{
    const sheet = new CSSStyleSheet();
    sheet.replaceSync("*, ::before, ::after { animation-duration: 0s !important; transition-duration: 0s !important }");
    document.adoptedStyleSheets.push(sheet);
}"""

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The xdist workers, one per core, and their child processes inherit these limits.
        for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ[variable] = "1"


def pytest_itemcollected(item):
    if item.path.is_relative_to(E2E_DIRECTORY):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Exempt the objects of imported modules from every later garbage collection.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def pca_projection():
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace_umap_with_pca(monkeypatch)
        yield monkeypatch


@pytest.fixture
def umap_projection(pca_projection):
    """Use the real UMAP worker in this test."""
    pca_projection.undo()
    yield
    replace_umap_with_pca(pca_projection)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    monkeypatch.delenv("OODSCOPE_CACHE", raising=False)
    monkeypatch.delenv("OODSCOPE_DATA", raising=False)


@pytest.fixture
def shared_cache(no_settings_from_outside, tmp_path_factory, monkeypatch):
    """Share one cache between tests that embed the same images with the default model."""
    monkeypatch.setenv("OODSCOPE_CACHE", str(get_run_directory(tmp_path_factory) / "shared-cache"))


@pytest.fixture
def outputs_study(tmp_path):
    return write_outputs_study(tmp_path)


@pytest.fixture(scope="session")
def trained_study(tmp_path_factory):
    def train_study(directory):
        open_study(write_image_study(directory), directory / "cache").run()

    return copy_shared_directory(tmp_path_factory, "trained", train_study) / "study.toml"


@pytest.fixture
def image_study(trained_study, tmp_path):
    """Return the path of a private copy of `trained_study`, which the test may modify."""
    shutil.copytree(trained_study.parent, tmp_path / "copy")
    return tmp_path / "copy" / trained_study.name


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs a command in this process, and returns a `CompletedProcess`."""

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["oodscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return subprocess.CompletedProcess(arguments, exit_info.value.code, stdout, stderr)

    return run_command


@pytest.fixture
def operation_counts(monkeypatch):
    """Return a Counter of this process's computation.

    "embedded" counts the images passed to a network, once per part of the network. "trained" counts the training runs,
    and "searched" counts the queries of exact neighbour searches.
    """
    from oodscope.models.inference.encoder import Encoder
    from oodscope.models.inference.network import Network
    from oodscope.models.training import loop

    counts = Counter()

    def count_calls(owner, function_name, counter_name, get_increment):
        function = getattr(owner, function_name)
        signature = inspect.signature(function)

        def count_and_call(*arguments, **keywords):
            counts[counter_name] += get_increment(signature.bind(*arguments, **keywords).arguments)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, function_name, count_and_call)

    count_calls(Encoder, "embed", "embedded", lambda arguments: len(arguments["indices"]))
    count_calls(Network, "compute_features", "embedded", lambda arguments: len(arguments["indices"]))
    count_calls(Network, "compute_perturbed_logits", "embedded", lambda arguments: arguments["image_count"])
    count_calls(loop, "train_module", "trained", lambda arguments: 1)
    count_calls(exact, "find_largest_products", "searched", lambda arguments: len(arguments["queries"]))
    return counts


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import Error, expect, sync_playwright

    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(**get_chromium_options(*FAKE_CAMERA_ARGUMENTS))
        except Error as error:
            fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            cause = error.message.splitlines()[0]
            fail_or_skip(f"No Chromium. Install it, or run `playwright install chromium`. ({cause})")
        yield chromium
        chromium.close()


@contextmanager
def manage_tabs(browser):
    """Yield a function that opens isolated pages, and fail on a script error or a request to another host."""
    contexts = []
    script_errors = []
    external_urls = []

    def open_page(**context_options):
        context = browser.new_context(**{"viewport": VIEWPORT} | context_options)
        contexts.append(context)
        page = context.new_page()
        page.add_init_script(DISABLE_ANIMATIONS_SCRIPT)
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        page.allowed = ("data:", "blob:", "file:")  # URL prefixes, to which the caller adds its server's URL

        def record_external_request(request):
            if not request.url.startswith(page.allowed):
                external_urls.append(request.url)

        page.on("pageerror", lambda error: script_errors.append(error))
        page.on("request", record_external_request)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not script_errors
    assert not external_urls


@pytest.fixture
def open_browser_page(browser):
    with manage_tabs(browser) as open_page:
        yield open_page


@pytest.fixture
def browser_page(open_browser_page):
    return open_browser_page()


@pytest.fixture(scope="module")
def shared_browser_page(browser):
    """Yield one page for a module's read-only tests, since a page's first load costs twice as much as later ones."""
    with manage_tabs(browser) as open_page:
        yield open_page()
