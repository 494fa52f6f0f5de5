"""The arithmetic of merging, on arrays."""
