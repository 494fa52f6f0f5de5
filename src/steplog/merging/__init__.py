"""Steps, windows, groups and totals from the ranks' messages. No threads, clocks or I/O.

Each rank's `folder.Folder` turns what it logs into messages; rank 0's `ledger.Ledger` turns all
ranks' messages into rows and answers.
"""
