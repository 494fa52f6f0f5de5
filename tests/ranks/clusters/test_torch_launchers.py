"""`job.py` on two torchrun agents and under Ray Train, the Ray example, and the SLURM recipe."""

import os
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from launch import ranks, script, stored
from markdown_files import ROOT, blocks

import steplog as sl

JOB = Path(__file__).with_name("job.py")


def check(folder, size, output):
    weights = np.arange(1, size + 1)
    loss, tokens = np.average(range(size), weights=weights), int(weights.sum())
    assert stored(folder) == {
        "loss": pytest.approx({step: step * loss for step in (1, 2, 3)}),
        "tokens": {step: step * tokens for step in (1, 2, 3)},
        "val/index": {3: 3.0},
    }
    reader = sl.open_run(folder)
    assert (reader.attempts, reader.status) == ([1], "finished")
    assert sorted(re.findall(r"rank \d of .*", output)) == [
        f"rank {rank} of {size} saw (3.0, {3 * tokens})" for rank in range(size)
    ]


def test_two_torchrun_agents_need_no_shared_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def agent(node):
        (tmp_path / f"node{node}").mkdir()
        return script(
            "from torch.distributed.run import main; main()",
            *("--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={2 - node}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
            *(JOB, "run"),
            cwd=tmp_path / f"node{node}",
        )

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(agent, (0, 1))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    check(tmp_path / "node0/run", 3, first.stdout + second.stdout)
    assert not list((tmp_path / "node1").iterdir())


def test_the_slurm_recipe_resumes_when_requeued_on_more_tasks(tmp_path):
    (recipe,) = [code for _, code in blocks(ROOT / "docs/clusters.md", "python") if "argv" in code]

    def task(rank, size):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            del os.environ[name]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS=str(size), SLURM_STEP_ID="0")
        os.environ.update(SLURM_JOB_NODELIST="127.0.0.[1-3]")
        sys.argv.append(str(tmp_path))
        exec(recipe, {})

    for size in (2, 3):
        ranks(size, task, size, init=False)
    totals = {step: 32 * (2 * step + max(step - 200, 0)) for step in range(10, 251, 10)}
    assert stored(tmp_path) == {"train/samples": totals}


RAY = """
    import contextlib, sys, threading
    import job, ray, ray_train
    from ray._private.accelerators import get_all_accelerator_resource_names

    root = sys.argv[1]

    def train(config):  # Both in one fit, since starting workers is most of the time.
        assert threading.current_thread() is not threading.main_thread()
        with open(f"{root}/output", "a") as output, contextlib.redirect_stdout(output):
            job.train(f"{root}/run")
        ray_train.train(config)

    ray.init(
        address="local",  # A new cluster, never one that is already running.
        include_dashboard=False,
        num_cpus=2,
        num_gpus=0,  # Ray looks for each kind of accelerator whose count it is not told.
        resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
        object_store_memory=80 << 20,
        _temp_dir=sys.argv[2],
    )
    try:
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        ray_train.main(train)
    finally:
        ray.shutdown()
"""


def test_ray_train_workers_merge_their_values(tmp_path):
    # Even with usage statistics off, Ray asks three clouds' metadata services where it is running,
    # unless it finds this file in the home folder.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    offline = {
        "HOME": tmp_path,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        # On Linux too, this makes loopback the node's address, in place of the route to 8.8.8.8.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        # Ray asks Google's metadata service for any of these that is not set.
        **dict.fromkeys(["TPU_NAME", "TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY"], "none"),
        "TPU_WORKER_ID": 0,
    }
    path = f"{JOB.parent}:{ROOT / 'examples'}"
    env = offline | {"PYTHONPATH": path, "RAY_memory_monitor_refresh_ms": 0}
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path has 107 bytes at most.
        result = script(RAY, tmp_path, short, env=env, cwd=tmp_path, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    check(tmp_path / "run", 2, (tmp_path / "output").read_text())
    series = stored(tmp_path / "runs/ray")
    assert series["train/samples"] == {4: 64, 8: 128, 12: 192}
    assert series["train/loss"][12] < series["train/loss"][4]
