"""One reader for each dataset format. `locate.open_source` selects the reader for a set."""
