"""The Streamlit script that `page_latency` serves as its baseline: one `st.plotly_chart` and one select box."""

import sys

import pandas as pd
import plotly.express as px
import streamlit as st

points = st.cache_resource(pd.read_parquet)(sys.argv[1])
color_column = st.selectbox("Colour by", ["set", "score"])
st.plotly_chart(px.scatter(points, "x", "y", color=color_column), key="map", on_select="rerun")
