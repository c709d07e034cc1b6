"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.", show_default=False)]
NewDirectory = Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The output directory, which must be new.")]
CacheDirectory = Annotated[
    Path | None, typer.Option(help="The cache directory. Default: OODSCOPE_CACHE, or cache/ beside the study file.")
]
ModelName = Annotated[str | None, typer.Option(help="The name of one of the study's models.")]
Seed = Annotated[int | None, typer.Option(help="One of the model's seeds. Default: the first.")]
DetectorLabel = Annotated[str | None, typer.Option(help="A detector's label, such as msp or knn-distance(k=5).")]
FalseAlarmRate = Annotated[
    float | None, typer.Option(help="The false positive rate: the fraction of ID images flagged. Default: 0.05.")
]
TableFormat = Annotated[
    Literal["text", "markdown", "latex", "csv", "json"], typer.Option("--format", help="The output format.")
]
RowFormat = Annotated[Literal["text", "csv", "json"], typer.Option("--format", help="The output format.")]
Port = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The port to listen on. Default: the first free one from 8501.")
]
Host = Annotated[
    str, typer.Option(help="The address to listen on. Unless it is loopback, a read-only guest link is printed too.")
]
OpenBrowser = Annotated[bool, typer.Option("--open/--no-open", help="Open the dashboard in a browser.")]
