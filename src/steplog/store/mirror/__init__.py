"""Keeping a copy of a run in an object store."""
