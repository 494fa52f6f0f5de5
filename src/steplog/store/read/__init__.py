"""Reading a run, also while it is being written."""
