"""A dashboard server that computes only the scores and the pages that a test opens."""

from functools import partial
from unittest import mock

from benchmarks.support import dashboard_driver
from support.processes import fork_python


def _fork_server(arguments, cwd, log_path):
    _, _, *command = arguments  # ["-m", "oodscope", *command]
    return fork_python(["-c", f"import {__name__} as server; server.main()", *command], cwd, log_path)


start_server_process = partial(dashboard_driver.start_server_process, start_process=_fork_server)
serve_dashboard = partial(dashboard_driver.serve_dashboard, start_process=_fork_server)


def main():
    from oodscope import Results
    from oodscope.cli import main as cli
    from oodscope_dashboard.server import study_manager

    build_plan = Results.plan

    def build_plan_without_pages(results, pages=True, model=None):
        return build_plan(results, pages=False, model=model)

    with mock.patch.object(Results, "plan", build_plan_without_pages), mock.patch.object(study_manager, "warm_up"):
        cli.main()
