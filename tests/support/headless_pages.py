"""Readers of what a `HeadlessSession` displays, and actions on its widgets."""

import io
import json
import re

import pandas as pd

JOB_TIMEOUT_SECONDS = 120


def wait_for_job(study_manager):
    assert study_manager.background_job.finished.wait(JOB_TIMEOUT_SECONDS)


def get_traces(session, chart_name):
    return json.loads(session.component_data[chart_name]["figure"])["data"]


def get_legend_names(session, chart_name):
    return [trace["name"] for trace in get_traces(session, chart_name) if trace["name"]]


def get_tile_locations(session, gallery_name):
    return [(tile["set"], tile["index"]) for tile in session.component_data[gallery_name]["tiles"]]


def get_html_text(session):
    """Return the text of all HTML elements, with the tags replaced by single spaces."""
    markup = " ".join(element.proto.body for element in session.app_test.get("html"))
    return " ".join(re.sub(r"<[^>]*>", " ", markup).split())


def read_metric_table(session):
    """Return the cell texts of the Overview's table, with a row for each detector."""
    (markup,) = (element.proto.body for element in session.app_test.get("html") if "<table>" in element.proto.body)
    headings, *rows = (re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in re.findall(r"<tr.*?</tr>", markup))
    return pd.DataFrame(rows, columns=headings).set_index("Detector")


def download_csv(session, file_name):
    return pd.read_csv(io.StringIO(session.download_file(file_name)))


def get_button_labels(session):
    return [button.label for button in session.app_test.button]


def find_button(session, label):
    return next(button for button in session.app_test.button if button.label == label)


def click_button(session, label):
    find_button(session, label).click()
    return session.rerun()


def set_widget(session, widget_type, key, value):
    getattr(session.app_test, widget_type)(key=key).set_value(value)
    return session.rerun()
