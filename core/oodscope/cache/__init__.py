"""The content-addressed cache: keys, the store, per-image records and atomic file writes."""
