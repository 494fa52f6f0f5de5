"""Writes the same runs to each store that is named, with the real client of any version."""

import math
import sys

from mlflow.tracking import MlflowClient

T = 1_700_000_000_000
PARAMS = {"lr": 1e-05, "depth": 3, "sizes": [2, 3], "amp": True, "id": "007", "opt/name": "größe"}

for uri in sys.argv[1:]:
    client = MlflowClient(uri)
    experiment = client.create_experiment("my sweep")

    def start(name, client=client, experiment=experiment, **tags):
        return client.create_run(experiment, T, {"mlflow.runName": name, **tags}).info.run_id

    run = start("plain", team="vision", **{"mlflow.note.content": "why", "best": ""})
    for key, value in PARAMS.items():
        client.log_param(run, key, value)
    for step, loss in enumerate([2.5, math.nan, math.inf, -math.inf]):
        client.log_metric(run, "train/loss", loss, T + 1000 * step, 10 * step)
    for value in (3, 1, 2):
        client.log_metric(run, "stepless", value, T)
    client.set_terminated(run)

    run = start("resumed")
    for i, step in enumerate([1, 2, 3, 4, 3, 4, 5]):
        client.log_metric(run, "loss", i, T + 1000 * i, step)
    client.set_terminated(run, "KILLED")

    client.log_metric(start("twin"), "loss", 1, T, 1)  # Its job dies, and so it stays RUNNING.
    client.log_param(run := start("twin"), "lr", 9)
    client.set_terminated(run, "FAILED")
    client.delete_run(start("binned"))
