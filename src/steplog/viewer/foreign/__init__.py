"""Other tools' logs as rows of the run table."""
