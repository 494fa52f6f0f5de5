from pathlib import Path

from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer


def test_a_sync_masks_the_credentials_that_a_run_has_stored(sync):
    config = {"db": "postgres://me:Made4Up7Value9@host/x"}
    writer = Writer("r", name=None, config=config, rank_count=1, append=False, warn=id)
    writer.add_rows(Rows.single(1, 1000.0, {"loss": 1.0}))
    writer.close("finished")
    writer.join()
    assert 'under "db"' in sync("wandb")
    (log,) = Path("r").glob("wandb/offline-run-*/*.wandb")
    assert b"postgres://me:***@host/x" in log.read_bytes()
    assert b"Made4Up7Value9" not in log.read_bytes()
