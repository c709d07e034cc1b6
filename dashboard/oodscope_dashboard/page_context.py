"""`PageContext`, the argument of every page's `render` function."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from oodscope import Detector, InvalidInputError, Results
from oodscope.api import ImageSet, Pool, Run, Study
from oodscope_dashboard.display_names import add_detector_titles, build_detector_titles
from oodscope_dashboard.server.study_manager import StudyManager, StudySnapshot


@dataclass(frozen=True)
class PageContext:
    """The study, and the model, seed and pool that are selected in the page header.

    Attributes:
        snapshot: The version of the study that this script run displays.
        run: The selected model and seed.
        pool_name: The selected OOD or audit set, or None if the study has neither.
        study_manager: The object through which a page changes the study, or None for a guest.
        header_controls: The container beside the title, for the page's own controls.
        pages: Every page, by its URL path.
    """

    snapshot: StudySnapshot
    run: Run
    pool_name: str | None
    study_manager: StudyManager | None
    header_controls: DeltaGenerator
    pages: Mapping[str, st.Page]

    @property
    def results(self) -> Results:
        """The study's results."""
        return self.snapshot.results

    @property
    def study(self) -> Study:
        """The parsed study file."""
        return self.results.study

    @property
    def sets(self) -> Mapping[str, ImageSet]:
        """The study's datasets by name."""
        return self.results.sets

    @property
    def model_name(self) -> str:
        """The selected model's name."""
        return self.run.name

    @property
    def seed_count(self) -> int:
        """The number of seeds that the selected model has."""
        return len(self.results.list_seeds(self.model_name))

    @property
    def pool(self) -> Pool:
        """The selected pool, under the selected model and seed."""
        return self.results.pool(self.pool_name, self.model_name, self.run.seed)

    def format_detector(self, detector: Detector | str) -> str:
        """Return the display name of `detector`, which may be a label."""
        label = detector if isinstance(detector, str) else detector.label
        return build_detector_titles(self.study).get(label, label)

    def add_detector_titles(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with the `title` column by which figures name the detectors in its `detector` column."""
        return add_detector_titles(frame, self.study)

    def switch_page(self, url_path: str, **query_parameters: str) -> None:
        """Open the page at `url_path`. Streamlit keeps the query parameters of bound widgets, such as `model`."""
        st.switch_page(self.pages[url_path], query_params=query_parameters)

    def require_ood_pool(self) -> Pool:
        """Return the selected pool, or raise `InvalidInputError` if it is that of an audit set."""
        pool = self.pool
        if not pool.has_ood_labels:
            remedy = "Choose one above." if self.results.list_pool_names("ood") else "Add one on the Data page."
            raise InvalidInputError(
                f'This page needs a set that is known to be OOD, and "{pool.name}" is an audit set. {remedy}'
            )
        return pool
