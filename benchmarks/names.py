"""CPU time of a step with 100, 1,000 and 10,000 names.

Each size logs 300,000 floats with `log_dict`. The figure is the whole process's CPU time, from
after a first step, which declares the names, until `flush()` has the rows on disk. Time is taken to
be linear if a name costs at most 1.5 times what it does among 100. Ten series are read back.
"""

import gc
import time
from argparse import Namespace
from collections.abc import Iterator

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row

COUNTS = (100, 1_000, 10_000)
VALUES = 300_000


def with_names(count: int) -> Figures:
    table = workload.values(1 + VALUES // count, count)
    first, *prepared = workload.as_dicts(table)
    gc.freeze()
    with sl.Run("run") as run:
        sl.log_dict(first)
        run.step()
        run.flush()
        spent = time.process_time()
        for row in prepared:
            sl.log_dict(row)
            run.step()
        run.flush()
        spent = time.process_time() - spent
    workload.check_stored(table, every=count // 10)
    return {"step": spent / len(prepared) * 1e3, "name": spent / VALUES * 1e9}


def rows(options: Namespace) -> Iterator[Row]:
    got = medians({count: fresh(with_names, count) for count in COUNTS}, options.repeats)
    for count in COUNTS:
        yield Row(f"{count:,} names, a step", got[count]["step"], "ms")
    peer = (f"among {COUNTS[0]}", got[COUNTS[0]]["name"])
    for count in COUNTS[1:]:
        yield Row(f"{count:,} names, a name", got[count]["name"], "ns", peer, ratio_at_most=1.5)
