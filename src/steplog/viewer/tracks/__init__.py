"""Bounded summaries of series, which follow their runs."""
