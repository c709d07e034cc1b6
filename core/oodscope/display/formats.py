"""Formatting of numbers and tables as text, Markdown, LaTeX, CSV and JSON, with users' text escaped in each format."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from oodscope.runtime.logs import replace_control_characters

TableFormat = Literal["text", "markdown", "latex", "csv", "json"]

_LATEX_SPECIAL_CHARACTERS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
# Each entry is a character followed by its math-mode command. Method names often contain these characters, and
# pdfLaTeX rejects them, although it accepts accented Latin letters.
_LATEX_MATH_SYMBOLS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta κkappa λlambda μmu νnu ξxi πpi ρrho σsigma τtau φvarphi "
    "χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΠPi ΣSigma ΦPhi ΨPsi ΩOmega ≤le ≥ge"
)
_LATEX_ESCAPES = _LATEX_SPECIAL_CHARACTERS | {entry[0]: f"$\\{entry[1:]}$" for entry in _LATEX_MATH_SYMBOLS.split()}


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, with a plural "s" unless `count` is 1, as in "1,200 images"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_distance(distance: float) -> str:
    """Format `distance` with three significant digits and no exponent.

    It is first rounded to six decimal places, so that the rounding error between two duplicates is displayed as 0.
    """
    rounded_distance = round(float(distance), 6)
    return np.format_float_positional(abs(rounded_distance), precision=3, fractional=False, trim="-")


def format_p_value(p_value: float) -> str:
    """Format `p_value` with three decimal places, or as "< 0.001"."""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", _collapse_whitespace(text))


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX's special characters and Greek letters replaced by commands."""
    return _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))


def _collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace in `text` with one space, and each remaining control character with "?"."""
    return replace_control_characters(" ".join(text.split()))


ESCAPE_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "text": replace_control_characters,
    "markdown": escape_markdown,
    "latex": escape_latex,
}


def to_csv(frame: pd.DataFrame, header: bool = True) -> str:
    """Return `frame` as CSV, escaped against formula injection, with a row of column names if `header` is true."""
    column_names = _escape_formulas(pd.Series(frame.columns, dtype="str")).tolist()
    if len(frame):
        frame = frame.apply(lambda column: _escape_formulas(column) if is_string_dtype(column) else column)
    return frame.to_csv(index=False, header=column_names if header else False, lineterminator="\n")


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each of `cells` that a spreadsheet would evaluate as a formula."""
    has_formula_prefix = cells.str.match(r"\s*[=+\-@]|[\t\r]")
    is_number = cells.str.fullmatch(r"[+-]?\d+(?:\.\d+)?")
    return cells.mask(has_formula_prefix & ~is_number, "'" + cells)


def render_table(frame: pd.DataFrame, table_format: TableFormat, warning: str = "") -> str:
    """Render `frame` in `table_format`.

    Text, Markdown and LaTeX round floats to four significant digits and put `warning` in a footnote. CSV and JSON keep
    the precision and put `warning` in a last column.
    """
    if warning and table_format in ("csv", "json"):
        frame = frame.assign(warning=warning)
    if table_format == "csv":
        return to_csv(frame)
    if table_format == "json":
        return frame.to_json(orient="records", indent=2, double_precision=15, date_format="iso") + "\n"
    escape_text = ESCAPE_FUNCTIONS[table_format]

    def format_cell(cell: object) -> str:
        if pd.isna(cell) is True:  # `isna` returns an array for a cell that holds a list
            return ""
        return f"{cell:.4g}" if isinstance(cell, float) else escape_text(str(cell))

    header = [escape_text(str(name)) for name in frame.columns]
    rows = [[format_cell(cell) for cell in row] for row in frame.itertuples(index=False)]
    return render_grid(header, rows, table_format) + render_footnotes([warning], table_format)


def render_footnotes(notes: Sequence[str], table_format: TableFormat) -> str:
    """Render the non-empty `notes` as lines below a table: comments in LaTeX, and paragraphs in Markdown."""

    def render_note(note: str) -> str:
        if table_format == "latex":
            return f"% {_collapse_whitespace(note)}\n"
        if table_format == "markdown":
            return f"\n{escape_markdown(note)}\n"
        return f"{replace_control_characters(note)}\n"

    return "".join(render_note(note) for note in notes if note)


def render_grid(
    header: list[str],
    rows: list[list[str]],
    table_format: TableFormat,
    section_starts: Sequence[int] = (),
    column_groups: Sequence[str] = (),
) -> str:
    """Lay out cells that are already formatted and escaped.

    Args:
        header: The name of each column.
        rows: The cells of each row.
        table_format: "text", "markdown" or "latex".
        section_starts: The indices of the rows above which LaTeX draws a rule.
        column_groups: An upper heading for each column. LaTeX merges equal adjacent headings.
    """
    from tabulate import tabulate

    if table_format == "latex":
        return _render_latex_grid(header, rows, section_starts, column_groups)
    if any(column_groups):
        separator = " " if table_format == "markdown" else "\n"
        header = [f"{group}{separator}{name}".strip(" ") for group, name in zip(column_groups, header, strict=True)]
    tabulate_format = "pipe" if table_format == "markdown" else "simple"
    return tabulate(rows, header, tabulate_format, disable_numparse=True) + "\n"


def _render_latex_grid(
    header: list[str], rows: list[list[str]], section_starts: Sequence[int], column_groups: Sequence[str]
) -> str:
    alignments = "l" * len(header)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    if any(column_groups):
        lines += _render_latex_column_groups(column_groups)
    lines += [_render_latex_row(header), r"\midrule"]
    for row_index, cells in enumerate(rows):
        if row_index in section_starts:
            lines.append(r"\midrule")
        lines.append(_render_latex_row(cells))
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _render_latex_column_groups(column_groups: Sequence[str]) -> list[str]:
    """Return two lines: a row with one cell per run of equal `column_groups`, and the rules below those cells."""
    cells = []
    rules = []
    first_column = 1
    for heading, columns in groupby(column_groups):
        column_count = len(list(columns))
        last_column = first_column + column_count - 1
        cells.append(rf"\multicolumn{{{column_count}}}{{c}}{{{heading}}}")
        if heading:
            rules.append(rf"\cmidrule(lr){{{first_column}-{last_column}}}")
        first_column = last_column + 1
    return [_render_latex_row(cells), " ".join(rules)]


def _render_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
