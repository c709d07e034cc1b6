"""Human review of flagged images: verdicts, the review queue, sorting into directories, and refitting."""
