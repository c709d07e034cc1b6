"""The entry point of the `oodscope` command: its subcommands, and its exit statuses."""

import logging
import sys
from typing import Annotated

import typer

from oodscope import OodscopeError
from oodscope.cli import audit_commands, evaluation_commands, study_commands
from oodscope.cli.console import discard_output, write_stdout

logger = logging.getLogger(__name__)

ERROR_STATUS = 2
BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, which a shell reports for any program whose reader has exited.

app = typer.Typer(
    help="Compare out-of-distribution (OOD) image detectors, and audit the images that they flag.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("demo")(study_commands.run_demo)
app.command("new")(study_commands.create_study)
app.command("run")(study_commands.run_study)
app.command("show")(study_commands.serve_dashboard)
app.command("table")(evaluation_commands.print_table)
app.command("compare")(evaluation_commands.compare_detectors)
app.command("select")(evaluation_commands.select_detector)
app.command("export")(evaluation_commands.export_scores)
app.command("audit")(audit_commands.audit_images)
app.command("check")(audit_commands.check_dataset)
app.command("sort")(audit_commands.sort_images)
app.command("refit")(audit_commands.refit_study)
app.command("guard")(audit_commands.save_guard)
app.command("report")(evaluation_commands.export_report)
app.command("cache")(study_commands.show_cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        write_stdout(f"oodscope {version('oodscope')}\n")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that precede a subcommand. Their callbacks do the work."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    try:
        _run_command()
    except BrokenPipeError:
        discard_output(sys.stdout)
        discard_output(sys.stderr)
        sys.exit(BROKEN_PIPE_STATUS)


def _run_command() -> None:
    try:
        app()
    except SystemExit as exit_request:
        # Typer turns a broken pipe into status 1, which is reserved for --fail-on and --fail-above.
        if isinstance(exit_request.__context__, BrokenPipeError):
            raise exit_request.__context__ from None
        raise
    except OodscopeError as error:
        logger.error(f"Error: {error}")
        sys.exit(ERROR_STATUS)
    except MemoryError as error:
        logger.error(f"Error: out of memory. {error} Give the largest sets a `limit`.")
        sys.exit(ERROR_STATUS)
