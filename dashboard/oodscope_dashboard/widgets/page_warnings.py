"""Warnings about a page's results, which every download from that page repeats."""

import streamlit as st

_WARNINGS_KEY = "_page_warnings"


def reset_page_warnings() -> None:
    """Start a new list for this script run. The previous run's download buttons keep the old list."""
    st.session_state[_WARNINGS_KEY] = []


def get_page_warnings() -> list[str]:
    """Return this script run's mutable list, which also receives the warnings that are displayed later in the run."""
    return st.session_state[_WARNINGS_KEY]
