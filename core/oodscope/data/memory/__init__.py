"""Sets that are Python objects. `capture.capture_set` copies one, so that later changes to it have no effect."""
