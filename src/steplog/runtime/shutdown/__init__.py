"""How a run ends: by `close`, at exit, or on a signal."""
