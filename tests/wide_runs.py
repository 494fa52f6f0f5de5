"""Runs of many series, written quickly from a table."""

import numpy as np

from steplog._base.settings import DEFAULT
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer


def write_table(path, series, settings=DEFAULT):
    """`series` maps each name to its values at steps 1, 2 and so on."""
    names, table = list(series), np.column_stack(list(series.values())).astype(float)
    writer = Writer(
        str(path), name=None, config={}, rank_count=1, append=False, warn=print, settings=settings
    )
    for span in np.array_split(np.arange(len(table)), min(len(table), 8)):
        numbers = table[span].ravel()
        rows = Rows(
            steps=span + 1,
            times=1.8e9 + span,
            values=[dict(zip(names, row, strict=True)) for row in table[span].tolist()],
            names=names,
            offsets=np.arange(len(span) + 1) * len(names),
            ids=np.tile(np.arange(len(names)), len(span)),
            numbers=numbers,
            low=numbers,
            high=numbers,
            high_rank=np.full(len(numbers), -1, np.int32),
        )
        writer.add_rows(rows)
        writer.barrier(False).wait()
    writer.close("finished").wait()


def layers(count, steps, seed=0):
    """Noisy gradient norms of all sizes. The names do not sort into their order."""
    random = np.random.default_rng(seed)
    table = random.lognormal(0, 0.2, (count, steps)) * random.lognormal(-2, 1.5, (count, 1))
    parts = "self_attention.query_key_value.weight", "mlp.dense_h_to_4h.weight"
    return {f"grad_norm/layer_{i // 2}/{parts[i % 2]}": row for i, row in enumerate(table)}
