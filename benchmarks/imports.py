"""Wall time of `import steplog`, beside `import numpy`.

A bare interpreter times the one statement. A first import, not counted, caches the bytecode. Since
imports are quick and noisy, there are three times as many repeats as elsewhere.
"""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from benchmarks.processes import Failed, Figures, environment, medians
from benchmarks.table import Row

PROGRAM = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def _import(module: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", PROGRAM.format(module)]
        done = subprocess.run(command, env=environment(folder), capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"import {module} exited with {done.returncode}:\n{done.stderr}")
    return {"ms": float(done.stdout) * 1e3}


def rows(options: Namespace) -> Iterator[Row]:
    _import("steplog")
    ways = {module: partial(_import, module) for module in ("steplog", "numpy")}
    got = medians(ways, 3 * options.repeats)
    ours, theirs = got["steplog"]["ms"], got["numpy"]["ms"]
    yield Row("import steplog", ours, "ms", ("import numpy", theirs))
    yield Row("above import numpy", ours - theirs, "ms", at_most=100)
