"""The provenance of a study's results: package versions, hashes, tuned parameters, warnings and citations."""

import platform
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from oodscope.data.source import compute_file_digest
from oodscope.detectors import Detector, Paper
from oodscope.detectors.external.from_file import get_scores_file
from oodscope.detectors.grid import get_tuned_values
from oodscope.detectors.introspection import get_display_name
from oodscope.detectors.parameters import list_parameters
from oodscope.display.formats import escape_latex
from oodscope.experiment import Run, Workspace
from oodscope.experiment.leakage import describe_leaks
from oodscope.runtime import plugins

_MIN_KEY_WORD_LENGTH = 3
_PACKAGE_NAMES = (
    "oodscope",
    "numpy",
    "scipy",
    "scikit-learn",
    "pillow",
    "faiss-cpu",
    "torch",
    "torchvision",
    "timm",
    "open_clip_torch",
    "pytorch-ood",
)


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that affect results."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGE_NAMES:
        with suppress(PackageNotFoundError):  # Some packages are optional.
            versions[name] = version(name)
    return versions


def build_provenance_record(workspace: Workspace, model: str | None = None) -> dict[str, Any]:
    """Return a JSON record of the environment, the sets, and the runs of `model` (default: all models).

    A file's hash is the first 32 hexadecimal digits of its SHA-256.
    """
    study = workspace.study
    run_records = [_build_run_record(workspace.prepare_run(run.name, run.seed)) for run in workspace.list_runs(model)]
    set_records = {}
    for name, image_set in workspace.sets.items():
        if name != "train" or study.has_train:
            settings = image_set.spec.model_dump(exclude_defaults=True)
            set_records[name] = {**settings, "images": len(image_set), "hash": image_set.content_hash}
    record = {
        "versions": get_package_versions(),
        "platform": platform.platform(),
        "study": {
            "file": study.path and study.path.name,
            "hash": study.digest,
            "preset": study.preset,
            "exact_search": study.use_exact_search,
        },
        "sets": set_records,
        "runs": run_records,
    }
    return to_jsonable_python(record, fallback=repr, inf_nan_mode="null")


def _build_run_record(run: Run) -> dict[str, Any]:
    return {
        "model": run.name,
        "seed": run.seed,
        "settings": run.spec.model_dump(exclude_unset=True, exclude={"seeds"}),
        **run.model.get_provenance(run.seed),
        "detectors": {label: _build_detector_record(run, detector) for label, detector in run.detectors.items()},
        "left_out": run.unsupported_detectors,
    }


def _build_detector_record(run: Run, detector: Detector) -> dict[str, Any]:
    parameters = {parameter.name: parameter.value for parameter in list_parameters(detector)}
    record: dict[str, Any] = {"version": detector.version, "parameters": parameters}
    if scores_file := get_scores_file(detector):
        record["scores"] = compute_file_digest(scores_file)
    if plugins.get_source_files(type(detector)) is not None:
        record["code"] = plugins.compute_code_digest(type(detector))
    if grid := detector.attachments.grid:
        aurocs = run.tuner.evaluate_candidates(detector).tolist()
        record["chosen"] = get_tuned_values(detector)
        record["trials"] = [
            {"parameters": settings, "auroc": None if np.isnan(auroc) else auroc}
            for settings, auroc in zip(grid.list_settings(), aurocs, strict=True)
        ]
    return record


def list_result_warnings(workspace: Workspace) -> list[str]:
    """Return the warnings that qualify a study's results: leaks between its sets, and a preset that is not tuned."""
    warnings = describe_leaks(workspace)
    if workspace.study.preset and not workspace.study.tuning_set_names:
        warnings.append("The study has no [data.tune], so the preset's detectors are not tuned, and fit on train.")
    return warnings


def render_bibtex(detectors: Iterable[Detector]) -> str:
    """Return one BibTeX entry per paper of `detectors`, each preceded by a comment that names its detectors."""
    papers_by_title: dict[str, Paper] = {}
    names_by_paper: dict[Paper, list[str]] = {}
    for detector in detectors:
        if detector.paper:
            paper = papers_by_title.setdefault(detector.paper.title.lower(), detector.paper)
            names_by_paper.setdefault(paper, []).append(get_display_name(detector))
    entries: dict[str, str] = {}
    for paper, detector_names in names_by_paper.items():
        citation_key = _build_citation_key(paper)
        while citation_key in entries:
            citation_key += "b"
        # BibTeX has no comment syntax, and would parse an @ as the start of an entry.
        comment = escape_latex(", ".join(detector_names)).replace("@", " at ")
        entries[citation_key] = f"% {comment}\n{_render_entry(citation_key, paper)}"
    return "\n".join(entries.values())


def _split_ascii_words(text: str) -> list[str]:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.findall(r"[a-z0-9]+", ascii_text.lower())


def _build_citation_key(paper: Paper) -> str:
    """Join the first word of the authors, the year, and the title's first word of at least three characters."""
    author_words = _split_ascii_words(paper.authors)
    title_words = [word for word in _split_ascii_words(paper.title) if len(word) >= _MIN_KEY_WORD_LENGTH]
    return "".join([*author_words[:1], str(paper.year), *title_words[:1]])


def _render_entry(citation_key: str, paper: Paper) -> str:
    authors = re.sub(r",? et al\.?$", " and others", paper.authors)
    authors = authors.replace(", and ", ", ").replace(", ", " and ")
    fields = {
        "author": escape_latex(authors),
        "key": "" if authors else escape_latex(paper.title),  # BibTeX sorts by this field if there is no author.
        "title": f"{{{escape_latex(paper.title)}}}",
        "booktitle": escape_latex(paper.venue),
        "year": paper.year,
        "url": paper.url,
    }
    entry_type = "inproceedings" if paper.venue and authors else "misc"
    field_lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items() if value)
    return f"@{entry_type}{{{citation_key},\n{field_lines}}}\n"
