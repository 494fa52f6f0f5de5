"""Reading a run, also while it is being written. All readers ask a `snapshot.Snapshot`."""
