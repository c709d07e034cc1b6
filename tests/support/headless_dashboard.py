"""Run dashboard pages in Streamlit's AppTest, without a server or a browser."""

import html
import re
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qs

import streamlit as st
from streamlit.testing.v1 import AppTest

from oodscope import Progress
from oodscope_dashboard import app, components
from oodscope_dashboard.server.study_manager import StudyManager, StudySnapshot

VIEWS_BY_PATH = {app.get_url_path(view): view for view in (*app.VIEWS, *app.UNLISTED_VIEWS)}


def run_script(render):
    render()


def build_finished_manager(results):
    """Return a `StudyManager` whose job has published `results`."""
    study_manager = StudyManager(results.cache_directory)
    study_manager.current_snapshot = StudySnapshot.from_results(results)
    study_manager.background_job = SimpleNamespace(
        finished=threading.Event(), stop_reason=None, partial_snapshots=[], results=results, progress=Progress()
    )
    study_manager.background_job.finished.set()
    return study_manager


class HeadlessSession:
    """One browser session on `results`, or on a `StudyManager`. It records each run's downloads and components."""

    def __init__(self, results=None, study_manager=None, is_owner=True):
        study_manager = study_manager or build_finished_manager(results)
        access = SimpleNamespace(is_owner=lambda cookies: is_owner)
        render = partial(app.render_app, study_manager, access, SimpleNamespace(guest_urls=[]))
        self.app_test = AppTest.from_function(run_script, args=(render,), default_timeout=120)
        self.view = None
        self.downloads = {}
        self.component_data = {}

    def open_url(self, url):
        path, _, query = url.partition("?")
        self.view = VIEWS_BY_PATH[path]
        self.app_test.query_params = parse_qs(query, keep_blank_values=True)
        return self.rerun()

    def rerun(self):
        self.downloads.clear()
        self.component_data.clear()
        with self._patch_frontend():
            self.app_test.run()
        assert not self.app_test.exception
        return self

    def get_notices(self, kind):
        pattern = re.compile(f'<div class="notice {kind}">(.*)</div>', re.DOTALL)
        matches = (pattern.fullmatch(element.proto.body) for element in self.app_test.get("html"))
        return [html.unescape(match[1]) for match in matches if match]

    def download_file(self, file_name):
        return self.downloads[file_name]()

    @contextmanager
    def _patch_frontend(self):
        def record_download(label, create_content, file_name, **settings):
            self.downloads[file_name] = create_content

        def record_component(key, data=None, **settings):
            self.component_data[key] = data

        components.get_component.cache_clear()
        try:
            with (
                mock.patch.object(app, "_render_navigation", return_value=(self.view, {})),
                mock.patch.object(st, "download_button", record_download),
                mock.patch.object(st.components.v2, "component", return_value=record_component),
            ):
                yield
        finally:
            components.get_component.cache_clear()
