"""The run folder: its `format`, and how to `write`, `read` and `mirror` it."""
