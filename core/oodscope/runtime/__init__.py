"""Infrastructure: errors, logging, threads, processes, progress, memory, the torch device and user plugins."""
