"""A run's life in one process. docs/architecture.md has the longer account.

Opening. `Run` makes a `Session` from a `Plan`. As soon as the rank is known, which is at once
except in a spawned child that has no process group yet, `opening` builds the engine: a `Leader`
with its `Outlet` on rank 0, and a `Follower` elsewhere.

| Thread             | Owns                                                | Lives              |
|--------------------|-----------------------------------------------------|--------------------|
| the user's         | `Session`, `Book`s, `Scope`s; appends to `Stream`   |                    |
| `steplog`          | every engine: reducer, link, ledger, outlet         | while any is open  |
| `steplog-store`    | one attempt's files                                 | rank 0             |
| `steplog-sigterm`  | waiting for SIGTERM, beside one sleeping shell      | while any is open  |
| `steplog-progress` | drawing the progress display                        | rank 0, if shown   |
| `steplog-health`   | reading the system's figures, as a driver may hang  | during each sample |

Each further logger has a thread, and so has a mirror. Threads for opening, sealing and printing
come and go. None of them ever needs a lock that a thread of the user's can hold.

Closing. `shutdown.closing` has the order, for each way of ending.
"""
