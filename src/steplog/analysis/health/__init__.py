"""Whether a run is well, and if not, what happened first."""
