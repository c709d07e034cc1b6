"""A workaround for query parameters that Streamlit 1.69 loses when the user presses Back or Forward."""

from urllib.parse import parse_qs

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx


def restore_query_parameters() -> None:
    """After Back or Forward, restore the parameters of the history entry. Call this before any bound widget.

    On a page change, Streamlit deletes the parameter of each bound widget that the browser has not mounted, such as
    one in a popover that was never opened. The widget would then be reset to its default.
    """
    run_context = get_script_run_ctx()
    if run_context is None or not run_context.is_history_navigation:
        return
    query_string = run_context.query_string
    lost_keys = set(parse_qs(query_string)) - set(st.query_params)
    if not lost_keys:
        return
    with run_context.session_state.query_params() as query_params:
        query_params.set_initial_query_params(query_string)
        query_params.populate_from_query_string(query_string)
    # Any update, even an empty one, writes all parameters to the browser's URL.
    st.query_params.update({})
