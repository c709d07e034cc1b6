"""The server side of the Explorer. Its routes bypass Streamlit, so that a selection needs no rerun."""
