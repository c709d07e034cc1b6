"""The dashboard of oodscope: its server, pages, figures and HTML report."""
