"""Plumbing that every package may use. Nothing here knows of runs, ranks or meters."""
