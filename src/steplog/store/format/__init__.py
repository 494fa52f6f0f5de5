"""What the files of a run folder are and mean, as docs/format.md specifies them."""

from steplog.store.format import pickles  # noqa: F401
