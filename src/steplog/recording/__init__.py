"""`log_*`, groups and `Run`: the training thread's side, and the worker that serves it."""
