"""A run folder that keeps up with a growing log, for the viewer."""
