"""A run's life in one process. docs/architecture.md tells it whole, under "A run's life".

The user's threads own the `Session`, and append to its `Stream`. One worker thread drains that
through the session's engine. `opening` builds the engine, and `shutdown.closing` ends it.
"""
