"""Shares a source's points out among attempts, one for each time that training started again.

A restart is declared by the source, or guessed from the steps. The rules, a file for each:

- `guessing`: steps that go back are a restart only if the rest of the log (`witnesses`) agrees.
- `counting`: a step that starts again in each epoch, or that stays 0, is counted through.
- `splitting`: a guessed restart hides only what a series has itself gone back over.
- `jobs`: the way in for every source. The files that one job wrote at once count as one.
"""

from steplog.importers.restarts.splitting import split

__all__ = ["split"]
