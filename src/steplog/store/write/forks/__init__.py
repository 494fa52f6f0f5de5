"""A fork's copy of its parent's history: what belongs to it, writing it, and its thread."""
