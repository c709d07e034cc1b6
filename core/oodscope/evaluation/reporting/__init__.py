"""Formatted metrics tables, score exports, provenance records and citations."""
