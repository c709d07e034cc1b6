"""Are an OOD image's nearest neighbours also OOD, and an ID image's also ID? The typicality detectors assume so."""

import pandas as pd
import streamlit as st

from oodscope import analysis
from oodscope.api import Pool
from oodscope_dashboard import figures
from oodscope_dashboard.components.chart import render_chart
from oodscope_dashboard.components.gallery import render_pool_gallery
from oodscope_dashboard.page_context import PageContext
from oodscope_dashboard.widgets.tables import render_downloadable_table
from oodscope_dashboard.widgets.url_state import select_integer

TITLE = "Neighbour purity"
_DEFAULT_K = 10
_COLUMN_TITLES = {"ood": "OOD set", "id_ood": "ID-OOD %", "ood_ood": "OOD-OOD %"}


def render(context: PageContext) -> None:
    """Display the neighbour purity at the selected K and against K, and the images with the least pure neighbours."""
    pool = context.require_ood_pool()
    purity_by_k = analysis.purity(context.results, context.model_name, context.run.seed)
    max_k = pool.find_neighbors().shape[1]
    selected_k_column, all_k_column = st.columns(2)
    with selected_k_column:
        table_slot = st.container()
        k = select_integer("Neighbours (K)", "k", 1, max_k, min(_DEFAULT_K, max_k))
        table = purity_by_k.loc[purity_by_k["k"] == k, list(_COLUMN_TITLES)].rename(columns=_COLUMN_TITLES)
        with table_slot:
            render_downloadable_table(table, "purity", k=k, model=context.model_name, seed=context.run.seed)
    with all_k_column:
        render_chart(figures.purity(purity_by_k), "purity-by-k")
        st.caption("Solid: neighbours of OOD images (OOD-OOD %). Dashed: neighbours of ID images (ID-OOD %).")

    purity_by_image = analysis.purity_by_image(pool, k)
    with selected_k_column:
        render_chart(figures.purity_distribution(purity_by_image), "purity-distribution")
    id_column, ood_column = st.columns(2)
    with id_column:
        _render_least_pure_images(pool, purity_by_image, is_ood=False)
    with ood_column:
        _render_least_pure_images(pool, purity_by_image, is_ood=True)


def _render_least_pure_images(pool: Pool, purity_by_image: pd.DataFrame, is_ood: bool) -> None:
    def format_caption(pool_index: int) -> str:
        return f"{purity_by_image['ood_share'][pool_index]:.0%}"

    role_title = "OOD" if is_ood else "ID"
    st.markdown(f"**Least pure {role_title} images**, with their percentage of OOD neighbours")
    rows = purity_by_image[purity_by_image["is_ood"] == is_ood]
    ranked_indices = rows.sort_values("impurity", ascending=False, kind="stable").index
    render_pool_gallery(pool, ranked_indices, f"impure-{role_title.lower()}", format_caption, per_page=14)
