"""The `steplog` command. docs/cli.md is its manual."""

from steplog.cli.app import main

__all__ = ["main"]
