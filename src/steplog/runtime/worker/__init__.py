"""The worker thread, and what it does for each session."""
