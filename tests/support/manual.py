"""Read and run the code blocks of the manual."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.processes import run_forked_python

ROOT = Path(__file__).parents[2]


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL)


def run_block_in_subprocess(language, code, directory):
    """Run a Python or shell block as a user does, in a new interpreter."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
    subprocess.run(command, cwd=directory, env=environment, check=True)


def run_block_forked(language, code, directory):
    """Run a Python block, or a shell block of `oodscope ARGUMENTS [> FILE]` lines, in forked processes."""
    if language == "python":
        print(_capture_output(["-c", code], directory), end="")
        return
    for line in code.splitlines():
        command, _, output_name = line.partition(" > ")
        output = _capture_output(["-m", *shlex.split(command)], directory)
        if output_name:
            (directory / output_name).write_text(output, "utf-8")
        else:
            print(output, end="")


def run_code_blocks(code_blocks, directory, run_block=run_block_forked):
    """Save each block whose first line is a file name in a comment, and pass the other blocks to `run_block`."""
    for language, code in code_blocks:
        if file_name_match := re.match(r"# (\S+\.\w+)\n", code):
            (directory / file_name_match[1]).write_text(code, "utf-8")
        else:
            run_block(language, code, directory)


def _capture_output(python_arguments, directory):
    process = run_forked_python(*python_arguments, cwd=directory)
    assert process.returncode == 0, process.stderr
    return process.stdout
