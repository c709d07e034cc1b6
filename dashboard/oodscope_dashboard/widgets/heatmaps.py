"""The toggle that enables anomaly heatmaps, and the display of one."""

from functools import partial

import streamlit as st
from PIL import Image

from oodscope.analysis import Subject
from oodscope.api import (
    Run,
    calibrate_anomaly_maps,
    get_heatmap_calibration_id,
    is_calibrated,
    render_subject_heatmap,
    supports_anomaly_maps,
    to_data_url,
)
from oodscope_dashboard.server.image_routes import PREVIEW_SIDE_PIXELS
from oodscope_dashboard.widgets.common import render_notice, run_with_progress


def render_heatmap_toggle(run: Run) -> bool:
    """Display the toggle if `run` supports heatmaps, and return its value. If it is on, calibrate them first."""
    if not supports_anomaly_maps(run):
        return False
    help_text = "Highlights the regions that differ from every training image. The first use takes about a minute."
    # Each model has its own toggle state, so that selecting another model starts no calibration.
    if not st.toggle("Heatmap", key=f"heatmap-{get_heatmap_calibration_id(run)}", help=help_text):
        return False
    if not is_calibrated(run):
        run_with_progress(partial(calibrate_anomaly_maps, run), "Calibrating the heatmaps")
    return True


def render_heatmap_image(subject: Subject, image: Image.Image) -> None:
    """Display `image` with the heatmap of `subject`. It is a data URL, since an upload must have no server URL."""
    heatmap = render_subject_heatmap(subject, image, PREVIEW_SIDE_PIXELS)
    data_url = to_data_url((heatmap.content, heatmap.media_type))
    st.html(f'<img class="heatmap" alt="The image with its heatmap" src="{data_url}">')
    render_notice(heatmap.description, "plain")
