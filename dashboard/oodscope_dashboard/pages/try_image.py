"""Score your own image, then distort it to see how the scores change. It stays in memory, and only you see it."""

from itertools import batched
from typing import NamedTuple

import streamlit as st
from PIL import Image

from oodscope import OodscopeError, analysis
from oodscope.api import (
    check_has_network,
    decode_upload,
    distort_image,
    encode_image,
    select_evenly_spaced_indices,
    to_data_url,
)
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.components.gallery import build_distance_captions, render_pool_gallery, render_set_gallery
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.common import render_notice
from oodscope_dashboard.widgets.heatmaps import render_heatmap_image, render_heatmap_toggle


class _SliderSettings(NamedTuple):
    """The positional arguments of `st.slider` after its label."""

    minimum: float
    maximum: float
    default: float
    step: float


TITLE = "Try an image"
_DISPLAY_SIDE_PIXELS = 512
_MAX_PROJECTION_POINTS = 20_000
_NEIGHBOR_COUNT = 50
_NEIGHBOR_GALLERY_LAYOUT = {"per_page": 8, "tile_width": 88}
_UPLOAD_CONTENT_KEY = "_upload_content"
# The keys are the keyword arguments of `distort_image`.
_DISTORTION_SLIDERS = {
    "blur": _SliderSettings(0.0, 10.0, default=0.0, step=0.5),
    "noise": _SliderSettings(0, 100, default=0, step=5),
    "rotation": _SliderSettings(-180, 180, default=0, step=5),
    "brightness": _SliderSettings(0.0, 3.0, default=1.0, step=0.1),
}


def render(context: PageContext) -> None:
    """Display the scores, neighbours and UMAP coordinates of an upload, or of an ID image until there is one."""
    pool = context.pool
    check_has_network(pool.run)
    image_column, score_column, neighbor_column = st.columns(3)
    with image_column:
        with st.container(horizontal=True):
            uses_camera = st.toggle("Use the camera", key="camera")
            shows_heatmap = render_heatmap_toggle(pool.run)
        upload = _select_upload(uses_camera)
        image_slot = st.container()
        distortions = _select_distortions()
    with image_slot:
        try:
            original_image = pool.id_set.load_image(0) if upload is None else decode_upload(pool, upload)
        except OodscopeError as error:
            render_notice(str(error), "error")
            return
        image = distort_image(original_image, **distortions)
        subject = analysis.Subject.of_picture(pool, image)
        if shows_heatmap:
            render_heatmap_image(subject, image)
        else:
            _render_private_image(image)
        source_name = "An ID image" if upload is None else "Your image"
        render_notice(f"{source_name}. Prediction: {subject.prediction or 'none'}", "plain")
    with score_column:
        render_chart(figures.percentiles(context.add_detector_titles(subject.percentiles())), "percentiles")
    with neighbor_column:
        _render_neighbor_galleries(subject)
    _render_projection(subject)


def _render_private_image(image: Image.Image) -> None:
    """Display `image` as a data URL, since `st.image` would serve it at a URL that other visitors could request."""
    data_url = to_data_url(encode_image(image, _DISPLAY_SIDE_PIXELS))
    st.html(f'<img class="uploaded-image" alt="The image being scored" src="{data_url}">')


def _render_neighbor_galleries(subject: analysis.Subject) -> None:
    pool = subject.pool
    training_neighbors = subject.training_neighbors(_NEIGHBOR_COUNT)
    pool_neighbors = subject.pool_neighbors(_NEIGHBOR_COUNT)
    st.markdown("**Nearest training images**, with their cosine distance")
    captions = build_distance_captions(training_neighbors)
    render_set_gallery(
        pool.run, "train", training_neighbors.index, "training-neighbors", captions, **_NEIGHBOR_GALLERY_LAYOUT
    )
    st.markdown("**Nearest pool images**")
    captions = build_distance_captions(pool_neighbors)
    render_pool_gallery(pool, pool_neighbors.index, "pool-neighbors", captions, **_NEIGHBOR_GALLERY_LAYOUT)


def _render_projection(subject: analysis.Subject) -> None:
    pool = subject.pool
    with st.spinner("Computing the UMAP projection", show_time=True):
        points = pool.coordinates
        subject_point = subject.estimate_coordinates()
    indices = select_evenly_spaced_indices(pool, _MAX_PROJECTION_POINTS)
    figure = figures.image_map(pool.images.iloc[indices], points[indices], star=subject_point, height=400)
    figure.update_layout(hovermode=False)
    render_chart(figure, "projection")


def _select_distortions() -> dict[str, float]:
    """Display the distortion sliders and return their values, which persist across pages like the upload."""
    values = {}
    for slider_row in batched(_DISTORTION_SLIDERS.items(), 2, strict=True):
        with st.container(horizontal=True):
            for name, settings in slider_row:
                values[name] = st.slider(name.title(), *settings, key=name, persist_state="session")
    defaults = {name: settings.default for name, settings in _DISTORTION_SLIDERS.items()}
    st.button("Reset the sliders", on_click=st.session_state.update, args=(defaults,), disabled=values == defaults)
    return values


def _select_upload(uses_camera: bool) -> bytes | None:
    """Display the file or camera input, and return the most recent upload's content.

    The content is copied to the session state, since Streamlit discards an upload when the user leaves the page.
    """
    state = st.session_state

    def store_upload(widget_key: str) -> None:
        file = state[widget_key]
        state[_UPLOAD_CONTENT_KEY] = file.getvalue() if file else None

    if uses_camera:
        widget_file = st.camera_input(
            "Take a photo", key="photo", on_change=store_upload, args=("photo",), label_visibility="collapsed"
        )
    else:
        widget_file = st.file_uploader(
            "Upload an image", key="upload", on_change=store_upload, args=("upload",), label_visibility="collapsed"
        )
    if state.get(_UPLOAD_CONTENT_KEY) is not None and not widget_file:
        st.button("Discard my image", on_click=state.pop, args=(_UPLOAD_CONTENT_KEY,))
    return state.get(_UPLOAD_CONTENT_KEY)
