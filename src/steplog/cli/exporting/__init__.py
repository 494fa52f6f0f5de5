"""`steplog export`: the points of runs, or the rows of the tables that they logged."""

from steplog.cli.exporting.points import export_runs

__all__ = ["export_runs"]
