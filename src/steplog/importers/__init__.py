"""Other tools' logs as steplog runs. docs/importing.md states the rules and limits."""

from steplog.importers.converting import convert
from steplog.importers.search import find_sources
from steplog.importers.source import Imported, Source, SourceError

__all__ = ["Imported", "Source", "SourceError", "convert", "find_sources"]
