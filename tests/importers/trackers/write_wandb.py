"""Writes runs into ./wandb with the real client, of any version, and is killed in the last."""

import math
import os
import signal
import time
from pathlib import Path

import psutil
import wandb


def start(run_id, **options):
    # Sessions of one run must not start in one second, which names their folder.
    while any(Path("wandb").glob(time.strftime(f"*-%Y%m%d_%H%M%S-{run_id}"))):
        time.sleep(0.05)
    quiet = {"_disable_stats": True, "_disable_meta": True}
    is_old = tuple(map(int, wandb.__version__.split(".")[:2])) < (0, 19)
    settings = wandb.Settings(**quiet) if is_old else None
    return wandb.init(project="p", id=run_id, settings=settings, **options)


config = {"lr": 0.1, "model": {"sizes": [2, 3]}, "api_key": "hunter2hunter2"}
run = start("plain", name="red/fox", tags=["a", "b"], notes="why", config=config)
run.config.update({"late": True})
run.log({"loss": 2.5, "opt": {"lr": 0.5}, "said": "hi", "list": [1, 2]})
run.log({"loss": math.nan, "spread": wandb.Histogram(np_histogram=([1, 2], [0, 1, 2]))}, step=5)
run.log({"loss": -math.inf}, step=9)
run.summary["best"] = 7
run.finish()

run = start("counted", name="twin")
for loss in (3, 2):
    run.log({"loss": loss} | {f"norm/{layer}": 1 for layer in range(12)})
run.finish(exit_code=255)

run = start("tied", name="twin")  # As Lightning's and Hugging Face's loggers do it.
run.define_metric("trainer/global_step")
run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
for step in (10, 20, 30, 40):
    run.log({"loss": step / 10, "trainer/global_step": step})
run.finish(exit_code=1)

run = start("counted", resume="allow")
run.log({"loss": 1})
run.finish()

run = start("tied", resume="allow")  # From the checkpoint of step 20.
run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
for step in (30, 40, 50):
    run.log({"loss": -step, "trainer/global_step": step})
run.log({"val": 0.5})
run.finish(exit_code=3)

run = start("killed")
step = 0
while sum(path.stat().st_size for path in Path("wandb").glob("*-killed/*.wandb")) < 6 * 2**15:
    run.log({"loss": step / 2, **({"long": "x" * 40_000} if step == 1 else {})})
    step += 1
    time.sleep(0.001)
for child in psutil.Process().children(recursive=True):
    child.kill()
os.kill(os.getpid(), signal.SIGKILL)
