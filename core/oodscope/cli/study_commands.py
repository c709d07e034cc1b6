"""The commands that create, compute and serve a study. A command's docstring is its `--help` text."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli.console import write_stdout
from oodscope.cli.options import CacheDirectory, Host, OpenBrowser, Port, StudyFile

logger = logging.getLogger(__name__)

BasePath = Annotated[
    str,
    typer.Option(metavar="PREFIX", help="The URL path under which a proxy serves the dashboard.", show_default=False),
]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host", metavar="NAME", help="The host name of a proxy in front of the dashboard. Repeatable."
    ),
]


def run_demo(
    directory: Annotated[Path, typer.Argument(help="Where to write the study and its images.")] = Path("oodscope-demo"),
    photos: Annotated[
        bool, typer.Option("--photos", help="Use colour photos and the default model, both of which are downloaded.")
    ] = False,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Delete the trained weights, and train the models again.")
    ] = False,
    port: Port = None,
    host: Host = "127.0.0.1",
    base_path: BasePath = "",
    allowed_hosts: AllowedHosts = None,
    open_browser: OpenBrowser = True,
    cache: CacheDirectory = None,
) -> None:
    """Write and run the demo study, and open the dashboard."""
    from oodscope.api import delete_trained_weights, write_demo

    study = write_demo(directory, photos=photos)
    if retrain:
        delete_trained_weights(study, cache)
    serve_dashboard(study, port, host, base_path, allowed_hosts, open_browser, cache)


def create_study(
    study: StudyFile,
    train: Annotated[str, typer.Option(metavar="PATH", help="In-distribution (ID) training images.")],
    id_path: Annotated[
        str | None, typer.Option("--id", metavar="PATH", help="Held-out ID images. Default: a split of --train.")
    ] = None,
    ood: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="A set of OOD images to evaluate on. Repeatable.")
    ] = None,
    audit: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="A set of unlabelled images to audit. Repeatable.")
    ] = None,
    backbone: Annotated[str | None, typer.Option(help="A frozen backbone to use instead of the default model.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The backbone's input resolution, in pixels.")] = None,
) -> None:
    """Write a commented study file. Never overwrites one."""
    from oodscope.api import write_study

    write_study(study, train, id_path, ood or [], audit or [], backbone, image_size)
    logger.info(f"Wrote {study}. Open it with `oodscope show`.")


def run_study(
    study: StudyFile,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Embed and train on this Ray cluster.")] = None,
    cache: CacheDirectory = None,
) -> None:
    """Precompute everything that the dashboard shows."""
    from oodscope.api import open_study

    open_study(study, cache).run(ray)
    logger.info("Everything is computed.")


def serve_dashboard(
    study: Annotated[
        Path | None, typer.Argument(help="The study's TOML file. Without one, a start page creates it.")
    ] = None,
    port: Port = None,
    host: Host = "127.0.0.1",
    base_path: BasePath = "",
    allowed_hosts: AllowedHosts = None,
    open_browser: OpenBrowser = True,
    cache: CacheDirectory = None,
) -> None:
    """Serve the dashboard, and compute what the cache lacks."""
    from oodscope.api import open_study

    results = open_study(study, cache) if study else None
    # Streamlit is slow to import, so an invalid study is reported first.
    from oodscope_dashboard.server.main import serve

    serve(results, cache, host, port, open_browser, base_path, allowed_hosts or [])


def show_cache(
    study: StudyFile,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the entries that no study sharing this cache uses.")
    ] = False,
    cache: CacheDirectory = None,
) -> None:
    """Print the cache's size by stage."""
    from oodscope.api import measure_cache, render_table

    usage = measure_cache(study, cache, prune=prune)
    if prune:
        logger.info(f"Freed {usage.freed_bytes / 1e6:,.1f} MB.")
    write_stdout(render_table(usage.sizes, "text"))
